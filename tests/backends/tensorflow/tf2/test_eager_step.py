"""Steps of eager ops, where TensorFlow tells of less than it does."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import graphdbg
from tests.analysis.nan.support import code, raised
from tests.support import run_python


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


def test_eager_replicas_with_no_target(tmp_path):
    program = """
        import tensorflow as tf
        cpu = tf.config.list_physical_devices("CPU")[0]
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, halves)
        import keras, graphdbg

        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        with strategy.scope():
            model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
            optimizer = keras.optimizers.Adam()

        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(tf.math.log(x)) ** 2)
            optimizer.apply(tape.gradient(loss, model.weights), model.weights)

        rows = tf.data.Dataset.from_tensor_slices([[1.0], [2], [3], [-4]]).batch(2)
        try:
            with graphdbg.guard():
                for batch in strategy.experimental_distribute_dataset(rows):
                    strategy.run(step, (batch,))
        except graphdbg.NumericsError as error:
            print(error.report)
    """
    done = run_python(tmp_path, program)
    assert "log of a negative number" in done.stdout, done.stderr
    assert "independent" not in done.stdout and "goes on" not in done.stderr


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
