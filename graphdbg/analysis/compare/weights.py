"""Tells a weight that differs from one into which a converter has folded a batch norm."""

import numpy as np

from graphdbg.analysis.compare.errors import relative_error
from graphdbg.analysis.compare.pairing import Pair, Pairing
from graphdbg.analysis.compare.rounding import MARGIN
from graphdbg.model.values import Array, widened

_LEAST_SPREAD = 0.01
_CHANNELS_TRIED, _ELEMENTS_TRIED = 64, 4096


def is_folded(pair: Pair, pairing: Pairing) -> bool:
    """A kernel is then scaled channel by channel, and the norm's vectors become its bias."""
    if _is_a_kernel(pair):
        return _is_scaled_by_channel(pair)
    users = (*pair.a.users, *pair.b.users)
    if len({"normalizes" in each.settings for each in users}) > 1:
        return True
    beside = (pairing.pairs.get(x) for user in users for x in user.inputs if x.is_static)
    return any(each and _is_a_kernel(each) and _is_scaled_by_channel(each) for each in beside)


def _is_a_kernel(pair: Pair) -> bool:
    is_floats = pair.a.holds_floats and not (pair.a.is_quantized or pair.b.is_quantized)
    return is_floats and sum(size > 1 for size in pair.left.record.shape or ()) > 1


def _is_scaled_by_channel(pair: Pair) -> bool:
    """One factor for all channels is no folding."""
    x, y = pair.left.value(), pair.right.value()
    if x.size != y.size:
        return False
    rows, columns = (x.shape[0], -1), (-1, x.shape[-1])
    for layouts in (
        (x.reshape(rows), y.reshape(rows)),
        (x.reshape(columns).T, y.reshape(columns).T),
    ):
        ours, theirs = (widened(each[:_CHANNELS_TRIED, :_ELEMENTS_TRIED]) for each in layouts)
        factors = _factors(ours, theirs)
        if relative_error(theirs, ours * factors) <= MARGIN * pair.expected:
            return bool(factors.std() > _LEAST_SPREAD * np.abs(factors).mean())
    return False


@np.errstate(all="ignore")
def _factors(x: Array, y: Array) -> Array:
    products, squares = (np.einsum("ij,ij->i", x, each, dtype=float) for each in (y, x))
    return np.asarray(np.nan_to_num(products / squares)[:, None])
