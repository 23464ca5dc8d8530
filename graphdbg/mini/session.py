"""Running a graph."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from graphdbg.mini.dtypes import Array, to_array
from graphdbg.mini.errors import InvalidArgumentError
from graphdbg.mini.graph import (
    Graph,
    Operation,
    Tensor,
    ancestors,
    defaults,
    get_default_graph,
    pushed,
)

_MAX_CACHED_PLANS = 256  # a program that adds ops in its loop must not also hoard their plans


@dataclass
class RunOptions:
    """`on_op(op, value)` is called for each fed tensor, then after each op that executes.

    The value is None for an op with no output. It is the run's own array: do not change it.
    """

    on_op: Callable[[Operation, Array | None], object] | None = None


@dataclass
class RunState:
    """What a stateful op can reach. All but `before` outlives the run."""

    before: dict[str, Array]
    variables: dict[str, Array]
    generators: dict[Operation, np.random.Generator]
    print_counts: Counter[Operation]


class Session:
    """Runs parts of a graph and holds its variables. `target` and `config` are ignored."""

    def __init__(self, target: str = "", graph: Graph | None = None, config: Any = None) -> None:
        if not isinstance(target, str):
            raise TypeError("the first argument of Session is a target; pass graph=... by name")
        self.graph = get_default_graph() if graph is None else graph
        self.variables: dict[str, Array] = {}
        self._generators: dict[Operation, np.random.Generator] = {}
        self._print_counts: Counter[Operation] = Counter()
        self._plans: dict[tuple[frozenset[Operation], ...], list[Operation]] = {}
        self._closed = False

    def run(
        self,
        fetches: Any,
        feed_dict: Mapping[Any, Any] | None = None,
        options: RunOptions | None = None,
        run_metadata: Any = None,
    ) -> Any:
        """The values of `fetches`, nested as they are; None for each operation."""
        if self._closed:
            raise RuntimeError("attempted to use a closed Session")
        targets: list[Operation] = []
        _map_nested(lambda fetch: targets.append(self.graph.as_operation(fetch)), fetches)
        values: dict[Operation, Any] = dict(map(self._feed, (feed_dict or {}).items()))
        plan = self._plan(frozenset(targets), frozenset(values))
        on_op = None if options is None else options.on_op
        state = RunState(dict(self.variables), self.variables, self._generators, self._print_counts)
        with np.errstate(all="ignore"):
            if on_op is not None:
                for op, value in values.items():
                    on_op(op, value)
            for op in plan:
                values[op] = value = _execute(op, [values[x.op] for x in op.reads], state)
                if on_op is not None:
                    on_op(op, value)

        def result(fetch: Any) -> Any:
            element = self.graph.as_graph_element(fetch)
            if not isinstance(element, Tensor):
                return None
            array = values[element.op]
            return array.copy() if array.ndim else array[()]

        return _map_nested(result, fetches)

    def make_callable(
        self, fetches: Any, feed_list: Sequence[Any] | None = None, accept_options: bool = False
    ) -> Callable[..., Any]:
        """A function that runs `fetches`, and takes one argument for each of `feed_list`."""
        _map_nested(self.graph.as_graph_element, fetches)
        keys = [self.graph.as_graph_element(key) for key in feed_list or ()]

        def call(*values: Any, **run_arguments: Any) -> Any:
            if len(values) != len(keys):
                raise TypeError(f"expected {len(keys)} values to feed, got {len(values)}")
            if run_arguments and not accept_options:
                raise TypeError("keyword arguments need make_callable(..., accept_options=True)")
            return self.run(fetches, dict(zip(keys, values, strict=True)), **run_arguments)

        return call

    def as_default(self) -> AbstractContextManager["Session"]:
        return pushed(defaults.sessions, self)

    def close(self) -> None:
        self._closed = True

    def __enter__(self) -> Self:
        self._with_block = ExitStack()
        self._with_block.enter_context(self.graph.as_default())
        self._with_block.enter_context(self.as_default())
        return self

    def __exit__(self, *exception: object) -> None:
        self._with_block.close()
        self.close()

    def _feed(self, item: tuple[Any, Any]) -> tuple[Operation, Array]:
        tensor = self.graph.as_graph_element(item[0])
        if not isinstance(tensor, Tensor):
            raise TypeError(f"cannot feed the operation {tensor.name}; feed a tensor")
        try:
            array = to_array(item[1], tensor.dtype, lossy=True)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"cannot feed {tensor.name}: {error}") from None
        if not tensor.shape.is_compatible_with(array.shape):
            raise ValueError(
                f"cannot feed a value of shape {array.shape} to {tensor.name}, "
                f"which has shape {tensor.shape}"
            )
        return tensor.op, array

    def _plan(self, targets: frozenset[Operation], fed: frozenset[Operation]) -> list[Operation]:
        plan = self._plans.get((targets, fed))
        if plan is None:
            if len(self._plans) >= _MAX_CACHED_PLANS:
                self._plans.clear()
            plan = self._plans[targets, fed] = ancestors(targets, cut=fed)
        return plan


class InteractiveSession(Session):
    """A session that is the default one from its creation until it is closed."""

    def __init__(self, target: str = "", graph: Graph | None = None, config: Any = None) -> None:
        super().__init__(target, graph, config)
        self._installed = ExitStack()
        self._installed.enter_context(self.as_default())
        if graph is not None:
            self._installed.enter_context(graph.as_default())

    def close(self) -> None:
        self._installed.close()
        super().close()


def _execute(op: Operation, inputs: list[Array], state: RunState) -> Array | None:
    compute = op.op_type.compute
    try:
        if op.stateful:
            result = compute(state, op, *inputs, **op.attrs)
        else:
            result = compute(*inputs, **op.attrs)
        return np.asarray(result, op.outputs[0].dtype.numpy) if op.outputs else None
    except (ArithmeticError, IndexError, TypeError, ValueError) as error:
        shapes = ", ".join(str(array.shape) for array in inputs)
        message = str(error).strip() + (f"; input shapes: {shapes}" if inputs else "")
        raise InvalidArgumentError(op, message) from None


def _map_nested(function: Callable[[Any], Any], nest: Any) -> Any:
    if isinstance(nest, Mapping):
        mapped = {key: _map_nested(function, value) for key, value in nest.items()}
        if not isinstance(nest, dict):
            return mapped
        rebuilt = copy.copy(nest)  # keeps the subclass, and a defaultdict's factory
        rebuilt.update(mapped)
        return rebuilt
    if isinstance(nest, list | tuple):
        items = [_map_nested(function, item) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    return function(nest)
