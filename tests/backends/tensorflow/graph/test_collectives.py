"""MirroredStrategy over two virtual devices, which only a new process can have."""

import textwrap

import pytest

from tests.support import run_python

TWO_DEVICES = """
import numpy as np, tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
import gc, keras, graphdbg
gc.disable()
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
"""
# To free a dataset's iterator can take TensorFlow as long as the iterator has lived.
LEAVE_AT_ONCE = "import os, sys; sys.stdout.flush(); os._exit(0)"


def printed(tmp_path, program):
    source = TWO_DEVICES + textwrap.dedent(program) + LEAVE_AT_ONCE
    done = run_python(tmp_path, source, preload="tensorflow")
    assert "goes on" not in done.stderr and "Origin" in done.stdout, done.stderr
    assert "another process" not in done.stdout and "independent" not in done.stdout
    return done.stdout


def test_results_are_unchanged_and_the_replica_is_named(tmp_path):
    program = """
        def built():
            keras.utils.set_random_seed(0)
            with strategy.scope():
                log = keras.layers.Lambda(lambda x: keras.ops.log(x))
                model = keras.Sequential([keras.Input((2,)), log, keras.layers.Dense(1)])
                model.compile("sgd", "mse")
            return model

        def train(model, x):
            model.set_weights([np.ones((2, 1)), np.zeros(1)])
            model.fit(x, np.ones(8), batch_size=4, shuffle=False, verbose=0)
            return model.get_weights()[0]

        x, guarded = np.arange(1.0, 17).reshape(8, 2), graphdbg.guard(built())
        print((train(guarded, x) == train(built(), x)).all())
        for row in (4, 7):
            try:
                train(guarded, np.where(np.arange(8)[:, None] == row, -1, x))
            except graphdbg.NumericsError as error:
                print(error.report)
    """
    text = printed(tmp_path, program)
    assert text.startswith("True\n") and text.count("log of a negative number") == 2
    assert text.index("of replica 0") < text.index("of replica 1")


@pytest.mark.parametrize("is_eager", [False, True])
def test_a_sparse_gradient_is_followed_to_the_replica_whose_batch_is_bad(tmp_path, is_eager):
    """Of 15 rows, the replicas' last shares are unequal, and are padded to be gathered."""
    program = f"""
        with strategy.scope():
            layers = [keras.layers.Embedding(9, 4), keras.layers.Dense(1)]
            model = keras.Sequential([keras.Input((), dtype="int32"), *layers])
            model.compile("sgd", "mse", run_eagerly={is_eager})
        first = model.get_weights()
        for rows, bad in (16, 9), (16, 14), (15, 14):
            model.set_weights(first)
            weights = np.where(np.arange(rows) == bad, np.nan, 1)
            try:
                graphdbg.guard(model).fit(
                    np.arange(rows) % 9, np.ones(rows), sample_weight=weights,
                    batch_size=8, shuffle=False, verbose=0,
                )
            except graphdbg.NumericsError as error:
                print(error.report, end="\\f")
    """
    *reports, _ = printed(tmp_path, program).split("\f")
    assert [report.count("Origin") for report in reports] == [1, 1, 1]
    assert ["in replica 1\n" in report for report in reports] == [False, True, True]
    assert "in replica 0\n" in reports[0]


def test_eager_replicas_with_no_target(tmp_path):
    program = """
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
    text = printed(tmp_path, program)
    assert "log of a negative number" in text and "replica 1" in text


def test_tf_keras_names_the_replica_that_loaded_the_bad_rows(tmp_path):
    program = """
        import tf_keras
        with strategy.scope():
            model = tf_keras.Sequential([tf_keras.Input((1,)), tf_keras.layers.Dense(1)])
            model.compile("sgd", "mse")
        try:
            x = np.float32([1, 2, 3, np.nan])
            graphdbg.guard(model).fit(x, np.ones(4), shuffle=False, batch_size=4, verbose=0)
        except graphdbg.NumericsError as error:
            print(error.report)
    """
    text = printed(tmp_path, program)
    assert "epoch 1, batch 1" in text and "in replica 1" in text
