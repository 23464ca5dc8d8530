"""Sizes of activations, weights, gradients and updates."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from graphdbg.analysis.elements import value_if_kept
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import Array, chunks

_MASK = -1e30
_PIECE = 1 << 16
"""Elements, few enough to stay in the processor's cache."""


class Activation(NamedTuple):
    """The size of a tensor's finite elements, without those that are a mask's constant."""

    rms: float
    zeros: float
    """Their share."""
    largest: float


@np.errstate(all="ignore")
def activation(run: Run, record: TensorRecord) -> Activation | None:
    """Measures a tensor, or uses its stored statistics if the value was dropped."""
    value, size = value_if_kept(run, record), record.size or 1
    if value is None:
        summary = run.summaries.get(record.order)
        if summary is None or summary.min is None or summary.max is None:
            return None
        rms = math.hypot(summary.mean or 0, summary.std or 0)
        return Activation(rms, summary.zero / size, max(-summary.min, summary.max))
    squares, zeros, largest = 0.0, 0, 0.0
    for _, piece in chunks(value):
        piece = np.abs(piece) if piece.dtype.kind == "c" else piece
        low, high = piece.min(), piece.max()
        if not (low > _MASK and high < math.inf):
            piece = piece[(piece > _MASK) & (piece < math.inf)]
            low, high = piece.min(initial=0), piece.max(initial=0)
        squares += _squares(piece)
        zeros += piece.size - int(np.count_nonzero(piece))
        largest = max(largest, -float(low), float(high))
    return Activation(math.sqrt(squares / size), zeros / size, largest)


def _squares(piece: Array) -> float:
    found = float(np.vdot(piece, piece).real)
    if not 1e-25 < found < 1e30 and piece.dtype == np.float32:  # it would underflow or overflow
        return _squares(piece.astype(np.float64))
    return found


@np.errstate(all="ignore")
def norm(run: Run, record: TensorRecord, value: Array | None = None) -> float | None:
    value = value_if_kept(run, record) if value is None else value
    if value is not None:
        flat = value.T if value.flags.f_contiguous else value
        return math.sqrt(sum(_squares(piece) for _, piece in chunks(flat)))
    if record.order in run.non_finite:
        return math.nan
    found = activation(run, record)
    return found and found.rms * math.sqrt(record.size or 0)


@np.errstate(all="ignore")
def distance(before: Array, after: Array) -> float:
    return math.sqrt(
        sum(_squares(y - x) for x, y in zip(_pieces(before), _pieces(after), strict=True))
    )


def _pieces(value: Array) -> Iterator[Array]:
    for _, chunk in chunks(value):
        for start in range(0, chunk.size, _PIECE):
            yield chunk[start : start + _PIECE]


def saturated_share(value: Array, limits: tuple[float, ...]) -> float:
    """The share of the elements that are within a hundredth of a limit."""
    counts = (np.count_nonzero(abs(x - limit) < 0.01) for _, x in chunks(value) for limit in limits)
    return sum(counts) / max(value.size, 1)
