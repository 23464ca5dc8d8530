"""The tensors to fetch, so as to notice a fault that no result or variable would show."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from graphdbg.backends.protocol import UNCERTAIN, Faults
from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.graph.instructions import Instruction, OpRole
from graphdbg.backends.tensorflow.graph.program import Program
from graphdbg.backends.tensorflow.replay.kernels import Kernels, to_array
from graphdbg.model.ops import DIVISORS, UNREAD, Flow
from graphdbg.model.ordering import reachable
from graphdbg.model.values import count_non_finite

_Test = Callable[[Instruction], bool]
_MOST_OPS_IN_A_NORM = 8


class Lookout(NamedTuple):
    node: str
    """That would hide the fault."""
    tensor: str | None
    """None if it cannot be fetched, so that only a replay can tell."""
    counts_infinity: bool = False
    through: tuple[Instruction, ...] = ()
    """The ops from the tensor to the node, which are computed apart."""


def lookouts(
    program: Program,
    fetch_names: Sequence[str],
    unfetchable: set[str],
    is_visible: _Test = lambda each: not each.inner,
) -> list[Lookout]:
    found = [*_on_decisions(program, fetch_names, is_visible), *_on_norms(program, is_visible)]
    return [each for each in found if each.tensor not in unfetchable]


def sightings(
    found: Sequence[Lookout], known: Mapping[str, Sequence[Any]], kernels: Kernels
) -> Faults:
    """`known` has each execution of a tensor."""

    def is_bad(lookout: Lookout, value: Any) -> bool:
        for instruction in lookout.through:
            with private.eager_execution():
                value = to_array(kernels.run(instruction, [to_array(value)])[0])
        counts = count_non_finite(to_array(value))
        return bool(counts and (counts.nan or lookout.counts_infinity))

    seen = (
        x for x in found if x.tensor is None or any(is_bad(x, each) for each in known[x.tensor])
    )
    return {each.node: UNCERTAIN for each in seen}


def _sources(program: Program, instruction: Instruction) -> list[Instruction]:
    pairs = zip(instruction.inputs, instruction.meaning.roles, strict=True)
    names = [name for name, role in pairs if role != UNREAD]
    names += [name for body in instruction.bodies.values() for name in body.results]
    return [program.producer(name) for name in names if name not in program.fed]


def _on_decisions(
    program: Program, fetch_names: Sequence[str], is_visible: _Test
) -> Iterator[Lookout]:
    """Of the ops that make integer results of floats, and of an argmax under any result."""
    floats = program.float_tensors
    tensors = [name for name in fetch_names if ":" in name and name not in program.fed]

    def behind(names: Iterable[str]) -> set[Instruction]:
        wanted = (x for x in map(program.producer, names) if x.meaning.op.name != "summary")
        return reachable(wanted, lambda each: _sources(program, each))

    # Comparisons are many and large in a training step, and its loss shows what they took.
    choosing = {each for each in behind(tensors) if each.meaning.op.name in ("argmax", "sort")}
    for each in choosing | behind(name for name in tensors if name not in floats):
        op = each.meaning.op
        if not op.decides or each.forward or floats.issuperset(each.outputs):
            continue
        for name in (x for x in each.inputs if x in floats and not _is_plain(program, x)):
            tensor, through = _before_rewrites(program, name, op.name == "argmax")
            if tensor in program.fed or is_visible(program.producer(tensor)):
                yield Lookout(each.name, tensor, op.name == "cast", through)
            elif floats.isdisjoint(tensors):
                yield Lookout(each.name, None)


def _is_plain(program: Program, name: str) -> bool:
    """Whether it is a constant or a random draw, as on both sides of dropout's comparison."""
    each = program.producer(name)
    return name not in program.fed and (
        each.role is OpRole.CONSTANT or each.type.startswith("Random")
    )


def _before_rewrites(
    program: Program, name: str, is_an_argmax: bool
) -> tuple[str, tuple[Instruction, ...]]:
    """The runtime drops a monotonic function from under an argmax, unless that is fetched."""
    through: list[Instruction] = []
    while is_an_argmax and name not in program.fed:
        each = program.producer(name)
        is_unary = len(each.inputs) == 1 and each.meaning.op.flow is Flow.ELEMENTWISE
        if not (is_unary and each.role is OpRole.PURE and each.inputs[0] in program.float_tensors):
            break
        through.insert(0, each)
        name = each.inputs[0]
    return name, tuple(through)


def _on_norms(program: Program, is_visible: _Test) -> Iterator[Lookout]:
    """Of the sums over gradients that something is divided by."""
    if not any(each.forward for each in program):
        return
    for each in (x for x in program if is_visible(x) and not x.forward):
        k = each.meaning.input_of(DIVISORS.get(each.meaning.op.name, ""))
        if k is not None and each.inputs[k] not in program.fed:
            sums = _sums_of_gradients(program, program.producer(each.inputs[k]))
            yield from (
                Lookout(each.name, x.outputs[0], True) for x in sums if is_visible(x) and _is_one(x)
            )


def _sums_of_gradients(program: Program, divisor: Instruction) -> list[Instruction]:
    level, sums = [divisor], list[Instruction]()
    for _ in range(_MOST_OPS_IN_A_NORM):
        sums = sums or [each for each in level if each.meaning.op.name in ("sum", "norm")]
        if any(each.forward for each in level):
            return sums
        level = list({source for each in level for source in _sources(program, each)})
    return []


def _is_one(instruction: Instruction) -> bool:
    shape = instruction.op.outputs[0].shape
    return not instruction.forward and shape.num_elements() == 1
