"""The values of a `Summary` message as points, and the reverse."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphdbg.formats import protos
from graphdbg.model.history import BINS, MOST_SERIES, Point, Spread
from graphdbg.model.values import Array

_MOST_NUMBERS = 1 << 20
_FLOAT32 = protos.dtype_enum("float32")
_FLOAT64 = protos.dtype_enum("float64")
_SMALLEST_NORMAL = 2.0**-126
_LARGEST_COUNTABLE = 2.0**24
"""Up to here, float32 has every whole number."""
_SHARES = np.linspace(0, 1, BINS + 1)


def add_value(summary: Any, tag: str, point: Point) -> None:
    """A point with a spread becomes a histogram of its finite elements."""
    spread = point.spread
    if spread is None:
        summary.value.add(tag=tag, simple_value=point.value)
        return
    count = sum(spread.counts)
    mean = point.value if count else 0.0
    edges, counts = _buckets(spread)
    histogram = {
        "min": spread.min,
        "max": spread.max,
        "num": count,
        "sum": mean * count,
        "sum_squares": (spread.std * spread.std + mean * mean) * count,
        "bucket_limit": edges[1:].tolist(),
        "bucket": counts,
    }
    summary.value.add(tag=tag, histo=histogram)


def needs_float64(point: Point) -> bool:
    """Whether `add_value` would spoil it. TensorBoard reads even a histogram's edges as float32."""
    spread = point.spread
    if spread is None:
        return _loss_in_float32(point.value) > 0
    bucket = spread.max / len(spread.counts) - spread.min / len(spread.counts)
    return max(_loss_in_float32(spread.min), _loss_in_float32(spread.max)) > bucket / 100


def add_float64_value(summary: Any, tag: str, point: Point) -> None:
    """In TensorFlow 2's form, a tensor, which has no place for a histogram's mean and deviation."""
    plugin, array = "scalars", np.array(point.value, np.float64)
    if point.spread:
        edges, counts = _buckets(point.spread)
        plugin, array = "histograms", np.column_stack([edges[:-1], edges[1:], counts])
    tensor = {
        "dtype": _FLOAT64,
        "tensor_shape": {"dim": [{"size": size} for size in array.shape]},
        "double_val": array.ravel().tolist(),
    }
    summary.value.add(tag=tag, tensor=tensor, metadata={"plugin_data": {"plugin_name": plugin}})


@np.errstate(all="ignore")
def _loss_in_float32(value: float) -> float:
    """The error, or 0 where it is only the usual rounding of a fraction."""
    if not math.isfinite(value) or _SMALLEST_NORMAL <= abs(value) <= _LARGEST_COUNTABLE:
        return 0
    return abs(float(np.float32(value)) - value)


@np.errstate(over="ignore")
def _buckets(spread: Spread) -> tuple[Array, Sequence[int]]:
    """The edges, and the counts between them."""
    counts = [sum(spread.counts)] if spread.min == spread.max else spread.counts
    shares = np.linspace(0, 1, len(counts) + 1)
    edges = spread.min * (1 - shares) + spread.max * shares
    # Rounding can put the edges of a very narrow range out of order.
    return np.maximum.accumulate(edges.clip(spread.min, spread.max)), counts


class Decoder:
    """For the values of one folder, as TensorFlow 2 may name a tag's plugin only at first."""

    def __init__(self) -> None:
        self._plugins: dict[str, str] = {}

    def point(self, step: int, value: Any) -> Point | None:
        """None for images, text and the like. Raises ValueError for a malformed value."""
        kind = value.WhichOneof("value")
        if kind == "simple_value":
            return Point(step, value.simple_value)
        if kind == "histo":
            return _from_histogram(step, value.histo)
        if kind != "tensor":
            return None
        plugin = value.metadata.plugin_data.plugin_name or self._plugins.get(value.tag)
        if plugin not in ("scalars", "histograms"):
            return None
        if len(self._plugins) < MOST_SERIES:
            self._plugins[value.tag] = plugin
        tensor = value.tensor
        if plugin == "histograms":
            return _from_buckets(step, _numbers(tensor).reshape(-1, 3))
        # The two usual forms of a scalar, read without the cost of an array.
        if len(content := tensor.tensor_content) == 4 and tensor.dtype == _FLOAT32:
            return Point(step, struct.unpack("<f", content)[0])
        if len(listed := tensor.float_val) == 1:
            return Point(step, listed[0])
        return Point(step, _numbers(tensor).item())


def _numbers(tensor: Any) -> Array:
    if math.prod(protos.shape_of(tensor)) > _MOST_NUMBERS:
        raise ValueError("a summary's tensor is too large")
    return protos.to_array(tensor).astype(np.float64)


def _from_histogram(step: int, histogram: Any) -> Point:
    counts = np.array(histogram.bucket)
    edges = np.array([histogram.min, *histogram.bucket_limit[: len(counts) - 1], histogram.max])
    point = _rebinned(step, edges, counts)
    if not (point.spread and point.is_finite and histogram.num > 0):
        return point
    mean = histogram.sum / histogram.num
    variance = histogram.sum_squares / histogram.num - mean * mean
    if not math.isfinite(variance):
        return point
    return Point(step, mean, point.spread._replace(std=math.sqrt(max(variance, 0))))


def _from_buckets(step: int, buckets: Array) -> Point:
    """Each row is a left edge, a right edge and a count."""
    return _rebinned(step, np.append(buckets[:1, 0], buckets[:, 1]), buckets[:, 2])


@np.errstate(all="ignore")
def _rebinned(step: int, edges: Array, counts: Array) -> Point:
    """A histogram in equal bins, with the mean and deviation that its buckets' centres give."""
    total = float(counts.sum())
    if not 0 <= total < 2**62 or (counts < 0).any():
        raise ValueError("a histogram's counts are out of range")
    if not total or not np.isfinite(edges[[0, -1]]).all():
        # Which of its elements were bad is not recorded, only that some were.
        return Point(step, math.nan if total else 0.0, Spread(0, 0, 0, (0,) * BINS, int(total > 0)))
    low, high = float(edges[0]), float(edges[-1])
    if len(edges) != len(counts) + 1 or low > high or np.isnan(edges).any():
        raise ValueError("a histogram's buckets are out of order")
    half_span = high / 2 - low / 2  # halved, so that the widest range does not overflow
    if not half_span:
        alone = tuple(round(total) if index == BINS // 2 else 0 for index in range(BINS))
        return Point(step, low, Spread(0.0, low, high, alone))
    shares = np.maximum.accumulate((edges.clip(low, high) / 2 - low / 2) / half_span)
    below = np.interp(_SHARES, shares, np.append(0, counts.cumsum()))
    below[0], below[-1] = 0, total
    binned = tuple(np.diff(below.round()).astype(np.int64).tolist())
    centres = (shares[:-1] + shares[1:]) / 2
    centre = float(centres @ counts) / total
    std = 2 * math.sqrt(float((centres - centre) ** 2 @ counts) / total) * half_span
    return Point(step, low * (1 - centre) + high * centre, Spread(std, low, high, binned))
