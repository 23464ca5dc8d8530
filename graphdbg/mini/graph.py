"""Graphs, their nodes and edges, and the scopes in which nodes are made."""

from __future__ import annotations

import difflib
import re
import sys
import threading
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

from graphdbg.mini.operand import Operand
from graphdbg.mini.shapes import TensorShape, merge

if TYPE_CHECKING:
    from graphdbg.mini.dtypes import DType
    from graphdbg.mini.op_type import OpType
    from graphdbg.mini.session import Session

T = TypeVar("T")
Stack = tuple[tuple[str, int, str], ...]
_VALID_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_.\-/>]*")


class GraphKeys:
    """The names of the standard collections."""

    GLOBAL_VARIABLES = "variables"
    TRAINABLE_VARIABLES = "trainable_variables"
    GLOBAL_STEP = "global_step"
    UPDATE_OPS = "update_ops"


class Tensor(Operand):
    """The output of an operation."""

    def __init__(self, op: Operation, dtype: DType, shape: TensorShape) -> None:
        self.op, self.graph, self.name = op, op.graph, f"{op.name}:0"
        self.dtype, self.shape = dtype, shape

    def value(self) -> Tensor:
        return self

    def eval(self, feed_dict: Any = None, session: Session | None = None) -> Any:
        return _given_or_default(session).run(self, feed_dict)

    def set_shape(self, shape: Any) -> None:
        if not self.shape.is_compatible_with(shape):
            raise ValueError(f"{self.name} has shape {self.shape}, which cannot be {shape}")
        known = [dims for dims in (self.shape.dims, TensorShape(shape).dims) if dims is not None]
        self.shape = TensorShape(merge(*known) if known else None)


class Operation:
    """A node, with at most one output. Making one adds it to the graph."""

    def __init__(
        self,
        graph: Graph,
        name: str,
        op_type: OpType,
        inputs: Sequence[Tensor],
        attrs: dict[str, Any],
    ) -> None:
        if name in graph._operations:
            raise ValueError(f"the graph already has an operation named {name!r}")
        self.graph, self.name, self.attrs = graph, name, attrs
        self.op_type, self.type, self.stateful = op_type, op_type.name, op_type.stateful
        self.inputs = tuple(inputs)
        self.outputs: list[Tensor] = []
        self.control_inputs = list(graph.scope.control_inputs)
        self.forward_op = graph.scope.forward_op
        self.updates = tuple(tensor.op for tensor in inputs[: op_type.writes])
        # An op that overwrites its variables must work before they have a value.
        self.reads = self.inputs[op_type.writes :] if op_type.overwrites else self.inputs
        self.position = graph.version
        stack = _current_stack()
        self.traceback = graph._stacks.setdefault(stack, stack)
        graph._operations[name] = self

    def run(self, feed_dict: Any = None, session: Session | None = None) -> None:
        _given_or_default(session).run(self, feed_dict)

    def __repr__(self) -> str:
        return f"<Operation {self.name!r} type={self.type}>"


