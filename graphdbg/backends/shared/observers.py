"""Two observers of one target, as when a recorded session is also guarded."""

import operator
import threading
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

    def abandon(self, call: Call) -> None:
        for observer in self._observers:
            observer.abandon(call)

    def settle(self) -> None:
        for observer in self._observers:
            observer.settle()

    def close(self) -> None:
        for observer in self._observers:
            observer.close()

    def report_late(self, error: Exception) -> None:
        self._observers[-1].report_late(error)

    def close_unattended(self) -> None:
        for observer in self._observers:
            observer.close_unattended()

    def add_tensor_filter(self, filter_name: str, tensor_filter: Any) -> None:
        for observer in self._observers:
            observer.add_tensor_filter(filter_name, tensor_filter)

    def say_once(self, kind: str, message: str) -> None:
        self._observers[-1].say_once(kind, message)
