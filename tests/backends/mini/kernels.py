import numpy as np

import graphdbg.mini as tf
from graphdbg.backends.registry import stand_in_for
from tests.backends.kernels import MATRIX, Kernel

MASK = np.arange(12).reshape(MATRIX) % 3 == 0
UNARY = {
    "Abs": tf.abs, "Acos": tf.acos, "Cos": tf.cos, "Exp": tf.exp, "Identity": tf.identity,
    "Log": tf.log, "Log1p": tf.log1p, "Neg": tf.negative, "Reciprocal": tf.reciprocal,
    "Relu": tf.nn.relu, "Round": tf.round, "Rsqrt": tf.rsqrt, "Sigmoid": tf.sigmoid,
    "Sign": tf.sign, "Sin": tf.sin, "Softmax": tf.nn.softmax, "LogSoftmax": tf.nn.log_softmax,
    "Softplus": tf.nn.softplus, "Sqrt": tf.sqrt, "Square": tf.square, "Tanh": tf.tanh,
    "StopGradient": tf.stop_gradient, "L2Loss": tf.nn.l2_loss, "ZerosLike": tf.zeros_like,
    "Cast": lambda x: tf.cast(x, tf.float64),
    "Sum": lambda x: tf.reduce_sum(x, 0), "Mean": lambda x: tf.reduce_mean(x, -1),
    "Max": lambda x: tf.reduce_max(x, 1), "Min": lambda x: tf.reduce_min(x, 0, True),
    "Reshape": lambda x: tf.reshape(x, [2, 6]), "ExpandDims": lambda x: tf.expand_dims(x, 1),
    "Squeeze": lambda x: tf.squeeze(x[None]), "StridedSlice": lambda x: x[::-2, None, ..., 1:],
}  # fmt: skip
BINARY = {
    "AddV2": tf.add, "Sub": tf.subtract, "Mul": tf.multiply, "RealDiv": tf.divide, "Pow": tf.pow,
    "Maximum": tf.maximum, "Minimum": tf.minimum,
}  # fmt: skip


def gradient(function):
    return lambda x, y: tf.gradients(function(x) * y, x)[0]


KERNELS = [
    *(Kernel(name, function) for name, function in UNARY.items()),
    *(Kernel(name, function, (MATRIX, (4,))) for name, function in BINARY.items()),
    Kernel("AddN", lambda *xs: tf.add_n(xs), (MATRIX,) * 3),
    Kernel("MatMul", lambda a, b: tf.matmul(a, b, True, True), ((4, 3), (3, 4))),
    Kernel("Select", lambda x, y: tf.where(MASK, x, y), (MATRIX, MATRIX)),
    Kernel("Select", lambda x, y: tf.where(MASK[0, :3], x, y), ((3, 3), (3, 3))),
    Kernel("ConcatV2", lambda x, y: tf.concat([x, y], 1), (MATRIX, (3, 2))),
    Kernel("Pack", lambda x, y: tf.identity([x, y]), (MATRIX, MATRIX)),
    Kernel("Transpose", lambda x: tf.transpose(x, [1, 2, 0]), ((2, 2, 2),)),
    Kernel("ReluGrad", gradient(tf.nn.relu), (MATRIX, MATRIX)),
    Kernel("SumToShape", gradient(tf.identity), ((3, 1), (3, 3, 3))),
    Kernel("BroadcastTo", gradient(lambda x: tf.reduce_sum(x, 0)), (MATRIX, (4,))),
]


def prepare(kernel, observer):
    with tf.Graph().as_default():
        inputs = [tf.placeholder(tf.float32, shape) for shape in kernel.shapes]
        output, session = kernel.build(*inputs), stand_in_for(tf.Session(), observer)
    return lambda arrays: session.run(output, dict(zip(inputs, arrays, strict=True)))
