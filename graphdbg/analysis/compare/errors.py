"""The relative error between two arrays, as one number."""

import math
from typing import NamedTuple

import numpy as np

from graphdbg.model.values import Array, chunks, is_inexact, sum_of_squares, widened

MASKED = -9e3
"""A value at or below this may be a mask's constant."""
_SURELY_MASKED = -1e30
_MASKS_APART = 5.0
_MOST_FITTED = 1 << 21
_ROUNDING_IN_STEPS = 12**-0.5


def _real(piece: Array) -> Array:
    """In a dtype in which the squares of most values can be added up."""
    if piece.dtype.kind == "c":
        return piece.view(piece.real.dtype)
    return piece if piece.dtype in (np.float32, np.float64) else piece.astype(np.float64)


def _sums(piece: Array) -> Array:
    """Of the squares, and of the magnitudes."""
    return np.array([sum_of_squares(piece), float(np.abs(piece).sum())])


def _is_ordinary(piece: Array) -> bool:
    return bool(piece.min() > MASKED and piece.max() < math.inf)


@np.errstate(all="ignore")
def relative_error(a: Array, b: Array) -> float:
    """For arrays of one size: the larger of |a - b| / |a| in the 2-norm and in the 1-norm.

    The first alone would see nothing beside the few huge values that many models have. It is inf
    if only one side is finite somewhere. For integers, it is the root of the share that differs.
    """
    if not (is_inexact(a.dtype) or is_inexact(b.dtype)):
        return math.sqrt(np.count_nonzero(a.reshape(-1) != b.reshape(-1)) / max(a.size, 1))
    gaps, sizes = np.zeros(2), np.zeros(2)
    for (_, x), (_, y) in zip(chunks(a), chunks(b), strict=True):
        x, y = _real(x), _real(y)
        if x.size != y.size:  # only one is complex
            return math.inf
        if not (_is_ordinary(x) and _is_ordinary(y)):
            counted = ~_are_alike(x, y)
            x, y = x[counted], y[counted]
            if not (np.isfinite(x).all() and np.isfinite(y).all()):
                return math.inf
        gaps += _sums(x - y)
        sizes += _sums(x)
    if not sizes.all():
        return float(gaps.any())
    return float(max(math.sqrt(gaps[0] / sizes[0]), gaps[1] / sizes[1]))


def _are_alike(x: Array, y: Array) -> Array:
    """As masks, -1e4, -1e9, -inf and the lowest number of a dtype all say the same."""
    low, high = np.minimum(x, y), np.maximum(x, y)
    are_masks = (high <= MASKED) & ((high <= _SURELY_MASKED) | (low <= high * _MASKS_APART))
    return np.asarray(are_masks | (np.isnan(x) & np.isnan(y)) | (np.isinf(x) & (x == y)))


class Dequantized(NamedTuple):
    error: float
    steps: float
    """The largest gap, in steps of the quantized value. Rounding leaves half of one."""


@np.errstate(all="ignore")
def dequantized(levels: Array, original: Array) -> Dequantized:
    """With the scale and the zero point that fit best, for the tensor or for each channel.

    They are fitted and not looked up, since graphs keep them in many ways, or fold them into other
    constants. A wrong scale shows in the first float that is computed with it.
    """
    shape = levels.shape if levels.ndim > 1 else (1, levels.size)
    original, stride = original.reshape(shape), -(-levels.size // _MOST_FITTED)
    q, x = (each.reshape(shape)[::stride].astype(np.float64) for each in (levels, original))
    if not np.isfinite(x).all():
        return Dequantized(math.inf, math.inf)
    fits = [_fitted(q, x, None)]
    if fits[0].steps > 1 and min(shape[0], shape[-1]) > 1:
        axes = range(len(shape))
        fits += [_fitted(q, x, tuple(k for k in axes if k != own)) for own in (0, axes[-1])]
    return next((each for each in fits if each.steps <= 1), fits[0])


def _fitted(q: Array, x: Array, axes: tuple[int, ...] | None) -> Dequantized:
    centred = q - q.mean(axes, keepdims=True)
    spread = (centred * centred).sum(axes, keepdims=True)
    scale = np.abs((centred * x).sum(axes, keepdims=True) / np.maximum(spread, 1e-9))
    fitted = centred * scale + x.mean(axes, keepdims=True)
    steps = np.abs(fitted - x) / np.where(scale > 0, scale, scale.max() or 1e-30)
    return Dequantized(relative_error(x, fitted), float(steps.max()))


def rounding_to_levels(array: Array, levels: int) -> float:
    """The relative error of spreading so many levels over the array's range."""
    size = float(np.abs(widened(array)).mean())
    error = _ROUNDING_IN_STEPS * float(array.max() - array.min()) / levels / size if size else 0.0
    return error if error < 1 else 1.0


def rounding_of_levels(levels: Array) -> float:
    """The relative error of a quantized tensor whose original is not at hand."""
    sample = levels.reshape(-1)[:: -(-levels.size // _MOST_FITTED)].astype(np.float32)
    size = float(np.abs(sample - np.median(sample)).mean())  # 0 for a zero point, with one level
    return min(_ROUNDING_IN_STEPS / size, 1.0) if size else 0.0
