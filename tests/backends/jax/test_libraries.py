"""Flax's two APIs, and Keras on JAX."""

import json
import os

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax import numpy as jnp

import graphdbg
from graphdbg.model.graph import Kind
from tests.backends.jax.support import blamed, fault_of, recorded
from tests.support import python, script

X = jax.random.normal(jax.random.key(0), (5, 4))


def test_nodes_go_by_named_scope_and_arguments_and_results_by_their_paths(tmp_path):
    def step(params, batch):
        with jax.named_scope("head"):
            return {"logits": batch[0] @ params["dense"]["kernel"]}

    _, run = recorded(step, tmp_path, {"dense": {"kernel": X.T}}, (X,))
    assert list(run.graph.nodes) == [
        "params/dense/kernel", "batch/0", "head/dot_general", "result/logits",
    ]  # fmt: skip
    assert list(run.feeds) == ["batch/0:0"]


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dropout(0.5, deterministic=False)(nn.Dense(4)(x))
        return jnp.sqrt(x * x)  # the root


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1, name="head")(Block(name="block")(x)).sum()


def test_linen():
    model, key = Linen(), jax.random.key(0)
    params = model.init(key, X)["params"]
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adamw(0.1))

    def step(state, x):
        def loss_of(params):
            return state.apply_fn({"params": params}, x, rngs={"dropout": key})

        loss, gradients = jax.value_and_grad(loss_of)(state.params)
        return state.apply_gradients(grads=gradients), loss

    error, run = fault_of(step, state, X.at[2].set(0))
    assert {"state/params/head/kernel", "state/opt_state/0/nu/head/kernel"} <= run.writes.keys()
    assert blamed(error).endswith("# the root") and run.step == 1
    assert run.tensor("loss") == pytest.approx(step(state, X.at[2].set(0))[1])
    assert run.node("Linen/block/Dense_0/dot_general").library_location.file.endswith("linear.py")


class Root(nnx.Module):
    def __call__(self, x):
        return jnp.sqrt(x + 9)  # the root


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.first, self.drop = nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
        self.blocks = nnx.List([Root(), nnx.BatchNorm(4, rngs=rngs)])

    def __call__(self, x):
        x = self.drop(self.first(x))
        for block in self.blocks:
            x = block(x)
        return x


def nnx_step(model, optimizer, x):
    loss, gradients = nnx.value_and_grad(lambda model: (model(x) ** 3).sum())(model)
    optimizer.update(model, gradients)
    return loss


@pytest.mark.parametrize("prepare", [nnx.jit, lambda step: step], ids=["jitted", "plain"])
def test_nnx(prepare):
    def train(step, *batches):
        model = Nnx(nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
        return [float(step(model, optimizer, x)) for x in batches], model.first.kernel[...].tolist()

    stand_in = graphdbg.guard(prepare(nnx_step))
    assert train(stand_in, X, X) == train(prepare(nnx_step), X, X)
    with pytest.raises(graphdbg.NumericsError) as raised:
        train(stand_in, X * 100, X)
    run = graphdbg.open_dump(raised.value.dump_path).latest
    assert raised.value.details["origin"]["node"] == "Nnx/blocks/0/sqrt"
    assert blamed(raised.value).endswith("# the root")
    assert run.node("model/first/kernel").kind is Kind.VARIABLE
    assert run.node("x").library_location is None


def test_weights_that_pass_through_a_scan_are_still_written():
    def step(layers, optimizer, x):
        layer = nnx.remat(lambda x, layer: layer(x))
        apply = nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        optimizer.update(layers, nnx.grad(lambda each: apply(x, each).sum())(layers))

    keys = jax.random.split(jax.random.key(0))
    layers = nnx.vmap(lambda key: nnx.Linear(2, 2, rngs=nnx.Rngs(key)))(keys)
    optimizer = nnx.Optimizer(layers, optax.sgd(0.1), wrt=nnx.Param)
    _, run = fault_of(step, layers, optimizer, jnp.full(2, jnp.nan), prepare=nnx.jit)
    assert {"layers/bias", "layers/kernel"} <= set(run.writes)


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

stopped, guarded = build(), graphdbg.guard(build())
results = {
    "same": fit(guarded) == fit(build()),
    "fit": report(lambda: fit(graphdbg.guard(stopped), bad)),
    "whole": all(np.isfinite(each).all() for each in stopped.get_weights()),
    "evaluate": report(lambda: guarded.evaluate(x, bad, batch_size=8, verbose=0)),
    "several steps": report(lambda: found(lambda: fit(build(99, steps_per_execution=2)))),
    "predict": report(lambda: graphdbg.guard(build(999)).predict(x, verbose=0)),
    "call": report(lambda: graphdbg.guard(build(999))(x)),
}
guarded.save_weights(sys.argv[1])
print(json.dumps(results))
"""


def test_keras_on_jax(tmp_path):
    environment = {**os.environ, "KERAS_BACKEND": "jax"}
    done = python(script(tmp_path, KERAS), tmp_path / "model.weights.h5", env=environment)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["same"] and found["whole"] and "The program goes on" not in done.stderr
    assert "(step 4, epoch 1, batch 4)" in found["fit"] and "division by zero" in found["fit"]
    assert "batch 4 of evaluate" in found["evaluate"]
    assert "batches 1 to 2" in found["several steps"] and "big/kernel" in found["several steps"]
    for name in ("several steps", "predict", "call"):
        assert "the layer big (Dense)" in found[name] and "# applied" in found[name], found[name]
    assert np.fromfile(tmp_path / "model.weights.h5", np.uint8).size
