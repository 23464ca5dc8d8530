"""Optimizers: `tf.train`."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from graphdbg.mini.arrays import Name, cast, zeros
from graphdbg.mini.autodiff import gradients
from graphdbg.mini.dtypes import Array, int64
from graphdbg.mini.effects import group
from graphdbg.mini.graph import GraphKeys, Operation, Tensor, flatten, get_default_graph, graph_of
from graphdbg.mini.op_type import convert_to_tensor
from graphdbg.mini.variables import Variable, assign, assign_add, reference, update_type

__all__ = ["AdamOptimizer", "GradientDescentOptimizer", "Optimizer", "get_or_create_global_step"]

Step = tuple[Tensor | None, Variable]


class Optimizer:
    """Turns gradients into an op that updates variables."""

    def __init__(self, name: str, **settings: Any) -> None:
        self._name, self._settings = name, settings

    def minimize(
        self, loss: Tensor, global_step: Any = None, var_list: Any = None, *, name: Name = None
    ) -> Operation:
        return self.apply_gradients(self.compute_gradients(loss, var_list), global_step, name)

    def compute_gradients(self, loss: Tensor, var_list: Any = None) -> list[Step]:
        if var_list is None:
            var_list = graph_of([loss]).get_collection(GraphKeys.TRAINABLE_VARIABLES)
        variables = list(flatten([var_list]))
        if not variables:
            raise ValueError("there are no variables to optimize")
        return list(zip(gradients(loss, variables), variables, strict=True))

    def apply_gradients(
        self, grads_and_vars: Iterable[Step], global_step: Any = None, name: Name = None
    ) -> Operation:
        given = list(grads_and_vars)
        steps = [(grad, variable) for grad, variable in given if grad is not None]
        if not steps:
            names = ", ".join(variable.name for _, variable in given)
            raise ValueError(f"no gradient reaches any of the variables [{names}]")
        with graph_of(steps).as_default() as graph:
            self._prepare([variable for _, variable in steps])
            with graph.name_scope(name or self._name) as scope:
                settings = [convert_to_tensor(v, name=key) for key, v in self._settings.items()]
                updates = []
                for grad, variable in steps:
                    with graph.name_scope(f"update_{variable.op.name}"):
                        typed = [cast(setting, variable.dtype) for setting in settings]
                        updates.append(self._update(variable, grad, *typed))
                updates += self._finish(updates, *settings)
                if global_step is None:
                    return group(updates, name=scope)
                with graph.control_dependencies([group(updates, name="update")]):
                    return assign_add(global_step, 1, name=scope).op

    def _prepare(self, variables: list[Variable]) -> None:
        """Make the state that the optimizer keeps for `variables`."""

    def _update(self, variable: Variable, grad: Tensor, *settings: Tensor) -> Tensor:
        raise NotImplementedError

    def _finish(self, updates: list[Tensor], *settings: Tensor) -> list[Tensor]:
        """The updates that follow those of the variables."""
        return []


_APPLY_GRADIENT_DESCENT = update_type(
    "ApplyGradientDescent", "var alpha delta", lambda value, rate, grad: [value - rate * grad]
)


class GradientDescentOptimizer(Optimizer):
    """Moves each variable against its gradient, by `learning_rate` times its size."""

    def __init__(self, learning_rate: Any, *, name: str = "GradientDescent") -> None:
        super().__init__(name, learning_rate=learning_rate)

    def _update(self, variable: Variable, grad: Tensor, *settings: Tensor) -> Tensor:
        return _APPLY_GRADIENT_DESCENT(reference(variable), *settings, grad)


def _adam_step(value: Array, mean: Array, square: Array, *inputs: Array) -> list[Array]:
    beta1_power, beta2_power, rate, beta1, beta2, epsilon, grad = inputs
    one = np.ones_like(rate)  # NumPy 1 would widen a scalar that met a Python number
    mean = mean + (grad - mean) * (one - beta1)
    square = square + (grad * grad - square) * (one - beta2)
    unbiased_rate = rate * np.sqrt(one - beta2_power) / (one - beta1_power)
    return [value - unbiased_rate * mean / (np.sqrt(square) + epsilon), mean, square]


_APPLY_ADAM = update_type(
    "ApplyAdam", "var m v beta1_power beta2_power lr beta1 beta2 epsilon grad", _adam_step, writes=3
)


class AdamOptimizer(Optimizer):
    """Adam. It adds variables, so make the initializer after calling `minimize`."""

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        epsilon: Any = 1e-8,
        *,
        name: str = "Adam",
    ) -> None:
        super().__init__(
            name, learning_rate=learning_rate, beta1=beta1, beta2=beta2, epsilon=epsilon
        )
        self._powers: list[Variable] = []
        self._moments: dict[Variable, list[Variable]] = {}

    def _prepare(self, variables: list[Variable]) -> None:
        graph = get_default_graph()
        if not self._powers or self._powers[0].graph is not graph:
            self._powers = [
                Variable(self._settings[beta], False, name=f"{beta}_power")
                for beta in ("beta1", "beta2")
            ]
        with graph.name_scope(None):
            for variable in variables:
                if variable not in self._moments:
                    start = functools.partial(zeros, variable.shape, variable.dtype)
                    name = f"{variable.op.name}/{self._name}"
                    self._moments[variable] = [Variable(start, False, name=name) for _ in range(2)]

    def _update(self, variable: Variable, grad: Tensor, *settings: Tensor) -> Tensor:
        written = map(reference, [variable, *self._moments[variable]])
        powers = [cast(power, variable.dtype) for power in self._powers]
        return _APPLY_ADAM(*written, *powers, *settings, grad)

    def _finish(self, updates: list[Tensor], *settings: Tensor) -> list[Tensor]:
        with get_default_graph().control_dependencies(updates):
            pairs = zip(self._powers, settings[1:3], strict=True)
            return [assign(power, power * beta) for power, beta in pairs]


def get_or_create_global_step() -> Variable:
    """The graph's counter of training steps."""
    graph = get_default_graph()
    if not graph.get_collection(GraphKeys.GLOBAL_STEP):
        with graph.name_scope(None):
            step = Variable(0, False, name="global_step", dtype=int64)
        graph.add_to_collection(GraphKeys.GLOBAL_STEP, step)
    found: Variable = graph.get_collection(GraphKeys.GLOBAL_STEP)[0]
    return found
