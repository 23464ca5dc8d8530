import keras
import pytest
import tf_keras

from graphdbg.backends.shared.keras import _layers_in, _step_of, _steps_per_execution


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
