"""Which arguments are weights, which are the batch, and which result is the loss."""

import jax
import pytest
from jax import numpy as jnp

import graphdbg
from tests.backends.jax.support import fault_of, two_devices

W, X = jnp.ones((3, 2)), -jnp.ones((5, 3))


def cost(w, x):
    return jnp.sqrt(x @ w).mean()


@pytest.mark.parametrize(
    ("step", "arguments", "batch"),
    [
        (cost, (W, X), ["x:0"]),
        (lambda x, y: cost(W, x) + y.sum(), (X, X[:, 0]), ["x:0", "y:0"]),
        (lambda w, fed: cost(w["a"], fed["x"]), ({"a": W}, {"x": X}), ["fed/x:0"]),
        (jax.grad(lambda x, w: cost(w, x), argnums=1), (X, W), ["x:0"]),
        (jax.value_and_grad(lambda w: cost(w, X)), (W,), []),
    ],
    ids=["only a loss", "no weights", "dicts", "weights last", "data closed over"],
)
def test_weights_are_no_part_of_the_batch(step, arguments, batch):
    error, run = fault_of(step, *arguments)
    assert list(run.batch) == batch and " of w" not in error.report


def test_pmap_keeps_the_names_of_the_weights_the_batch_and_the_loss():
    def step(layers, fed):
        loss, gradient = jax.value_and_grad(lambda x: cost(x["head"], fed["x"]))(layers)
        new = layers["head"] - jax.lax.pmean(gradient["head"], "devices")
        return {"head": new}, jax.lax.pmean(loss, "devices")

    twice = jax.tree.map(lambda x: jnp.stack([x, x]), ({"head": W}, {"x": X}))
    with pytest.raises(graphdbg.NumericsError, match=r"^loss is nan") as raised, graphdbg.guard():
        jax.pmap(step, "devices", devices=two_devices())(*twice)
    run = graphdbg.open_dump(raised.value.dump_path).latest
    assert list(run.writes) == ["layers/head"] and list(run.batch) == ["fed/x:0"]
    assert run.tensor("loss").shape == (2,)