class Scope(threading.local):
    """What the ops that a thread adds to a graph inherit."""

    prefix = ""
    control_inputs: tuple[Operation, ...] = ()
    forward_op: Operation | None = None
    variable_scope: Any = None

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
        self._operations: dict[str, Operation] = {}
        self._name_uses: dict[str, int] = {}
        self._collections: dict[str, list[Any]] = {}
        self._stacks: dict[Stack, Stack] = {}  # ops made in a loop share one stack

    @property
    def version(self) -> int:
        return len(self._operations)

    def as_default(self) -> AbstractContextManager[Graph]:
        return pushed(defaults.graphs, self)

    def get_operations(self) -> list[Operation]:
        return list(self._operations.values())

    def get_operation_by_name(self, name: str) -> Operation:
        if ":" in name:
            raise ValueError(f"{name!r} names a tensor; an operation's name has no ':'")
        if name not in self._operations:
            close = difflib.get_close_matches(name, self._operations, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise KeyError(f"the graph has no operation named {name!r}{hint}")
        return self._operations[name]

    def get_tensor_by_name(self, name: str) -> Tensor:
        op_name, colon, slot = name.partition(":")
        if not colon:
            raise ValueError(f"{name!r} names an operation; its tensor is '{name}:0'")
        outputs = self.get_operation_by_name(op_name).outputs
        if slot != "0" or not outputs:
            raise KeyError(f"operation {op_name!r} has no output {slot}")
        return outputs[0]

    def as_graph_element(self, item: Any) -> Tensor | Operation:
        """The tensor or operation meant by a tensor, operation, variable or name."""
        if isinstance(item, str):
            return (self.get_tensor_by_name if ":" in item else self.get_operation_by_name)(item)
        if not isinstance(item, Operand | Operation):
            raise TypeError(f"expected a tensor, operation, variable or name, got {item!r:.80}")
        if item.graph is not self:
            raise ValueError(f"{item.name} belongs to another graph")
        return item if isinstance(item, Operation) else item.op.outputs[0]

    def as_operation(self, item: Any) -> Operation:
        element = self.as_graph_element(item)
        return element if isinstance(element, Operation) else element.op

    def add_to_collection(self, name: str, value: Any) -> None:
        self._collections.setdefault(name, []).append(value)

    def get_collection(self, name: str, scope: str | None = None) -> list[Any]:
        """A copy of a collection; with `scope`, the items whose names start with that regex."""
        items = self._collections.get(name, [])
        return [item for item in items if not scope or re.match(scope, getattr(item, "name", ""))]

    def unique_name(self, name: str) -> str:
        """Claim `name` in the current scope. As in TensorFlow, `Add` and `add` collide."""
        base = candidate = self.scope.prefix + name
        if not _VALID_NAME.fullmatch(base):
            raise ValueError(f"{name!r} is not a valid name: use letters, digits and _.-/")
        suffix = self._name_uses.get(base.lower(), 0)
        while candidate.lower() in self._name_uses:
            candidate, suffix = f"{base}_{suffix}", suffix + 1
        self._name_uses[base.lower()] = suffix
        self._name_uses[candidate.lower()] = 1
        return candidate

    @contextmanager
    def name_scope(self, name: str | None) -> Iterator[str]:
        """Open a scope. A name ending in `/` is taken as it is; an empty one is the root."""
        prefix = (name or "") if not name or name.endswith("/") else f"{self.unique_name(name)}/"
        with self.scope.override(prefix=prefix):
            yield prefix

    def control_dependencies(self, items: Iterable[Any] | None) -> AbstractContextManager[None]:
        """Make new ops wait for `items`; None lifts the enclosing dependencies."""
        ops = [] if items is None else [*self.scope.control_inputs, *map(self.as_operation, items)]
        return self.scope.override(control_inputs=tuple(dict.fromkeys(ops)))


class _Defaults(threading.local):
    global_graph = Graph()

    def __init__(self) -> None:
        self.graphs: list[Graph] = []
        self.sessions: list[Session] = []


defaults = _Defaults()


@contextmanager
def pushed(stack: list[T], item: T) -> Iterator[T]:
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


def get_default_session() -> Session | None:
    return defaults.sessions[-1] if defaults.sessions else None


def flatten(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from flatten(value)
        else:
            yield value


def graph_of(values: Iterable[Any]) -> Graph:
    """The graph that holds the tensors among `values`, or else the default graph."""
    members = [value for value in flatten(values) if isinstance(value, Operand | Operation)]
    for member in members[1:]:
        if member.graph is not members[0].graph:
            raise ValueError(f"{members[0].name} and {member.name} belong to different graphs")
    return members[0].graph if members else get_default_graph()


@contextmanager
def name_scope(
    name: str | None, default_name: str | None = None, values: Iterable[Any] = ()
) -> Iterator[str]:
    """Open a name scope in the graph of `values`, and make that graph the default."""
    with graph_of(values).as_default() as graph, graph.name_scope(name or default_name) as prefix:
        yield prefix


def control_dependencies(control_inputs: Iterable[Any] | None) -> AbstractContextManager[None]:
    return get_default_graph().control_dependencies(control_inputs)


def device(device_name: str | None) -> AbstractContextManager[None]:
    """Accepted and ignored: everything runs on the CPU."""
    return nullcontext()


def add_to_collection(name: str, value: Any) -> None:
    get_default_graph().add_to_collection(name, value)


def get_collection(key: str, scope: str | None = None) -> list[Any]:
    return get_default_graph().get_collection(key, scope)


def ancestors(targets: Iterable[Operation], cut: Container[Operation] = ()) -> list[Operation]:
    """`targets` and all that they need, short of `cut`, in an order in which they can run."""
    needed: set[Operation] = set()
    pending = list(targets)
    while pending:
        op = pending.pop()
        if op not in needed and op not in cut:
            needed.add(op)
            pending += [tensor.op for tensor in op.reads] + op.control_inputs
    return sorted(needed, key=lambda op: op.position)


def _given_or_default(session: Session | None) -> Session:
    session = get_default_session() if session is None else session
    if session is None:
        raise ValueError("no default session: use `with sess.as_default():` or pass session=sess")
    return session


def _current_stack() -> Stack:
    frames = []
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        frames.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        frame = frame.f_back
    return tuple(reversed(frames))
