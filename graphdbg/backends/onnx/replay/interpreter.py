"""Runs a model segment by segment, and shows its values to a visitor.

A value inside a body cannot be an output of the model. So where one is wanted, the If, Loop or
Scan is carried out here, and its body is run as segments of its own. A model with no such node is
one segment.
"""

import itertools
import re
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from graphdbg.backends.onnx.graph.model import Model
from graphdbg.backends.onnx.graph.outline import Block, Instruction
from graphdbg.backends.onnx.replay.segment import Query, Segment, UnloadableError
from graphdbg.backends.onnx.values import readable

_NODE_IN_ERROR = re.compile(r"Name:'(.*?)' Status Message")


class Visitor:
    """Is shown the feeds and the wanted values, in the order of execution."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.failed_node: str | None = None
        self.latest: dict[str, Any] = {}
        """A visitor's own mark for each tensor's last value, if it wants `sources`."""

    def enter(self, block: Block) -> None:
        pass

    def add(self, tensor: str, value: Any, sources: Sequence[Any] = ()) -> None:
        """`sources` marks the value that this one passes on, or those that it stacks."""

    def leave(self, instruction: Instruction) -> None:
        pass


class _Passed(NamedTuple):
    """A value on its way into or out of a body."""

    value: Any
    sources: Sequence[Any] = ()


_ABSENT = _Passed(None)


class _Part(NamedTuple):
    segment: Segment
    is_opened: bool
    """Its one node has a body that must be seen into."""
    live: Set[str]
    """The tensors that are needed after it."""


class Interpreter:
    def __init__(self, original: Any, model: Model, query: Query) -> None:
        self.original, self.model, self.query = original, model, query
        self.parts: dict[Block, list[_Part]] = {}
        self._weights: dict[str, Segment] = {}
        self._split(model.outline.top, set())

    def run(self, feeds: Mapping[str, Any], options: Any, visitor: Visitor) -> None:
        """If a node raises, the values before it have been shown."""
        _Pass(self, options, visitor).run(feeds)

    def segment(self, instructions: Sequence[Instruction], live: Set[str]) -> Segment:
        made = {tensor for each in instructions for tensor in each.outputs}
        return Segment(self.original, self.model, self.query, instructions, made & live)

    def weight(self, tensor: str, options: Any) -> Any:
        """A weight as the runtime has it, since the program's options may override the file's."""
        if tensor not in self._weights:
            self._weights[tensor] = Segment(self.original, self.model, self.query, [], {tensor})
        return self._weights[tensor].run({}, options)[0][tensor]

    def _split(self, block: Block, live: set[str]) -> None:
        """Goes backwards, to learn which values are needed and for how long."""
        query = self.query
        groups: list[tuple[list[Instruction], bool, Set[str]]] = []
        for each in reversed(block.instructions):
            made = list(each.outputs)
            inner = list(each.inner_tensors())
            if not any(x in live or query.wants(x) for x in (*made, *inner)):
                continue
            is_replaced = any(x in query.replaced for x in (*inner, *each.reads))
            is_opened = any(map(query.wants, inner)) or (is_replaced and bool(each.bodies))
            is_last = each.name in query.cuts or any(x in query.replaced for x in made)
            if is_opened or is_last or not groups or groups[-1][1]:
                groups.append(([], is_opened, frozenset(live)))
            groups[-1][0].append(each)
            live = live.difference(made).union(each.reads)
            if is_opened:
                for body in each.bodies:
                    self._split(body, set(body.outputs))
        self.parts[block] = [
            _Part(self.segment(instructions[::-1], needed), is_opened, needed)
            for instructions, is_opened, needed in reversed(groups)
        ]


class _Pass:
    def __init__(self, interpreter: Interpreter, options: Any, visitor: Visitor) -> None:
        self._interpreter, self._options, self._visitor = interpreter, options, visitor
        self._query, self._outline = interpreter.query, interpreter.model.outline
        self._values: dict[str, Any] = {}

    def run(self, feeds: Mapping[str, Any]) -> None:
        fed = {self._outline.graph.aliases[name]: each for name, each in feeds.items()}
        self._values = {**self._query.replaced, **fed}
        for name in self._outline.top.inputs.values():
            self._visitor.add(f"{name}:0", self._values.get(f"{name}:0"))
        self._visitor.enter(self._outline.top)
        for part in self._interpreter.parts[self._outline.top]:
            self._part(part)
            for tensor in self._values.keys() - part.live - self._query.replaced.keys():
                del self._values[tensor]

    def _part(self, part: _Part) -> None:
        if part.is_opened:
            (instruction,) = part.segment.instructions
            try:
                results = self._control_flow(instruction)
            except UnloadableError as error:
                self._visitor.notes.append(f"Values inside {instruction.name} are lost. {error}")
                results = None
            if results is not None:
                for slot, result in enumerate(results[: len(instruction.proto.output)]):
                    if instruction.proto.output[slot]:
                        self._set(f"{instruction.name}:{slot}", result)
                self._visitor.leave(instruction)
                return
        self._segment(part.segment)

    def _segment(self, segment: Segment) -> None:
        try:
            whole, reduced = segment.run(self._values, self._options)
        except Exception as error:
            self._show_what_ran(segment.instructions, error)
            raise
        for instruction in segment.instructions:
            for tensor in instruction.outputs:
                if tensor in whole:
                    self._set(tensor, _Passed(whole[tensor]))
                elif tensor in reduced:
                    self._visitor.add(tensor, reduced[tensor])
            self._visitor.leave(instruction)

    def _show_what_ran(self, instructions: Sequence[Instruction], error: Exception) -> None:
        """A run that raises returns nothing, so it is made again, cut before the failing node."""
        names = [x for x in _NODE_IN_ERROR.findall(str(error)) if x in self._outline.graph.nodes]
        before = list(itertools.takewhile(lambda each: each.name not in names, instructions))
        if 0 < len(before) < len(instructions):
            read = {tensor for each in instructions for tensor in each.reads}
            with suppress(Exception):
                self._segment(self._interpreter.segment(before, read))
        self._visitor.failed_node = names[-1] if names else None

    def _set(self, tensor: str, passed: _Passed) -> None:
        value = self._values[tensor] = self._query.replaced.get(tensor, passed.value)
        if self._query.wants(tensor):
            shown = np.int64(np.size(value)) if tensor in self._query.sized else value
            self._visitor.add(tensor, shown, passed.sources)

    def _get(self, tensor: str) -> _Passed:
        is_made = tensor in self._values
        value = self._values[tensor] if is_made else self._interpreter.weight(tensor, self._options)
        source = self._visitor.latest.get(tensor)
        return _Passed(value, [source] if source else [])

    def _body(self, body: Block, given: Sequence[_Passed]) -> list[_Passed]:
        for name, passed in zip(body.inputs.values(), given, strict=True):
            self._set(f"{name}:0", passed)
        self._visitor.enter(body)
        for part in self._interpreter.parts[body]:
            self._part(part)
        return list(map(self._get, body.outputs))

    def _control_flow(self, instruction: Instruction) -> list[_Passed] | None:
        """None if no iteration ran, since only the runtime knows the shapes of the results then."""
        operands = [self._get(each) if each else _ABSENT for each in instruction.inputs]
        if instruction.proto.op_type == "If":
            return self._body(instruction.bodies[0 if _number(operands[0]) else 1], [])
        if instruction.proto.op_type == "Loop":
            return self._loop(instruction.bodies[0], *operands)
        if instruction.is_a_batched_scan:
            return self._batched_scan(instruction, *operands)
        return self._scan(instruction, operands)

    def _loop(
        self, body: Block, limit: _Passed, going: _Passed = _ABSENT, *carried: _Passed
    ) -> list[_Passed] | None:
        # The runtime gives these two as scalars or as vectors, whichever the body has declared.
        shapes = [[1] * len(each.type.tensor_type.shape.dim) for each in body.proto.input[:2]]
        is_going, rows = going.value is None or _number(going), []
        for index in itertools.count() if limit.value is None else range(_number(limit)):
            if not is_going:
                break
            counters = [np.full(shapes[0], index, np.int64), np.full(shapes[1], True)]
            going, *results = self._body(body, [*map(_Passed, counters), *carried])
            is_going, carried = _number(going), tuple(results[: len(carried)])
            rows.append(results[len(carried) :])
        return [*carried, *map(_stacked, zip(*rows, strict=True))] if rows else None

    def _scan(self, scan: Instruction, operands: Sequence[_Passed]) -> list[_Passed] | None:
        def setting(name: str) -> Any:
            return scan.attribute(name) or itertools.repeat(0)

        states = len(operands) - scan.attribute("num_scan_inputs")
        carried, rows = operands[:states], []
        directions = setting("directions" if scan.is_a_batched_scan else "scan_input_directions")
        ways = zip(operands[states:], setting("scan_input_axes"), directions, strict=False)
        scanned = [np.moveaxis(x.value, axis, 0)[:: -1 if back else 1] for x, axis, back in ways]
        for index in range(len(scanned[0])):
            slices = [_Passed(each[index, ...]) for each in scanned]
            results = self._body(scan.bodies[0], [*carried, *slices])
            carried = results[:states]
            rows.append(results[states:])
        axes, backwards = setting("scan_output_axes"), setting("scan_output_directions")
        columns = zip(zip(*rows, strict=True), axes, backwards, strict=False)
        stacks = [_stacked(each[:: -1 if back else 1], axis) for each, axis, back in columns]
        return [*carried, *stacks] if rows else None

    def _batched_scan(self, scan: Instruction, *operands: _Passed) -> list[_Passed] | None:
        """Opset 8's starts afresh for each item of a batch, and pads the short items with zeros."""
        *given, lengths = (each.value for each in operands)
        states = len(given) - scan.attribute("num_scan_inputs")
        (batch, longest), items = given[-1].shape[:2], []
        for item, length in enumerate([longest] * batch if lengths is None else lengths):
            parts = [each[item, ...] for each in given]
            parts[states:] = [each[:length] for each in parts[states:]]
            results = self._scan(scan, list(map(_Passed, parts)))
            if results is None:
                return None
            for k, (value, sources) in enumerate(results[states:], states):
                padding = np.zeros((longest - length, *value.shape[1:]), value.dtype)
                results[k] = _Passed(np.concatenate([value, padding]), sources)
            items.append(results)
        return list(map(_stacked, zip(*items, strict=True))) or None


def _number(passed: _Passed) -> int:
    return int(np.asarray(readable(passed.value)).item())


def _stacked(rows: Sequence[_Passed], axis: int = 0) -> _Passed:
    sources = [source for each in rows for source in each.sources]
    return _Passed(np.stack([each.value for each in rows], axis), sources)
