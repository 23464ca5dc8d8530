"""The adapter for the built-in session."""

from collections.abc import Callable
from typing import Any

from graphdbg.backends.mini.ops import TRANSLATION
from graphdbg.backends.protocol import Adapter, Observer


class MiniAdapter(Adapter):
    title = "graphdbg.mini"
    module = "graphdbg.mini"
    packages = frozenset(["graphdbg"])
    targets = "a graphdbg.mini Session"
    translation = TRANSLATION

    def claims(self, target: object) -> bool:
        from graphdbg import mini

        return isinstance(target, mini.Session)

    def stand_in(self, target: Any, observer: Observer) -> Any:
        from graphdbg.backends.mini.attach import MiniSession

        return MiniSession(target, observer)

    def attach(self, observer: Observer) -> Callable[[], None]:
        from graphdbg.backends.mini.attach import observe_sessions

        return observe_sessions(observer)


ADAPTER = MiniAdapter()
