"""Graphs, their nodes, and the scopes in which nodes are made."""

from __future__ import annotations

import difflib
import re
import sys
import threading
from collections.abc import Container, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from traceback import walk_stack
from typing import Any

from graphdbg.mini.tensor import Tensor, flatten
from graphdbg.model.ordering import reachable


class Operation:
    """A node, with at most one output. Making one adds it to the default graph."""

    def __init__(self, name: str, op_type: Any, inputs: list[Tensor], attrs: Any) -> None:
        self.graph = graph = get_default_graph()
        if name in graph.operations:
            raise ValueError(f"the graph already has an operation named {name!r}")
        self.name, self.inputs, self.attrs = name, tuple(inputs), attrs
        self.op_type, self.type, self.stateful = op_type, op_type.name, op_type.stateful
        self.outputs: list[Tensor] = []
        self.control_inputs: list[Operation] = list(graph.scope.control_inputs)
        self.forward_op: Operation | None = graph.scope.forward_op
        self.updates: tuple[Operation, ...] = tuple(x.op for x in inputs[: op_type.writes])
        # An assignment must work before its variable has a value.
        self.reads = self.inputs[1:] if self.type == "Assign" else self.inputs
        self.position = graph.version
        frames = reversed(list(walk_stack(sys._getframe(1))))
        self.traceback = tuple((f.f_code.co_filename, line, f.f_code.co_name) for f, line in frames)
        graph.operations[name] = self

    def run(self, feed_dict: Any = None, session: Any = None) -> None:
        session_or_default(session).run(self, feed_dict)

    def __repr__(self) -> str:
        return f"<Operation {self.name!r} type={self.type}>"


class Scope(threading.local):
    """What the ops and variables that a thread adds to a graph inherit."""

    prefix = variable_prefix = ""
    reuse: bool | str | None = None
    control_inputs: tuple[Operation, ...] = ()
    forward_op: Operation | None = None

    @contextmanager
    def override(self, **settings: Any) -> Iterator[None]:
        previous = {key: getattr(self, key) for key in settings}
        vars(self).update(settings)
        try:
            yield
        finally:
            vars(self).update(previous)


class Graph:
    """A set of operations that only grows."""

    def __init__(self) -> None:
        self.seed: int | None = None
        self.scope = Scope()
        self.operations: dict[str, Operation] = {}
        self.variables: list[Any] = []
        self.shared_variables: dict[str, Any] = {}
        self._name_uses: dict[str, int] = {}

    @property
    def version(self) -> int:
        return len(self.operations)

    def as_default(self) -> AbstractContextManager[Graph]:
        return pushed(defaults.graphs, self)

    def get_operations(self) -> list[Operation]:
        return list(self.operations.values())

    def get_operation_by_name(self, name: str) -> Operation:
        if ":" in name:
            raise ValueError(f"{name!r} names a tensor; an operation's name has no ':'")
        if name not in self.operations:
            close = difflib.get_close_matches(name, self.operations, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise KeyError(f"the graph has no operation named {name!r}{hint}")
        return self.operations[name]

    def get_tensor_by_name(self, name: str) -> Tensor:
        op_name, colon, slot = name.partition(":")
        if not colon:
            raise ValueError(f"{name!r} names an operation; its tensor is '{name}:0'")
        outputs = self.get_operation_by_name(op_name).outputs
        if slot != "0" or not outputs:
            raise KeyError(f"operation {op_name!r} has no output {slot}")
        return outputs[0]

    def as_graph_element(self, item: Any) -> Tensor | Operation:
        if isinstance(item, str):
            return (self.get_tensor_by_name if ":" in item else self.get_operation_by_name)(item)
        if not isinstance(item, Tensor | Operation):
            raise TypeError(f"expected a tensor, operation, variable or name, got {item!r:.80}")
        if item.graph is not self:
            raise ValueError(f"{item.name} belongs to another graph")
        return item if isinstance(item, Operation) else item.op.outputs[0]

    def as_operation(self, item: Any) -> Operation:
        element = self.as_graph_element(item)
        return element if isinstance(element, Operation) else element.op

    def unique_name(self, name: str) -> str:
        """Claim `name` in the current scope. As in TensorFlow, `Add` and `add` collide."""
        base = candidate = self.scope.prefix + name
        if not re.fullmatch(r"[A-Za-z0-9.][A-Za-z0-9_.\-/>]*", base):
            raise ValueError(f"{name!r} is not a valid name: use letters, digits and _.-/")
        suffix = self._name_uses.get(base.lower(), 0)
        while candidate.lower() in self._name_uses:
            candidate, suffix = f"{base}_{suffix}", suffix + 1
        self._name_uses[base.lower()] = suffix
        self._name_uses[candidate.lower()] = 1
        return candidate


class _Defaults(threading.local):
    global_graph = Graph()

    def __init__(self) -> None:
        self.graphs: list[Graph] = []
        self.sessions: list[Any] = []


defaults = _Defaults()


@contextmanager
def pushed(stack: list[Any], item: Any) -> Iterator[Any]:
    stack.append(item)
    try:
        yield item
    finally:
        # Interactive sessions may close in any order, so `item` need not be on top.
        del stack[max(index for index, entry in enumerate(stack) if entry is item)]


def get_default_graph() -> Graph:
    return defaults.graphs[-1] if defaults.graphs else defaults.global_graph


def reset_default_graph() -> None:
    if defaults.graphs:
        raise AssertionError("cannot reset the default graph inside a graph or session block")
    _Defaults.global_graph = Graph()


def get_default_session() -> Any:
    return defaults.sessions[-1] if defaults.sessions else None


def session_or_default(session: Any) -> Any:
    if session is None and not defaults.sessions:
        raise ValueError("no default session: use `with sess.as_default():` or pass session=sess")
    return defaults.sessions[-1] if session is None else session


@contextmanager
def name_scope(name: str | None, default_name: str = "", values: Any = ()) -> Iterator[str]:
    """Open a scope in the graph of `values`. A name ending in `/` is exact; none is the root."""
    members = [value for value in flatten(values) if isinstance(value, Tensor | Operation)]
    graph = members[0].graph if members else get_default_graph()
    for member in members:
        if member.graph is not graph:
            raise ValueError(f"{members[0].name} and {member.name} belong to different graphs")
    name = name or default_name
    prefix = name if not name or name.endswith("/") else f"{graph.unique_name(name)}/"
    with graph.as_default(), graph.scope.override(prefix=prefix):
        yield prefix


def control_dependencies(items: Iterable[Any] | None) -> AbstractContextManager[None]:
    """Make new ops wait for `items`; None lifts the enclosing dependencies."""
    graph = get_default_graph()
    ops = [] if items is None else [*graph.scope.control_inputs, *map(graph.as_operation, items)]
    return graph.scope.override(control_inputs=tuple(dict.fromkeys(ops)))


def ancestors(targets: Iterable[Operation], cut: Container[Operation] = ()) -> list[Operation]:
    """`targets` and all that they need, short of `cut`, in an order in which they can run."""

    def needs(op: Operation) -> list[Operation]:
        return [] if op in cut else [tensor.op for tensor in op.reads] + op.control_inputs

    needed = (op for op in reachable(targets, needs) if op not in cut)
    return sorted(needed, key=lambda op: op.position)
