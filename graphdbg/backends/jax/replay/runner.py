"""Goes through a program op by op, with every value in view."""

import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from graphdbg.backends.jax import arrays
from graphdbg.backends.jax.graph.instructions import (
    Cond,
    Instruction,
    Loop,
    Scan,
    Value,
    While,
    all_in,
)
from graphdbg.backends.jax.graph.outline import Outline
from graphdbg.backends.jax.intercept import callbacks
from graphdbg.backends.outcome import Replaced
from graphdbg.backends.rules.budget import BudgetedBuilder
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.graph import Kind
from graphdbg.model.run import Missing, TensorRecord, Timing
from graphdbg.model.values import Array, is_finite

_MOST_ITERATIONS = 100_000
"""Of a `while` after an injection, which may have taken away its end."""


class Replay:
    def __init__(
        self,
        outline: Outline,
        answers: Sequence[callbacks.Answer],
        replaced: Replaced,
        keeps_all: bool,
    ) -> None:
        self.builder = BudgetedBuilder(keeps_all)
        self.timings: list[Timing] = []
        self.current: Instruction | None = None
        self.has_called_back = self.has_ended = False
        self._outline, self._answers, self._replaced = outline, list(answers), replaced
        self._values: dict[Value, Any] = {}
        self._latest: dict[Value, TensorRecord] = {}
        self._has_hidden_a_fault = False
        """In an argmax, say. From then on a finite value may be wrong too."""
        self._invariants: dict[Instruction, list[Any]] = {}
        """What the ops of a loop have made that make the same in each iteration."""
        self._started = time.perf_counter()

    def run(self, given: Sequence[Any]) -> None:
        outline = self._outline
        for argument, value in zip(outline.arguments, given, strict=True):
            self._note(Value(argument), arrays.on_host(value, _dtype(argument)), is_new=False)
        for each in outline.constants:
            self._values[Value(each)] = arrays.on_host(each.constant, _dtype(each))
        for each, finished in zip(outline.body, _last_uses(outline), strict=True):
            self._execute(each)
            for value in finished:
                self._values.pop(value, None)
        self.has_ended = True

    def result(self, result: Instruction) -> Any:
        """None if the replay did not get so far."""
        return self._values.get(result.inputs[0])

    def note_results(self, are_expected: bool) -> None:
        """If they `are_expected`, one that the replay did not reach is listed all the same."""
        for result in self._outline.results:
            written = self._outline.writes.get(result)
            variable = written.name if written else None
            if (value := self.result(result)) is not None:
                self._reveal(result.inputs[0])
                self._note(Value(result), value, is_new=False, variable=variable)
            elif are_expected:
                self.builder.add(result.name, 0, None, missing=Missing.NOT_KEPT, variable=variable)

    def _note(self, name: Value, value: Any, is_new: bool = True, **more: Any) -> TensorRecord:
        if self._replaced and (others := self._replaced.get(name.name)):
            iteration = self._latest[name].iteration + 1 if name in self._latest else 0
            value = _in_place_of(value, others[min(iteration, len(others) - 1)])
            more.pop("source", None)
        node, shown = name.instruction.name, arrays.shown(value)
        record = self.builder.add(
            node, name.slot, shown, is_new=is_new, missing=Missing.HANDLE, **more
        )
        self._values[name], self._latest[name] = value, record
        return record

    def _note_again(self, name: Value, value: Any) -> None:
        """A finite value that an earlier iteration has made."""
        shown = arrays.shown(value)
        self._values[name] = value
        self._latest[name] = self.builder.add(
            name.instruction.name, name.slot, shown, is_new=False, missing=Missing.HANDLE
        )

    def _reveal(self, name: Value) -> None:
        """A constant is recorded where it is first of use."""
        if name not in self._latest:
            for each in name.instruction.inputs:
                self._reveal(each)
            self._note(name, self._values[name], is_new=False)

    def _source(self, name: Value) -> tuple[str, int]:
        self._reveal(name)
        return name.name, self._latest[name].iteration

    def _execute(self, instruction: Instruction) -> None:
        self.current = instruction
        if isinstance(instruction, Scan):
            self._scan(instruction)
        elif isinstance(instruction, While):
            self._while(instruction)
        elif isinstance(instruction, Cond):
            self._cond(instruction)
        else:
            self._primitive(instruction)

    def _run(self, instructions: Sequence[Instruction]) -> None:
        for each in instructions:
            self._execute(each)

    def _primitive(self, instruction: Instruction) -> None:
        # JAX's own functions hold a NaN or an infinity for special cases. To record those where
        # they are not used would make every run a hit for `has_inf_or_nan`.
        for each in instruction.inputs:
            if not each.instruction.is_a_bad_literal or each.name in self._replaced:
                self._reveal(each)
        if instruction.meaning.op.decides and any(map(self._is_bad, instruction.inputs)):
            self._has_hidden_a_fault = True
        if instruction in self._invariants:
            for name, value in zip(instruction.outputs, self._invariants[instruction], strict=True):
                self._note_again(name, value)
            return
        made = self._apply(instruction, [self._values[each] for each in instruction.inputs])
        if instruction.is_a_bad_literal and Value(instruction).name not in self._replaced:
            self._values[Value(instruction)] = made[0]
            return
        is_bad = not all(is_finite(each) for each in made if isinstance(each, np.ndarray))
        taken = self._taken(instruction) if is_bad else instruction.inputs
        if is_bad:
            for each in taken:
                self._reveal(each)
        records = list(map(self._note, instruction.outputs, made))
        if not is_bad and not self._replaced and self._is_invariant(instruction):
            self._invariants[instruction] = made
        given = {
            self._latest[x].order: arrays.shown(self._values[x]) for x in taken if x in self._latest
        }
        self.builder.note_op(given, [each.order for each in records])

    def _is_bad(self, name: Value) -> bool:
        return name in self._latest and bool(self.builder.faults(self._latest[name].order))

    def _is_invariant(self, instruction: Instruction) -> bool:
        """Such as the transpose of a large table, in a loop over tokens."""
        given = (each.instruction for each in instruction.inputs)
        return bool(instruction.context.owner and instruction.apply) and all(
            x in self._invariants or _is_made_once(x) for x in given
        )

    def _taken(self, instruction: Instruction) -> list[Value]:
        """Its inputs, less those that a selection has passed over."""
        if instruction.op_type != "select_n":
            return instruction.inputs
        which, *cases = instruction.inputs
        return [which, *(x for k, x in enumerate(cases) if (self._values[which] == k).any())]

    def _apply(self, instruction: Instruction, given: list[Any]) -> list[Any]:
        if instruction.apply is None:
            return self._answer(instruction, given)
        if instruction.meaning.op.name == "unknown":  # a library's primitive may need JAX's arrays
            given = jax.device_put(given)
        started = time.perf_counter()
        made = [x if arrays.is_key(x) else np.asarray(x) for x in instruction.apply(*given)]
        start, spent = (started - self._started) * 1e6, (time.perf_counter() - started) * 1e6
        self.timings.append(Timing(instruction.name, instruction.op_type, "", start, spent, spent))
        return made

    def _answer(self, instruction: Instruction, given: list[Any]) -> list[Any]:
        if instruction.constant is None:
            raise GraphdbgError("it has side effects, so it is not run again")
        self.has_called_back = True
        answer = callbacks.take_answer(self._answers, instruction.constant, given)
        # The compiler drops a pure callback whose result is not used.
        return answer or [np.zeros(each.shape, each.dtype) for each in instruction.avals]

    def _carry(self, loop: Loop, which: int) -> None:
        """All at once, since one may pass its value to another."""
        sources = [each.inputs[which] for each in loop.carries]
        passed = [(self._source(each), self._values[each]) for each in sources]
        for carry, (source, value) in zip(loop.carries, passed, strict=True):
            self._note(Value(carry), value, is_new=False, source=source)

    def _scan(self, scan: Scan) -> None:
        positions = range(scan.attrs["length"])[:: -1 if scan.attrs["reverse"] else 1]
        collected: list[list[Any]] = [[None] * len(positions) for _ in scan.stacks]
        lists = scan.lists
        self._carry(scan, 0)
        for position in positions:
            self._note(Value(scan), np.array(position, np.int32))
            if position == positions[0]:
                for each in lists:  # which empties it
                    self._note(Value(each), None, source=self._source(Value(scan)))
            for each in scan.slices:
                self._reveal(each.inputs[0])
                self._note(Value(each), self._values[each.inputs[0]][position, ...], is_new=False)
            self._run(scan.body)
            for each, values in zip(lists, collected, strict=True):
                added = each.inputs[1]
                self._reveal(added)
                values[position] = self._values[added]
                # The list is only the way by which `why` finds the iterations that went bad.
                if self._has_hidden_a_fault or self._is_bad(added):
                    self._note(Value(each), None)
            self._carry(scan, 1)
        for stack, values in zip(scan.stacks, collected, strict=True):
            self._note(Value(stack), _stacked(values, stack.avals[0]))

    def _while(self, loop: While) -> None:
        self._carry(loop, 0)
        self._run(loop.test)
        iterations = 0
        while self._values[loop.inputs[0]].any():
            iterations += 1
            if self._replaced and iterations > _MOST_ITERATIONS:
                raise GraphdbgError(f"{loop.name} does not end in {_MOST_ITERATIONS:,} iterations")
            self._run(loop.body)
            self._carry(loop, 1)
            self._run(loop.test)

    def _cond(self, cond: Cond) -> None:
        self._reveal(cond.inputs[0])
        branch = min(max(int(self._values[cond.inputs[0]]), 0), len(cond.branches) - 1)
        self._run(cond.branches[branch])
        passed = [(self._source(each), self._values[each]) for each in cond.results(branch)]
        for name, (source, value) in zip(cond.outputs, passed, strict=True):
            self._note(name, value, is_new=False, source=source)


