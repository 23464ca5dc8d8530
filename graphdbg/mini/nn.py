"""Activations and losses, each beside its derivative: `tf.nn`."""

from typing import Any

import numpy as np

from graphdbg.mini import random
from graphdbg.mini.arrays import Name, cast, expand_dims, one_hot, shape, stop_gradient, where_v2
from graphdbg.mini.dtypes import Array
from graphdbg.mini.graph import Tensor, name_scope
from graphdbg.mini.math import Binary, add, binary, exp, log1p, reduce_sum, sigmoid, tanh, unary
from graphdbg.mini.op_type import FLOATS, NUMBERS, OpType, convert_to_tensor, like_first
from graphdbg.mini.operand import Operand
from graphdbg.mini.shapes import Dims, merge

__all__ = [
    "bias_add",
    "dropout",
    "elu",
    "l2_loss",
    "leaky_relu",
    "log_softmax",
    "relu",
    "sigmoid",
    "sigmoid_cross_entropy_with_logits",
    "softmax",
    "softmax_cross_entropy_with_logits",
    "softmax_cross_entropy_with_logits_v2",
    "softplus",
    "sparse_softmax_cross_entropy_with_logits",
    "tanh",
]

relu = unary("Relu", lambda x: np.maximum(x, 0), lambda g, out, x: _relu_grad(g, out), NUMBERS)
_relu_grad: Binary = binary(
    "ReluGrad", lambda dy, y: dy * (y > 0), lambda g, out, dy, y: (_relu_grad(g, y), 0 * y)
)
elu = unary(
    "Elu",
    lambda x: np.where(x < 0, np.expm1(x), x),
    lambda g, out, x: where_v2(out < 0, g * (out + 1), g),
)
softplus = unary("Softplus", lambda x: np.logaddexp(x, 0), lambda g, out, x: g * sigmoid(x))
_LEAKY_RELU = OpType(
    "LeakyRelu",
    "features",
    lambda x, alpha: np.where(x > 0, x, x * alpha),
    lambda g, out, x, alpha: where_v2(x > 0, g, g * alpha),
    accepts=FLOATS,
)
_L2_LOSS = OpType(
    "L2Loss", "t", lambda x: np.sum(x * x) / 2, lambda g, out, x: x * g, lambda x: [], FLOATS
)


def leaky_relu(features: Any, alpha: float = 0.2, name: Name = None) -> Tensor:
    return _LEAKY_RELU(features, name=name, alpha=float(alpha))


def l2_loss(t: Any, name: Name = None) -> Tensor:
    return _L2_LOSS(t, name=name)


def bias_add(value: Any, bias: Any, name: Name = None) -> Tensor:
    return add(value, bias, name or "BiasAdd")


def _log_softmax(x: Array, axis: int = -1) -> Any:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _softmax(x: Array, axis: int) -> Any:
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


_SOFTMAX = OpType(
    "Softmax",
    "logits",
    _softmax,
    lambda g, out, x, axis: (g - reduce_sum(g * out, axis, keepdims=True)) * out,
    like_first,
    FLOATS,
)
_LOG_SOFTMAX = OpType(
    "LogSoftmax",
    "logits",
    _log_softmax,
    lambda g, out, x, axis: g - reduce_sum(g, axis, keepdims=True) * exp(out),
    like_first,
    FLOATS,
)


def softmax(logits: Any, axis: int | None = None, name: Name = None) -> Tensor:
    return _SOFTMAX(logits, name=name, axis=-1 if axis is None else axis)


def log_softmax(logits: Any, axis: int | None = None, name: Name = None) -> Tensor:
    return _LOG_SOFTMAX(logits, name=name, axis=-1 if axis is None else axis)


def _per_example(logits: Tensor, labels: Tensor) -> Dims:
    return merge(logits.shape, labels.shape)[:-1]


