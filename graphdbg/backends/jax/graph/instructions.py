"""A jaxpr with its calls spelt out: what a replay, a compiled check and the graph are made from."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from graphdbg.backends.jax.ops import meaning_of
from graphdbg.model.graph import Kind, Node
from graphdbg.model.ops import Meaning
from graphdbg.model.values import is_inexact

REARRANGING = ("broadcast_in_dim", "concatenate", "reshape", "squeeze", "stack")


class Provenance(NamedTuple):
    """Where an equation was written, and under which transformations."""

    scope: tuple[str, ...] = ()
    """Within the innermost loop or branch."""
    tracebacks: tuple[Any, ...] = ()
    """One for each jaxpr, from the outermost."""
    owner: "Instruction | None" = None
    """That loop or branch."""
    is_differentiated: bool = False
    is_transposed: bool = False
    is_recomputed: bool = False

    @property
    def is_in_a_derivative(self) -> bool:
        """In the forward or the backward pass of a function that is differentiated."""
        return self.is_differentiated or self.is_transposed


class Value(NamedTuple):
    instruction: "Instruction"
    slot: int = 0

    @property
    def aval(self) -> Any:
        return self.instruction.avals[self.slot]

    @property
    def name(self) -> str:
        return f"{self.instruction.name}:{self.slot}"

    @property
    def holds_floats(self) -> bool:
        return holds_floats(self.aval)

    @property
    def sources(self) -> Sequence["Value"]:
        """What it is made straight from. For a `cond`: the index, and each branch's result."""
        instruction = self.instruction
        if isinstance(instruction, Cond):
            return [instruction.inputs[0], *instruction.choices(self.slot)]
        return instruction.inputs


def holds_floats(aval: Any) -> bool:
    """False for an empty array."""
    dtype = getattr(aval, "dtype", None)
    is_plain = isinstance(dtype, np.dtype) and dtype != jax.dtypes.float0
    return is_plain and is_inexact(dtype) and bool(aval.size)


@dataclass(eq=False)
class Instruction:
    op_type: str
    inputs: list[Value]
    avals: Sequence[Any]
    context: Provenance = field(default_factory=Provenance)
    attrs: dict[str, Any] = field(default_factory=dict)
    apply: Callable[..., Sequence[Any]] | None = None
    """None for one that must not be run again."""
    kind: Kind = Kind.OP
    constant: Any = None
    """The value of a constant, or the function that a callback calls."""
    name: str = ""
    forward: "Instruction | None" = None

    @property
    def outputs(self) -> list[Value]:
        return [Value(self, slot) for slot in range(len(self.avals))]

    @property
    def owners(self) -> list["Instruction"]:
        """The loops and branches that it lies in, from the innermost."""
        owner = self.context.owner
        return [owner, *owner.owners] if owner else []

    @cached_property
    def meaning(self) -> Meaning:
        return meaning_of(Node("", self.op_type, ("",) * len(self.inputs), attrs=self.attrs))

    @cached_property
    def is_a_bad_literal(self) -> bool:
        """A NaN or infinity that is written in the code, or a mere spreading of one."""
        if self.op_type == "literal":
            return holds_floats(self.avals[0]) and not np.isfinite(self.constant).all()
        is_a_copy = self.op_type in ("broadcast_in_dim", "convert_element_type", "neg")
        return is_a_copy and self.inputs[0].instruction.is_a_bad_literal

    def parts(self) -> Iterable["Instruction"]:
        return ()


@dataclass(eq=False)
class Loop(Instruction):
    carries: list[Instruction] = field(default_factory=list)
    """Each has two inputs: its first value, and the one that an iteration leaves."""
    body: list[Instruction] = field(default_factory=list)


@dataclass(eq=False)
class Scan(Loop):
    """Its one output is the position along the scanned axis."""

    slices: list[Instruction] = field(default_factory=list)
    stacks: list[Instruction] = field(default_factory=list)
    """The input of each is a list, whose own inputs are itself and an iteration's value."""

    @property
    def lists(self) -> list[Instruction]:
        return [each.inputs[0].instruction for each in self.stacks]

    def parts(self) -> Iterable[Instruction]:
        return (*self.carries, *self.slices, *self.body, *self.lists, *self.stacks)


@dataclass(eq=False)
class While(Loop):
    """Its one input says whether to go on."""

    test: list[Instruction] = field(default_factory=list)

    @property
    def comparisons(self) -> list[Instruction]:
        """Those of floats in its test, by which a NaN can end it."""
        comparing = (each for each in self.test if each.meaning.op.name == "compare")
        return [x for x in comparing if x.inputs[0].holds_floats and len(set(x.inputs)) == 2]

    def parts(self) -> Iterable[Instruction]:
        return (*self.carries, *self.test, *self.body)


@dataclass(eq=False)
class Cond(Instruction):
    """Its inputs are the index, and then the results of each branch in turn."""

    branches: list[list[Instruction]] = field(default_factory=list)

    def results(self, branch: int) -> list[Value]:
        return self.inputs[1:][branch * len(self.avals) : (branch + 1) * len(self.avals)]

    def choices(self, slot: int) -> list[Value]:
        """What each branch gives for one output."""
        return self.inputs[1 + slot :: len(self.avals)]

    def parts(self) -> Iterable[Instruction]:
        return (each for branch in self.branches for each in branch)


def all_in(instructions: Iterable[Instruction]) -> Iterator[Instruction]:
    """With their parts, in the order of execution."""
    for each in instructions:
        yield each
        yield from all_in(each.parts())


def parts_first(instructions: Iterable[Instruction]) -> Iterator[Instruction]:
    """With their parts, where a loop or a branch comes after all that is in it."""
    for each in instructions:
        yield from parts_first(each.parts())
        yield each
