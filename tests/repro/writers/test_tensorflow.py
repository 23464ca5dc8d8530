import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compat import v1

import graphdbg
from graphdbg.repro.writers import TENSORFLOW
from tests.repro.support import Repro, dump_of, repro_of, untried_ops
from tests.support import started

UNARY = (
    "Abs Acos Asin Asinh Atan Atanh Cos Cosh Digamma Elu Erf Erfinv Exp Expm1 Floor IsFinite IsNan "
    "L2Loss LeakyRelu Lgamma Log Log1p LogMatrixDeterminant LogSoftmax MatrixDeterminant "
    "MatrixInverse Ndtri Neg Qr Reciprocal Relu Rsqrt SelfAdjointEigV2 Selu Sigmoid Sign Sin Sinh "
    "Softmax Softplus Sqrt Square Tan Tanh"
)
BINARY = (
    "Add AddV2 Atan2 Div DivNoNan Equal FloorDiv FloorMod Greater GreaterEqual Less LessEqual "
    "MatMul MatrixSolve Maximum Minimum Mul NotEqual Pow RealDiv SoftmaxCrossEntropyWithLogits "
    "SquaredDifference Sub Xdivy Xlogy"
)
ALONG = "Cumprod Cumsum EuclideanNorm Max Mean Min Prod Sum"


def raw(names, *arguments):
    return [getattr(tf.raw_ops, name).__wrapped__(*arguments) for name in names.split()]


def test_each_call_gives_what_its_op_gave(tmp_path):
    with tf.Graph().as_default():
        x, y = tf.unstack(np.random.default_rng(0).uniform(0.3, 0.9, (2, 2, 2)).astype("f"))
        mask, image = x > y, x[None, :, :, None]
        made = [
            *raw(UNARY, x), *raw(BINARY, x, y), *raw(ALONG, x, 1), *raw("All Any", mask, 0),
            *raw("Select SelectV2", mask, x, y), *raw("ClipByValue", x, 0.4, 0.6), tf.acosh(x + 1),
            tf.abs(tf.complex(x, y)), tf.gather_nd(x, [[1, 0]]), mask & ~mask, mask | mask,
            tf.linalg.cholesky(tf.matmul(x, x, transpose_b=True)), tf.linalg.svd(x),
            tf.nn.sparse_softmax_cross_entropy_with_logits([1, 0], x), tf.gather(x, [1], axis=1),
            tf.nn.bias_add(x, y[0]), tf.nn.conv2d(image, x[..., None, None], 1, "SAME"),
            tf.einsum("ij,kj->ik", x, y), v1.nn.fused_batch_norm(image, x[0, :1], y[0, :1])[0],
            tf.cast(x, tf.int32), tf.broadcast_to(x, [3, 2, 2]), tf.reshape(x, [-1]),
            tf.concat([x, y], 1), tf.stack([x, y], 1), tf.add_n([x, y]), tf.transpose(x),
        ]  # fmt: skip
        graphdbg.record(v1.Session(), tmp_path).run(made)
    untried = untried_ops(TENSORFLOW, graphdbg.open_dump(tmp_path).latest)
    assert {x for x in untried if not x.startswith("Assign")} == {"@update", "ResourceGather"}


@pytest.mark.parametrize("compiled", [tf.function, lambda step: step], ids=["function", "eager"])
def test_a_gradient_is_shown_by_a_tape(compiled):
    weights = tf.Variable([0.5, 1.0])

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.acos(weights))
        return tape.gradient(loss, weights)

    repro = repro_of(compiled(step))
    assert "tape.gradient(acos" in repro.code
    assert repro.is_mended_by("tf.acos(", "tf.acos(0.99 * ")


def gradient_of(function, x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(function(x))
    return tape.gradient(loss, x)


def test_a_second_derivative_is_shown_by_two_tapes():
    weights = tf.Variable([1.0, 0.0])
    repro = repro_of(lambda: gradient_of(lambda x: gradient_of(lambda y: y**1.5, x), weights))
    assert repro.code.count("tf.GradientTape()") == 2
    assert repro.is_mended_by("tf.pow(", "tf.pow(1e-6 + ")


@pytest.mark.parametrize("compiled", [tf.function, lambda step: step], ids=["function", "eager"])
def test_a_hand_written_gradient_is_called_by_a_tape(compiled):
    weights = tf.Variable([1.0, 0.0])
    same = tf.custom_gradient(lambda x: (tf.identity(x), lambda upstream: upstream / x))
    repro = repro_of(compiled(lambda: gradient_of(lambda x: same(x * 2), weights)))
    assert "tf.custom_gradient(" in repro.code and "tape.gradient(" in repro.code
    assert repro.is_mended_by(" / ", " * ")


def repro_of_training(loss_of, optimizer):
    with tf.Graph().as_default():
        train = optimizer.minimize(loss_of(tf.Variable([1.0, 0.0])))
        dump = dump_of(started(v1), train)
    return Repro(dump)


def test_a_forward_op_that_the_session_did_not_need_is_put_back():
    repro = repro_of_training(lambda x: tf.math.log(x * 2), v1.train.GradientDescentOptimizer(1))
    assert "tape.gradient(log" in repro.code
    assert repro.is_mended_by("tf.math.log(", "tf.math.log(1e-6 + ")


@pytest.mark.parametrize("name", ["Adam", "Adadelta"])
def test_a_fault_in_the_update(name):
    repro = repro_of_training(tf.square, getattr(v1.train, f"{name}Optimizer")(epsilon=0.0))
    assert repro.is_mended_by("epsilon=", "epsilon=1e-6 + ")


def test_the_built_in_engine_is_written_as_tensorflow(mini):
    loss = mini.reduce_sum(mini.sqrt(mini.reduce_sum(mini.square(mini.Variable([[0.0, 0]])), 1)))
    train = mini.train.AdamOptimizer().minimize(loss)
    assert repro_of(started(mini), train).is_mended_by("tf.sqrt(", "tf.sqrt(1e-6 + ")
