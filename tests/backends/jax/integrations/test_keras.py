"""Keras on JAX."""

import json
import os

import numpy as np

from tests.support import python, script

KERAS = """
import json, sys
import graphdbg, keras, numpy as np

def build(spread=0.1, **options):
    keras.utils.set_random_seed(0)
    x = keras.Input((4,))
    h = keras.layers.Dropout(0.1)(keras.layers.BatchNormalization()(keras.layers.Dense(8)(x)))
    first = keras.initializers.RandomNormal(0, spread)
    h = keras.layers.Dense(8, "exponential", kernel_initializer=first, name="big")(h)  # applied
    model = keras.Model(x, keras.layers.Dense(1)(h))
    model.compile("adam", lambda y, made: keras.ops.square(made / y), **options)
    return model

x, y = np.random.default_rng(0).random((32, 4), "f"), np.ones((32, 1), "f")
bad = np.where(np.arange(32)[:, None] == 29, 0, y)

def fit(model, y=y):
    return model.fit(x, y, batch_size=8, epochs=2, shuffle=False, verbose=0).history["loss"]

def report(work):
    try:
        work()
    except graphdbg.NumericsError as error:
        return error.report

def found(work):
    with graphdbg.guard():
        work()

def shared():
    x, layer = keras.Input((4,)), keras.layers.Activation("exponential")
    h = layer(x) + 99
    return keras.Model(x, layer(h))  # again

def scaled(loss):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, dtype="mixed_float16")])
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()), loss)
    with graphdbg.guard():
        model.fit(x[:12], y[:12] * 9, batch_size=1, verbose=0)
    return float(model.optimizer.dynamic_scale)

stopped, guarded = build(), graphdbg.guard(build())
results = {
    "same": fit(guarded) == fit(build()),
    "fit": report(lambda: fit(graphdbg.guard(stopped), bad)),
    "whole": all(np.isfinite(each).all() for each in stopped.get_weights()),
    "evaluate": report(lambda: guarded.evaluate(x, bad, batch_size=8, verbose=0)),
    "several steps": report(lambda: found(lambda: fit(build(99, steps_per_execution=2)))),
    "predict": report(lambda: graphdbg.guard(build(999)).predict(x, verbose=0)),
    "call": report(lambda: graphdbg.guard(build(999))(x)),
    "shared": report(lambda: found(lambda: shared().predict(x, verbose=0))),
    "scale": scaled("mse"),
    "no scale": report(lambda: scaled(lambda y, made: keras.ops.sqrt(made * 0))),
}
guarded.save_weights(sys.argv[1])
print(json.dumps(results))
"""


def test_keras_on_jax(tmp_path):
    environment = {**os.environ, "KERAS_BACKEND": "jax"}
    program = script(tmp_path, KERAS)
    done = python(program, tmp_path / "model.weights.h5", env=environment, preload="keras")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["same"] and found["whole"] and "The program goes on" not in done.stderr
    assert "(step 4, epoch 1, batch 4)" in found["fit"] and "division by zero" in found["fit"]
    assert "batch 4 of evaluate" in found["evaluate"]
    assert "batches 1 to 2" in found["several steps"] and "big/kernel" in found["several steps"]
    for name in ("several steps", "predict", "call"):
        assert "the layer big (Dense)" in found[name] and "# applied" in found[name], found[name]
    assert "# again" in found["shared"], found["shared"]
    assert found["scale"] < 2**15
    assert "skipped 8 steps" in found["no scale"] and "sqrt is singular" in found["no scale"]
    assert np.fromfile(tmp_path / "model.weights.h5", np.uint8).size