def _pick_label(logits: Array, labels: Array) -> Any:
    if labels.shape != logits.shape[:-1]:
        raise ValueError("there must be one label for each row of logits")
    if ((labels < 0) | (labels >= logits.shape[-1])).any():
        raise ValueError(f"a label is outside the range [0, {logits.shape[-1]})")
    return -np.take_along_axis(_log_softmax(logits), labels[..., None], -1)[..., 0]


_CROSS_ENTROPY = OpType(
    "SoftmaxCrossEntropyWithLogits",
    "features labels",
    lambda logits, labels: -np.sum(labels * _log_softmax(logits), -1),
    lambda g, out, logits, labels: (
        expand_dims(g, -1) * (softmax(logits) - labels),
        expand_dims(g, -1) * -log_softmax(logits),
    ),
    _per_example,
    FLOATS,
)
_SPARSE_CROSS_ENTROPY = OpType(
    "SparseSoftmaxCrossEntropyWithLogits",
    "features labels:index",
    _pick_label,
    lambda g, out, logits, labels: (
        expand_dims(g, -1) * (softmax(logits) - one_hot(labels, shape(logits)[-1], dtype=g.dtype))
    ),
    lambda logits, labels: merge(logits.shape[:-1], labels.shape),
    FLOATS,
)


def softmax_cross_entropy_with_logits_v2(labels: Any, logits: Any, *, name: Name = None) -> Tensor:
    with name_scope(name, "softmax_cross_entropy_with_logits", [logits, labels]) as scope:
        logits = convert_to_tensor(logits, name="logits")
        return _CROSS_ENTROPY(logits, cast(labels, logits.dtype), name=scope)


def softmax_cross_entropy_with_logits(*, labels: Any, logits: Any, name: Name = None) -> Tensor:
    """Like the `_v2` form, but no gradient flows into `labels`."""
    with name_scope(name, "softmax_cross_entropy_with_logits_sg", [logits, labels]) as scope:
        labels = stop_gradient(labels, "labels_stop_gradient")
        return softmax_cross_entropy_with_logits_v2(labels, logits, name=scope)


def sparse_softmax_cross_entropy_with_logits(
    *, labels: Any, logits: Any, name: Name = None
) -> Tensor:
    with name_scope(name, _SPARSE_CROSS_ENTROPY.name, [logits, labels]):
        return _SPARSE_CROSS_ENTROPY(logits, labels)


def sigmoid_cross_entropy_with_logits(*, labels: Any, logits: Any, name: Name = None) -> Tensor:
    with name_scope(name, "logistic_loss", [logits, labels]) as scope:
        logits = convert_to_tensor(logits, name="logits")
        labels = convert_to_tensor(labels, logits.dtype, "labels")
        if not logits.shape.is_compatible_with(labels.shape):
            raise ValueError(f"logits {logits.shape} and labels {labels.shape} differ in shape")
        # Split by sign so that exp cannot overflow. abs() would lose the gradient at zero.
        positive = logits >= 0
        linear = where_v2(positive, logits, 0) - logits * labels
        return add(linear, log1p(exp(where_v2(positive, -logits, logits))), scope)


def dropout(
    x: Any, keep_prob: Any = None, *, seed: int | None = None, name: Name = None, rate: Any = None
) -> Tensor:
    """Zero a random share `rate` (or `1 - keep_prob`) of `x`, and scale up the rest."""
    if (keep_prob is None) == (rate is None):
        raise ValueError("dropout takes either keep_prob or rate")
    with name_scope(name, "dropout", [x, keep_prob, rate]):
        kept = 1 - rate if keep_prob is None else keep_prob
        if not isinstance(kept, Operand) and not 0 < kept <= 1:
            raise ValueError(f"dropout must keep a share above 0 and at most 1, not {kept}")
        x = convert_to_tensor(x, name="x")
        return where_v2(random.uniform(shape(x), dtype=x.dtype, seed=seed) < kept, x / kept, 0)
