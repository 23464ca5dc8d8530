"""What ops mean, in graphdbg's own terms.

Each adapter translates its framework's ops into these, and the analysis reads nothing else.
tests/backends/test_conformance.py proves each claim on the kernels that are translated to it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, Flag, auto
from functools import cached_property
from typing import Any

from graphdbg.model.values import Array

Shape = tuple[int, ...]


class Flow(Enum):
    """Which elements of an operand can reach which elements of the result, and by what settings."""

    ANY = auto()
    """Any element may reach any other."""
    ELEMENTWISE = auto()
    """Operands broadcast as in NumPy. `aligned` may give the axis at which an operand begins."""
    SELECT = auto()
    """Elementwise, from `then` where `condition` holds and from `otherwise` elsewhere."""
    REDUCE = auto()
    """`axes` are folded away; None stands for all."""
    ALONG = auto()
    """The elements of `x` mix along `axes`. Other operands are elementwise."""
    MATRIX_PRODUCT = auto()
    """Rows of `a` and columns of `b`, after `transpose_a` and `transpose_b`."""
    RESHAPE = auto()
    TRANSPOSE = auto()
    """By `permutation`; None reverses the axes."""
    CONCAT = auto()
    """Along `axis`."""
    STACK = auto()
    """Along a new `axis`."""
    INDEX = auto()
    """`index` is a NumPy index that picks the same elements."""
    OVERWRITE = auto()
    """`x`, with `new` put in at the NumPy index `index`."""


MOVES = (Flow.RESHAPE, Flow.TRANSPOSE, Flow.CONCAT, Flow.STACK, Flow.INDEX, Flow.OVERWRITE)
"""The flows in which each element of the result is one element of an operand."""


class Trait(Flag):
    """Classes of ops. Code that treats several ops alike asks for a trait, not for their names."""

    NONE = 0
    VIEW = auto()
    """It shows each element of its operand once, perhaps in another place."""
    CONVERTS = auto()
    """It copies its operand, perhaps into another dtype."""
    COPIES = VIEW | CONVERTS
    MASKS = auto()
    """It can leave some elements out, or put others in their place."""
    HANDLES_FAULTS = auto()
    """It tests for a NaN or an infinity, or replaces one."""
    ORDERS = auto()
    """It goes by the order of values, in which a NaN has a place that a program may rely on."""
    ADDS = auto()
    """Its result is a sum of terms, which may cancel."""
    MULTIPLIES = auto()
    """Its result is zero wherever a factor is."""
    FOLDS = auto()
    """It makes one number of many, in which the largest of them counts most."""
    KEEPS_ZERO = auto()
    """A zero in `x` gives zero."""
    KEEPS_ONE = auto()
    """A result of 1 or -1 is usually an operand of that size, passed on."""
    KEEPS_SIGN = auto()
    """A negative result is usually due to a negative operand."""
    TAKES_AN_EPSILON = auto()
    """With a small constant, it is a usual way to keep a value off zero."""
    RESCALES = auto()
    """The size of its result does not depend on the size of `x`."""
    ACTIVATES = auto()
    """It may be a layer's activation function."""
    TAMES = auto()
    """It gives a sound, finite result for -inf, so that programs rely on that."""
    LOGARITHM = auto()
    UPDATES = auto()
    """It is an optimizer's step."""


@dataclass(frozen=True)
class Op:
    name: str
    operands: str
    """Their names, in order. One that ends in `*` may be given many times."""
    flow: Flow = Flow.ANY
    shows: str = ""
    """The operands in which any NaN or infinity leaves the first result non-finite too, provided
    that the result holds floats and is not empty."""
    makes_faults: bool = True
    """Whether finite operands can give a non-finite result of their own dtype."""
    all_outputs: bool = False
    """The flow holds for every output, and not only for the first."""
    absorbs: bool = False
    """An infinity that comes out is a spoilt number, even if it went in as a mask."""
    takes_weights: bool = False
    """A variable that goes in is a weight, and never a mask."""
    decides: bool = False
    """A NaN that goes in can come out as an integer, a truth value or a draw that looks right."""
    divisor: str | None = None
    """The operand that it divides by."""
    traits: Trait = Trait.NONE

    def has(self, traits: Trait) -> bool:
        """Whether it has any of them."""
        return bool(self.traits & traits)


def _elementwise(name: str, operands: str = "x", **claims: Any) -> Op:
    return Op(name, operands, Flow.ELEMENTWISE, **claims)


def _copying(name: str, operands: str, flow: Flow, **claims: Any) -> Op:
    return Op(name, operands, flow, makes_faults=False, **claims)


_ZERO_AND_ONE = Trait.KEEPS_ZERO | Trait.KEEPS_ONE
_ONE_AND_SIGN = Trait.KEEPS_ONE | Trait.KEEPS_SIGN
_OFFSET = _ONE_AND_SIGN | Trait.TAKES_AN_EPSILON
_TOTAL = Trait.ADDS | Trait.FOLDS | Trait.KEEPS_SIGN
_EXTREME = Trait.FOLDS | Trait.TAMES | _ONE_AND_SIGN

