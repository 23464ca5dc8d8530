"""An observer of all that the process runs, for good or for a block."""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import TracebackType
from typing import Any, Self
from weakref import WeakSet

from graphdbg.analysis.filters import TensorFilter
from graphdbg.backends.registry import attach
from graphdbg.session.base import BaseObserver
from graphdbg.session.guard import NumericsError
from graphdbg.ui.terminal import notify

_NO_RUN = (
    "Nothing was checked: the program ran no session, no traced or jitted function and no model in "
    "this process. Each worker process needs its own graphdbg.guard()."
)
_UNUSED = (
    "Nothing was checked: the program never ran the stand-in that graphdbg returned. Use that in "
    "place of the original, or call graphdbg.guard() with no target."
)
_of_stand_ins: WeakSet[BaseObserver] = WeakSet()


class Attachment:
    """What `wrap`, `guard` and `record` return when they have no target."""

    def __init__(self, observer: BaseObserver) -> None:
        self._observer = observer
        self._process = os.getpid()
        self._detach = attach(observer)
        self._is_closed = self._has_failed = False
        atexit.register(self._at_exit)
        self._hooks = ExitStack()
        self._hear_uncaught(sys, lambda kind, error, traceback: error)
        self._hear_uncaught(threading, lambda arguments: arguments.exc_value)

    def _hear_uncaught(self, module: Any, error_in: Callable[..., BaseException | None]) -> None:
        """The report must be on the error before Python prints it."""
        original = module.excepthook

        def hook(*arguments: Any) -> None:
            if not self._is_closed:
                self._note_error(error_in(*arguments))
            original(*arguments)

        def undo() -> None:
            if module.excepthook is hook:
                module.excepthook = original

        module.excepthook = hook
        self._hooks.callback(undo)

    def _note_error(self, error: BaseException | None) -> None:
        if isinstance(error, Exception) and not isinstance(error, NumericsError):
            try:
                self._observer.fail(error)
            except NumericsError as fault:  # of an earlier run, which was checked late
                notify(str(fault))

    def add_tensor_filter(self, filter_name: str, tensor_filter: TensorFilter) -> None:
        self._observer.add_tensor_filter(filter_name, tensor_filter)

    def close(self) -> None:
        """Checks the last run, and stops watching."""
        if not self._is_closed:
            self._is_closed = True
            atexit.unregister(self._at_exit)
            try:
                self.settle()
            finally:
                self._detach()
                self._hooks.close()
            if not (self._observer.run_count or self._has_failed) and os.getpid() == self._process:
                notify(_NO_RUN)

    def settle(self, has_failed: bool = False) -> None:
        """Checks what is still unchecked. After a failure, a fault is told and not raised."""
        self._has_failed = self._has_failed or has_failed
        try:
            self._observer.close()
        except NumericsError as error:
            if not self._has_failed:
                raise
            notify(str(error))

    def _at_exit(self) -> None:
        self._has_failed = self._has_failed or _has_crashed()
        try:
            self.close()
        except NumericsError as error:
            notify(str(error))
        except SystemExit:  # `exit` at the last prompt
            pass

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        is_success = error is None or (isinstance(error, SystemExit) and not error.code)
        self._has_failed = not is_success
        try:
            self._note_error(error)
        finally:
            self.close()


def expect_runs(observer: BaseObserver) -> None:
    """Of a stand-in's observer. If it has seen none when the program ends, that is said."""
    _of_stand_ins.add(observer)


def _has_crashed() -> bool:
    return hasattr(sys, "last_value")


@atexit.register
def _say_if_unused() -> None:
    if not _has_crashed() and any(not each.run_count for each in _of_stand_ins):
        notify(_UNUSED)
