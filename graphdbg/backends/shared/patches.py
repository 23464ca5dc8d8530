"""Patches of a framework, which are in place for as long as anything needs them."""

import gc
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial, wraps
from itertools import compress
from typing import Any
from weakref import WeakSet

_FROZEN_BY_PYTHON = 1000
"""Python 3.12 freezes a few hundred objects of its own. A program that freezes has far more."""


def patch(undoing: ExitStack, owner: Any, name: str, replacement: Any) -> None:
    original = vars(owner).get(name)

    def undo() -> None:
        if vars(owner).get(name) is replacement:  # or else another library has built on ours
            delattr(owner, name) if original is None else setattr(owner, name, original)

    setattr(owner, name, replacement)
    undoing.callback(undo)


def _existing_objects() -> list[Any]:
    """The collector does not list what a program froze."""
    if gc.get_freeze_count() <= _FROZEN_BY_PYTHON:
        return gc.get_objects()
    gc.unfreeze()
    objects = gc.get_objects()
    gc.freeze()
    return objects


class Census:
    """The live objects of one class, whether they were made before a watch began or after.

    A search of the heap takes a large part of a second, so it is made only once. From then on
    their maker stays patched, to note each new one.
    """

    def __init__(self, kind: type, owner: Any, maker: str) -> None:
        """The maker is a class's `__init__`, or a function that returns the object."""
        original = getattr(owner, maker)
        self._followers: list[Callable[[Any], None]] = []

        @wraps(original)
        def make(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            self._live.add(made := args[0] if maker == "__init__" else result)
            for follower in list(self._followers):
                follower(made)
            return result

        objects = _existing_objects()
        kinds = {each for each in set(map(type, objects)) if issubclass(each, kind)}
        self._live = WeakSet(compress(objects, map(kinds.__contains__, map(type, objects))))
        setattr(owner, maker, make)

    def follow(self, follower: Callable[[Any], None]) -> Callable[[], None]:
        """Shows it each of them, and each new one until the function that it returns is called."""
        for each in list(self._live):
            follower(each)
        self._followers.append(follower)
        return partial(self._followers.remove, follower)


census = cache(Census)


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
