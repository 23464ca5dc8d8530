"""Two observers of one target, as when a recorded session is also guarded."""

import threading
from typing import Any

from graphdbg.backends.modes import Mode, serving_all
from graphdbg.backends.protocol import Call, Observer, Outcome


class StackedObservers:
    """The call is made once, in a way that serves both."""

    def __init__(self, first: Observer, second: Observer) -> None:
        self._observers = (first, second)
        self._begun: dict[int, list[Observer]] = {}
        self.run_count = 0

    def begin(self, call: Call) -> Mode | None:
        modes: dict[Observer, Mode] = {}
        try:
            for observer in self._observers:
                if (mode := observer.begin(call)) is not None:
                    modes[observer] = mode
        except BaseException:
            for observer in modes:
                observer.end(None)
            raise
        if not modes:
            return None
        self._begun[threading.get_ident()] = list(modes)
        self.run_count += 1
        return serving_all(list(modes.values()))

    def interim(self, outcome: Outcome) -> None:
        for observer in self._begun[threading.get_ident()]:
            observer.interim(outcome)

    def end(self, outcome: Outcome | None) -> None:
        first, *rest = self._begun.pop(threading.get_ident())
        try:
            first.end(outcome)
        finally:
            for observer in rest:
                observer.end(outcome)

    def settle(self) -> None:
        for observer in self._observers:
            observer.settle()

    def close(self) -> None:
        for observer in self._observers:
            observer.close()

    def add_tensor_filter(self, filter_name: str, tensor_filter: Any) -> None:
        for observer in self._observers:
            observer.add_tensor_filter(filter_name, tensor_filter)

    def say_once(self, kind: str, message: str) -> None:
        self._observers[-1].say_once(kind, message)
