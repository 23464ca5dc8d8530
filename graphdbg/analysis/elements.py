"""Which elements of an op's input can have made which elements of its output bad.

Where the op's flow is not known, every bad element of every input counts.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from graphdbg.model.errors import GraphdbgError
from graphdbg.model.graph import SOURCE, Kind
from graphdbg.model.ops import MOVES, OPS, OTHER, UNREAD, Flow, OpExecution, Shape, Trait
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import Array, is_numeric, widened

_MOST_FOLLOWED_ELEMENTS = 1 << 25
_MISFITS = (ValueError, TypeError, LookupError, ArithmeticError)
"""What a setting that was not kept, or a shape that the flow does not foresee, leads to."""


def can_be_followed(record: TensorRecord) -> bool:
    """Whether a mask of its elements is small enough to work with."""
    return record.shape is not None and math.prod(record.shape) <= _MOST_FOLLOWED_ELEMENTS


def holds_floats(record: TensorRecord) -> bool:
    return record.dtype.startswith(("float", "bfloat", "complex"))


def value_if_kept(run: Run, record: TensorRecord) -> Array | None:
    try:
        return run.value(record)
    except GraphdbgError:
        return None


def value_of(run: Run, record: TensorRecord | None) -> Array | None:
    """None if there is no value, or it is too large to follow element by element."""
    value = value_if_kept(run, record) if record and can_be_followed(record) else None
    return None if value is None else widened(value)


def bad_elements(run: Run, record: TensorRecord) -> Array | None:
    value = value_of(run, record)
    return None if value is None else np.asarray(~np.isfinite(value))


class Reach(NamedTuple):
    cause: Array
    """The input's bad elements that reach the output's."""
    effect: Array
    """The output's bad elements that they reach."""


