"""Float16 with a loss scaler."""

import os

import flax.linen as nn
import jax
import optax
import pytest
from flax.training.dynamic_scale import DynamicScale
from jax import numpy as jnp

import graphdbg
from graphdbg.backends.jax.intercept import jitted_call
from tests.support import python, script

X = jnp.linspace(0.5, 2, 8)
MODEL = nn.Dense(4, dtype=jnp.float16)


@pytest.fixture(params=[(), (0, 1)], ids=["kept", "donated"])
def train(request, monkeypatch):
    monkeypatch.setattr(jitted_call, "PATIENCE_SECONDS", 1e-12)

    def train(loss_of, skips=True):
        def step(params, scaler, x):
            gradient_of = scaler.value_and_grad(lambda p: loss_of(jnp.float32(MODEL.apply(p, x))))
            scaler, are_finite, loss, gradient = gradient_of(params)
            new = jax.tree.map(lambda x, y: x - y / 100, params, gradient)
            if skips:
                new = jax.tree.map(lambda x, y: jnp.where(are_finite, x, y), new, params)
            return new, scaler, {"loss": loss, "norm": optax.tree.norm(gradient)}

        params, scaler = MODEL.init(jax.random.key(0), X), DynamicScale(scale=2.0**19)
        jitted = jax.jit(step, donate_argnums=request.param)
        with graphdbg.guard():
            for _ in range(12):
                params, scaler, _ = jitted(params, scaler, X)
        return scaler.scale

    return train


def test_a_skipped_step_that_logs_its_norm_is_no_fault(train, capsys):
    assert train(lambda y: jnp.square(y).mean()) < 2**19 and not capsys.readouterr().err


def test_a_gradient_that_no_scale_cures_is_a_fault(train):
    with pytest.raises(graphdbg.NumericsError, match=r"(?s)skipped 8 steps.*sqrt is singular"):
        train(lambda y: jnp.sqrt(y * 0).sum())


def test_a_bad_loss_is_a_fault_at_once(train):
    with pytest.raises(graphdbg.NumericsError, match=r"(?s)run #1.*log of a negative"):
        train(lambda y: jnp.log(-y * y).sum())


def test_an_overflow_that_is_applied_is_a_fault(train):
    with pytest.raises(graphdbg.NumericsError, match=r"(?s)run #1.*overflows float16"):
        train(lambda y: jnp.square(y).mean(), skips=False)


KERAS = """
import graphdbg, keras, numpy as np

keras.config.set_dtype_policy("mixed_float16")
x = np.ones((12, 2), "f")
for loss in "mse", lambda y, made: keras.ops.sqrt(made * 0):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", loss)
    graphdbg.guard(model).fit(x, x[:, :1] * 9, batch_size=1, verbose=0)
    print(float(model.optimizer.dynamic_scale) < 2**15)
"""


def test_the_loss_scale_optimizer_of_keras(tmp_path):
    done = python(script(tmp_path, KERAS), env={**os.environ, "KERAS_BACKEND": "jax"})
    assert done.stdout == "True\n", done.stderr
    assert "skipped 8 steps" in done.stderr and "sqrt is singular" in done.stderr
