"""Two observers of one session, as when a recorded session is also wrapped."""

import threading
from dataclasses import replace
from typing import Any

from graphdbg.backends.protocol import SKIP, Call, Mode, Observer, Outcome, Request


class Together:
    """The call is made once, in a way that serves both."""

    def __init__(self, first: Observer, second: Observer) -> None:
        self._observers = (first, second)
        self._begun: dict[int, list[Observer]] = {}
        self.run_count = 0

    def begin(self, call: Call) -> Request | None:
        requests: dict[Observer, Request] = {}
        try:
            for observer in self._observers:
                if (request := observer.begin(call)) is not None:
                    requests[observer] = request
        except BaseException:
            for observer in requests:
                observer.end(None)
            raise
        if not requests:
            return None
        self._begun[threading.get_ident()] = list(requests)
        self.run_count += 1
        watch = tuple(pattern for request in requests.values() for pattern in request.watch)
        wanted = {replace(request, watch=()) for request in requests.values()} - {SKIP} or {SKIP}
        for request in wanted:
            if len(wanted) == 1 or request.mode is Mode.PROFILE:
                return replace(request, watch=watch)
        return Request(Mode.CAPTURE, thorough=any(each.thorough for each in wanted), watch=watch)

    def end(self, outcome: Outcome | None) -> None:
        first, *rest = self._begun.pop(threading.get_ident())
        try:
            first.end(outcome)
        finally:
            for observer in rest:
                observer.end(outcome)

    def close(self) -> None:
        for observer in self._observers:
            observer.close()

    def add_tensor_filter(self, filter_name: str, tensor_filter: Any) -> None:
        for observer in self._observers:
            observer.add_tensor_filter(filter_name, tensor_filter)