class Operation:
    """How one record was made from its inputs."""

    def __init__(
        self, run: Run, record: TensorRecord, inputs: list[TensorRecord | None] | None = None
    ) -> None:
        """`inputs` are given for a node that raised, whose record is no part of the run."""
        self.run, self.record = run, record
        self.inputs = run.inputs_of(record) if inputs is None else inputs
        self.node = run.graph.nodes[record.node_name]
        self.meaning = run.graph.meaning(record.node_name)
        # A record with a source has that as its only input, whatever the node's are.
        self.roles = (OTHER,) if record.source else self.meaning.roles
        self.row = OPS["route"] if record.source else self.meaning.op
        """Of the op table."""
        self.op = self.row.name
        self.flow = Flow.ANY if record.source else self.meaning.flow_to(record.output_slot)

    @property
    def is_made(self) -> bool:
        """Whether the run computed it, which is not so for a feed, a constant or a variable."""
        return self.node.kind is Kind.OP and self.record.tensor_name not in self.run.feeds

    def has(self, traits: Trait) -> bool:
        return self.row.has(traits)

    @property
    def is_a_test(self) -> bool:
        """Whether it asks if values are NaN or infinite, also as `x != x` or `abs(x) < inf`."""
        if self.op != "compare":
            return self.op == "is_bad"
        run, given = self.run, self.given
        infinite = (x for x in given if (counts := run.non_finite.get(x.order)) and counts.inf)
        has_a_bound = any(not each.shape or is_a_literal(run, each) for each in infinite)
        return has_a_bound or (len(given) == 2 and given[0] is given[1])

    def read(self) -> list[tuple[int, TensorRecord]]:
        """The inputs whose values count, each with its place."""
        pairs = enumerate(zip(self.inputs, self.roles, strict=False))
        return [(k, each) for k, (each, role) in pairs if each and role != UNREAD]

    @property
    def given(self) -> list[TensorRecord]:
        """The same inputs, without their places."""
        return [each for _, each in self.read()]

    def operand(self, role: str) -> TensorRecord | None:
        return self.inputs[self.roles.index(role)] if role in self.roles else None

    def spread(self, k: int) -> Array | None:
        """An input of an elementwise op, in the shape of the output."""
        value = self.value(k)
        if value is None or not is_numeric(value.dtype):
            return None
        try:
            return np.broadcast_to(value.reshape(self.lined_up(k)), self._execution.out_shape)
        except _MISFITS:
            return None

    @cached_property
    def _execution(self) -> OpExecution:
        run, node, record, inputs = self.run, self.node, self.record, self.inputs
        shapes = [each and each.shape for each in inputs]

        def value(k: int) -> Array | None:  # a bound method would make a reference cycle
            return value_of(run, inputs[k])

        return OpExecution(
            node.attrs, node.positions, shapes, value, record.output_slot, record.shape or ()
        )

    def value(self, k: int) -> Array | None:
        return value_of(self.run, self.inputs[k])

    def setting(self, name: str, default: Any = None) -> Any:
        """The default also stands in for a setting that cannot be worked out."""
        try:
            return self._setting(name, default)
        except _MISFITS:
            return default

    def _setting(self, name: str, default: Any = None) -> Any:
        return self.meaning.setting(name, self._execution, default)

    def lined_up(self, k: int) -> Shape:
        """An input's shape, with the ones added by which it broadcasts against the output."""
        shape, rank = self._execution.shapes[k] or (), len(self._execution.out_shape)
        before: int = self.setting("aligned", {}).get(k, rank - len(shape))
        return (1,) * before + shape + (1,) * (rank - before - len(shape))

    def follow(self, k: int, bad_input: Array, bad_output: Array) -> Reach:
        """Takes and gives boolean masks."""
        return self.follow_exactly(k, bad_input, bad_output) or Reach(bad_input, bad_output)

    def follow_exactly(self, k: int, bad_input: Array, bad_output: Array) -> Reach | None:
        """None where the op does not tell."""
        if self.record.source and bad_input.shape == bad_output.shape:
            return Reach(bad_input & bad_output, bad_input & bad_output)
        if self.flow is Flow.ANY or self.roles[k] == OTHER:
            return None
        try:
            return self._follow(k, bad_input, bad_output)
        except _MISFITS:
            return None

    def sources(self, k: int, elements: Array) -> Array | None:
        """The elements of an input that went into these of the output, if the op tells."""
        given = self.inputs[k]
        if given is None or not can_be_followed(given):
            return None
        reach = self.follow_exactly(k, np.ones(given.shape or (), bool), elements)
        return None if reach is None else np.asarray(reach.cause)

    def _follow(self, k: int, bad_input: Array, bad_output: Array) -> Reach | None:
        if self.flow in MOVES:
            places = self.places(k)
            return None if places is None else _moved(places, bad_input, bad_output)
        if self.flow is Flow.SELECT and self.roles[k] != "condition":
            condition = self.spread(self.roles.index("condition"))
            if condition is None:
                return None
            bad_output = bad_output & (condition.astype(bool) == (self.roles[k] == "then"))
        kept = self.kept_axes(k)
        return None if kept is None else _mixed(kept, bad_input, bad_output)

    def kept_axes(self, k: int) -> list[int | None] | None:
        """For each axis of an input: the output's axis that it becomes, or None if it is mixed.

        It is for the flows that compute, and gives None if the shapes do not fit the flow.
        """
        shape, made = self._execution.shapes[k] or (), self._execution.out_shape
        if self.flow is Flow.REDUCE and math.prod(made) == 1:
            return [None] * len(shape)
        try:
            kept = self._axes_by_flow(k, len(shape), len(made))
            for axis, target in enumerate(kept):
                if target is not None and 1 in (shape[axis], made[target]):
                    kept[axis] = None
                elif target is not None and shape[axis] != made[target]:
                    return None
        except _MISFITS:
            return None
        return kept

    def _axes_by_flow(self, k: int, rank: int, out_rank: int) -> list[int | None]:
        role, before = self.roles[k], out_rank - rank
        if self.flow is Flow.REDUCE and before:  # where it keeps the rank, the shapes tell the axes
            folded = _axes_named(self._setting("axes"), rank)
            left = [axis for axis in range(rank) if axis not in folded]
            if len(left) < out_rank:  # a sum that undoes a broadcast drops only leading axes
                return [None if axis in folded else before + axis for axis in range(rank)]
            targets = dict(zip(left, range(out_rank), strict=True))
            return [targets.get(axis) for axis in range(rank)]
        if before < 0:
            raise ValueError("the input does not broadcast")
        if self.flow is Flow.MATRIX_PRODUCT and role != "bias":
            if rank < 2:
                raise ValueError("a factor is no matrix")
            last = [out_rank - 2, None] if role == "a" else [None, out_rank - 1]
            last = last[::-1] if self._setting(f"transpose_{role}") else last
            return [*range(before, out_rank - 2), *last]
        before = self.setting("aligned", {}).get(k, before)
        is_along = self.flow is Flow.ALONG and role == "x"
        mixed = _axes_named(self._setting("axes"), rank) if is_along else ()
        return [None if axis in mixed else before + axis for axis in range(rank)]

    def places(self, k: int) -> Array | None:
        """For an op that moves elements about: each one's flat place in an input, or else -1."""
        try:
            return self._places(k).reshape(self._execution.out_shape)
        except _MISFITS:
            return None

    def _places(self, k: int) -> Array:
        shape = self._execution.shapes[k] or ()
        places = np.arange(math.prod(shape)).reshape(shape)
        match self.flow:
            case Flow.TRANSPOSE:
                return places.transpose(self._setting("permutation"))
            case Flow.INDEX:
                return np.asarray(places[self._setting("index")])
            case Flow.OVERWRITE:
                is_new = self.roles[k] != "x"
                result = np.full(self._execution.out_shape, -1) if is_new else places
                result[self._setting("index")] = places if is_new else -1
                return result
            case Flow.CONCAT | Flow.STACK:
                return self._joined(k, places)
        return places

    def _joined(self, k: int, places: Array) -> Array:
        parts = []
        for other, (role, shape) in enumerate(zip(self.roles, self._execution.shapes, strict=True)):
            if role == "x" and shape is None:
                raise LookupError("a part's shape is not known")
            if role == "x" and shape is not None and 0 not in shape:  # empty fits anywhere
                parts.append(places if other == k else np.full(shape, -1))
        join = np.stack if self.flow is Flow.STACK else np.concatenate
        return join(parts, self._setting("axis"))


