"""Where a fault can vanish, so that every result is finite and still wrong.

That happens in two ways. A *decision* (an argmax, a sort, a draw, a comparison, a cast to an
integer) makes an ordinary answer of a NaN. And clipping by an infinite gradient norm scales every
gradient to zero. A check looks at the inputs of such ops. What it finds there is only a suspect:
the analysis of a replay decides whether any harm was done.

Eager code asks `hidden_by` or `may_hide_a_fault` for each op. A graph is given to `lookouts` once.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from enum import Flag, auto
from typing import Generic, Literal, NamedTuple, TypeVar

from graphdbg.model.ops import DROPS_NAN, UNREAD, Flow, Meaning, Op, Trait
from graphdbg.model.ordering import reachable
from graphdbg.model.values import Array, NonFinite, count_non_finite

Tensor = TypeVar("Tensor", bound=Hashable)
Element = Literal["float", "integer", "bool", "handle"]
"""What a tensor holds. Complex numbers count as floats, and strings as integers. A handle stands
for a variable or a list of tensors."""


class Hidden(Flag):
    """What can vanish in an op."""

    NOTHING = 0
    NAN = auto()
    INFINITY = auto()

    def is_in(self, counts: NonFinite | None) -> bool:
        if counts is None:
            return False
        return bool((Hidden.NAN in self and counts.nan) or (Hidden.INFINITY in self and counts.inf))


def element_of_dtype(name: str) -> Element:
    """By a dtype's name on any framework, such as `bfloat16` or `torch.int64`."""
    if "float" in name or "complex" in name:
        return "float"
    if name in ("resource", "variant"):
        return "handle"
    return "bool" if "bool" in name else "integer"


def hidden_by(op: Op, result: Element) -> Hidden:
    """What a decision hides of its float inputs. `result` is the element of its last output."""
    if not op.decides or (result in ("float", "handle") and op.name != "choose"):
        return Hidden.NOTHING
    if op.has(Trait.CONVERTS) and result == "integer":
        return Hidden.NAN | Hidden.INFINITY
    # An infinity compares and sorts correctly, and masks rely on that.
    return Hidden.NAN


def may_hide_a_fault(op: Op, result: Element, inputs: Iterable[Array]) -> bool:
    """For one op of eager code, outside the backward pass. `inputs` is read only if it must be."""
    if hidden := hidden_by(op, result):
        return any(hidden.is_in(count_non_finite(each)) for each in inputs)
    if op.divisor is None:
        return False
    divisors = list(inputs)[-1:]
    return any(x.size == 1 and Hidden.INFINITY.is_in(count_non_finite(x)) for x in divisors)


class GraphOp(NamedTuple, Generic[Tensor]):
    """An op of a graph. Leave out those whose outputs are fed."""

    name: str
    meaning: Meaning
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    is_backward: bool = False
    is_always_finite: bool = False
    """A literal or a random draw, as on both sides of dropout's comparison."""
    also_reads: Sequence[Tensor] = ()
    """What its outputs depend on besides its inputs, such as the results of its bodies."""

    def sources(self) -> list[Tensor]:
        pairs = zip(self.inputs, self.meaning.roles, strict=True)
        return [*(tensor for tensor, role in pairs if role != UNREAD), *self.also_reads]

    def divisor(self) -> Tensor | None:
        place = self.meaning.input_of(self.meaning.op.divisor or "")
        return None if place is None else self.inputs[place]


class Lookout(NamedTuple, Generic[Tensor]):
    """If `tensor` holds what is `hidden`, the op named `node` is a suspect."""

    node: str
    tensor: Tensor
    hidden: Hidden


def lookouts(
    ops: Sequence[GraphOp[Tensor]],
    results: Iterable[Tensor],
    element_of: Callable[[Tensor], Element],
    is_one_number: Callable[[Tensor], bool],
) -> list[Lookout[Tensor]]:
    """The tensors that a check must look at besides the `results`, which include written state.

    `ops` are in the order of execution. A tensor that none of them makes is an input of the graph.
    """
    on_decisions = _Decisions(ops, list(results), element_of).lookouts()
    return [*on_decisions, *_on_norms(ops, is_one_number)]


