"""The ops that a call executes, with the bodies of loops, branches and functions spelled out."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import tensorflow as tf

from graphdbg.backends.tensorflow.graph.instructions import Instruction, OpRole, Schedule
from graphdbg.model.graph import node_of
from graphdbg.model.ordering import grouped, reachable


class Program:
    """reading.py fills it."""

    def __init__(self, fed: set[str], connections: Mapping[str, str]) -> None:
        self.fed, self.connections = fed, connections
        self.by_name: dict[str, Instruction] = {}
        self.schedule: Schedule = []
        self.variable_of: dict[str, str] = {}
        """The variable behind each tensor that is a handle or a reference."""
        self.opaque: set[str] = set()
        """The tensors with no value that means anything."""
        self._constants: dict[Instruction, Any] = {}

    def __iter__(self) -> Iterator[Instruction]:
        return iter(self.by_name.values())

    def constant(self, instruction: Instruction) -> Any:
        """A constant's value, from the graph: fetching it on each run would cost a copy."""
        if instruction not in self._constants:
            opaque = instruction.outputs[0] in self.opaque
            self._constants[instruction] = (
                None if opaque else tf.make_ndarray(instruction.op.get_attr("value"))
            )
        return self._constants[instruction]

    def producer(self, tensor_name: str) -> Instruction:
        return self.by_name[node_of(tensor_name)]

    def tensor(self, name: str) -> Any:
        """TensorFlow's own. A loop's variable has that of its first value."""
        each = self.producer(name)
        if each.role is OpRole.CARRIED:
            return self.tensor(each.inputs[0])
        return each.op.outputs[min(int(name.rpartition(":")[2]), len(each.op.outputs) - 1)]

    def dtype_of(self, name: str) -> str:
        return self.producer(name).dtypes[int(name.rpartition(":")[2])]

    @cached_property
    def last_uses(self) -> dict[Instruction, list[str]]:
        """For each op, the tensors that a replay no longer needs after it."""
        found: dict[Instruction, list[str]] = {}
        if any(each.frame for each in self):  # a v1 loop's ops do not run in the listed order
            return found
        for name, users in self.consumers.items():
            is_carried = any(each.role is OpRole.CARRIED for each in (*users, self.producer(name)))
            if not (is_carried or any(each.bodies for each in users)):
                found.setdefault(users[-1], []).append(name)
        return found

    @cached_property
    def consumers(self) -> dict[str, list[Instruction]]:
        """By tensor. A loop, branch or call consumes the results of its bodies."""
        return grouped((name, x) for x in self for name in (*x.inputs, *x.body_results))

    @cached_property
    def float_tensors(self) -> set[str]:
        return {
            name
            for each in self
            for name, dtype in zip(each.outputs, each.dtypes, strict=True)
            if "float" in dtype or "complex" in dtype
        }

    def users_of(self, tensors: Iterable[str]) -> list[Instruction]:
        return [each for name in tensors for each in self.consumers.get(name, ())]

    def leading_to(self, ends: Iterable[Instruction]) -> set[Instruction]:
        """The ends, and every op that they depend on."""
        return reachable(ends, lambda each: map(self.producer, each.inputs))

    def following(self, starts: Iterable[Instruction]) -> set[Instruction]:
        """The starts, and every op that depends on them."""
        return reachable(starts, lambda each: self.users_of(each.outputs))

    @cached_property
    def in_loops(self) -> set[Instruction]:
        """The ops in the bodies of loops. TensorFlow 1's loops have no bodies."""
        return {inner for each in self if each.is_a_loop for inner in each.inside()}
