import keras
import pytest
import tf_keras

from graphdbg.backends.shared.keras import _layers_in, _steps_per_execution


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_a_model_gives_its_layers_and_its_steps_per_execution(library):
    layer = library.layers.Dense(1)
    model = library.Sequential([library.Input((1,)), layer])
    model.compile(steps_per_execution=3)
    assert layer in _layers_in(model) and _steps_per_execution(model) == 3
