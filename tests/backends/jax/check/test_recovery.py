"""Training loops that deal with a NaN outside the call that made it."""

import math
from contextlib import nullcontext

import jax
import numpy as np
import optax
import pytest
from jax import numpy as jnp

import graphdbg
from tests.backends.jax.support import blamed

pytestmark = pytest.mark.usefixtures("late")

GOOD, BAD = np.float32([[1, 2], [-1, 2]])
OPTIMIZER = optax.apply_if_finite(optax.sgd(0.01), 99)


def loss_of(weights, x):
    return jnp.sqrt(weights * x).sum()  # the root


def plain_step(weights, x):
    loss, gradient = jax.value_and_grad(loss_of)(weights, x)
    return weights - gradient / 100, loss


def dropping_the_results(batches):
    step, weights = jax.jit(plain_step), jnp.ones(2)
    for x in batches:
        new, loss = step(weights, x)
        if not math.isnan(loss):
            weights = new


def without_jit(batches):
    weights = jnp.ones(2)
    for x in batches:
        gradient = jax.grad(loss_of)(weights, x)
        weights = weights - jnp.nan_to_num(gradient) / 100


def in_two_calls(batches):
    def update(weights, state, grads):
        changes, state = OPTIMIZER.update(grads, state)
        return weights + changes, state

    gradient_of, update = jax.jit(jax.grad(loss_of)), jax.jit(update, donate_argnums=(0, 1))
    weights, state = jnp.ones(2), OPTIMIZER.init(jnp.ones(2))
    for x in batches:
        weights, state = update(weights, state, gradient_of(weights, x))


def in_a_plain_function(batches):
    @graphdbg.guard
    def step(weights, x):
        new, loss = plain_step(weights, x)
        return (weights if math.isnan(loss) else new), loss

    weights = jnp.ones(2)
    for x in batches:
        weights, _ = step(weights, x)


@pytest.mark.parametrize(
    "train", [dropping_the_results, without_jit, in_two_calls, in_a_plain_function]
)
def test_it_is_stopped_only_if_it_does_not_recover(train, capsys):
    def watched(batches):
        with nullcontext() if train is in_a_plain_function else graphdbg.guard():
            train(batches)

    watched([BAD, GOOD, GOOD, BAD, BAD, GOOD, BAD])
    said = capsys.readouterr().err
    assert said.count("graphdbg:") == 1 and "square root of a negative number" in said
    with pytest.raises(graphdbg.NumericsError, match="32 times in a row") as raised:
        watched([GOOD] + [BAD] * 40)
    assert blamed(raised.value).endswith("# the root")


@pytest.mark.parametrize("leaves", [True, False])
def test_a_loop_that_only_notices_the_nan_is_stopped_at_its_origin(leaves):
    step, weights = jax.jit(plain_step, donate_argnums=0), jnp.ones(2)
    with pytest.raises(graphdbg.NumericsError, match=r"run #2\b") as raised, graphdbg.guard():
        for x in (GOOD, BAD, GOOD, GOOD):
            weights, loss = step(weights, x)
            if math.isnan(loss) and leaves:
                break
    assert blamed(raised.value).endswith("# the root")