def takers(run: Run, name: str) -> Iterator[Operation]:
    """Each execution of the nodes that take an output of this one."""
    for user in run.graph.recipients(name):
        for made in run.by_name.get(f"{user}:0", ()):
            yield Operation(run, made)


def is_given_a_fault(run: Run) -> bool:
    """Whether a NaN or an infinity came from outside: fed, loaded, or in a constant or variable."""
    operations = (Operation(run, run.records[order]) for order in run.non_finite)
    given = (x for x in operations if not x.is_made or x.op == "load" or SOURCE in x.node.attrs)
    return any(not is_a_literal(run, each.record) for each in given)


def is_a_literal(run: Run, record: TensorRecord) -> bool:
    """Whether it is one constant number, perhaps cast or broadcast, as the inf in `isfinite` is."""
    while (operation := Operation(run, record)).is_made:
        is_a_copy = not operation.row.makes_faults or operation.has(Trait.CONVERTS)
        if not is_a_copy or len(operation.given) != 1 or record.source or record.variable:
            return False
        record = operation.given[0]
    return operation.node.kind is Kind.CONSTANT and record.shape == ()


def _axes_named(setting: Any, rank: int) -> set[int]:
    return set(range(rank)) if setting is None else {int(k) % rank for k in np.ravel(setting)}


def _mixed(kept: list[int | None], bad_input: Array, bad_output: Array) -> Reach:
    """Elements affect each other if they have the same index on every axis that is kept."""
    lost = tuple(axis for axis, target in enumerate(kept) if target is None)
    new = tuple(axis for axis in range(bad_output.ndim) if axis not in kept)
    hit = bad_input.any(lost) & bad_output.any(new)
    return Reach(bad_input & np.expand_dims(hit, lost), bad_output & np.expand_dims(hit, new))


def _moved(places: Array, bad_input: Array, bad_output: Array) -> Reach:
    effect = bad_output & (places >= 0) & bad_input.reshape(-1)[places]
    cause = np.zeros(bad_input.size, bool)
    cause[places[effect]] = True
    return Reach(cause.reshape(bad_input.shape), effect)
