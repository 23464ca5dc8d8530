"""The parts from which an adapter writes down what its framework's ops mean.

A translation imports no framework, since it must also serve a dump on another machine.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from graphdbg.model.graph import WRITE_ONLY, Node
from graphdbg.model.ops import OPS, OTHER, UNREAD, Meaning, OpExecution, unknown
from graphdbg.model.values import Array

Setting = Callable[[OpExecution], Any]


class Row:
    """One of a framework's ops, as an op of `model.ops`.

    `arguments` gives the role of each of the framework's arguments, in the framework's order; by
    default they are the op's operands. One that ends in `*` stands for all from there on, or with
    `trailing` for all but so many last ones.
    """

    def __init__(
        self, op: str, arguments: str | None = None, *, trailing: int = 0, **settings: Any
    ) -> None:
        self.op = OPS[op]
        self._roles = (self.op.operands if arguments is None else arguments).split()
        self._trailing = trailing
        self._settings = settings
        self._meanings: dict[tuple[int, ...] | int, Meaning] = {}
        allowed = {*self.op.operands.replace("*", "").split(), OTHER, UNREAD}
        if strangers := {role.rstrip("*") for role in self._roles} - allowed:
            raise ValueError(f"{op} has no operand {', '.join(strangers)}")

    def meaning_of(self, node: Node) -> Meaning:
        key = node.schema.positions or len(node.inputs)
        if key not in self._meanings:
            positions = node.positions
            count = len(positions) - self._trailing
            roles = [self._role(each) if k < count else OTHER for k, each in enumerate(positions)]
            self._meanings[key] = Meaning(self.op, tuple(roles), self._settings)
        return self._meanings[key]

    def _role(self, position: int) -> str:
        if position == WRITE_ONLY:
            return UNREAD
        if position < len(self._roles):
            return self._roles[position].rstrip("*")
        return self._roles[-1][:-1] if self._roles and self._roles[-1].endswith("*") else OTHER


Entry = Row | Callable[[Node], Row | None]
"""A function chooses the row where that depends on attributes or on the op's version."""


def rows(names: str | Iterable[str], entry: Entry) -> dict[str, Entry]:
    return dict.fromkeys(names.split() if isinstance(names, str) else names, entry)


def translated(node: Node, entry: Entry | None) -> Meaning:
    row = entry(node) if callable(entry) else entry
    return unknown(len(node.inputs)) if row is None else row.meaning_of(node)


def attribute(name: str, default: Any = None) -> Setting:
    return lambda execution: execution.attrs.get(name, default)


def argument(position: int, default: Any = None) -> Setting:
    def setting(execution: OpExecution) -> Any:
        value = execution.argument(position)
        return default if value is None else value.tolist()

    return setting


def at_axis(execution: OpExecution, axis: int, item: Any) -> tuple[Any, ...]:
    """An index that applies `item` to one axis of the first argument."""
    return (*[slice(None)] * (axis % len(execution.shape())), item)


def piece(execution: OpExecution, axis: int, sizes: Sequence[int]) -> tuple[Any, ...]:
    """The index of this output of a split. `sizes` are those of the outputs before it, at least."""
    start = sum(sizes[: execution.slot])
    return at_axis(execution, axis, slice(start, start + execution.out_shape[axis]))


def along_axis(indices: Array | None, axis: int) -> tuple[Any, ...]:
    """The index of a gather in which `indices` has one entry for each element of the result."""
    if indices is None:
        raise LookupError("there are no indices")
    index: list[Any] = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices
    return tuple(index)
