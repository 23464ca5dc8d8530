import importlib
import os

import keras
import pytest
import tf_keras

from graphdbg.backends.shared.keras import _layers_in, _step_of, _steps_per_execution
from tests.support import run_python, script, shell


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_a_model_gives_its_layers_and_its_steps_per_execution(library):
    layer = library.layers.Dense(1)
    model = library.Sequential([library.Input((1,)), layer])
    model.compile(steps_per_execution=3)
    assert layer in _layers_in(model) and _steps_per_execution(model) == 3


@pytest.mark.parametrize(("accumulated", "batches", "step"), [(None, 3, 3), (2, 3, 2), (4, 1, 1)])
def test_a_step_counts_from_its_first_accumulated_batch(accumulated, batches, step):
    optimizer = keras.optimizers.SGD(gradient_accumulation_steps=accumulated)
    weight = keras.Variable(1.0)
    assert _step_of(optimizer, is_finished=True) is None
    for _ in range(batches):
        optimizer.apply([keras.ops.ones(())], [weight])
    assert _step_of(optimizer, is_finished=True) == step


IMPORTS_KERAS_FIRST = """
import keras, numpy as np

def dense(x, spread):
    first = keras.initializers.RandomNormal(0, spread, seed=0)
    return keras.layers.Dense(8, "exponential", kernel_initializer=first)(x)  # applied

x = keras.Input((4,))
keras.Model(x, dense(dense(x, 0.1), 999)).predict(np.ones((2, 4)), verbose=0)
keras.layers.Dense(1), keras.layers.Dense(1)
"""


@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_layers_are_known_where_keras_is_the_one_to_import_its_back_end(backend, tmp_path):
    importlib.import_module(backend)
    program = script(tmp_path, IMPORTS_KERAS_FIRST)
    done = shell("run", "--guard", program, env={**os.environ, "KERAS_BACKEND": backend})
    assert "# applied" in done.stderr and "in the layer dense_1 (Dense)" in done.stderr


IMPORTS = {
    "tf_keras": "import tf_keras as keras, tensorflow as tf",
    "keras first": "import keras, tensorflow as tf",
    "tensorflow first": "import tensorflow as tf; keras = tf.keras",
}


@pytest.mark.parametrize("imports", IMPORTS.values(), ids=IMPORTS)
def test_a_keras_that_is_imported_under_a_guard_is_followed(imports, tmp_path):
    source = f"""
    import graphdbg

    with graphdbg.guard():
        {imports}

        weight = tf.Variable(1.0)
        inner = keras.optimizers.SGD()
        scaler = keras.mixed_precision.LossScaleOptimizer(inner, initial_scale=2.0**17)
        scale = getattr(scaler, "get_scaled_loss", None) or scaler.scale_loss
        with tf.GradientTape() as tape:
            loss = scale(tf.cast(tf.cast(weight, tf.float16), tf.float32))
        scaler.apply_gradients([(tape.gradient(loss, weight), weight)])
        print("skipped", float(weight))

        model = keras.Sequential([keras.Input((1,)), keras.layers.Lambda(tf.sqrt, name="root")])
        model.predict(-tf.ones([2, 1]), verbose=0)
    """
    done = run_python(tmp_path, source)
    assert done.stdout == "skipped 1.0\n" and "the layer root" in done.stderr
    assert "unchecked" not in done.stderr
