"""Gradients as named nodes, and the optimizers that apply them: `tf.train`."""

from functools import partial
from typing import Any

import numpy as np

from graphdbg.mini.errors import missing
from graphdbg.mini.graph import Operation, ancestors, control_dependencies, name_scope
from graphdbg.mini.op_type import convert_to_tensor
from graphdbg.mini.ops import Name, add_n, cast, ones, ones_like, zeros
from graphdbg.mini.stateful import Variable, assign, group, trainable_variables, updater
from graphdbg.mini.tensor import Array, Tensor, flatten


def gradients(ys: Any, xs: Any, *, name: str = "gradients") -> list[Any]:
    """The derivative of the sum of `ys` by each of `xs`; None where `ys` do not depend on one."""
    ys, xs = flatten(ys), flatten(xs)
    if not all(isinstance(item, Tensor) for item in ys + xs):
        raise TypeError(f"gradients are taken of and by tensors, not {ys + xs!r:.200}")
    order = ancestors(y.op for y in ys)
    varying = {x.op for x in xs if x.dtype.is_floating}
    for op in order:
        if any(x.op in varying for x in op.inputs) and any(y.dtype.is_floating for y in op.outputs):
            varying.add(op)
    terms: dict[Operation, list[Tensor]] = {op: [] for op in varying}
    totals: dict[Operation, Tensor] = {}
    with name_scope(name, values=ys + xs):
        for op in filter(varying.__contains__, reversed(order)):
            with op.graph.scope.override(forward_op=op):
                seeds = [ones_like(y, name=f"grad_ys_{i}") for i, y in enumerate(ys) if y.op is op]
                terms[op] += seeds
                if terms[op]:
                    totals[op] = terms[op][0] if len(terms[op]) == 1 else add_n(terms[op])
                if terms[op] and any(x.op in varying for x in op.inputs):
                    for x, term in zip(op.inputs, _backward(op, totals[op]), strict=False):
                        if term is not None and x.op in varying:
                            terms[x.op].append(term)
    return [totals.get(x.op) for x in xs]


def _backward(op: Operation, grad: Tensor) -> list[Tensor | None]:
    if op.op_type.gradient is None:
        raise LookupError(f"{op.name} ({op.type}) has no gradient; wrap it in stop_gradient()")
    with name_scope(f"{op.name}_grad"):
        return flatten(op.op_type.gradient(grad, op.outputs[0], *op.inputs, **op.attrs))


def _adam_step(value: Array, mean: Array, square: Array, *inputs: Array) -> list[Array]:
    beta1_power, beta2_power, rate, beta1, beta2, epsilon, grad = inputs
    one = np.ones_like(rate)  # NumPy 1 would widen a scalar that met a Python number
    mean = mean + (grad - mean) * (one - beta1)
    square = square + (grad * grad - square) * (one - beta2)
    unbiased_rate = rate * np.sqrt(one - beta2_power) / (one - beta1_power)
    return [value - unbiased_rate * mean / (np.sqrt(square) + epsilon), mean, square]


def _rms_prop_step(value: Array, square: Array, speed: Array, *inputs: Array) -> list[Array]:
    rate, decay, momentum, epsilon, grad = inputs
    square = square + (grad * grad - square) * (np.ones_like(decay) - decay)
    speed = speed * momentum + grad * rate / np.sqrt(square + epsilon)
    return [value - speed, square, speed]


_rms_prop = updater(
    "ApplyRMSProp", "var ms mom lr rho momentum epsilon grad", _rms_prop_step, writes=3
)
_descend = updater("ApplyGradientDescent", "var alpha delta", lambda x, rate, g: [x - rate * g])
_BETAS = ("beta1", "beta2")
_ADAM_INPUTS = "var m v beta1_power beta2_power lr beta1 beta2 epsilon grad"
_adam = updater("ApplyAdam", _ADAM_INPUTS, _adam_step, writes=3)


class GradientDescentOptimizer:
    _apply = staticmethod(_descend)
    _slots: tuple[Any, ...] = ()
    """What fills each variable that the optimizer keeps beside a trained one."""

    def __init__(self, learning_rate: Any, *, name: str = "GradientDescent") -> None:
        self._name, self._settings = name, {"learning_rate": learning_rate}

    def minimize(
        self, loss: Tensor, global_step: Any = None, var_list: Any = None, *, name: Name = None
    ) -> Operation:
        with convert_to_tensor(loss).graph.as_default():
            variables = trainable_variables() if var_list is None else flatten(var_list)
            pairs = zip(variables, gradients(loss, variables), strict=True)
            grads = {variable: grad for variable, grad in pairs if grad is not None}
            if not grads:
                raise ValueError(f"no variables to optimize: no gradient reaches {variables}")
            with name_scope(name, self._name) as scope:
                settings = [convert_to_tensor(v, name=key) for key, v in self._settings.items()]
                updates = self._updates(grads, settings)
                with control_dependencies(updates):
                    counted = [] if global_step is None else [global_step.assign_add(1)]
                return group(updates + counted, name=scope)

    def _updates(self, grads: dict[Variable, Tensor], settings: list[Tensor]) -> list[Tensor]:
        updates = []
        for variable, grad in grads.items():
            name = variable.op.name
            with name_scope(None):
                starts = (partial(each, variable.shape, variable.dtype) for each in self._slots)
                slots = [Variable(each, False, name=f"{name}/{self._name}") for each in starts]
            with name_scope(f"update_{name}"):
                scalars = [cast(scalar, variable.dtype) for scalar in settings]
                updates.append(self._apply(variable, *slots, *scalars, grad))
        return updates


class AdamOptimizer(GradientDescentOptimizer):
    """Each `minimize` adds variables of its own, so make the initializer afterwards."""

    _apply, _slots = staticmethod(_adam), (zeros, zeros)

    def __init__(
        self, learning_rate: Any = 1e-3, beta1: Any = 0.9, beta2: Any = 0.999, epsilon: Any = 1e-8
    ) -> None:
        super().__init__(learning_rate, name="Adam")
        self._settings |= {"beta1": beta1, "beta2": beta2, "epsilon": epsilon}

    def _updates(self, grads: dict[Variable, Tensor], settings: list[Tensor]) -> list[Tensor]:
        with name_scope(None):
            powers = [Variable(self._settings[b], False, name=f"{b}_power") for b in _BETAS]
        updates = super()._updates(grads, [*powers, *settings])
        with control_dependencies(updates):
            return updates + [assign(p, p * b) for p, b in zip(powers, settings[1:3], strict=True)]


class RMSPropOptimizer(GradientDescentOptimizer):
    """Each `minimize` adds variables of its own, so make the initializer afterwards."""

    _apply, _slots = staticmethod(_rms_prop), (ones, zeros)

    def __init__(
        self, learning_rate: Any, decay: Any = 0.9, momentum: Any = 0.0, epsilon: Any = 1e-10
    ) -> None:
        super().__init__(learning_rate, name="RMSProp")
        self._settings |= {"decay": decay, "momentum": momentum, "epsilon": epsilon}


def __getattr__(name: str) -> Any:
    raise missing(__name__, name)
