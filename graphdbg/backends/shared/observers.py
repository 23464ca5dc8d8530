"""Two observers of one target, as when a recorded session is also guarded."""

import operator
import threading
from collections.abc import Callable
from functools import reduce
from typing import Any

from graphdbg.backends.needs import Needs
from graphdbg.backends.outcome import Outcome
from graphdbg.backends.protocol import Call, Observer


class StackedObservers:
    """The call is made once, in a way that serves both."""

    def __init__(self, first: Observer, second: Observer) -> None:
        self._observers = (first, second)
        self._begun: dict[int, list[Observer]] = {}
        self.run_count = 0

    def begin(self, call: Call) -> Needs | None:
        try:
            asked = {each: each.begin(call) for each in self._observers}
        except BaseException:
            self.abandon(call)
            raise
        wanted = {observer: needs for observer, needs in asked.items() if needs is not None}
        if not wanted:
            return None
        self._begun[threading.get_ident()] = list(wanted)
        self.run_count += 1
        return reduce(operator.or_, wanted.values())

    def minds_only_faults(self) -> bool:
        return False

    def checkpoint(self, outcome: Outcome) -> None:
        for observer in self._begun[threading.get_ident()]:
            observer.checkpoint(outcome)

    def end(self, outcome: Outcome) -> None:
        first, *rest = self._begun.pop(threading.get_ident())
        try:
            first.end(outcome)
        finally:
            for observer in rest:
                observer.end(outcome)

    def __getattr__(self, name: str) -> Callable[..., None]:
        """Any other call goes to both, but a message is given only once."""
        hearing = self._observers[-1:] if name in ("say_once", "report_late") else self._observers
        methods = [getattr(observer, name) for observer in hearing]

        def call_each(*arguments: Any) -> None:
            for method in methods:
                method(*arguments)

        return call_each
