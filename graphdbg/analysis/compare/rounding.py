"""How much error an op can be expected to give out, and so how much each pair may have.

These are estimates for errors that behave like noise, and not bounds. docs/diff.md has the rule.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from graphdbg.analysis.compare.pairing import Pair, Pairing
from graphdbg.analysis.compare.tensors import Tensor, Tensors, is_tf32

MARGIN = 3.0
"""An error is a jump if it is so many times the one expected."""
_LEAST_RESOLUTION = 1e-6
"""Kernels for functions such as erf are a few units in the last place apart."""
_TF32_RESOLUTION = 2.0**-10
_HARMLESS = 1e-3
"""Below this error, the estimates of a row of unpaired ops may compound without a limit."""
_LARGEST_SIZE_RATIO = 2.0


class _Input(NamedTuple):
    error: float
    rms: float
    size: int


_Rule = Callable[[Sequence[_Input], float, int], float]
"""Takes the inputs, and the rms and the count of the output."""


def _absolute(inputs: Sequence[_Input], rms: float, count: int) -> float:
    """For sums, whose absolute errors stay even where the terms cancel."""
    return math.hypot(*(each.error * each.rms for each in inputs)) / rms


def _relative(inputs: Sequence[_Input], rms: float, count: int) -> float:
    return 2 * sum(each.error for each in inputs)


def _picking(inputs: Sequence[_Input], rms: float, count: int) -> float:
    """For ops that pick elements, which may be small beside the input's error."""
    return max(*(each.error for each in inputs), _absolute(inputs, rms, count))


def _placing(inputs: Sequence[_Input], rms: float, count: int) -> float:
    """For ops that put parts together, each of which counts by its share of the elements."""
    parts = [x._replace(rms=x.rms * math.sqrt(min(x.size / count, 1))) for x in inputs]
    return _picking(parts, rms, count)


def _either(inputs: Sequence[_Input], rms: float, count: int) -> float:
    return max(_relative(inputs, rms, count), _absolute(inputs, rms, count))


def _exponential(inputs: Sequence[_Input], rms: float, count: int) -> float:
    """An absolute error in the exponent is a relative one in the result."""
    return sum(each.error * max(each.rms, 1) for each in inputs)


def _sum(inputs: Sequence[_Input], rms: float, count: int) -> float:
    return max(
        each.error * max(each.rms * math.sqrt(each.size / count) / rms, 1) for each in inputs
    )


def _product(inputs: Sequence[_Input], rms: float, count: int) -> float:
    """For matrix products. The two largest inputs are taken to be the factors."""
    *others, a, b = sorted([*inputs] * (2 if len(inputs) < 2 else 1), key=lambda x: x.size)
    terms = math.sqrt(a.size * b.size / count)
    cancelling = max(a.rms * b.rms * math.sqrt(terms) / rms, 1)
    return math.hypot(a.error, b.error) * cancelling + _absolute(others, rms, count)


def _attention(inputs: Sequence[_Input], rms: float, count: int) -> float:
    """Takes the worse of the softmax's error and that of the weighted sum after it."""
    *_, second, first = sorted([1.0, 1.0, *(each.rms for each in inputs)])
    scores = sum(each.error for each in inputs) * max(first * second, 1)
    return max(scores, _absolute(inputs, rms, count))


def _decision(inputs: Sequence[_Input], rms: float, count: int) -> float:
    """Some close cases go the other way, and each of those is wholly wrong."""
    return math.sqrt(10 * sum(each.error for each in inputs))


_RULES: dict[str, _Rule] = {
    **dict.fromkeys(["add", "sub", "concat", "stack", "identity", "reshape"], _absolute),
    **dict.fromkeys(["overwrite", "rearrange"], _placing),
    **dict.fromkeys(["index", "select", "clamp", "neg"], _picking),
    **dict.fromkeys(["abs", "cast", "assign", "transpose", "route", "extreme"], _picking),
    **dict.fromkeys(["mul", "div", "pow", "square", "sqrt", "rsqrt", "reciprocal"], _relative),
    "layer_norm": _relative,
    **dict.fromkeys(["exp", "softmax", "softmax_loss"], _exponential),
    **dict.fromkeys(["sum", "accumulate"], _sum),
    **dict.fromkeys(["matmul", "contraction", "convolution"], _product),
    "attention": _attention,
    **dict.fromkeys(["argmax", "sort", "choose", "compare"], _decision),
}


