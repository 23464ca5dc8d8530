"""The tensors to look at, so as to notice a fault that no result or variable would show."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from graphdbg.backends.rules import hidden_nans as rule
from graphdbg.backends.rules.hidden_nans import Hidden
from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.graph.instructions import Instruction, OpRole
from graphdbg.backends.tensorflow.graph.program import Program
from graphdbg.backends.tensorflow.graph.variables import FULL_CHECK_EVERY
from graphdbg.backends.tensorflow.replay.kernels import Kernels
from graphdbg.backends.tensorflow.tensors import to_array
from graphdbg.model.ops import Flow
from graphdbg.model.ordering import reachable
from graphdbg.model.values import count_non_finite

IsVisible = Callable[[str], bool]
"""Whether the real call can give the value of that tensor."""

_ANY_FAULT = Hidden.NAN | Hidden.INFINITY
_FUSED_ACTIVATIONS = ("Relu", "Relu6", "Elu", "LeakyRelu")
_FUSED_PRODUCTS = ("MatMul", "Conv2D", "Conv3D", "DepthwiseConv2dNative")
_FUSED_SUMS = ("BiasAdd", "AddV2", "Add")
_FOLDED_INTO_A_PRODUCT = ("Identity", "Reshape", "Transpose", "Pad")
_PASSING = (OpRole.CALL, OpRole.BRANCH, OpRole.CARRIED)
_HANDLES = ("resource", "variant")
_STORED = (OpRole.CONSTANT, OpRole.VARIABLE, OpRole.READ)


class Lookout(NamedTuple):
    node: str
    """The op that would hide the fault."""
    tensor: str | None
    """None if it cannot be seen, so that only a replay can tell."""
    hidden: Hidden
    through: tuple[Instruction, ...] = ()
    """The ops from the tensor to the node, which the check must compute itself."""
    shows_in: str | None = None
    """For a fused kernel, the tensor in which a replay shows the fault."""

    def finds_a_fault_in(self, values: Iterable[Any]) -> bool:
        for value in map(to_array, values):
            for instruction in self.through:
                with private.eager_execution():
                    value = to_array(Kernels().run(instruction, [value])[0])
            if self.hidden.is_in(count_non_finite(value)):
                return True
        return False


class HidingPlaces:
    def __init__(self, program: Program, fetch_names: Sequence[str], is_visible: IsVisible) -> None:
        self._program, self._is_visible = program, is_visible
        self.lookouts: list[Lookout] = []
        self.unseen: list[str] = []
        """The ops that could hide a fault unnoticed."""
        self._weights: dict[str, Lookout] = {}
        """The lookouts of fused kernels, by variable."""
        self._calls = count()
        results = [name for name in fetch_names if ":" in name]
        results += [name for each in program if each.writes for name in each.inputs]
        floats = program.float_tensors.intersection(results)
        self._shown = reachable(floats, lambda name: _float_sources(program, name))
        """The tensors whose faults would reach a result or a variable."""
        for each in _by_the_rule(program, results):
            if self._add(each):
                continue
            if floats:
                self.unseen.append(each.node)
            else:  # the results could show nothing, so a replay of each call is worth its cost
                self.lookouts.append(each._replace(tensor=None))
        for each, weights in _on_fused_kernels(program):
            self._add(each)
            self._weights |= dict.fromkeys(weights, each)

    def _add(self, lookout: Lookout) -> bool:
        """Looks at the tensor, or else at those it is copied from. False if none can be seen."""
        program = self._program
        assert lookout.tensor is not None
        if program.by_name[lookout.node].meaning.op.name == "argmax":
            tensor, through = _before_rewrites(program, lookout.tensor)
            if self._is_visible(tensor):
                self.lookouts.append(lookout._replace(tensor=tensor, through=through))
                return True

        def is_covered(name: str) -> bool:
            return self._is_visible(name) or name in self._shown

        def copied_from(name: str) -> list[str]:
            return [] if is_covered(name) else _copied_from(program, name) or []

        sources = sorted(reachable([lookout.tensor], copied_from))
        if any(_copied_from(program, x) is None for x in sources if not is_covered(x)):
            return False
        self.lookouts += [lookout._replace(tensor=x) for x in sources if self._is_visible(x)]
        return True

    def sighted(
        self,
        values_of: Callable[[str], Sequence[Any]],
        read: Callable[[tuple[str, ...]], Mapping[str, Any]],
    ) -> list[Lookout]:
        """The lookouts that find a fault after a call. Large weights are read only now and then."""
        found = [
            x for x in self.lookouts if not x.tensor or x.finds_a_fault_in(values_of(x.tensor))
        ]
        if self._weights and next(self._calls) % FULL_CHECK_EVERY == 0:
            values = read(tuple(self._weights)).items()
            lookouts = ((self._weights[name], value) for name, value in values)
            found += [each for each, value in lookouts if each.finds_a_fault_in([value])]
        return list({each.node: each for each in found}.values())


def _by_the_rule(program: Program, results: Sequence[str]) -> Iterator[Lookout]:
    ops = [_for_the_rule(each) for each in program if program.fed.isdisjoint(each.outputs)]
    found = rule.lookouts(
        ops,
        results,
        element_of=lambda name: rule.element_of_dtype(program.dtype_of(name)),
        is_one_number=lambda name: program.tensor(name).shape.num_elements() == 1,
    )
    return (Lookout(*each) for each in found)


def _for_the_rule(each: Instruction) -> rule.GraphOp[str]:
    """An op that takes floats out of a handle or out of Python is shown as having no input.

    The rule then expects that they may hold a fault.
    """
    sources = each.body_results
    takes_a_handle = any(tensor.dtype.name in _HANDLES for tensor in each.op.inputs)
    opens_a_handle = takes_a_handle and each.role is not OpRole.CARRIED
    if (each.role is OpRole.EXTERNAL or opens_a_handle) and not each.meaning.op.decides:
        sources, each = [*sources, *each.inputs], replace(each, inputs=[])
    return rule.GraphOp(
        each.name,
        each.meaning,
        each.inputs,
        each.outputs,
        is_backward=each.forward is not None,
        is_always_finite=each.role is OpRole.CONSTANT or "Random" in each.type,
        also_reads=sources,
    )


def _copied_from(program: Program, name: str) -> list[str] | None:
    """The floats that the tensor's op passes on. None if the op can make a fault itself."""
    each = program.producer(name)
    if each.role in _STORED:
        return []
    is_a_copy = each.role in (OpRole.PURE, OpRole.ROUTE) and not each.meaning.op.makes_faults
    if is_a_copy or each.role in _PASSING or each.type in ("Cast", "Softmax"):
        return _float_sources(program, name)
    return None


