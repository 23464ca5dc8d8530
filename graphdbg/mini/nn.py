"""Activations and losses: `tf.nn`."""

from typing import Any

import numpy as np

from graphdbg.mini import ops
from graphdbg.mini.errors import missing
from graphdbg.mini.graph import name_scope
from graphdbg.mini.op_type import NUMBERS, OpType, convert_to_tensor
from graphdbg.mini.ops import Name, unary, where
from graphdbg.mini.stateful import random_uniform
from graphdbg.mini.tensor import Array, Tensor


def _softmax(x: Array) -> Any:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _log_softmax(x: Array) -> Any:
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _dense_loss(logits: Array, labels: Array) -> Any:
    if labels.shape != logits.shape:
        raise ValueError("logits and labels differ in shape")
    return -np.sum(labels * _log_softmax(logits), -1)


def _loss_gradient(g: Tensor, out: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    return ops.expand_dims(g, -1) * (softmax(logits) - labels)


sigmoid, tanh, bias_add = ops.sigmoid, ops.tanh, ops.add
_relu_grad = OpType("ReluGrad", "gradients features", lambda g, out: g * (out > 0))
relu = unary("Relu", lambda x: np.maximum(x, 0), lambda g, out, x: _relu_grad(g, out), NUMBERS)
softmax = unary("Softmax", _softmax, lambda g, y, x: (g - ops.reduce_sum(g * y, -1, True)) * y)
log_softmax = unary(
    "LogSoftmax", _log_softmax, lambda g, y, x: g - ops.reduce_sum(g, -1, True) * ops.exp(y)
)
softplus = unary("Softplus", lambda x: np.logaddexp(x, 0), lambda g, out, x: g * sigmoid(x))
l2_loss = unary("L2Loss", lambda x: np.sum(x * x) / 2, lambda g, out, x: x * g)
_dense = OpType("SoftmaxCrossEntropyWithLogits", "logits labels", _dense_loss, _loss_gradient)


def softmax_cross_entropy_with_logits(*, labels: Any, logits: Any, name: Name = None) -> Tensor:
    with name_scope(name, "softmax_cross_entropy_with_logits_sg", [logits, labels]) as scope:
        logits = convert_to_tensor(logits, name="logits")
        return _dense(logits, ops.cast(labels, logits.dtype), scope)


softmax_cross_entropy_with_logits_v2 = softmax_cross_entropy_with_logits


def sparse_softmax_cross_entropy_with_logits(
    *, labels: Any, logits: Any, name: Name = None
) -> Tensor:
    dense = ops.one_hot(labels, ops.shape(logits)[-1])
    return softmax_cross_entropy_with_logits(labels=dense, logits=logits, name=name)


def leaky_relu(features: Any, alpha: float = 0.2, name: Name = None) -> Tensor:
    return where(
        ops.greater(features, 0), features, ops.multiply(features, alpha), name or "LeakyRelu"
    )


def sigmoid_cross_entropy_with_logits(*, labels: Any, logits: Any, name: Name = None) -> Tensor:
    with name_scope(name, "logistic_loss", [logits, labels]) as scope:
        logits = convert_to_tensor(logits, name="logits")
        labels = convert_to_tensor(labels, logits.dtype, "labels")
        if not logits.fits(labels.shape):
            raise ValueError(f"logits {logits.shape} and labels {labels.shape} differ in shape")
        # Split by sign so that exp cannot overflow. abs() would lose the gradient at zero.
        positive = logits >= 0
        linear = where(positive, logits, 0) - logits * labels
        return ops.add(linear, ops.log1p(ops.exp(where(positive, -logits, logits))), scope)


def dropout(
    x: Any, keep_prob: Any = None, *, rate: Any = None, seed: Any = None, name: Name = None
) -> Tensor:
    if (keep_prob is None) == (rate is None):
        raise ValueError("dropout takes either keep_prob or rate")
    with name_scope(name, "dropout", [x, keep_prob, rate]):
        x, kept = convert_to_tensor(x, name="x"), 1 - rate if keep_prob is None else keep_prob
        if not isinstance(kept, Tensor) and not 0 < kept <= 1:
            raise ValueError(f"dropout must keep a share above 0 and at most 1, not {kept}")
        result = where(random_uniform(ops.shape(x), dtype=x.dtype, seed=seed) < kept, x / kept, 0)
        result.shape = x.shape
        return result


def __getattr__(name: str) -> Any:
    raise missing(__name__, name)
