"""The parts of a program: its ops, their roles, and the order in which they run."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from graphdbg.backends.tensorflow.ops import meaning_of
from graphdbg.model.graph import Node, node_of
from graphdbg.model.ops import Meaning
from graphdbg.model.ordering import grouped, in_dependency_order

_LOWERED_BODY = re.compile(r"/(body|cond|then|else|branch\d+)/_\d+(?=/)")


class OpRole(Enum):
    FED = auto()
    CONSTANT = auto()
    VARIABLE = auto()
    PURE = auto()
    ROUTE = auto()
    READ = auto()
    WRITE = auto()
    EXTERNAL = auto()
    """Its effect or its result belongs to the program, so it must never run twice."""
    CALL = auto()
    BRANCH = auto()
    LOOP = auto()
    CARRIED = auto()
    """A v2 loop's variable."""
    FOLD = auto()
    """A loop over a dataset."""
    ELEMENT = auto()
    """What that loop's body is given from the dataset."""


@dataclass(eq=False, slots=True)
class Instruction:
    """One op, under a name that is unique in the run. Tensors and instructions go by such names."""

    name: str
    op: Any
    type: str
    role: OpRole
    inputs: list[str]
    after: list[str]
    outputs: list[str]
    dtypes: list[str]
    runtime_name: str
    inner: bool
    """Inside a loop, branch or function, where nothing can be fetched."""
    variables: dict[int, str] = field(default_factory=dict)
    """The variables that the op reads or writes, by input position."""
    from_peers: tuple[str, ...] = ()
    """What the other replicas put into the same collective op."""
    frame: tuple[str, ...] = ()
    """The v1 loops around the op."""
    conditions: frozenset[tuple[str, int]] = frozenset()
    """The v1 branches that must be taken for the op to run."""
    bodies: dict[str, "Body"] = field(default_factory=dict)
    carried: dict[int, "Instruction"] = field(default_factory=dict)
    forward: tuple[str, Any] | None = None
    """The name and op that this one differentiates."""
    is_compiled: bool = False
    """By XLA."""
    function: str = ""
    """The name of the function that it lies in."""

    @property
    def meaning(self) -> Meaning:
        """What the op means. Attributes are left out: only single elements' flow needs them."""
        return meaning_of(Node(self.name, self.type, tuple(self.inputs)))

    @property
    def is_a_loop(self) -> bool:
        return self.role in (OpRole.LOOP, OpRole.FOLD)

    @property
    def body_results(self) -> list[str]:
        return [name for body in self.bodies.values() for name in body.results]

    @property
    def writes(self) -> dict[int, str]:
        """The variables that it updates, by input position."""
        return self.variables if self.role is OpRole.WRITE else {}

    def inside(self) -> list["Instruction"]:
        """All that its bodies hold."""
        return [each for body in self.bodies.values() for each in body.instructions()]


@dataclass(eq=False)
class V1Loop:
    schedule: "Schedule"


Schedule = list[Instruction | V1Loop]


@dataclass
class Body:
    schedule: Schedule
    results: list[str]

    def instructions(self) -> Iterator[Instruction]:
        """Its instructions, with those of the bodies inside it."""
        return instructions_in(self.schedule)


def grouped_by_loop(instructions: Sequence[Instruction], depth: int) -> Schedule:
    """Gathers each v1 loop's instructions into one item of the schedule."""
    members = grouped((x.frame[depth], x) for x in instructions if len(x.frame) > depth)
    loops = {frame: V1Loop(grouped_by_loop(each, depth + 1)) for frame, each in members.items()}
    item_of: dict[str, Instruction | V1Loop] = {
        x.name: loops[x.frame[depth]] if len(x.frame) > depth else x for x in instructions
    }
    needs: dict[Instruction | V1Loop, Schedule] = {item: [] for item in item_of.values()}
    for instruction in instructions:
        for name in [*map(node_of, instruction.inputs), *instruction.after]:
            needed = item_of.get(name)
            if needed and not (isinstance(needed, Instruction) and needed.type == "NextIteration"):
                needs[item_of[instruction.name]].append(needed)
    return in_dependency_order(list(needs), needs.__getitem__)


def instruction_for(
    runtime_name: str, by_runtime_name: Mapping[str, Instruction]
) -> Instruction | None:
    """The instruction that the runtime runs under a name such as `while/body/_9/inner_0`."""
    name = _LOWERED_BODY.sub(r"/\1", runtime_name)
    return by_runtime_name.get(name) or by_runtime_name.get(name.removesuffix("_0"))


def instructions_in(schedule: Iterable[Instruction | V1Loop]) -> Iterator[Instruction]:
    """Every instruction of a schedule, those of bodies too."""
    for item in schedule:
        if isinstance(item, V1Loop):
            yield from instructions_in(item.schedule)
            continue
        yield from item.inside()
        yield item


def written_by(schedule: Iterable[Instruction | V1Loop]) -> set[str]:
    """The variables that a schedule updates, in its bodies too."""
    return {name for each in instructions_in(schedule) for name in each.writes.values()}
