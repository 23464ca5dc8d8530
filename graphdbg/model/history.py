"""How tensors change over runs, in bounded memory."""

import math
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

import numpy as np

from graphdbg.model.values import (
    Array,
    count_non_finite,
    histogram,
    is_numeric,
    summarize,
    widened,
)

LOSS = "loss"
GRADIENT_NORM = "gradient_norm"
"""The tag of the norm of all of a step's gradients, before any clipping."""
BINS = 30
MOST_POINTS = 2000
MOST_SERIES = 2000
_RECENT = 250
_SAMPLE = 2048


class Spread(NamedTuple):
    """Statistics of a tensor's finite elements. All are 0 if there are none."""

    std: float
    min: float
    max: float
    counts: tuple[int, ...]
    """In equal bins from min to max."""
    non_finite: int = 0


class Point(NamedTuple):
    step: int
    value: float
    """A scalar, or a larger tensor's mean."""
    spread: Spread | None = None

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.value) and not (self.spread and self.spread.non_finite)


def point_of(step: int, array: Array, exact: bool = True) -> Point | None:
    """None for what has no numbers. Unless `exact`, a large tensor's histogram is of a sample."""
    if not array.size or not is_numeric(array.dtype):
        return None
    if array.size == 1:
        value = widened(array).item()
        return Point(step, abs(value) if isinstance(value, complex) else float(value))
    if not exact and array.dtype in (np.float32, np.float64) and (quick := _quickly(step, array)):
        return quick
    summary, faults = summarize(array), count_non_finite(array)
    low, high = summary.min or 0.0, summary.max or 0.0
    counts = tuple(histogram(array, low, high, BINS))
    spread = Spread(summary.std or 0.0, low, high, counts, faults.total if faults else 0)
    return Point(step, math.nan if summary.mean is None else summary.mean, spread)


def _quickly(step: int, array: Array) -> Point | None:
    """Takes the statistics in the array's own dtype. None if that would be inaccurate."""
    flat = array.reshape(-1)
    mean_square = float(np.vdot(flat, flat)) / flat.size
    if not 1e-30 < mean_square < math.inf:
        return None
    mean = float(np.einsum("i->", flat)) / flat.size
    variance = mean_square - mean * mean
    if variance < 0.01 * mean_square:
        return None
    low, high = float(flat.min()), float(flat.max())
    sample = flat[:: flat.size // _SAMPLE | 1]  # an odd stride, so as not to follow one column
    bins = ((sample - low) * (BINS * 0.99999 / (high - low))).astype(np.intp)
    counts = np.bincount(bins, minlength=BINS) * (flat.size / sample.size)
    spread = Spread(math.sqrt(variance), low, high, tuple(counts.astype(int).tolist()))
    return Point(step, mean, spread)


class Series:
    """Points in the order of their steps. Older ones are thinned, but not spikes or faults."""

    def __init__(self, points: Iterable[Point] = ()) -> None:
        self.points = list(points)
        self.count = len(self.points)
        """The number of points ever added, including those that were thinned out."""

    def add(self, point: Point) -> None:
        """A step that goes back is a restart, and takes the place of what came from there on."""
        points = self.points
        if points and point.step < points[-1].step:
            while points and points[-1].step >= point.step:
                points.pop()
        points.append(point)
        self.count += 1
        if len(points) > MOST_POINTS:
            self.points = thinned(points[:-_RECENT]) + points[-_RECENT:]

    def forget_from(self, step: int) -> None:
        points = self.points
        kept = [point for point in points if point.step < step]
        if dropped := len(points) - len(kept):
            first, last = points[0].step, points[-1].step
            # Thinned points have no steps any more, so they are taken to have been evenly spaced.
            even = math.ceil((self.count - 1) * (step - first) / (last - first)) if kept else 0
            self.points, self.count = kept, min(max(even, len(kept)), self.count - dropped)


def thinned(points: list[Point], stretches: int = MOST_POINTS // 8) -> list[Point]:
    """Keeps of each stretch of steps its extremes, and its first and last non-finite point."""
    start = points[0].step
    stretch = (points[-1].step - start) // stretches + 1
    kept = [points[0]]
    for _, group in groupby(points[1:], lambda point: (point.step - start) // stretch):
        members = list(group)
        if len(members) > 2:
            bad = [point for point in members if not point.is_finite]
            good = [point for point in members if point.is_finite] if bad else members
            chosen = bad[:1] + bad[-1:]
            if good:
                chosen += [min(good, key=_low), max(good, key=_high)]
            members = sorted({id(point): point for point in chosen}.values(), key=lambda p: p.step)
        kept += members
    return kept


def _low(point: Point) -> float:
    return point.spread.min if point.spread else point.value


def _high(point: Point) -> float:
    return point.spread.max if point.spread else point.value


class History:
    """Series by tag, and within a tag by source, such as a log folder's `train` and `val`."""

    def __init__(self) -> None:
        self.tags: dict[str, dict[str, Series]] = {}
        self.is_full = False
        """Whether a series was refused, for being one too many."""
        self._counts = {False: 0, True: 0}

    def finite_points(self, tag: str, until: int) -> list[Point]:
        """A live program's finite points of a tag, up to and including a step."""
        series = self.tags.get(tag, {}).get("")
        return [x for x in series.points if x.step <= until and x.is_finite] if series else []

    def series(self, tag: str, source: str = "", has_spread: bool = False) -> Series:
        """Gives a series, new if need be. Beyond `MOST_SERIES`, a new one is not kept.

        Scalars and histograms count apart, so that a model's many weights never crowd out its loss.
        """
        known = self.tags.get(tag, {}).get(source)
        if known is not None:
            return known
        new = Series()
        if self._counts[has_spread] >= MOST_SERIES:
            self.is_full = True
        else:
            self._counts[has_spread] += 1
            self.tags.setdefault(tag, {})[source] = new
        return new
