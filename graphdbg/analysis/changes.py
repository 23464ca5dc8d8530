"""How the tensors of two runs differ."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import Array, chunks, is_numeric


@dataclass
class Gap:
    """Over the elements that differ by more than the tolerance."""

    count: int
    first: int
    largest: float
    """The largest absolute error; inf where only one side is finite."""
    relative: float


class Change(NamedTuple):
    before: TensorRecord
    after: TensorRecord
    gap: Gap | None
    """None if the shapes differ."""


def gap_between(a: Array, b: Array, rtol: float, atol: float) -> Gap:
    """For arrays of one shape. A NaN equals a NaN."""
    if not (is_numeric(a.dtype) and is_numeric(b.dtype)):
        differs = np.asarray(a.astype(object) != b.astype(object)).reshape(-1)
        count = int(np.count_nonzero(differs))
        return Gap(count, int(differs.argmax()) if count else -1, math.nan, math.nan)
    count, first, largest, relative = 0, -1, 0.0, 0.0
    with np.errstate(all="ignore"):
        for (offset, left), (_, right) in zip(chunks(a), chunks(b), strict=True):
            is_exact = left.dtype.kind in "biu" and right.dtype.kind in "biu"
            wide = np.result_type(left, right, np.float64)
            x, y = left.astype(wide), right.astype(wide)
            differs = left != right if is_exact else ~np.isclose(y, x, rtol, atol, equal_nan=True)
            if differs.any():
                errors = np.nan_to_num(np.abs(x - y)[differs], nan=math.inf, posinf=math.inf)
                shares = np.nan_to_num(errors / np.abs(x[differs]), nan=math.inf, posinf=math.inf)
                first = offset + int(differs.argmax()) if first < 0 else first
                count += errors.size
                largest, relative = (
                    max(largest, float(errors.max())),
                    max(relative, float(shares.max())),
                )
    return Gap(count, first, largest, relative)


def pairs(a: Run, b: Run) -> Iterator[tuple[TensorRecord, TensorRecord]]:
    """The executions that have a value in both runs, in the order of the first."""
    for record in a.with_values():
        others = b.by_name.get(record.tensor_name, ())
        if record.iteration < len(others) and not others[record.iteration].missing:
            yield record, others[record.iteration]


def changes(a: Run, b: Run) -> Iterator[Change]:
    """Every difference, however small."""
    for before, after in pairs(a, b):
        if before.shape != after.shape:
            yield Change(before, after, None)
        elif (gap := gap_between(a.value(before), b.value(after), 0, 0)).count:
            yield Change(before, after, gap)
