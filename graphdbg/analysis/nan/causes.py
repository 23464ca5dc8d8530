"""Says in words why an op made a non-finite value, from the op and the values that it saw.

To teach it an op, add a row to `_RULES`: the op's common name, and a function of the `Facts` at
the first bad element that gives a `Cause`, or None if that is not what happened.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphdbg.analysis.nan import elements
from graphdbg.analysis.nan.origin import Origin, bad_elements, value_of
from graphdbg.analysis.op_names import common_name, is_collective
from graphdbg.model.graph import Kind
from graphdbg.model.run import Missing, TensorRecord
from graphdbg.model.values import Array, index_of, is_numeric, largest_finite

_HALF = ("float16",)


class Cause(NamedTuple):
    text: str
    remedy: str
    singular: bool = False
    """The function has a pole or a branch point there."""


@dataclass
class Operand:
    name: str
    record: TensorRecord | None
    index: tuple[int, ...] | None
    """The element that went into the first bad one, where the op tells."""
    value: float


@dataclass
class Facts:
    origin: Origin
    count: int
    index: tuple[int, ...] | None
    """Of the first element that went bad here."""
    result: float
    operands: Sequence[Operand]

    def __getitem__(self, position: int) -> float:
        """An input's value at the bad element; NaN if it is not known."""
        return self.operands[position].value if position < len(self.operands) else math.nan

    def whole(self, position: int) -> Array | None:
        known = position < len(self.operands)
        return value_of(self.origin.run, self.operands[position].record) if known else None

    @property
    def dtype(self) -> str:
        return self.origin.record.dtype

    @property
    def largest(self) -> str:
        return f"{largest_finite(self.dtype):.5g}"


def facts_of(origin: Origin) -> Facts:
    run, record, node = origin.run, origin.record, origin.node
    counts, shape = run.non_finite[record.order], record.shape or ()
    value = value_of(run, record)
    mask = bad_elements(run, record) if origin.elements is None else origin.elements
    count, first = counts.total, counts.first
    result = math.nan if counts.nan else math.inf if counts.positive_inf else -math.inf
    if mask is not None and value is not None:
        # Where an intended infinity became NaN, the infinities that merely pass are not at fault.
        inputs_are_bad = any(
            each and each.order in run.non_finite for each in run.inputs_of(record)
        )
        mask = nans if inputs_are_bad and (nans := mask & np.isnan(value)).any() else mask
        count, first = int(np.count_nonzero(mask)), int(mask.argmax())
        result = float(value.flat[first].real)
    index = index_of(first, shape) if first >= 0 else None
    op = common_name(node.op_type)
    aligned = op in elements.ELEMENTWISE or op.startswith("apply")
    names = () if origin.is_input else [record.source[0]] if record.source else node.inputs
    operands = []
    for name, each in zip(names, run.inputs_of(record), strict=False):
        array = value_of(run, each)
        at = None
        if array is not None and is_numeric(array.dtype):
            at = _element_at(array.shape, index if aligned else None, shape)
        found = math.nan if array is None or at is None else float(array[at].real)
        operands.append(Operand(name, each, at, found))
    return Facts(origin, count, index, result, operands)


def _element_at(
    shape: tuple[int, ...], index: tuple[int, ...] | None, out_shape: tuple[int, ...]
) -> tuple[int, ...] | None:
    if math.prod(shape) == 1:
        return (0,) * len(shape)
    if index is None or len(shape) > len(index):
        return None
    axes = list(zip(shape, out_shape[-len(shape) :], index[-len(shape) :], strict=True))
    fits = all(size in (1, made) for size, made, _ in axes)
    return tuple(0 if size == 1 else k for size, _, k in axes) if fits else None


Rule = Callable[[Facts], Cause | None]

_KEEP_POSITIVE = "keep the input positive (a sigmoid, a clip), or use a loss that takes logits"
_ADD_EPSILON = "add a small epsilon to the divisor, or handle the case in which it is zero"
_ADD_JITTER = "add a small multiple of the identity matrix"
_FINITE_MASK = "mask with a large finite number, or select with `where` in place of arithmetic"


def _log(facts: Facts, shift: float = 0) -> Cause | None:
    if facts[0] + shift < 0:
        return Cause("log of a negative number", _KEEP_POSITIVE)
    if facts[0] + shift == 0:
        remedy = "add an epsilon or clip the input, or use log_softmax or a loss that takes logits"
        return Cause("log of zero", remedy, singular=True)
    return None


def _root(facts: Facts) -> Cause | None:
    if facts[0] < 0:
        remedy = "clip the input at zero: rounding can make a variance or a distance negative"
        return Cause("square root of a negative number", remedy)
    return (
        Cause("division by the square root of zero", _ADD_EPSILON, True) if facts[0] == 0 else None
    )