def _is_made_once(instruction: Instruction) -> bool:
    is_outermost = instruction.context.owner is None and not isinstance(instruction, Loop)
    return is_outermost or instruction.kind is Kind.CONSTANT


def _dtype(instruction: Instruction) -> Any:
    dtype = instruction.avals[0].dtype
    return dtype if isinstance(dtype, np.dtype) else None


def _in_place_of(value: Any, other: Array) -> Any:
    if arrays.is_key(value):
        return jax.random.wrap_key_data(other, impl=jax.random.key_impl(value))
    return np.asarray(other)


def _stacked(values: list[Any], aval: Any) -> Any:
    if not values:
        return arrays.on_host(jax.numpy.zeros(aval.shape, aval.dtype))
    return jax.numpy.stack(values) if arrays.is_key(values[0]) else np.stack(values)


def _last_uses(outline: Outline) -> list[list[Value]]:
    """For each instruction outside loops and branches, the values that are done with after it."""
    last: dict[Value, int] = {}
    for k, outer in enumerate(outline.body):
        for each in all_in([outer]):
            last |= dict.fromkeys((*each.inputs, *each.outputs), k)
    finished: list[list[Value]] = [[] for _ in outline.body]
    kept = {each.inputs[0] for each in outline.results}
    for value, k in last.items():
        if value not in kept and not value.instruction.is_a_bad_literal:
            finished[k].append(value)
    return finished
