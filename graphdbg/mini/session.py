"""Running a graph."""

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from graphdbg.mini import graph as graphs
from graphdbg.mini.errors import InvalidArgumentError, no_such_member
from graphdbg.mini.graph import Graph, Operation
from graphdbg.mini.op_type import KERNEL_ERRORS
from graphdbg.mini.tensor import Array, Tensor, flatten, to_array


@dataclass
class RunOptions:
    """`on_op(op, value)` sees each feed, then each op that executes. It must not change `value`."""

    on_op: Callable[[Operation, Array | None], object] | None = None


class GPUOptions(SimpleNamespace):
    """Takes any setting and ignores it, since there is only the CPU."""


class ConfigProto(SimpleNamespace):
    """Likewise."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**{"gpu_options": GPUOptions(), "device_count": {}, **settings})


@dataclass
class RunState:
    before: dict[str, Array]  # the variables as the run found them
    variables: dict[str, Array]
    memory: dict[Operation, Any]  # what an op keeps between runs, such as its random generator


class Session:
    """Runs parts of a graph and holds its variables. `target` and `config` are ignored."""

    __getattr__ = no_such_member

    def __init__(self, target: str = "", graph: Graph | None = None, config: Any = None) -> None:
        if not isinstance(target, str):
            raise TypeError("the first argument of Session is a target; pass graph=... by name")
        self.graph = graph or graphs.get_default_graph()
        self.variables: dict[str, Array] = {}
        self._memory: dict[Operation, Any] = {}
        self._plan = lru_cache(256)(graphs.ancestors)
        self._installed = ExitStack()
        self._closed = False

    def run(
        self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None
    ) -> Any:
        """The values of `fetches`, nested as they are; None for each operation."""
        if self._closed:
            raise RuntimeError("attempted to use a closed Session")
        targets = frozenset(map(self.graph.as_operation, flatten(fetches)))
        values: dict[Operation, Any] = dict(self._feed(*item) for item in (feed_dict or {}).items())
        on_op = (options and options.on_op) or (lambda op, value: None)
        state = RunState(dict(self.variables), self.variables, self._memory)
        with np.errstate(all="ignore"):
            for op, value in values.items():
                on_op(op, value)
            for op in self._plan(targets, frozenset(values)):
                values[op] = _execute(op, [values[x.op] for x in op.reads], state)
                on_op(op, values[op])
        return self._results(fetches, values)

    def make_callable(
        self, fetches: Any, feed_list: Any = None, accept_options: bool = False
    ) -> Callable[..., Any]:
        """A function that runs `fetches`, and takes one argument for each of `feed_list`."""
        for fetch in flatten(fetches):
            self.graph.as_graph_element(fetch)
        keys = [self.graph.as_graph_element(key) for key in feed_list or ()]

        def call(*values: Any, **run_arguments: Any) -> Any:
            if len(values) != len(keys):
                raise TypeError(f"expected {len(keys)} values to feed, got {len(values)}")
            if run_arguments and not accept_options:
                raise TypeError("keyword arguments need make_callable(..., accept_options=True)")
            return self.run(fetches, dict(zip(keys, values, strict=True)), **run_arguments)

        return call

    def as_default(self) -> AbstractContextManager["Session"]:
        return graphs.pushed(graphs.defaults.sessions, self)

    def close(self) -> None:
        self._installed.close()
        self._closed = True

    def __enter__(self) -> Self:
        self._with_block = ExitStack()
        self._with_block.enter_context(self.graph.as_default())
        self._with_block.enter_context(self.as_default())
        return self

    def __exit__(self, *exception: object) -> None:
        self._with_block.close()
        self.close()

    def _feed(self, key: Any, value: Any) -> tuple[Operation, Array]:
        tensor = self.graph.as_graph_element(key)
        if not isinstance(tensor, Tensor):
            raise TypeError(f"cannot feed the operation {tensor.name}; feed a tensor")
        try:
            array = to_array(value, tensor.dtype, lossy=True)
        except (TypeError, ValueError) as error:
            raise type(error)(f"cannot feed {tensor.name}: {error}") from None
        # The shapes of computed tensors rest on guesses, so only declared ones are enforced.
        if not tensor.op.inputs and not tensor.fits(array.shape):
            raise ValueError(f"cannot feed shape {array.shape} to {tensor.name} {tensor.shape}")
        return tensor.op, array

    def _results(self, nest: Any, values: dict[Operation, Any]) -> Any:
        if isinstance(nest, Mapping):
            rebuilt = copy.copy(nest) if isinstance(nest, dict) else {}  # keeps a dict's subclass
            rebuilt.update({key: self._results(item, values) for key, item in nest.items()})
            return rebuilt
        if isinstance(nest, list | tuple):
            items = [self._results(item, values) for item in nest]
            return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
        element = self.graph.as_graph_element(nest)
        return values[element.op].copy()[()] if isinstance(element, Tensor) else None


class InteractiveSession(Session):
    """A session that is the default one from its creation until it is closed."""

    def __init__(self, target: str = "", graph: Graph | None = None, config: Any = None) -> None:
        super().__init__(target, graph, config)
        self._installed.enter_context(self.as_default())
        if graph is not None:
            self._installed.enter_context(graph.as_default())


def _execute(op: Operation, inputs: list[Array], state: RunState) -> Array | None:
    try:
        result = op.op_type.compute(*((state, op) if op.stateful else ()), *inputs, **op.attrs)
        return np.asarray(result, op.outputs[0].dtype.numpy) if op.outputs else None
    except KERNEL_ERRORS as error:
        shapes = f"; input shapes: {[array.shape for array in inputs]}" if inputs else ""
        raise InvalidArgumentError(op, str(error).strip() + shapes) from None