_TABLE = (
    # Its settings may still tell how it rounds. `normalizes` marks a batch norm or its like. A
    # product with a packed weight has that weight's relative error as `packing_error`, and as
    # `levels` the number of steps to which it quantizes its input. A recurrent layer has the
    # axis of its output along which it steps as `time_axis`.
    # For `check`, any op may say that it `stops_gradient`, or `draws` random numbers ("mask" for
    # zeros and ones, "dropout" if it also applies them). A loss may say that it `takes` "logits"
    # or "log-probabilities" as its input `scores_at`, or that it `compares_elements`.
    Op("unknown", ""),
    # Functions of single elements. The setting `saturates` gives the limits that one tends to.
    _elementwise("elementwise", "x*", traits=Trait.ACTIVATES),
    _elementwise("bounded", "x*", makes_faults=False, traits=Trait.ACTIVATES),
    _elementwise("clamp", "x*", makes_faults=False, traits=Trait.ACTIVATES | _OFFSET),
    _elementwise("neg", shows="x", makes_faults=False, traits=_ZERO_AND_ONE),
    _elementwise("abs", shows="x", traits=_ZERO_AND_ONE),  # of a complex number it can overflow
    _elementwise("cast", decides=True, traits=Trait.CONVERTS | _ONE_AND_SIGN),
    Op("requantize", "x", decides=True),  # from floats to levels, or back
    _elementwise("exp", traits=Trait.TAMES),
    _elementwise("log", shows="x", traits=Trait.LOGARITHM),
    _elementwise("log1p", shows="x", traits=Trait.LOGARITHM),
    _elementwise("sqrt", shows="x", traits=Trait.KEEPS_ZERO),
    _elementwise("rsqrt", divisor="x"),
    _elementwise("square", shows="x", traits=_ZERO_AND_ONE),
    _elementwise("reciprocal", divisor="x"),
    *map(_elementwise, ("acos", "asin", "atanh", "acosh", "erfinv", "logit", "ndtri")),
    # Arithmetic.
    _elementwise("add", "x*", shows="x", traits=Trait.ADDS | _OFFSET),
    _elementwise("sub", "x y", shows="x y", traits=Trait.ADDS | _OFFSET),
    _elementwise("mul", "x y", shows="x y", traits=Trait.MULTIPLIES | _ONE_AND_SIGN),
    _elementwise("div", "x y", shows="x", divisor="y", traits=Trait.KEEPS_ZERO | Trait.KEEPS_SIGN),
    _elementwise("floor_div", "x y"),
    _elementwise("mod", "x y"),
    _elementwise("pow", "x y", traits=_ZERO_AND_ONE),
    _elementwise("squared_difference", "x y", shows="x y"),
    _elementwise("add_product", "base x y", shows="base x y", traits=Trait.ADDS),
    _elementwise("add_quotient", "base x y", shows="base x", divisor="y"),
    _elementwise("interpolate", "x y weight", shows="x y"),
    # Folding and mixing.
    Op("sum", "x", Flow.REDUCE, shows="x", absorbs=True, traits=_TOTAL),
    Op("mean", "x", Flow.REDUCE, shows="x", absorbs=True, traits=_TOTAL),
    Op("prod", "x", Flow.REDUCE, traits=Trait.MULTIPLIES),
    Op("norm", "x", Flow.REDUCE, traits=Trait.FOLDS),
    Op("extreme", "x", Flow.REDUCE, all_outputs=True, decides=True, traits=_EXTREME),
    Op("logsumexp", "x", Flow.REDUCE, traits=Trait.TAMES),
    Op("variance", "x", Flow.REDUCE, all_outputs=True),
    Op("accumulate", "x", Flow.ALONG),
    # With the setting `gives_logs` it is a log_softmax.
    Op("softmax", "x", Flow.ALONG, traits=Trait.RESCALES | Trait.TAMES),
    Op("layer_norm", "x scale bias", Flow.ALONG, shows="x scale bias", traits=Trait.RESCALES),
    Op("attention", "x* mask"),
    # Losses. Classes lie along `axes`, and a label that equals `ignored` does not count.
    Op("softmax_loss", "x labels", absorbs=True),
    Op("label_loss", "x labels weight", absorbs=True),
    # The settings `frames` and `lengths` give those of each sample.
    Op("ctc_loss", "x labels", absorbs=True),
    # Deciding, and dealing with a NaN on purpose.
    Op("argmax", "x", Flow.REDUCE, decides=True),
    Op("sort", "x", Flow.ALONG, all_outputs=True, decides=True, traits=Trait.ORDERS),
    Op("choose", "x*", decides=True),
    _elementwise("compare", "x y", decides=True, traits=Trait.ORDERS),
    _elementwise("truth", "x*", decides=True),
    _elementwise("both", "x y", traits=Trait.MULTIPLIES),
    _elementwise("is_bad", traits=Trait.HANDLES_FAULTS),
    _elementwise("replace_bad", traits=Trait.HANDLES_FAULTS | Trait.MASKS),
    Op("assert", "x*"),
    # Linear algebra.
    Op("matmul", "a b bias", Flow.MATRIX_PRODUCT, "a b bias", absorbs=True, takes_weights=True),
    Op("contraction", "x*", absorbs=True, takes_weights=True),
    Op("convolution", "x*", absorbs=True, takes_weights=True),
    Op("cholesky", "x"),
    Op("log_determinant", "x"),
    Op("invert", "x"),
    Op("spectrum", "x"),  # the setting `values` is the output with the singular or eigenvalues
    # Moving elements about.
    _copying("identity", "x", Flow.ELEMENTWISE, shows="x", traits=Trait.VIEW),
    _copying("route", "x", Flow.ELEMENTWISE, all_outputs=True, traits=Trait.VIEW),
    _copying("assign", "x", Flow.ELEMENTWISE, decides=True, traits=Trait.CONVERTS),
    _copying("select", "condition then otherwise", Flow.SELECT, traits=Trait.MASKS),
    _copying("reshape", "x", Flow.RESHAPE, shows="x", traits=Trait.VIEW),
    _copying("transpose", "x", Flow.TRANSPOSE, shows="x", traits=Trait.VIEW),
    _copying("concat", "x*", Flow.CONCAT, shows="x"),
    _copying("stack", "x*", Flow.STACK, shows="x"),
    _copying("index", "x", Flow.INDEX, all_outputs=True, traits=Trait.MASKS),
    # The setting `stray` gives an index that is out of range, and the size of its axis.
    Op("index_or_fill", "x", Flow.INDEX),
    _copying("overwrite", "x new", Flow.OVERWRITE, traits=Trait.MASKS),
    _copying("rearrange", "x*", Flow.ANY, traits=Trait.MASKS),
    _copying("shape", "", Flow.ANY),
    # State, and the world outside. An update may have the setting `epsilon`.
    _elementwise("update", "x*", all_outputs=True, absorbs=True, traits=Trait.UPDATES),
    Op("sparse_update", "x*", absorbs=True, traits=Trait.UPDATES),
    Op("load", ""),
    Op("allocate", ""),
    Op("summary", "x*"),
    Op("collective", "x*"),
)
OPS = {op.name: op for op in _TABLE}

