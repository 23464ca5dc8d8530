import importlib
import os

import keras
import pytest
import tf_keras

from graphdbg.backends.shared.keras import _layers_in, _step_of, _steps_per_execution
from tests.support import script, shell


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
