"""Steps of eager ops, where TensorFlow tells of less than it does."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import graphdbg
from graphdbg.backends.tensorflow.intercept import step_finder
from tests.backends.tensorflow.support import code, found, raised


@pytest.mark.parametrize("kind", ["GRU", "LSTM", "SimpleRNN"])
def test_a_recurrent_layer(kind, capsys):
    layer = getattr(keras.layers, kind)(2)

    def step(x, shift):
        return tf.math.log(layer(x) + shift)

    x = tf.ones((4, 3, 2))
    bare, step = step(x, 5), graphdbg.guard(step)
    assert np.array_equal(step(x, 5), bare) and "graphdbg" not in capsys.readouterr().err
    assert "tf.math.log" in code(raised(lambda: step(x, -5)).details["origin"])


@pytest.mark.parametrize(
    "carry", [tf.identity, tf.stop_gradient, lambda x: tf.map_fn(lambda each: each + 1, x)]
)
def test_a_fault_is_followed_through_what_is_no_op(carry):
    def step(x):
        root = tf.sqrt(x)
        return carry(root) * 2

    details = raised(lambda: graphdbg.guard(step)(-tf.ones(2))).details
    assert code(details["origin"]) == "root = tf.sqrt(x)"


def test_the_last_step_of_a_variable_that_is_gone():
    def train():
        weight = tf.Variable([1.0, 2], name="weight")
        for factor in (1.0, 0.0):
            with tf.GradientTape() as tape:
                loss = tf.sqrt(tf.reduce_sum(weight * factor))
            weight.assign_sub(0.1 * tape.gradient(loss, weight))

    def watched():
        with graphdbg.guard():
            train()

    error = raised(watched)
    assert "weight" in error.report.partition("\n")[0] and "mask" not in error.report
    assert "tf.sqrt" in code(error.details["origin"])


def test_the_gradient_of_a_function_under_a_tape():
    @tf.function
    def norm(x):
        return tf.sqrt(tf.reduce_sum(x * x))

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = norm(x)
        return tape.gradient(loss, x)

    error = raised(lambda: graphdbg.guard(step)(tf.zeros(2)))
    assert "tf.sqrt" in code(error.details["origin"]) and "in the gradient of" in error.report


def test_a_line_that_autograph_has_rewritten():
    def root(x):
        return tf.sqrt(x)

    step = graphdbg.guard(lambda x: tf.map_fn(root, x))
    assert code(raised(lambda: step(-tf.ones(2))).details["origin"]) == "return tf.sqrt(x)"


def test_variables_that_share_a_name():
    spoilt, sound = tf.Variable(1.0), tf.Variable(1.0)

    def step(x):
        spoilt.assign(tf.sqrt(x))
        sound.assign(x)

    assert "tf.sqrt" in code(raised(lambda: graphdbg.guard(step)(-tf.ones(()))).details["origin"])


def descend(weight, x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(weight * x)
    weight.assign_sub(0.1 * tape.gradient(loss, weight))


@pytest.mark.parametrize("together", [False, True])
def test_an_intended_infinity_does_not_vouch_for_a_variable_of_the_same_name(together):
    best, weight = tf.Variable(np.inf), tf.Variable(1.0)

    @graphdbg.guard
    def step(writes_best, divisor):
        if divisor is not None:
            weight.assign(tf.ones(()) / divisor)
        if writes_best:
            best.assign(np.inf)

    step(True, 1.0 if together else None)
    assert "/ divisor" in code(raised(lambda: step(together, 0.0)).details["origin"])


@pytest.mark.parametrize("method", ["gradient", "jacobian", "batch_jacobian"])
def test_a_gradient_that_no_update_takes(method):
    count, x = tf.Variable(0), tf.zeros((2, 2))

    def program():
        with tf.GradientTape() as tape:
            tape.watch(x)
            root = tf.sqrt(x)
        count.assign_add(1)
        getattr(tape, method)(root, x)

    assert "singular" in found(program).report


def test_an_update_in_numpy():
    weight = tf.Variable([0.0, 1])

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sqrt(weight))
        weight.assign(weight.numpy() - tape.gradient(loss, weight).numpy())

    assert "tf.sqrt" in code(found(step).details["origin"])
    weight.assign([0, 1])
    assert "tf.sqrt" in code(raised(graphdbg.guard(step)).details["origin"])


def test_a_gradient_that_the_program_tests_and_drops():
    weight = tf.Variable([0.0, 1])
    with graphdbg.guard():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sqrt(weight))
        assert not tf.reduce_all(tf.math.is_finite(tape.gradient(loss, weight)))


@pytest.mark.parametrize("differentiates", [False, True])
@pytest.mark.parametrize("kind", [tf.function, keras.layers.Lambda])
def test_a_call_after_the_last_tape(kind, differentiates):
    weight, validate = tf.Variable([1.0]), kind(lambda x: tf.math.log(x))

    def program():
        if differentiates:
            descend(weight, 1.0)
        else:
            with tf.GradientTape():
                tf.square(weight)
        validate(-tf.ones((1, 1)))

    assert "tf.math.log" in code(found(program).details["origin"])


def test_data_that_is_prepared_before_the_tape():
    weight = tf.Variable([1.0, 2])

    def program(signs):
        for sign in signs:
            logs = tf.math.log(tf.ones(2) * sign)
            descend(weight, logs / 2)

    assert "tf.math.log" in code(found(lambda: program([1, -1, 1])).details["origin"])
    weight.assign([1, 2])
    assert "from outside" in found(lambda: program([-1])).report


def test_a_batch_from_a_pipeline():
    weight = tf.Variable([1.0, 2])

    def prepare(x):
        return tf.math.log(x)

    def program():
        for x in tf.data.Dataset.from_tensor_slices([1.0, 2, 3, -4, 5, 6]).map(prepare).batch(2):
            descend(weight, x / 2)

    assert code(found(program).details["origin"]) == "return tf.math.log(x)"


def test_a_python_function_has_its_own_line():
    def root(x):
        return tf.sqrt(x)

    step = graphdbg.guard(lambda x: tf.py_function(root, [x], tf.float32))
    assert code(raised(lambda: step(-tf.ones(2))).details["origin"]) == "def root(x):"


def test_a_step_may_begin_with_a_forward_accumulator():
    weight = tf.Variable([1.0, 2])

    def program():
        for x in (1.0, np.inf, 1.0):
            with tf.autodiff.ForwardAccumulator(weight, tf.ones(2)), tf.GradientTape() as tape:
                loss = tf.reduce_sum(weight * x)
            weight.assign_sub(tape.gradient(loss, weight))

    assert "in run #2" in found(program).report


def test_a_step_that_is_too_long_is_said_to_be_though_it_writes(monkeypatch, capsys):
    monkeypatch.setattr(step_finder, "_MOST_EVENTS", 5)
    count = tf.Variable(0)
    with graphdbg.guard(), tf.GradientTape():
        for _ in range(9):
            count.assign_add(1)
    assert "checked in parts" in capsys.readouterr().err
