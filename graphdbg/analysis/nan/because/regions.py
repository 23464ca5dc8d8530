"""Some elements of a tensor, and the elements that they were made from."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from graphdbg.analysis.elements import Operation, holds_floats, value_of
from graphdbg.model.graph import Kind, Node
from graphdbg.model.ops import OTHER, Flow
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import Array, is_numeric


@dataclass(frozen=True, eq=False)
class Region:
    run: Run
    record: TensorRecord
    mask: Array

    @classmethod
    def at(cls, run: Run, record: TensorRecord, index: tuple[int, ...]) -> "Region":
        mask = np.zeros(record.shape or (), bool)
        mask[index] = True
        return cls(run, record, mask)

    @cached_property
    def operation(self) -> Operation:
        return Operation(self.run, self.record)

    @property
    def node(self) -> Node:
        return self.run.graph.nodes[self.record.node_name]

    @property
    def op(self) -> str:
        """Empty for what no op of the run has made."""
        is_made = self.node.kind is Kind.OP and self.record.tensor_name not in self.run.feeds
        return self.operation.op if is_made else ""

    @cached_property
    def values(self) -> Array:
        """Flat, and empty if they were not kept. Complex ones are given by their size."""
        whole = value_of(self.run, self.record)
        if whole is None or not is_numeric(whole.dtype):
            return np.zeros(0)
        chosen = whole[self.mask]
        return np.asarray(np.abs(chosen) if chosen.dtype.kind == "c" else chosen, np.float64)

    @property
    def value(self) -> float:
        """The first of them."""
        return float(self.values[0]) if self.values.size else math.nan

    @property
    def is_scalar(self) -> bool:
        return self.mask.size == 1

    @property
    def is_a_copy(self) -> bool:
        """Whether its elements are those of its inputs, moved about."""
        operation = self.operation
        is_moved = not operation.meaning.op.makes_faults and operation.flow is not Flow.ANY
        return self.op == "route" or (is_moved and self.op not in ("", "bounded", "clamp", "neg"))

    def where(self, chosen: Array) -> "Region":
        """`chosen` has one entry for each of `values`."""
        mask = np.zeros_like(self.mask)
        mask[self.mask] = chosen
        return Region(self.run, self.record, mask)

    def first(self) -> "Region":
        return self.where(np.arange(self.values.size) == 0) if self.values.size > 1 else self

    def source(self, k: int) -> "Region | None":
        record, mask = self.operation.inputs[k], self.operation.sources(k, self.mask)
        if record is None or mask is None or not mask.any():
            return None
        return Region(self.run, record, mask)

    def sources(self, *roles: str) -> list["Region"]:
        """Of the operands that are numbers to compute with, or of those that are named."""
        found = (
            self.source(k)
            for k, _ in (self.operation.read() if self.op else ())
            if (role := self.operation.roles[k]) in roles
            or not (roles or (role in ("condition", OTHER) and not self.record.source))
        )
        return [each for each in found if each is not None]

    def uncopied(self) -> "Region":
        """Where the elements were computed. Of several places, the first."""
        region = self
        while region.is_a_copy and (sources := region.sources()):
            region = sources[0]
        return region

    @property
    def is_a_mask(self) -> bool:
        whole = value_of(self.run, self.record)
        return not holds_floats(self.record) or bool(
            whole is not None and whole.ndim and not self.op and ((whole == 0) | (whole == 1)).all()
        )
