"""The vectors that the `DebugNanCount` and `DebugNumericSummary` ops write."""

import math
from typing import NamedTuple

import numpy as np

from graphdbg.formats import protos
from graphdbg.formats.tfdbg.events import Head
from graphdbg.model.run import Missing
from graphdbg.model.values import Array, NonFinite, Summary, count_non_finite, dtype_name, summarize

ONLY_SUMMARY = "only a summary was dumped"


class TensorSummary(NamedTuple):
    head: Head
    counts: NonFinite | None = None
    summary: Summary | None = None


def from_nan_count(vector: Array) -> TensorSummary:
    (nan,) = map(int, vector)
    return TensorSummary(Head("?", None, ONLY_SUMMARY), NonFinite(nan, 0, 0, -1) if nan else None)


def from_numeric_summary(vector: Array) -> TensorSummary:
    initialized, _, nan, below, negative, zero, positive, above = map(int, vector[:8])
    low, high, mean, variance = map(float, vector[8:12])
    # Early releases end the vector before the dtype.
    dtype = protos.stored_dtype(int(vector[12])) if len(vector) > 12 else "?"
    shape = tuple(map(int, vector[14:])) if len(vector) > 13 else None
    if not initialized:
        return TensorSummary(Head(dtype, None, Missing.UNINITIALIZED))
    summary = Summary(0, 0, 0, None, None, None, None)
    if negative + zero + positive:
        summary = Summary(negative, zero, positive, low, high, mean, math.sqrt(variance))
    counts = NonFinite(nan, below, above, -1)
    return TensorSummary(
        Head(dtype, shape, ONLY_SUMMARY), counts if counts.total else None, summary
    )


def nan_count(value: Array) -> Array:
    counts = count_non_finite(value)
    return np.array([counts.nan if counts else 0], np.int64)


def numeric_summary(value: Array) -> Array:
    bad, summary = count_non_finite(value) or NonFinite(0, 0, 0, -1), summarize(value)
    moments: list[float | None] = [math.inf, -math.inf, math.nan, math.nan]
    if summary.std is not None:
        moments = [summary.min, summary.max, summary.mean, summary.std * summary.std]
    counts = [bad.nan, bad.negative_inf, *summary[:3], bad.positive_inf]
    dtype = protos.dtype_enum(dtype_name(value.dtype))
    return np.array([1, value.size, *counts, *moments, dtype, value.ndim, *value.shape], np.float64)
