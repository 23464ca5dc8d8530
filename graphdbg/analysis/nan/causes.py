"""Says in words why an op made a non-finite value, from the op and the values that it saw.

`_RULES` has a function for each op of `model.ops` that has something to say. It takes the `Facts`
and gives a `Cause`, or None if that is not what happened.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from graphdbg.analysis.nan.elements import value_of
from graphdbg.analysis.nan.facts import Facts
from graphdbg.model.graph import Kind
from graphdbg.model.run import Missing, TensorRecord

_HALF = ("float16",)


class Cause(NamedTuple):
    text: str
    remedy: str
    singular: bool = False
    """The function has a pole or a branch point there."""


Rule = Callable[[Facts], Cause | None]

_KEEP_POSITIVE = "keep the input positive (a sigmoid, a clip), or use a loss that takes logits"
_ADD_EPSILON = "add a small epsilon to the divisor, or handle the case in which it is zero"
_ADD_JITTER = "add a small multiple of the identity matrix"
_COMPARE_RANGES = "compare the inputs' ranges with what the op allows"
_CHECK_DATA = "check the data, and how it is loaded and scaled"
_FINITE_MASK = "mask with a large finite number, or select with `where` in place of arithmetic"


def _log(facts: Facts, shift: float = 0) -> Cause | None:
    if facts["x"] + shift < 0:
        return Cause("log of a negative number", _KEEP_POSITIVE)
    if facts["x"] + shift == 0:
        remedy = "add an epsilon or clip the input, or use log_softmax or a loss that takes logits"
        return Cause("log of zero", remedy, singular=True)
    return None


def _root(facts: Facts) -> Cause | None:
    if facts["x"] < 0:
        remedy = "clip the input at zero: rounding can make a variance or a distance negative"
        return Cause("square root of a negative number", remedy)
    return (
        Cause("division by the square root of zero", _ADD_EPSILON, True)
        if facts["x"] == 0
        else None
    )


def _power(facts: Facts) -> Cause | None:
    if facts["x"] < 0 and math.isfinite(facts["y"]) and not facts["y"].is_integer():
        return Cause(
            "a negative number to a fractional power", "clip the base at zero, or take its abs"
        )
    if facts["x"] == 0 and facts["y"] < 0:
        return Cause("zero to a negative power", "add a small epsilon to the base", True)
    return None


def _domain(low: float, high: float) -> Rule:
    def rule(facts: Facts) -> Cause | None:
        name = facts.operation.meaning.op.name
        if facts["x"] <= low or facts["x"] >= high:
            where = "at the edge of" if facts["x"] in (low, high) else "outside"
            text = f"{name} of a number {where} its domain [{low:g}, {high:g}]"
            return Cause(text, "clip the input to just inside the domain")
        return None

    return rule


def _division(facts: Facts, top: str | None = "x", bottom: str = "y") -> Cause | None:
    dividend, divisor = 1.0 if top is None else facts[top], facts.operand(bottom)
    if math.isinf(dividend) and math.isinf(facts[bottom]):
        return Cause("inf / inf", _FINITE_MASK)
    if divisor is None or divisor.value != 0:
        return None
    if _lost_epsilon(facts, divisor.record):
        return _epsilon_cause(facts)
    text = "zero divided by zero (0/0)" if dividend == 0 else "division by zero"
    return Cause(text, _ADD_EPSILON, singular=True)


def _lost_epsilon(facts: Facts, divisor: TensorRecord | None) -> bool:
    """Whether the divisor is a sum with a scalar that is too small for the dtype."""
    run = facts.origin.run
    if divisor is None or facts.dtype not in _HALF:
        return False
    if run.graph.meaning(divisor.node_name).op.name != "add":
        return False
    terms = [value_of(run, each) for each in run.inputs_of(divisor)]
    return any(term is not None and term.ndim == 0 and np.float16(term) == 0 for term in terms)


def _epsilon_cause(facts: Facts) -> Cause:
    return Cause(
        f"the epsilon is lost in {facts.dtype}, where it rounds to zero, so the divisor is zero",
        "raise epsilon to 1e-4 or more, or keep the weights and the optimizer's state in float32",
    )


def _update(facts: Facts) -> Cause | None:
    epsilon = facts.operation.setting("epsilon")
    epsilon = epsilon if isinstance(epsilon, int | float) else math.nan
    if facts.dtype in _HALF and np.float16(epsilon) == 0:
        return _epsilon_cause(facts)
    if epsilon == 0:
        return Cause("the optimizer's epsilon is zero, so it divides by zero", "raise epsilon")
    if math.isinf(facts.result):
        remedy = "clip the gradients, or lower the learning rate"
        return Cause(f"the update overflows {facts.dtype}, which ends at {facts.largest}", remedy)
    return None


def _product(facts: Facts) -> Cause | None:
    if 0 in (facts["x"], facts["y"]) and math.isinf(facts["x"] + facts["y"]):
        return Cause("zero times infinity (0 * inf)", _FINITE_MASK)
    return None


def _infinities_met(facts: Facts) -> bool:
    """Whether the NaN is made of infinities: there are some, and no NaN went in."""
    given = facts.faults_given
    if any(math.isinf(each.value) for each in facts.operands):
        return math.isnan(facts.result)
    return math.isnan(facts.result) and bool(given) and not any(each.nan for each in given)


def _difference(facts: Facts) -> Cause | None:
    if _infinities_met(facts):
        return Cause("infinity minus infinity (inf - inf)", _FINITE_MASK)
    return None


def _mean(facts: Facts) -> Cause | None:
    values = facts.whole("x")
    if values is not None and not values.size:
        return Cause(
            "mean of no elements (0/0)", "skip empty batches, or divide a sum by max(count, 1)"
        )
    return _difference(facts)


def _variance(facts: Facts) -> Cause | None:
    values, shape = facts.whole("x"), facts.origin.record.shape or ()
    if values is not None and values.size <= math.prod(shape):
        return Cause("variance of a single element (0/0)", "use more elements, or no correction")
    return None


def _matrix_product(facts: Facts) -> Cause | None:
    cause = _difference(facts)
    return cause and Cause("0 * inf or inf - inf inside a matrix product", _FINITE_MASK)


def _softmax(facts: Facts) -> Cause | None:
    logits, axes = facts.whole("x"), facts.operation.setting("axes", -1)
    if logits is None or not logits.ndim:
        return None
    if np.isneginf(logits).all(tuple(np.ravel(axes) % logits.ndim)).any():
        return Cause(
            "softmax of a fully masked row, in which every logit is -inf",
            "leave one position of each row unmasked, or mask with a large finite number",
        )
    if np.isinf(logits).any() and not np.isnan(logits).any():
        return _difference(facts) or Cause("zero times infinity (0 * inf)", _FINITE_MASK)
    return None


def _saying(text: str, remedy: str) -> Rule:
    """For an op that has one way to go wrong."""
    return lambda facts: Cause(text, remedy)


def _extreme(facts: Facts) -> Cause | None:
    values = facts.whole("x")
    is_empty = values is not None and not values.size
    return Cause("maximum or minimum of no elements", "skip empty batches") if is_empty else None


def _cast(facts: Facts) -> Cause | None:
    operand = facts.operand("x")
    source = operand.record if operand else None
    if source is None or source.dtype == facts.dtype or facts.faults_given:
        return None
    if source.dtype == "string":
        return Cause(f"the text reads as {facts.result}", _CHECK_DATA)
    return Cause(
        f"the cast from {source.dtype} overflows {facts.dtype}, which ends at {facts.largest}",
        f"scale or clip the values first, or keep this part in {source.dtype}",
    )


def _exponential(facts: Facts) -> Cause | None:
    remedy = "subtract the maximum first, clip the input, or use softplus or logsumexp"
    return _overflow(facts, remedy)


def _overflow(facts: Facts, remedy: str = "") -> Cause | None:
    if not math.isinf(facts.result):
        return None
    remedy = (
        remedy
        or "scale the inputs down, clip gradients, lower the learning rate, or widen the dtype"
    )
    return Cause(f"overflow of {facts.dtype}, which ends at {facts.largest}", remedy)


def _arithmetic(rule: Rule) -> Rule:
    """For an op that can also simply overflow."""
    return lambda facts: rule(facts) or _overflow(facts)


_RULES: dict[str, Rule] = {
    "log": _log,
    "log1p": lambda facts: _log(facts, 1),
    **dict.fromkeys(["sqrt", "rsqrt"], _root),
    "pow": _arithmetic(_power),
    **dict.fromkeys(["acos", "asin", "atanh", "erfinv"], _domain(-1, 1)),
    "acosh": _domain(1, math.inf),
    **dict.fromkeys(["logit", "ndtri"], _domain(0, 1)),
    **dict.fromkeys(["div", "floor_div", "mod", "add_quotient"], _arithmetic(_division)),
    "reciprocal": _arithmetic(lambda facts: _division(facts, None, "x")),
    "mul": _arithmetic(_product),
    **dict.fromkeys(["add", "sub", "sum"], _arithmetic(_difference)),
    "mean": _arithmetic(_mean),
    "variance": _arithmetic(_variance),
    **dict.fromkeys(["matmul", "contraction"], _arithmetic(_matrix_product)),
    **dict.fromkeys(["softmax", "softmax_loss"], _softmax),
    **dict.fromkeys(["cast", "assign"], _cast),
    "exp": _exponential,
    **dict.fromkeys(["square", "squared_difference", "add_product", "prod", "norm"], _overflow),
    **dict.fromkeys(["accumulate", "convolution"], _overflow),
    "extreme": _extreme,
    "cholesky": _saying("the matrix is not positive definite", _ADD_JITTER),
    "log_determinant": _saying("the matrix is singular", _ADD_JITTER),
    **dict.fromkeys(["update", "sparse_update"], _update),
}


def cause_of(facts: Facts) -> Cause:
    origin = facts.origin
    word = "NaN" if math.isnan(facts.result) else "an infinity"
    if origin.is_unexplained:
        return Cause(
            f"the real run held {word} here, but the replay did not show the fault",
            "a rewrite, a race or random numbers may differ; capture the run itself, with `record`",
        )
    if origin.is_input:
        sample = f" in sample {facts.index[0]}" if facts.index else ""
        return Cause(f"the fed value holds {word}{sample}", _CHECK_DATA)
    if origin.node.kind is Kind.CONSTANT:
        return Cause(
            f"the constant holds {word}", "use a finite value, or keep it out of the results"
        )
    if origin.node.kind is Kind.VARIABLE:
        return Cause(
            f"the variable already held {word} when run #{origin.run.number} began",
            "check any checkpoint; if an earlier run wrote it, `guard` would stop at that run",
        )
    if origin.is_received:
        remedy = "`graphdbg why ROOT`, on the root of all ranks, names the one where it was born"
        return Cause(f"{word} was received from another process", remedy)
    rule = None if origin.record.source else _RULES.get(facts.operation.meaning.op.name)
    with np.errstate(all="ignore"):
        cause = (rule and rule(facts)) or _unlisted(facts, word)
    if origin.node.forward and cause.singular:
        return Cause(
            f"the gradient of {origin.node.forward.op_type} is singular here ({cause.text})",
            "keep its input away from that point, with an epsilon or a `where` on the input itself",
        )
    return cause


def _unlisted(facts: Facts, word: str) -> Cause:
    node = facts.origin.node
    records = [operand.record for operand in facts.operands]
    if any(each is None or each.missing not in (None, Missing.HANDLE) for each in records):
        text = f"{node.op_type} is the first op seen to hold {word}, but an input was not kept"
        return Cause(text, "capture the run with no filter, to see them")
    is_load = facts.operation.meaning.op.name == "load"
    if is_load or all(each and each.missing for each in records):
        sample = f" in sample {facts.index[0]}" if facts.index else ""
        text = f"{node.op_type} brought {word} into the graph{sample}"
        return Cause(text, _CHECK_DATA)
    if any(each.nan for each in facts.faults_given):
        text = f"{node.op_type} made {word} in elements that its input's NaN does not reach"
        return Cause(text, _COMPARE_RANGES)
    if facts.faults_given:
        return Cause(f"{node.op_type} turned an infinite input into {word}", _FINITE_MASK)
    text = f"{node.op_type} made {word} from finite inputs"
    return Cause(text, _COMPARE_RANGES, bool(node.forward))
