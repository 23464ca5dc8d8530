"""Which elements of an op's input can have made which elements of its output bad.

Where the op's flow is not known, every bad element of every input counts.
"""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from graphdbg.model.errors import GraphdbgError
from graphdbg.model.ops import MOVES, OPS, OTHER, UNREAD, Execution, Flow, Shape, Trait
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


def value_of(run: Run, record: TensorRecord | None) -> Array | None:
    """None if there is no value, or it is too large to follow element by element."""
    if record is None or record.missing or not can_be_followed(record):
        return None
    try:
        return widened(run.value(record))
    except GraphdbgError:
        return None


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
        self.meaning = run.graph.meaning(record.node_name)
        # A record with a source has that as its only input, whatever the node's are.
        self.roles = (OTHER,) if record.source else self.meaning.roles
        self.row = OPS["route"] if record.source else self.meaning.op
        """Of the op table."""
        self.flow = Flow.ANY if record.source else self.meaning.flow_to(record.output_slot)

    @property
    def op(self) -> str:
        return self.row.name

    def has(self, traits: Trait) -> bool:
        return self.row.has(traits)

    @property
    def is_a_test(self) -> bool:
        """Whether it asks if values are NaN or infinite, also as `x != x` or `abs(x) < inf`."""
        if self.op != "compare":
            return self.op == "is_bad"
        given = [each for _, each in self.read()]
        scalars = (self.run.non_finite.get(each.order) for each in given if not each.shape)
        return (len(given) == 2 and given[0] is given[1]) or any(x and x.inf for x in scalars)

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
    def _execution(self) -> Execution:
        node, record = self.run.graph.nodes[self.record.node_name], self.record
        shapes = [each and each.shape for each in self.inputs]
        run, inputs = self.run, self.inputs

        def value(k: int) -> Array | None:  # a bound method would make a reference cycle
            return value_of(run, inputs[k])

        return Execution(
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

    def _follow(self, k: int, bad_input: Array, bad_output: Array) -> Reach:
        role = self.roles[k]
        match self.flow:
            case Flow.SELECT if role != "condition":
                bad_output = bad_output & (self._condition() == (role == "then"))
            case Flow.REDUCE:
                return self._through_reduction(bad_input, bad_output)
            case Flow.ALONG if role == "x":
                axes = axes_named(self._setting("axes"), bad_input.ndim)
                return _grouped(bad_input, bad_output, bad_input.shape, axes)
            case Flow.MATRIX_PRODUCT if role != "bias":
                return self._through_product(role, bad_input, bad_output)
        if (places := self._places(k, bad_input.shape)) is not None:
            return _moved(places.reshape(bad_output.shape), bad_input, bad_output)
        return _grouped(bad_input, bad_output, self.lined_up(k))

    def places(self, k: int) -> Array | None:
        """For an op that moves elements about: each one's flat place in an input, or else -1."""
        try:
            places = self._places(k, self._execution.shapes[k] or ())
            return None if places is None else places.reshape(self._execution.out_shape)
        except _MISFITS:
            return None

    def _places(self, k: int, shape: Shape) -> Array | None:
        if self.flow not in MOVES:
            return None
        places = np.arange(math.prod(shape)).reshape(shape)
        match self.flow:
            case Flow.TRANSPOSE:
                return places.transpose(self._setting("permutation"))
            case Flow.INDEX:
                return np.asarray(places[self._setting("index")])
            case Flow.OVERWRITE:
                return self._put(self.roles[k], places)
            case Flow.CONCAT | Flow.STACK:
                return self._joined(k, places)
        return places

    def _condition(self) -> Array:
        k = self.roles.index("condition")
        condition = self.value(k)
        if condition is None:
            raise LookupError("the condition was not kept")
        return condition.astype(bool).reshape(self.lined_up(k))

    def _through_reduction(self, bad_input: Array, bad_output: Array) -> Reach:
        shape = bad_input.shape
        if bad_output.ndim in (0, len(shape)):  # the shapes alone tell the axes
            kept = bad_output.shape or (1,) * len(shape)
        else:
            axes = axes_named(self._setting("axes"), len(shape))
            kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
        reach = _grouped(bad_input, bad_output.reshape(kept), shape)
        return Reach(reach.cause, reach.effect.reshape(bad_output.shape))

    def _through_product(self, role: str, bad_input: Array, bad_output: Array) -> Reach:
        factors = (self._execution.shapes[self.roles.index(each)] for each in "ab")
        if any(shape is None or len(shape) < 2 for shape in factors):
            raise ValueError("a factor is no matrix")
        flipped = self._setting(f"transpose_{role}")
        matrix = bad_input.swapaxes(-1, -2) if flipped else bad_input
        lines = np.asarray(matrix.any(-1 if role == "a" else -2, keepdims=True))
        reach = _grouped(lines, bad_output, (1,) * (bad_output.ndim - lines.ndim) + lines.shape)
        cause = matrix & reach.cause
        return Reach(cause.swapaxes(-1, -2) if flipped else cause, reach.effect)

    def _put(self, role: str, places: Array) -> Array:
        result = places.copy() if role == "x" else np.full(self._execution.out_shape, -1)
        result[self._setting("index")] = -1 if role == "x" else places
        return result

    def _joined(self, k: int, places: Array) -> Array:
        parts = []
        for other, (role, shape) in enumerate(zip(self.roles, self._execution.shapes, strict=True)):
            if role == "x" and shape is None:
                raise LookupError("a part's shape is not known")
            if role == "x" and shape is not None and 0 not in shape:  # empty fits anywhere
                parts.append(places if other == k else np.full(shape, -1))
        join = np.stack if self.flow is Flow.STACK else np.concatenate
        return join(parts, self._setting("axis"))


def axes_named(setting: Any, rank: int) -> set[int]:
    return set(range(rank)) if setting is None else {int(k) % rank for k in np.ravel(setting)}


def _grouped(
    bad_input: Array, bad_output: Array, shape: Shape, mixed: set[int] | None = None
) -> Reach:
    """Elements affect each other along the axes that either side lacks, and along `mixed`."""
    source = bad_input.reshape(shape)
    sizes = zip(shape, bad_output.shape, strict=True)
    axes = {axis for axis, (given, made) in enumerate(sizes) if given != made}
    if any(1 not in (shape[axis], bad_output.shape[axis]) for axis in axes - (mixed or set())):
        raise ValueError("the shapes do not broadcast")
    along = tuple(axes | (mixed or set()))
    hit = source.any(along, keepdims=True) & bad_output.any(along, keepdims=True)
    return Reach((source & hit).reshape(bad_input.shape), bad_output & hit)


def _moved(places: Array, bad_input: Array, bad_output: Array) -> Reach:
    effect = bad_output & (places >= 0) & bad_input.reshape(-1)[places]
    cause = np.zeros(bad_input.size, bool)
    cause[places[effect]] = True
    return Reach(cause.reshape(bad_input.shape), effect)
