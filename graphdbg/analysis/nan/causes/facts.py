"""What an origin saw and made, at the first element that went bad there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphdbg.analysis.elements import Operation, bad_elements, value_of
from graphdbg.analysis.nan.origin import Origin
from graphdbg.analysis.samples.batch import sample_at
from graphdbg.model.graph import Kind
from graphdbg.model.ops import UNREAD, Flow, Trait
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import Array, NonFinite, index_of, is_numeric, largest_finite


@dataclass
class OpInput:
    name: str
    role: str
    record: TensorRecord | None
    index: tuple[int, ...] | None
    """The element that went into the first bad one, where the op tells."""
    value: float
    view_of: TensorRecord | None = None
    """The tensor whose elements it has in another shape, if that has the better name."""


@dataclass
class Facts:
    origin: Origin
    operation: Operation
    count: int
    index: tuple[int, ...] | None
    """Of the first element that went bad here."""
    result: float
    operands: Sequence[OpInput]
    """In the order of the node's inputs."""

    def __getitem__(self, role: str) -> float:
        """An operand's value at the bad element; NaN if it is not known."""
        return next((each.value for each in self.operands if each.role == role), math.nan)

    def whole(self, role: str) -> Array | None:
        return value_of(self.origin.run, self.operation.operand(role))

    @property
    def faults_given(self) -> list[NonFinite]:
        """The counts of the inputs that were read and are not finite."""
        faults = self.origin.run.non_finite
        records = (each.record for each in self.operands if each.role != UNREAD)
        return [faults[each.order] for each in records if each and each.order in faults]

    @property
    def in_sample(self) -> str:
        """For an origin that came from outside: words that name its sample, if that is known."""
        sample = sample_at(self.origin.run, self.origin.record, self.index or ())
        return "" if sample is None else f" in sample {sample}"

    @property
    def dtype(self) -> str:
        return self.origin.record.dtype

    @property
    def largest(self) -> str:
        return f"{largest_finite(self.dtype):.5g}"


def facts_of(origin: Origin) -> Facts:
    run, record = origin.run, origin.record
    operation = Operation(run, record)
    counts, value = run.non_finite[record.order], value_of(run, record)
    mask = bad_elements(run, record) if origin.elements is None else origin.elements
    count, first = counts.total, counts.first
    result = math.nan if counts.nan else math.inf if counts.positive_inf else -math.inf
    if mask is not None and value is not None:
        # Where an intended infinity became NaN, the infinities that merely pass are not at fault.
        inputs_are_bad = any(each and each.order in run.non_finite for each in operation.inputs)
        mask = nans if inputs_are_bad and (nans := mask & np.isnan(value)).any() else mask
        count, first = int(np.count_nonzero(mask)), int(mask.argmax())
        result = float(value.flat[first].real)
    index = index_of(first, record.shape or ()) if first >= 0 else None
    names = () if origin.is_input else [record.source[0]] if record.source else origin.node.inputs
    operands = [_operand(operation, k, name, index) for k, name in enumerate(names)]
    return Facts(origin, operation, count, index, result, operands)


def _operand(operation: Operation, k: int, name: str, index: tuple[int, ...] | None) -> OpInput:
    array, at = operation.value(k), None
    is_elementwise = operation.flow in (Flow.ELEMENTWISE, Flow.SELECT)
    if array is not None and is_numeric(array.dtype):
        if array.size == 1:
            at = (0,) * array.ndim
        elif index and is_elementwise and (kept := operation.kept_axes(k)):
            at = tuple(0 if axis is None else index[axis] for axis in kept)
    found = math.nan if array is None or at is None else float(array[at].real)
    operand = OpInput(name, operation.roles[k], operation.inputs[k], at, found)
    return named_input(operation.run, operand)


def named_input(run: Run, operand: OpInput) -> OpInput:
    """The input under the name of its original, in place of a copy's, such as `detach:0`."""
    if operand.record is None:
        return operand
    same = original_of(run, operand.record)
    base = _before(run, same, is_same=False)
    name = operand.name if same is operand.record else same.tensor_name
    return replace(operand, name=name, record=same, view_of=None if base is same else base)


def original_of(run: Run, record: TensorRecord) -> TensorRecord:
    return _before(run, record, is_same=True)


def _before(run: Run, record: TensorRecord, is_same: bool) -> TensorRecord:
    """Goes back through unnamed views, or with `is_same` only through unchanged copies."""
    while (operation := Operation(run, record)).op != "route":
        node, given = operation.node, operation.operand("x")
        if given is None or not node.is_unnamed or node.kind is not Kind.OP:
            break
        is_alike = (given.shape, given.missing) == (record.shape, record.missing)
        is_exact = operation.flow is Flow.ELEMENTWISE and not operation.row.makes_faults
        is_a_copy = is_alike and is_exact and operation.has(Trait.COPIES)
        if not (is_a_copy if is_same else operation.has(Trait.VIEW)):
            break
        record = given
    return record
