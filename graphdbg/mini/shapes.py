"""Static shapes: what is known of a tensor's size before a run."""

import operator
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import Any

Dims = Iterable[int | None]


class NotStaticError(ValueError):
    """What was asked for is known only during a run."""


class Dimension(int):
    """A size that also answers to TensorFlow 1's `shape[1].value`."""

    value = property(int)


class TensorShape:
    """`dims` is None for an unknown rank, and holds None for each unknown size."""

    def __init__(self, dims: Any) -> None:
        if isinstance(dims, TensorShape):
            dims = dims.dims
        self.dims: tuple[int | None, ...] | None = None
        if dims is not None:
            sizes = [dims] if isinstance(dims, int) else dims
            self.dims = tuple(None if size is None else operator.index(size) for size in sizes)
            if any(size is not None and size < 0 for size in self.dims):
                raise ValueError(f"shape {self} has a negative size")
        self.rank = self.ndims = None if self.dims is None else len(self.dims)

    def as_list(self) -> list[int | None]:
        if self.dims is None:
            raise NotStaticError("the rank of this shape is unknown")
        return list(self.dims)

    def is_fully_defined(self) -> bool:
        return self.dims is not None and None not in self.dims

    def is_compatible_with(self, other: Any) -> bool:
        mine, theirs = self.dims, TensorShape(other).dims
        if mine is None or theirs is None:
            return True
        pairs = zip(mine, theirs, strict=True)
        return len(mine) == len(theirs) and all(a == b or None in (a, b) for a, b in pairs)

    def __getitem__(self, key: int | slice) -> Any:
        if isinstance(key, slice):
            return TensorShape(self.as_list()[key])
        size = self.as_list()[key]
        return None if size is None else Dimension(size)

    def __iter__(self) -> Iterator[int | None]:
        return iter(self.as_list())

    def __len__(self) -> int:
        return len(self.as_list())

    def __eq__(self, other: object) -> bool:
        comparable = isinstance(other, TensorShape | list | tuple)
        return comparable and self.dims == TensorShape(other).dims

    def __repr__(self) -> str:
        return "<unknown>" if self.dims is None else str(self.dims)


def broadcast(*shapes: Dims) -> list[int | None]:
    """The shape of an elementwise result, by NumPy's rules."""
    result: list[int | None] = []
    for sizes in zip_longest(*(list(shape)[::-1] for shape in shapes), fillvalue=1):
        fixed = set(sizes) - {1, None}
        if len(fixed) > 1:
            raise ValueError("the shapes do not broadcast")
        result.append(fixed.pop() if fixed else None if None in sizes else 1)
    return result[::-1]


def merge(*shapes: Dims) -> list[int | None]:
    """All that is known of one shape, from several partial views of it."""
    views = [list(shape) for shape in shapes]
    known = [set(sizes) - {None} for sizes in zip(*views, strict=False)]
    if len({len(view) for view in views}) > 1 or any(len(sizes) > 1 for sizes in known):
        raise ValueError("the shapes do not match")
    return [sizes.pop() if sizes else None for sizes in known]


def positive_axes(axes: Any, rank: int) -> list[int]:
    """One axis or several, each counted from the front."""
    listed = [int(axis) for axis in axes.flat]
    if not all(-rank <= axis < rank for axis in listed):
        raise ValueError(f"axis {axes} is out of range for rank {rank}")
    return [axis % rank for axis in listed]


def along(axis: int, part: Any) -> tuple[Any, ...]:
    """The index that applies `part` to one axis and keeps the others whole."""
    whole = (slice(None),)
    return (*whole * axis, part) if axis >= 0 else (..., part, *whole * (-axis - 1))