def _float_sources(program: Program, name: str) -> list[str]:
    each = program.producer(name)
    sources = [] if name in program.fed else each.inputs
    if each.role in (OpRole.CALL, OpRole.BRANCH):
        sources = [body.results[each.outputs.index(name)] for body in each.bodies.values()]
    return [x for x in sources if x in program.float_tensors]


def _before_rewrites(program: Program, name: str) -> tuple[str, tuple[Instruction, ...]]:
    """The runtime drops a monotonic function from under an argmax, unless that is looked at."""
    through: list[Instruction] = []
    while name not in program.fed:
        each = program.producer(name)
        is_unary = len(each.inputs) == 1 and each.meaning.op.flow is Flow.ELEMENTWISE
        if not (is_unary and each.role is OpRole.PURE and each.inputs[0] in program.float_tensors):
            break
        through.insert(0, each)
        name = each.inputs[0]
    return name, tuple(through)


def _on_fused_kernels(program: Program) -> Iterator[tuple[Lookout, list[str]]]:
    """A product that is fused with its ReLU turns a NaN into 0. Each comes with its variables."""
    if any(each.forward for each in program):  # the gradients would show the NaN
        return
    for each in program:
        if each.type not in _FUSED_ACTIVATIONS or each.is_compiled:
            continue
        total = program.producer(each.inputs[0])
        product = program.producer(total.inputs[0]) if total.type in _FUSED_SUMS else total
        if product.type not in _FUSED_PRODUCTS or not product.inputs:
            continue
        given, *stored = (_unfolded(program, x) for x in (*product.inputs, *total.inputs[1:]))
        readers = [program.producer(name) for name in stored]
        weights = [x.variables[0] for x in readers if x.role is OpRole.READ]
        weights += [x.name for x in readers if x.role is OpRole.VARIABLE]
        yield Lookout(each.name, given, _ANY_FAULT, shows_in=each.inputs[0]), weights


def _unfolded(program: Program, name: str) -> str:
    """A look at an op that the runtime would fold into the product could change the rounding."""
    while name not in program.fed:
        each = program.producer(name)
        is_scaled = each.type == "Mul" and program.producer(each.inputs[1]).role is OpRole.CONSTANT
        if not (is_scaled or each.type in _FOLDED_INTO_A_PRODUCT):
            break
        name = each.inputs[0]
    return name
