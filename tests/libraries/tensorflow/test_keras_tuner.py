"""KerasTuner, which builds a model for each trial and catches the errors of each."""

from tests.libraries.trial import assert_blamed, assert_silent

PROGRAM = """
import keras, keras_tuner, numpy as np
keras.utils.set_random_seed(0)

def build(choices):
    floor = choices.Choice("floor", [-9.0, -8.0] if FAULTY else [1.0, 2.0])

    def loss(y, estimate):
        return keras.ops.log(floor + (y - estimate) ** 2)  # origin: log of a negative

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", loss)
    return model

tuner = keras_tuner.GridSearch(build, "val_loss", max_consecutive_failed_trials=2, overwrite=True)
x = np.linspace(0, 1, 32, dtype="f").reshape(16, 2)
tuner.search(x, x[:, :1], batch_size=4, validation_split=0.25, shuffle=False, verbose=0)
print(tuner.oracle.get_best_trials()[0].score)
"""


def test_a_search():
    assert_silent(PROGRAM, preload="tensorflow")
    assert_blamed(PROGRAM, preload="tensorflow")
