"""The stand-in for a built-in session."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from graphdbg import mini
from graphdbg.backends.execution import observe
from graphdbg.backends.mini.capture import SessionCall
from graphdbg.backends.mini.describe import describe
from graphdbg.backends.protocol import Observer
from graphdbg.backends.shared.stand_in import SessionStandIn, observe_instances


def observe_sessions(observer: Observer) -> Callable[[], None]:
    return observe_instances(mini.Session, lambda each: MiniSession(each, observer), ["run"])


class MiniSession(SessionStandIn):
    def __init__(self, target: Any, observer: Observer) -> None:
        super().__init__(target, observer)
        vars(self)["_graphdbg_describe"] = lru_cache(32)(describe)

    def run(
        self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None
    ) -> Any:
        call = SessionCall(
            self.session, self._graphdbg_describe, fetches, feed_dict, options, run_metadata
        )
        if not call.elements:
            return call.run_bare()
        return observe(self._graphdbg_observer, call)