def _power(facts: Facts) -> Cause | None:
    if facts[0] < 0 and math.isfinite(facts[1]) and not facts[1].is_integer():
        return Cause(
            "a negative number to a fractional power", "clip the base at zero, or take its abs"
        )
    if facts[0] == 0 and facts[1] < 0:
        return Cause("zero to a negative power", "add a small epsilon to the base", True)
    return None


def _domain(low: float, high: float) -> Rule:
    def rule(facts: Facts) -> Cause | None:
        name = common_name(facts.origin.node.op_type)
        if facts[0] <= low or facts[0] >= high:
            where = "at the edge of" if facts[0] in (low, high) else "outside"
            text = f"{name} of a number {where} its domain [{low:g}, {high:g}]"
            return Cause(text, "clip the input to just inside the domain")
        return None

    return rule


def _division(top: int | None, bottom: int) -> Rule:
    def rule(facts: Facts) -> Cause | None:
        dividend = 1.0 if top is None else facts[top]
        if math.isinf(dividend) and math.isinf(facts[bottom]):
            return Cause("inf / inf", _FINITE_MASK)
        if facts[bottom] != 0:
            return None
        if _lost_epsilon(facts, facts.operands[bottom].record):
            return _epsilon_cause(facts)
        return Cause(
            "zero divided by zero (0/0)" if dividend == 0 else "division by zero",
            _ADD_EPSILON,
            True,
        )

    return rule


def _lost_epsilon(facts: Facts, divisor: TensorRecord | None) -> bool:
    """Whether the divisor is a sum with a scalar that is too small for the dtype."""
    run = facts.origin.run
    if divisor is None or facts.dtype not in _HALF:
        return False
    if common_name(run.graph.nodes[divisor.node_name].op_type) != "add":
        return False
    terms = [value_of(run, each) for each in run.inputs_of(divisor)]
    return any(term is not None and term.ndim == 0 and np.float16(term) == 0 for term in terms)


def _epsilon_cause(facts: Facts) -> Cause:
    return Cause(
        f"the epsilon is lost in {facts.dtype}, where it rounds to zero, so the divisor is zero",
        "raise epsilon to 1e-4 or more, or keep the weights and the optimizer's state in float32",
    )


def _update(facts: Facts) -> Cause | None:
    op = common_name(facts.origin.node.op_type)
    place = _EPSILON_PLACES.get(op)
    epsilon = facts.origin.node.attrs.get("eps", math.nan) if place is None else facts[place]
    if facts.dtype in _HALF and np.float16(epsilon) == 0:
        return _epsilon_cause(facts)
    if epsilon == 0:
        return Cause("the optimizer's epsilon is zero, so it divides by zero", "raise epsilon")
    if math.isinf(facts.result):
        remedy = "clip the gradients, or lower the learning rate"
        return Cause(f"the update overflows {facts.dtype}, which ends at {facts.largest}", remedy)
    return None


_EPSILON_PLACES = {"applyadam": 8, "applyrmsprop": 6, "applyadadelta": 5, "applyadamax": 7}


def _product(facts: Facts) -> Cause | None:
    if 0 in (facts[0], facts[1]) and math.isinf(facts[0] + facts[1]):
        return Cause("zero times infinity (0 * inf)", _FINITE_MASK)
    return None


def _difference(facts: Facts) -> Cause | None:
    inputs = [facts.whole(position) for position in range(len(facts.operands))]
    if math.isnan(facts.result) and any(
        each is not None and np.isinf(each).any() for each in inputs
    ):
        return Cause("infinity minus infinity (inf - inf)", _FINITE_MASK)
    return None


def _mean(facts: Facts) -> Cause | None:
    values = facts.whole(0)
    if values is not None and not values.size:
        return Cause(
            "mean of no elements (0/0)", "skip empty batches, or divide a sum by max(count, 1)"
        )
    return _difference(facts)


def _variance(facts: Facts) -> Cause | None:
    values, shape = facts.whole(0), facts.origin.record.shape or ()
    if values is not None and values.size <= math.prod(shape):
        return Cause("variance of a single element (0/0)", "use more elements, or no correction")
    return None


def _matrix_product(facts: Facts) -> Cause | None:
    cause = _difference(facts)
    return cause and Cause("0 * inf or inf - inf inside a matrix product", _FINITE_MASK)


def _softmax(facts: Facts) -> Cause | None:
    logits = facts.whole(0)
    if logits is None or not logits.ndim:
        return None
    if np.isneginf(logits).all(elements.softmax_axis(facts.origin.node.attrs)).any():
        return Cause(
            "softmax of a fully masked row, in which every logit is -inf",
            "leave one position of each row unmasked, or mask with a large finite number",
        )
    return _difference(facts) or _product_with_mask(logits)


