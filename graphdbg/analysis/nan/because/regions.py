"""Some elements of a tensor, and the elements that they were made from."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from graphdbg.analysis.elements import Operation, holds_floats, value_of
from graphdbg.model.ops import OTHER, Flow, Trait
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import Array, index_of, is_numeric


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
    def op(self) -> str:
        """The name of the op that made it. Empty for a feed, a constant or a variable."""
        return self.operation.op if self.operation.is_made else ""

    def has(self, traits: Trait) -> bool:
        return bool(self.op) and self.operation.has(traits)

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
    def index(self) -> tuple[int, ...]:
        """The index of the region's first element."""
        return index_of(int(self.mask.argmax()), self.mask.shape) if self.mask.size else ()

    @property
    def place(self) -> str:
        """Such as ` at [5, 2]`. Empty in a scalar."""
        return f" at {list(self.index)}" if self.index else ""

    @property
    def is_scalar(self) -> bool:
        return self.mask.size == 1

    @property
    def is_a_copy(self) -> bool:
        """Whether its elements are those of its inputs, moved about."""
        operation = self.operation
        is_moved = not operation.row.makes_faults and operation.flow is not Flow.ANY
        computes = self.has(Trait.ACTIVATES | Trait.KEEPS_ZERO)
        return self.op == "route" or (bool(self.op) and is_moved and not computes)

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
        """The elements that these were made from: in the named operands, or in all numeric ones."""
        operation = self.operation
        if not roles:
            passed_over = () if self.record.source else ("condition", OTHER)
            roles = tuple(role for role in operation.roles if role not in passed_over)
        read = operation.read() if self.op else []
        found = (self.source(k) for k, _ in read if operation.roles[k] in roles)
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
