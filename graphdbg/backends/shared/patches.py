"""Patches of a framework, which are in place for as long as anything needs them."""

import gc
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

_FROZEN_BY_PYTHON = 1000
"""Python 3.12 freezes a few hundred objects of its own. A program that freezes has far more."""


def patch(undoing: ExitStack, owner: Any, name: str, replacement: Any) -> None:
    original = vars(owner).get(name)

    def undo() -> None:
        if vars(owner).get(name) is replacement:  # or else another library has built on ours
            delattr(owner, name) if original is None else setattr(owner, name, original)

    setattr(owner, name, replacement)
    undoing.callback(undo)


def existing_objects() -> list[Any]:
    """To find what was made before a patch. The collector does not list what a program froze."""
    if gc.get_freeze_count() <= _FROZEN_BY_PYTHON:
        return gc.get_objects()
    gc.unfreeze()
    objects = gc.get_objects()
    gc.freeze()
    return objects


class Installation:
    def __init__(
        self, apply: Callable[[ExitStack], None], can_undo: Callable[[], bool] = lambda: True
    ) -> None:
        self._apply, self._can_undo = apply, can_undo
        self._users = 0
        self._is_in_place = False
        self._lock = threading.RLock()
        self._undoing = ExitStack()

    def acquire(self) -> Callable[[], None]:
        """Returns the function to call once the patches are no longer needed."""
        with self._lock:
            self._users += 1
            if not self._is_in_place:
                try:
                    self._is_in_place = True
                    self._apply(self._undoing)
                except BaseException:  # such as Ctrl-C, after which half of them would stay
                    self._users, self._is_in_place = self._users - 1, False
                    self._undoing.close()
                    raise
        return self._release

    def _release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users and self._can_undo():
                self.undo()

    def undo(self) -> None:
        """At once, whoever still needs them."""
        self._is_in_place = False
        self._undoing.close()