def _product_with_mask(logits: Array) -> Cause | None:
    return Cause("zero times infinity (0 * inf)", _FINITE_MASK) if np.isinf(logits).any() else None


def _saying(text: str, remedy: str) -> Rule:
    """For an op that has one way to go wrong."""
    return lambda facts: Cause(text, remedy)


def _extreme(facts: Facts) -> Cause | None:
    values = facts.whole(0)
    is_empty = values is not None and not values.size
    return Cause("maximum or minimum of no elements", "skip empty batches") if is_empty else None


def _cast(facts: Facts) -> Cause | None:
    source = facts.operands[-1 if facts.origin.node.writes else 0].record
    if source is None or source.dtype == facts.dtype:
        return None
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
    **dict.fromkeys(["log", "log2", "log10"], _log),
    "log1p": lambda facts: _log(facts, 1),
    **dict.fromkeys(["sqrt", "rsqrt"], _root),
    "pow": _arithmetic(_power),
    **dict.fromkeys(["acos", "asin", "atanh", "erfinv"], _domain(-1, 1)),
    "acosh": _domain(1, math.inf),
    **dict.fromkeys(["logit", "ndtri"], _domain(0, 1)),
    **dict.fromkeys(["div", "floordiv", "mod", "xdivy"], _arithmetic(_division(0, 1))),
    "addcdiv": _arithmetic(_division(1, 2)),
    "reciprocal": _arithmetic(_division(None, 0)),
    "sqrtgrad": _arithmetic(_division(1, 0)),
    "mul": _arithmetic(_product),
    **dict.fromkeys(
        ["add", "addn", "sub", "rsub", "sum", "assignadd", "assignsub"], _arithmetic(_difference)
    ),
    "mean": _arithmetic(_mean),
    **dict.fromkeys(["var", "std"], _arithmetic(_variance)),
    **dict.fromkeys(["matmul", "addmm", "gemm", "linear", "einsum"], _arithmetic(_matrix_product)),
    **dict.fromkeys(["softmax", "logsoftmax", "softmaxcrossentropywithlogits"], _softmax),
    **dict.fromkeys(["cast", "assign"], _cast),
    **dict.fromkeys(["exp", "expm1", "exp2", "sinh", "cosh"], _exponential),
    **dict.fromkeys(
        [
            "square",
            "squareddifference",
            "prod",
            "cumsum",
            "cumprod",
            "l2loss",
            "addcmul",
            "conv",
            "conv2d",
            "convolution",
        ],
        _overflow,
    ),
    **dict.fromkeys(["max", "min"], _extreme),
    "cholesky": _saying("the matrix is not positive definite", _ADD_JITTER),
    **dict.fromkeys(
        ["logmatrixdeterminant", "linalgslogdet"], _saying("the matrix is singular", _ADD_JITTER)
    ),
    **dict.fromkeys(["adam", "adamw"], _update),
}


def cause_of(facts: Facts) -> Cause:
    origin = facts.origin
    word = "NaN" if math.isnan(facts.result) else "an infinity"
    if origin.is_unexplained:
        return Cause(
            f"the real run held {word} here, but the replay did not show the fault",
            "a rewrite, a race or new random numbers may differ; capture it with `run -f`",
        )
    if origin.is_input:
        sample = f" in sample {facts.index[0]}" if facts.index else ""
        return Cause(
            f"the fed value holds {word}{sample}", "check the data, and how it is loaded and scaled"
        )
    if origin.node.kind is Kind.CONSTANT:
        return Cause(
            f"the constant holds {word}", "use a finite value, or keep it out of the results"
        )
    if origin.node.kind is Kind.VARIABLE:
        return Cause(
            f"the variable already held {word} when run #{origin.run.number} began",
            "check any checkpoint; if an earlier run wrote it, `guard` would stop at that run",
        )
    if is_collective(origin.node.op_type):
        remedy = "`graphdbg why ROOT`, on the root of all ranks, names the one where it was born"
        return Cause(f"{word} was received from another process", remedy)
    op = common_name(origin.node.op_type)
    rule = _update if op.startswith(("apply", "sparseapply")) else _RULES.get(op)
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
    if all(each and each.missing for each in records) or node.op_type.startswith("Restore"):
        sample = f" in sample {facts.index[0]}" if facts.index else ""
        text = f"{node.op_type} brought {word} into the graph{sample}"
        return Cause(text, "check the data, and how it is loaded and scaled")
    if any(each and each.order in facts.origin.run.non_finite for each in records):
        return Cause(f"{node.op_type} turned an infinite input into {word}", _FINITE_MASK)
    text = f"{node.op_type} made {word} from finite inputs"
    return Cause(text, "compare the inputs' ranges with what the op allows", bool(node.forward))
