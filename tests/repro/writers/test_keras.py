"""Keras is written in its back end's calls. A process can have only one back end."""

import os

import pytest

from tests.support import ROOT, python, script

PROGRAM = """
    import sys
    import keras, numpy as np, pytest
    import graphdbg
    from tests.repro.support import Repro

    class Length(keras.layers.Layer):
        def call(self, x):
            return keras.ops.sqrt(keras.ops.sum(x * x, -1))

    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(2), Length()])
    model.compile("sgd", "mae")
    with pytest.raises(graphdbg.NumericsError) as raised, graphdbg.guard():
        model.fit(np.eye(3, 2, dtype="f"), np.ones(3, "f"), verbose=0)
    repro, (root, backward) = Repro(raised.value.dump_path), sys.argv[1:]
    assert "keras" not in repro.code and backward in repro.code, repro.text
    assert repro.is_mended_by(root, f"{root}1e-6 + ")
"""


@pytest.mark.parametrize(
    ("backend", "root", "backward"),
    [
        ("tensorflow", "tf.sqrt(", "tape.gradient(sqrt"),
        ("torch", "torch.sqrt(", "sqrt.backward("),
        ("jax", "jnp.sqrt(", "jax.vjp("),
    ],
)
def test_a_gradient_in_fit(tmp_path, backend, root, backward):
    environment = {**os.environ, "KERAS_BACKEND": backend, "PYTHONPATH": str(ROOT)}
    done = python(script(tmp_path, PROGRAM), root, backward, env=environment, preload="keras")
    assert done.returncode == 0, done.stderr