DROPS_NAN = "drops_nan"
"""The setting of an op whose kernel may pass over a NaN, as some do in taking a maximum."""

OTHER = "?"
"""The role of an input that is no operand. If it is not finite, it may spoil anything."""
UNREAD = "_"
"""The role of an input whose values the op does not read, such as the target of a copy."""


class UnknownValue(LookupError):
    """A setting depends on a value that the run did not keep."""


@dataclass(frozen=True)
class OpExecution:
    """One output of one execution of a node."""

    attrs: Mapping[str, Any]
    positions: Sequence[int]
    """For each input, its place among the framework's arguments."""
    shapes: Sequence[Shape | None]
    load: Callable[[int], Array | None]
    """Gives an input's value."""
    slot: int
    out_shape: Shape

    def argument(self, position: int) -> Array | None:
        """None if the framework's argument at that place was left out."""
        if position not in self.positions:
            return None
        value = self.load(self.positions.index(position))
        if value is None:
            raise UnknownValue(position)
        return value

    def shape(self, position: int = 0) -> Shape:
        shape = self.shapes[self.positions.index(position)]
        if shape is None:
            raise UnknownValue(position)
        return shape


@dataclass(frozen=True)
class Meaning:
    """A node in these terms."""

    op: Op
    roles: tuple[str, ...]
    """For each of the node's inputs: an operand's name, `OTHER` or `UNREAD`."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Plain values, or functions of an `Execution`."""

    def setting(self, name: str, execution: OpExecution, default: Any = None) -> Any:
        found = self.settings.get(name, default)
        return found(execution) if callable(found) else found

    def input_of(self, operand: str) -> int | None:
        return self.roles.index(operand) if operand in self.roles else None

    def flow_to(self, slot: int) -> Flow:
        return self.op.flow if not slot or self.op.all_outputs else Flow.ANY

    @cached_property
    def shown(self) -> tuple[int, ...]:
        """The inputs that `Op.shows` speaks of."""
        operands = self.op.shows.split()
        return tuple(k for k, role in enumerate(self.roles) if role in operands)


def unknown(input_count: int) -> Meaning:
    """An op with no row may make, pass on or hide a fault, and all of its inputs count."""
    return Meaning(OPS["unknown"], (OTHER,) * input_count)
