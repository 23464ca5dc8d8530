"""The function mode by which graphdbg hears a thread's calls, and the switching of it."""

import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from types import FrameType
from typing import Any

import torch

from graphdbg.backends.shared.stacks import locals_of
from graphdbg.backends.torch import private


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.listeners: list[Any] = []
        self.is_busy = False
        """Every listener is inside a call, so nothing further in is of interest."""
        self.is_silenced = False
        self.prober: Any = None
        """While the thread is busy, it may want to hear of inner modules."""
        self.decisions: Any = None
        """Those of the module call in progress."""
        self.graphs_compiled = 0
        self.joined: dict[object, Any] = {}
        self.backward_passes = 0
        """Since the last update."""
        self.passes_per_update = 1

    def note_update(self) -> None:
        self.passes_per_update = self.backward_passes or self.passes_per_update
        self.backward_passes = 0

    def note_busy(self) -> None:
        self.is_busy = bool(self.listeners) and all(map(_IS_PAUSED, self.listeners))


_IS_PAUSED = attrgetter("is_paused")
thread = ThreadState()
steps_going_backward: list[Any] = []
"""Of all threads, since a backward pass on a device runs on a thread of autograd's."""


@dataclass(slots=True)
class Heard:
    """A call of the program's that has not been made yet."""

    proceed: Callable[..., Any]
    args: Any
    kwargs: Any
    frame: FrameType
    """The caller's."""

    def make(self) -> Any:
        return self.proceed(*self.args, **self.kwargs)

    def through(self, handler: Callable[[Any, "Heard"], Any], subject: Any) -> "Heard":
        """The same call, for `handler` to make."""
        return Heard(lambda *a, **k: handler(subject, self), self.args, self.kwargs, self.frame)


class OwnMode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A function mode of graphdbg's."""


class PausableMode(OwnMode):
    """Inside a module the mode is off, so that the module runs just as it would alone."""

    def __init__(self) -> None:
        super().__init__()
        self.is_paused = False
        self._listeners: list[Any] = []
        """Of its own thread, once it listens."""

    @property
    def is_outermost(self) -> bool:
        return self in self._listeners[:1]

    def listen(self) -> None:
        self._listeners = thread.listeners
        self._listeners.append(self)
        private.FUNCTION_MODES.add(self)
        thread.is_busy = False

    def stop_listening(self) -> None:
        # Called from another thread, it cannot leave its own thread's stack, and only stays paused.
        self.is_paused = True
        if self in self._listeners:
            self._listeners.remove(self)
        private.FUNCTION_MODES.remove(self)
        thread.note_busy()

    def switch(self, is_on: bool) -> None:
        """For a pause whose end may never be announced."""
        self.is_paused = not is_on
        private.FUNCTION_MODES.remove(self)
        if is_on:
            private.FUNCTION_MODES.add(self)

    def paused(self, heard: Heard, turns_on: bool = False) -> Any:
        """With `turns_on` the mode is on afterwards, even if a Ctrl-C had knocked it off."""
        was_paused, was_busy = self.is_paused, thread.is_busy
        was_on = private.FUNCTION_MODES.remove(self)
        self.is_paused = True
        thread.is_busy = len(self._listeners) == 1 or all(map(_IS_PAUSED, self._listeners))
        try:
            return heard.proceed(*heard.args, **heard.kwargs)
        finally:
            thread.is_busy = was_busy
            if self in self._listeners:
                self.is_paused = was_paused
                if was_on or turns_on:
                    private.FUNCTION_MODES.add(self)

    def after_interrupt(self) -> None:
        self.switch(is_on=True)


_OUR_MODES = ((private.FUNCTION_MODES, OwnMode), (private.DISPATCH_MODES, private.DispatchMode))


def silently(work: Callable[..., Any], *args: Any) -> Any:
    """Does work of the debugger's own, of which no step must hear."""
    ours = [(stack, x) for stack, kind in _OUR_MODES for x in stack.modes() if isinstance(x, kind)]
    before = thread.is_silenced, thread.is_busy
    try:
        for stack, mode in ours:
            stack.remove(mode)
        thread.is_silenced, thread.is_busy = True, False
        return work(*args)
    finally:
        thread.is_silenced, thread.is_busy = before
        for stack, mode in reversed(ours):
            stack.add(mode)


def repair_after_interrupt() -> None:
    """Call it wherever a KeyboardInterrupt leaves the adapter.

    One can land between any two instructions, even in a `finally` block. So this works out from
    the frames that are still running what should be paused, and switches all else back on.
    """
    private.leave_quiet()
    callers = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    if any(each.f_code is silently.__code__ for each in callers):
        return
    pausing = (each for each in callers if each.f_code is PausableMode.paused.__code__)
    still_paused = [locals_of(each)["self"] for each in pausing]
    thread.is_silenced = False
    if not still_paused:
        private.FUNCTION_MODES.remove(thread.prober)
        thread.prober = thread.decisions = None
    for listener in list(thread.listeners):
        if listener not in still_paused:
            listener.after_interrupt()
    thread.note_busy()