def _own_rounding(tensor: Tensor, resolution: float) -> float:
    """What an op adds to exact inputs. `resolution` is that of the coarser run."""
    least = _TF32_RESOLUTION if is_tf32(tensor.node) else _LEAST_RESOLUTION
    own = max(resolution, least) / 2 if tensor.holds_floats else 0.0
    return math.hypot(own, tensor.packing_error)


def _expected_error(tensor: Tensor, errors: Sequence[float], resolution: float) -> float:
    """`errors` are those of its inputs."""
    own = _own_rounding(tensor, resolution)
    pairs = list(zip(tensor.inputs, errors, strict=True))
    if tensor.packing_error:  # which already stands for all the parts of the packed weight
        pairs = [(each, error) for each, error in pairs if not each.is_static]
    rule = _RULES.get(tensor.op, _either)
    if "normalizes" in tensor.settings or tensor.packing_error:  # it has a scale of its own
        rule = _relative
    # An index that is wrong gives a value that is wrong, whatever the size of the index.
    exact = sum(error for each, error in pairs if not each.holds_floats)
    floats = [(each, math.hypot(error, own)) for each, error in pairs if each.holds_floats]
    inputs = [_Input(error, each.rms, each.count) for each, error in floats]
    if not inputs:
        return own + exact
    if any(each.is_quantized for each, _ in floats):  # whose levels have no scale
        rule = _relative
    elif not tensor.holds_floats:
        rule = _decision
    if tensor.node.forward and rule in (_either, _picking, _placing):
        exact += math.sqrt(max(each.error for each in inputs))  # it may cross a kink
    is_zero = not tensor.rms and rule is not _decision
    found = _relative(inputs, 1, 1) if is_zero else rule(inputs, tensor.rms, tensor.count)
    return own + exact + found


def is_a_jump(pair: Pair) -> bool:
    """The error is relative to A, and the verdict should not depend on which run that is."""
    limit = MARGIN * pair.expected
    is_floats = pair.a.holds_floats and not (pair.a.is_quantized or pair.b.is_quantized)
    if is_floats and limit / _LARGEST_SIZE_RATIO < pair.error <= limit:
        return pair.error * pair.a.rms > limit * pair.b.rms
    return pair.error > limit


def set_expected_errors(pairing: Pairing) -> set[Tensor]:
    """Sets each pair's `expected` to the larger of two sides' estimates. Gives the detours."""
    detours = _ends_of_detours(pairing)
    for _ in range(2):  # a side's estimate builds on what the other side has allowed
        for side in (pairing.a, pairing.b):
            _expect_along(side, pairing, detours)
    return detours


def _ends_of_detours(pairing: Pairing) -> set[Tensor]:
    """The paired tensors that one side reaches through more layers than the other side does."""
    pairs = pairing.pairs
    layers: dict[Tensor, float] = {}
    """The most layers between each tensor and the pairs before it. A fused op may hide many."""
    for tensor in (*pairing.a.all, *pairing.b.all):
        before = max((layers[x] for x in tensor.inputs if x not in pairs), default=0)
        layers[tensor] = math.inf if tensor.may_hide_layers else before + int(tensor.is_a_layer)
    ends = (end for x in pairs.values() for end in ((x.a, x.b), (x.b, x.a)))
    return {ours for ours, theirs in ends if layers[theirs] < layers[ours] < math.inf}


def _expect_along(side: Tensors, pairing: Pairing, detours: set[Tensor]) -> None:
    resolution = max(pairing.a.resolution, pairing.b.resolution)
    given: dict[Tensor, float] = {}
    """The error that each tensor's users can be expected to get."""
    steady: dict[Tensor, float] = {}
    """What that would be if no op since the last pairs had made an error grow."""
    for tensor in side.all:
        expected = _expected_error(tensor, [given[x] for x in tensor.inputs], resolution)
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
        grown = _expected_error(tensor, calm, resolution)
        limit = max(_HARMLESS, grown, *(given[x] for x in tensor.inputs))
        given[tensor] = min(math.hypot(min(expected, limit), tensor.loss), 1.0)
        own = _own_rounding(tensor, resolution)
        passed_on = min(math.hypot(max(calm, default=0.0), own, tensor.loss), given[tensor])
        steady[tensor] = passed_on if tensor.holds_floats else given[tensor]
