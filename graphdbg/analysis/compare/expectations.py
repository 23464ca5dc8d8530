"""The error that rounding explains at each pair, carried along both graphs."""

import math

from graphdbg.analysis.compare.pairing import Pair, Pairing
from graphdbg.analysis.compare.rounding import MARGIN, expected_error, own_rounding
from graphdbg.analysis.compare.tensors import Tensor, Tensors

_HARMLESS = 1e-3
"""Up to this error, the estimates for ops that have no counterpart build on each other freely."""
_MOST_LEVELLING = 2.0


def is_a_jump(pair: Pair) -> bool:
    """The error is relative to A, and the verdict should not depend on which run that is."""
    limit = MARGIN * pair.expected
    is_floats = pair.a.holds_floats and not (pair.a.is_quantized or pair.b.is_quantized)
    if is_floats and limit / _MOST_LEVELLING < pair.error <= limit:
        return pair.error * pair.a.rms > limit * pair.b.rms
    return pair.error > limit


def set_expected_errors(pairing: Pairing) -> set[Tensor]:
    """Works out each along both graphs, and takes the larger. Returns the ends of detours."""
    detours = _ends_of_detours(pairing)
    for _ in range(2):  # a side's estimate builds on what the other side has allowed
        for side in (pairing.a, pairing.b):
            _expect_along(side, pairing, detours)
    return detours


def _ends_of_detours(pairing: Pairing) -> set[Tensor]:
    """Those that come from the last pairs through more layers than their counterparts do."""
    pairs = pairing.pairs
    layers: dict[Tensor, float] = {}
    """On the longest way. A fused op may stand for any number."""
    for tensor in (*pairing.a.all, *pairing.b.all):
        before = max((layers[x] for x in tensor.inputs if x not in pairs), default=0)
        layers[tensor] = math.inf if tensor.may_hide_layers else before + tensor.is_a_layer
    ends = (end for x in pairs.values() for end in ((x.a, x.b), (x.b, x.a)))
    return {ours for ours, theirs in ends if layers[theirs] < layers[ours] < math.inf}


def _expect_along(side: Tensors, pairing: Pairing, detours: set[Tensor]) -> None:
    resolution = max(pairing.a.resolution, pairing.b.resolution)
    given: dict[Tensor, float] = {}
    """The error that each tensor's users can be expected to get."""
    steady: dict[Tensor, float] = {}
    """What that would be if no op since the last pairs had made an error grow."""
    for tensor in side.all:
        expected = expected_error(tensor, [given[x] for x in tensor.inputs], resolution)
        is_levels = tensor.record.dtype != tensor.layouts[0].dtype or tensor.is_quantized
        expected = math.hypot(expected, tensor.loss) if is_levels else expected
        if pair := pairing.pairs.get(tensor):
            if tensor in detours:  # layers that the other side lacks excuse nothing
                expected = min(expected, _HARMLESS)
            pair.expected = max(pair.expected, expected)
            # An error that is no rounding must not excuse the next one.
            before = max((given[x] for x in tensor.inputs), default=pair.expected)
            error = min(pair.expected, before) if is_a_jump(pair) else pair.error
            given[tensor] = steady[tensor] = math.hypot(error, max(pair.a.loss, pair.b.loss))
            continue
        # Each estimate is generous, so that a row of them would excuse anything. Between two
        # pairs, only the op that makes errors grow most is counted.
        calm = [steady[x] for x in tensor.inputs]
        grown = expected_error(tensor, calm, resolution)
        limit = max(_HARMLESS, grown, *(given[x] for x in tensor.inputs))
        given[tensor] = min(math.hypot(min(expected, limit), tensor.loss), 1.0)
        own = own_rounding(tensor, resolution)
        passed_on = min(math.hypot(max(calm, default=0.0), own, tensor.loss), given[tensor])
        steady[tensor] = passed_on if tensor.holds_floats else given[tensor]
