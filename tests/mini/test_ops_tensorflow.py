"""Each expression is built in both engines; values, shapes, names and gradients must agree."""

import numpy as np
import pytest
import tensorflow.compat.v1 as real

import graphdbg.mini as mini

RNG = np.random.default_rng(0)
MATRIX = RNG.uniform(0.1, 0.9, (2, 3)).astype(np.float32)
ROW = RNG.uniform(0.1, 0.9, 3).astype(np.float32)
EDGES = np.float32([0, -1, 1, -2.5, 0.5, 100, -100, np.inf, -np.inf, np.nan])

UNARY = [
    *("abs", "exp", "identity"),
    *("is_inf", "is_nan", "log", "log1p", "negative", "ones_like", "reciprocal"),
    *("sigmoid", "sign", "sqrt", "square", "stop_gradient", "tanh"),
    *("zeros_like", "nn.relu"),
    *("sin", "cos", "acos", "rsqrt", "round", "is_finite", "nn.softplus", "nn.leaky_relu"),
]
BINARY = [
    *("add", "subtract", "multiply", "divide"),
    *("pow", "maximum", "minimum", "equal", "not_equal", "less"),
    *("less_equal", "greater", "greater_equal"),
]
EXPRESSIONS = [
    *(f"tf.{name}(x - 0.05)" for name in UNARY),
    *(f"tf.{name}(x, y)" for name in BINARY),
    *(
        f"tf.reduce_{name}(x{arguments})"
        for name in ("sum", "mean", "max", "min")
        for arguments in ("", ", 1", ", [-2], True", ", reduction_indices=[0, 1]")
    ),
    "(2 - x) * (ROW / y) + 2**x - x[:, :1] ** 2",
    "abs(-x)",
    "(x > 0.3) & ~(x >= y) | (ROW < x)",
    "MATRIX.T @ x",
    "tf.matmul(x, x * y, transpose_a=True)",
    "tf.matmul(x, x * y, transpose_b=True)",
    "tf.matmul(x, tf.transpose(x * y), True, True)",
    "tf.add_n([x, x * y, x])",
    "tf.clip_by_value(x, 0.3, 0.6)",
    "tf.reduce_max(tf.convert_to_tensor([x, x]), 0)",
    "tf.reduce_all(x > 0.2, 1)",
    "tf.reduce_mean(tf.cast(x * -10, tf.int32))",
    "tf.argmax(x, 1)",
    "tf.cast(x, tf.float64) * 0.1",
    "tf.shape(x)",
    "tf.size(x)",
    "tf.reshape(x, [-1, 2])",
    "tf.reshape(x, [tf.shape(x)[0], 1, -1])",
    "tf.transpose(tf.convert_to_tensor([x, x * y]), [2, 0, 1])",
    "tf.squeeze(tf.expand_dims(x, -1), 2)",
    "tf.concat([x, [y], MATRIX], 0)",
    "tf.concat([x, x[:, 1:]], -1)",
    "tf.zeros(tf.shape(x)) + tf.ones([3])",
    "tf.constant([1, 2, 3, 4], shape=[2, 2])",
    "tf.constant(2**40)",
    "tf.constant(MATRIX.astype('float64'))",
    "tf.constant('hello, ') + ['a', 'b']",
    "x[-1, ::-2]",
    "x[None, ..., 1]",
    "tf.where(x > 0.5, x, x * y)",
    "tf.where([True, False], x, x * y)",
    "tf.nn.softmax(x)",
    "tf.nn.softmax(x * 500)",
    "tf.nn.log_softmax(x * 500)",
    "tf.one_hot([2, 0], 3) * tf.math.log(x)",
    "tf.nn.l2_loss(x)",
    "tf.nn.dropout(x, keep_prob=1.0)",
    "tf.nn.softmax_cross_entropy_with_logits(logits=x, labels=tf.nn.softmax(x * y))",
    "tf.nn.sigmoid_cross_entropy_with_logits(logits=(x - x[0]) * 300, labels=x * y)",
]


def evaluate(tf, expression, feeds, shapes):
    """The tensor, its value, and the gradients of a weighted sum of it."""
    with tf.Graph().as_default(), tf.Session() as sess:
        inputs = [tf.placeholder(tf.float32, shape) for shape in shapes]
        feed_dict = dict(zip(inputs, feeds, strict=True))
        names = dict(zip("xy", inputs, strict=False))
        output = eval(expression, {"tf": tf, "ROW": ROW, "MATRIX": MATRIX, **names})
        value = sess.run(output, feed_dict)
        grads = {}
        if output.dtype.is_floating:
            weights = np.arange(1, np.size(value) + 1).reshape(np.shape(value))
            found = tf.gradients(output * weights, inputs)
            grads = {n: grad for n, grad in zip(names, found, strict=True) if grad is not None}
        return output, value, sess.run(grads, feed_dict)


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
    else:
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_values_and_gradients_match(expression):
    feeds = [MATRIX, ROW]
    _, expected, expected_grads = evaluate(real, expression, feeds, [[2, 3], [3]])
    for shapes in ([[2, 3], [3]], [[None, 3], [None]], [None, None]):
        output, actual, grads = evaluate(mini, expression, feeds, shapes)
        assert_same(actual, expected)
        assert output.fits(expected.shape)
        assert grads.keys() == expected_grads.keys()
        for name, grad in grads.items():
            assert_same(grad, expected_grads[name])


@pytest.mark.parametrize(
    "expression",
    [
        *(f"tf.{name}(x)" for name in ("log", "log1p", "sqrt", "exp", "square", "abs")),
        *(f"tf.{name}(x)" for name in ("reciprocal", "sigmoid", "tanh")),
        "x / x",
        "x[:-2] ** 0.5",  # NumPy makes NaN of -inf here, where TensorFlow makes inf
        "x ** 2",
        "0.0 * tf.sqrt(x)",
        "0.0 * tf.sqrt(x[0])",
        "0.0 * tf.reciprocal(x)",
        "tf.sqrt(tf.nn.relu(x[:-1]))",
        "tf.where(x > 0, tf.log(x), tf.zeros_like(x))",
        "tf.where(x > 0, tf.sqrt(x), tf.zeros_like(x))",
        "tf.log(tf.clip_by_value(x[:-1], 0.0, 1.0))",
        "tf.sqrt(tf.reduce_sum(tf.square(x[:1])))",
        "x * tf.log(x)",
    ],
)
def test_nans_and_infinities_appear_in_the_same_places(expression):
    _, expected, expected_grads = evaluate(real, expression, [EDGES], [[None]])
    _, actual, grads = evaluate(mini, expression, [EDGES], [[None]])
    assert_same(actual, expected)
    assert_same(grads["x"], expected_grads["x"])


def test_static_shapes_match():
    def shapes(tf):
        with tf.Graph().as_default():
            x = tf.placeholder(tf.float32, [None, 4, 6])
            tensors = [
                x + tf.ones([6]),
                x[:, 1:3, 0],
                tf.reshape(x, [-1, 24]),
                tf.matmul(x[:, 0], tf.ones([6, 2])),
                tf.reduce_sum(x, 1, keepdims=True),
                tf.reduce_mean(x),
                tf.argmax(x, -1),
                tf.concat([x, x], 2),
                tf.transpose(x),
                tf.squeeze(tf.expand_dims(x, 0), [0]),
                tf.nn.dropout(x, rate=0.5),
            ]
            return [tensor.shape.as_list() for tensor in tensors]

    assert shapes(mini) == shapes(real)
