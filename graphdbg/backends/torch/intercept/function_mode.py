"""The function mode by which graphdbg hears a thread's calls, and the switching of it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

import torch

from graphdbg.backends.torch import private
from graphdbg.backends.torch.intercept import patches


class PausableMode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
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
        self._listeners = patches.thread.listeners
        self._listeners.append(self)
        private.FUNCTION_MODES.add(self)
        patches.thread.is_busy = False

    def stop_listening(self) -> None:
        self.is_paused = True  # if this is another thread, it stays on its own one's stack
        if self in self._listeners:
            self._listeners.remove(self)
        private.FUNCTION_MODES.remove(self)
        _note_busy()

    def switch(self, is_on: bool) -> None:
        """For a pause whose end may never be announced."""
        self.is_paused = not is_on
        private.FUNCTION_MODES.remove(self)
        if is_on:
            private.FUNCTION_MODES.add(self)

    def paused(self, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        thread, was_paused = patches.thread, self.is_paused
        was_busy, was_on = thread.is_busy, private.FUNCTION_MODES.remove(self)
        self.is_paused = True
        _note_busy()
        try:
            return run(*args, **kwargs)
        finally:
            thread.is_busy = was_busy
            if self in self._listeners:
                self.is_paused = was_paused
                if was_on:
                    private.FUNCTION_MODES.add(self)


_IS_PAUSED = attrgetter("is_paused")


def _note_busy() -> None:
    listeners = patches.thread.listeners
    patches.thread.is_busy = bool(listeners) and all(map(_IS_PAUSED, listeners))


def silenced() -> AbstractContextManager[None]:
    """Around the debugger's own work, of which no step must hear."""
    return patches.silenced((PausableMode, private.DispatchMode))