class _Decisions(Generic[Tensor]):
    def __init__(
        self,
        ops: Sequence[GraphOp[Tensor]],
        results: Sequence[Tensor],
        element_of: Callable[[Tensor], Element],
    ) -> None:
        self._ops, self._results, self._element_of = ops, results, element_of
        self._makers = {tensor: each for each in ops for tensor in each.outputs}

    def lookouts(self) -> Iterator[Lookout[Tensor]]:
        needed = reachable(self._results, self._sources)
        shown = reachable(self._floats(self._results), self._passed_on)
        doubtful = self._doubtful()
        for each in self._ops:
            used = [tensor for tensor in each.outputs if tensor in needed]
            if each.is_backward or not used or _is_a_nan_test(each):
                continue
            hidden = hidden_by(each.meaning.op, self._element_of(used[-1]))
            if DROPS_NAN in each.meaning.settings:
                hidden |= Hidden.NAN
            for tensor in dict.fromkeys(self._floats(each.sources())):
                if hidden and tensor in doubtful and tensor not in shown:
                    yield Lookout(each.name, tensor, hidden)

    def _floats(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        return [each for each in tensors if self._element_of(each) == "float"]

    def _carriers(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        return [each for each in tensors if self._element_of(each) in ("float", "handle")]

    def _sources(self, tensor: Tensor) -> list[Tensor]:
        maker = self._makers.get(tensor)
        # A summary is written for people to read, and is no answer of the program's.
        return maker.sources() if maker and maker.meaning.op.name != "summary" else []

    def _passed_on(self, tensor: Tensor) -> list[Tensor]:
        """The inputs whose NaN would show in this tensor."""
        maker = self._makers.get(tensor)
        if maker is None:
            return []
        op, drops_nan = maker.meaning.op, DROPS_NAN in maker.meaning.settings
        if drops_nan or op.flow is Flow.INDEX or op.name in ("replace_bad", "choose"):
            return []
        return self._floats(self._sources(tensor))

    def _doubtful(self) -> set[Tensor]:
        """The floats that may hold a fault, unlike those made of literals, draws and integers."""
        users: dict[Tensor, list[Tensor]] = {}
        roots: list[Tensor] = []
        for each in self._ops:
            if each.is_always_finite:
                continue
            outputs = self._carriers(each.outputs)
            # An op with no input reads a variable or a constant. Even integers can give 0/0.
            if not each.inputs or self._may_leave_its_domain(each):
                roots += outputs
            for tensor in self._carriers(each.sources()):
                users.setdefault(tensor, []).extend(outputs)
        roots += [tensor for tensor in users if tensor not in self._makers]
        return reachable(roots, lambda tensor: users.get(tensor, ()))

    def _may_leave_its_domain(self, op: GraphOp[Tensor]) -> bool:
        needs_a_sign = op.meaning.op.has(Trait.LOGARITHM) or op.meaning.op.name == "sqrt"
        operand = op.inputs[0] if needs_a_sign else op.divisor()
        if operand is None:
            return False
        maker = self._makers.get(operand)
        return maker is None or not maker.is_always_finite


def _is_a_nan_test(op: GraphOp[Tensor]) -> bool:
    """`x != x`."""
    return op.meaning.op.name == "compare" and len(op.inputs) == 2 and op.inputs[0] == op.inputs[1]


def _on_norms(
    ops: Sequence[GraphOp[Tensor]], is_one_number: Callable[[Tensor], bool]
) -> Iterator[Lookout[Tensor]]:
    """Finds the gradient norms that clipping divides by, where an infinity would vanish."""
    gradients: set[Tensor] = set()
    after_a_norm: set[Tensor] = set()
    for each in ops:
        sources = each.sources()
        if each.is_backward:
            gradients.update(each.outputs)
        elif not gradients.isdisjoint(sources):
            gradients.update(each.outputs)
            is_a_norm = each.meaning.op.has(Trait.FOLDS) and is_one_number(each.outputs[0])
            if is_a_norm or not after_a_norm.isdisjoint(sources):
                after_a_norm.update(each.outputs)

    division_of: dict[Tensor, str] = {}
    for each in reversed(ops):
        is_a_sum = each.meaning.op.has(Trait.FOLDS | Trait.ADDS)
        reached = [x for x in each.outputs if x in division_of and x in after_a_norm]
        # The last sum is looked at and not the divisor, which a compiler may fuse away.
        if reached and is_a_sum and is_one_number(reached[0]):
            yield Lookout(division_of[reached[0]], reached[0], Hidden.INFINITY)
        elif reached:
            division_of.update(dict.fromkeys(each.sources(), division_of[reached[0]]))
        if (divisor := each.divisor()) is not None and not each.is_backward:
            division_of[divisor] = each.name
