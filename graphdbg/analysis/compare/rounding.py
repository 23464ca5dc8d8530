"""How much error an op can be expected to give out, from the errors that it takes in.

These are estimates for errors that behave like noise, and not bounds. docs/diff.md has the rule.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from graphdbg.analysis.compare.tensors import Tensor

MARGIN = 3.0
"""An error is a jump if it is so many times the one expected."""
_LEAST_RESOLUTION = 1e-6
"""Kernels for functions such as erf are a few units in the last place apart."""


class _Input(NamedTuple):
    error: float
    rms: float
    size: int


_Rule = Callable[[Sequence[_Input], float, int], float]
"""Takes the inputs, and the rms and the count of the output."""


def _absolute(inputs: Sequence[_Input], rms: float, count: int) -> float:
    """Terms that cancel leave their errors behind."""
    return math.hypot(*(each.error * each.rms for each in inputs)) / rms


def _relative(inputs: Sequence[_Input], rms: float, count: int) -> float:
    return 2 * sum(each.error for each in inputs)


def _picking(inputs: Sequence[_Input], rms: float, count: int) -> float:
    """The elements that come out may be the small ones."""
    return max(*(each.error for each in inputs), _absolute(inputs, rms, count))


def _placing(inputs: Sequence[_Input], rms: float, count: int) -> float:
    """A part counts by its share of the elements."""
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
    """Of matrices. The two largest inputs are the factors."""
    *others, a, b = sorted([*inputs] * (2 if len(inputs) < 2 else 1), key=lambda x: x.size)
    terms = math.sqrt(a.size * b.size / count)
    cancelling = max(a.rms * b.rms * math.sqrt(terms) / rms, 1)
    return math.hypot(a.error, b.error) * cancelling + _absolute(others, rms, count)


def _attention(inputs: Sequence[_Input], rms: float, count: int) -> float:
    """The scores are exponents, and the values cancel."""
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


def own_rounding(tensor: Tensor, resolution: float) -> float:
    """What an op adds to exact inputs. `resolution` is that of the coarser run."""
    own = max(resolution, _LEAST_RESOLUTION) / 2 if tensor.holds_floats else 0.0
    return math.hypot(own, tensor.packing_error)


def expected_error(tensor: Tensor, errors: Sequence[float], resolution: float) -> float:
    """`errors` are those of its inputs."""
    own = own_rounding(tensor, resolution)
    pairs = list(zip(tensor.inputs, errors, strict=True))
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
