"""A fault that the program catches itself: where it began, and what it cost."""

import jax
import jax.numpy as jnp
import optax
import pytest
import torch

import graphdbg
from graphdbg.analysis.nan.caught import Cost, caught_fault
from graphdbg.analysis.nan.diagnosis import diagnose
from tests.analysis.nan.support import INF, NAN, weight
from tests.support import ask


def recorded(step, root, *arguments):
    graphdbg.record(step, root)(*arguments)
    return graphdbg.open_dump(root).latest


def blamed_line(caught):
    origin = caught.diagnosis.origins[0]
    return origin.run.graph.source_line(origin.node.location)


def optax_step(optimizer, root, x):
    def loss_of(weights, x):
        return jnp.sqrt((weights * x) ** 2).sum()

    def step(weights, state, x):
        updates, state = optimizer.update(jax.grad(loss_of)(weights, x), state)
        return optax.apply_updates(weights, updates), state

    return recorded(jax.jit(step), root, jnp.ones(3), optimizer.init(jnp.ones(3)), jnp.array(x))


SKIPPING = optax.apply_if_finite(optax.sgd(0.1), 100)
ZEROING = optax.chain(optax.zero_nans(), optax.sgd(0.1))


@pytest.mark.parametrize(
    ("optimizer", "x", "cost"),
    [
        (SKIPPING, [1.0, 0, 1], Cost.THE_UPDATE),
        (ZEROING, [1.0, 0, 1], Cost.SOME_ELEMENTS),
        (ZEROING, [0.0, 0, 0], Cost.THE_UPDATE),
    ],
)
def test_optax_catches_a_gradient(optimizer, x, cost, tmp_path):
    run = optax_step(optimizer, tmp_path, x)
    caught = caught_fault(run)
    assert caught.cost is cost and "jnp.sqrt" in blamed_line(caught)
    assert "jnp.sqrt" in ask(run, "why") and "NaN or infinity" in ask(run, "health")


def test_a_good_update_is_not_caught(tmp_path):
    assert caught_fault(optax_step(SKIPPING, tmp_path, [1.0, 2, 3])) is None


def torch_step(root, loss_of, x, mend=lambda w: None):
    w = weight(1.0, 1.0)
    optimizer = torch.optim.SGD([w], 0.1)

    def step(x):
        loss_of(w, x).backward()
        mend(w)
        optimizer.step()

    return recorded(step, root, torch.tensor(x))


@pytest.mark.parametrize(
    ("x", "cost"), [([0.0, 1], Cost.SOME_ELEMENTS), ([0.0, 0], Cost.THE_UPDATE)]
)
def test_nan_to_num_on_a_gradient(x, cost, tmp_path):
    def loss_of(w, x):
        return (w * x).sqrt().sum()

    run = torch_step(tmp_path, loss_of, x, lambda w: w.grad.nan_to_num_())
    caught = caught_fault(run)
    assert caught.cost is cost and "sqrt" in blamed_line(caught)
    assert caught_fault(run, ignored=lambda name: True) is None


def test_missing_labels_that_are_masked_out_cost_nothing(tmp_path):
    run = torch_step(
        tmp_path, lambda w, y: (w - torch.where(y.isnan(), 0, y)).square().sum(), [NAN, 3]
    )
    assert caught_fault(run).cost is Cost.NOTHING and not diagnose(run).origins
    assert ask(run, "why").startswith("No NaN or unintended infinity")


def test_a_rejected_proposal_costs_nothing(tmp_path):
    def step(position, move):
        gain = jnp.log(position + move) - jnp.log(position)
        return jnp.where(jnp.isfinite(gain), position + move, position)

    caught = caught_fault(recorded(jax.jit(step), tmp_path, 1.0, -2.0))
    assert caught.cost is Cost.NOTHING and blamed_line(caught).startswith("gain =")


def test_a_mask_that_is_tested_for_is_no_fault(tmp_path):
    def step(x):
        return x.masked_fill(x < 0, -INF).isinf().sum()

    assert caught_fault(recorded(step, tmp_path, torch.tensor([1.0, -1]))) is None
