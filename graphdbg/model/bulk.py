"""For work that makes hundreds of thousands of objects at once."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import repeat
from typing import Any, TypeVar

_Tuple = TypeVar("_Tuple", bound=tuple[Any, ...])


@contextmanager
def collector_paused() -> Iterator[None]:
    """The cycle collector would go over the growing heap again and again, and double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def from_rows(kind: type[_Tuple], rows: Iterable[Iterable[Any]]) -> list[_Tuple]:
    """Named tuples from rows of the right length, in half the time of their `_make`."""
    return list(map(tuple.__new__, repeat(kind), rows))
