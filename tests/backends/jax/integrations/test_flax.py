"""Flax's two APIs."""

import flax.linen as nn
import jax
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax import numpy as jnp

import graphdbg
from graphdbg.model.graph import Kind
from tests.backends.jax.support import blamed, fault_of, recorded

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
