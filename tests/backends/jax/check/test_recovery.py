"""Training loops that deal with a NaN outside the call that made it."""

import math
import threading
import weakref
from collections import deque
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
MENDING = optax.chain(optax.zero_nans(), optax.sgd(0.01))


def loss_of(weights, x):
    return jnp.sqrt(weights * x).sum()  # the root


def plain_step(weights, x):
    loss, gradient = jax.value_and_grad(loss_of)(weights, x)
    return weights - gradient / 100, loss


def dropping_the_results(batches):
    step, weights = jax.jit(plain_step), jnp.ones(2)
    for x in batches:
        new, loss = step(weights, x)
        if loss < 99:
            weights = new


def choosing_with_no_branch(batches):
    step, weights = jax.jit(plain_step), jnp.ones(2)
    for x in batches:
        new, loss = step(weights, x)
        weights = jnp.where(loss == loss, new, weights)


def rolling_back(batches):
    step, weights = jax.jit(plain_step, donate_argnums=0), jnp.ones(2)
    for x in batches:
        checkpoint = np.array(weights)
        weights, loss = step(weights, x)
        if str(loss) == "nan":
            weights = jnp.array(checkpoint)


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
    "train",
    [
        dropping_the_results,
        choosing_with_no_branch,
        rolling_back,
        without_jit,
        in_two_calls,
        in_a_plain_function,
    ],
)
def test_it_is_stopped_only_if_it_does_not_recover(train, capsys):
    def watched(batches):
        with nullcontext() if train is in_a_plain_function else graphdbg.guard():
            train(batches)

    watched([BAD, GOOD, GOOD, BAD, BAD, GOOD, BAD])
    said = capsys.readouterr().err
    assert said.count("graphdbg:") == 1 and "square root of a negative number" in said
    with pytest.raises(graphdbg.NumericsError, match=r"run #[23]\b") as raised:
        watched(batches := iter([GOOD] + [BAD] * 40))
    assert 6 <= len(list(batches)) <= 8
    assert blamed(raised.value).endswith("# the root")


def keep_if_finite(new, old):
    return jax.tree.map(lambda x, y: jnp.where(jnp.isfinite(x), x, y), new, old)


def choosing_in_a_helper(batches):
    step, weights = jax.jit(plain_step), jnp.ones(2)
    for x in batches:
        weights = keep_if_finite(step(weights, x)[0], weights)


def with_an_eager_optimizer(batches, optimizer=MENDING):
    gradient_of, weights = jax.jit(jax.grad(loss_of)), jnp.ones(2)
    state = optimizer.init(weights)
    for x in batches:
        changes, state = optimizer.update(gradient_of(weights, x), state)
        weights = optax.apply_updates(weights, changes)


def rolling_back_after_logging(batches):
    step, weights = jax.jit(plain_step), jnp.ones(2)
    for number, x in enumerate(batches):
        earlier = weights
        weights, loss = step(weights, x)
        if number == 99:
            print(loss)
        if math.isnan(loss):
            weights = earlier


@pytest.mark.parametrize(
    "train",
    [
        dropping_the_results,
        rolling_back,
        without_jit,
        choosing_with_no_branch,
        choosing_in_a_helper,
        with_an_eager_optimizer,
        rolling_back_after_logging,
    ],
)
def test_the_only_bad_batch_may_be_the_last(train, capsys):
    with graphdbg.guard():
        train([GOOD] * 3 + [BAD])
    said = capsys.readouterr().err
    assert said.count("graphdbg:") == 1 and "skipped the update of run #4" in said


def adding_up(batches):
    gradient_of, weights, total = jax.jit(jax.grad(loss_of)), jnp.ones(2), 0
    for x in batches:
        total += gradient_of(weights, x)


def choosing_wrongly(batches):
    step, weights = jax.jit(plain_step), jnp.ones(2)
    for x in batches:
        new, loss = step(weights, x)
        weights = jnp.where(loss > 99, weights, new)


@pytest.mark.parametrize(
    "train", [adding_up, choosing_wrongly, lambda x: with_an_eager_optimizer(x, optax.sgd(0.01))]
)
def test_a_last_batch_that_is_not_mended_is_a_fault(train):
    with pytest.raises(graphdbg.NumericsError, match=r"run #4\b"), graphdbg.guard():
        train([GOOD] * 3 + [BAD])


def test_the_variables_of_a_loop_that_has_ended_are_freed():
    with graphdbg.guard():
        batches = deque([GOOD] * 3)
        weakref.finalize(batches, (freed := threading.Event()).set)
        choosing_in_a_helper(batches)
        del batches
        assert freed.wait(60)


def test_a_last_batch_that_is_tested_and_taken_is_a_fault():
    def train(weights, best=99):
        step = jax.jit(plain_step)
        for x in (GOOD, GOOD, GOOD, BAD):
            earlier = weights
            weights, loss = step(weights, x)
            if loss < best:
                best = loss
        return earlier

    with pytest.raises(graphdbg.NumericsError, match=r"run #4\b"), graphdbg.guard():
        train(jnp.ones(2))


def test_a_guarded_function_may_have_its_first_call_dropped(capsys):
    step, weights = graphdbg.guard(jax.jit(plain_step)), jnp.ones(2)
    for x in (BAD, GOOD):
        new, loss = step(weights, x)
        weights = weights if math.isnan(loss) else new
    assert "skipped the update of run #1" in capsys.readouterr().err

    step = graphdbg.guard(jax.jit(plain_step))
    with pytest.raises(graphdbg.NumericsError):
        for x in (BAD,):
            weights, loss = step(weights, x)


@pytest.mark.parametrize("leaves", [True, False])
def test_a_loop_that_only_notices_the_nan_is_stopped_at_its_origin(leaves):
    step, weights = jax.jit(plain_step, donate_argnums=0), jnp.ones(2)
    with pytest.raises(graphdbg.NumericsError, match=r"run #2\b") as raised, graphdbg.guard():
        for x in (GOOD, BAD, GOOD, GOOD):
            weights, loss = step(weights, x)
            if math.isnan(loss) and leaves:
                break
    assert blamed(raised.value).endswith("# the root")


def test_a_nan_that_waits_in_a_sum_of_gradients_keeps_its_origin(capsys):
    gradient_of, weights = jax.jit(jax.grad(loss_of)), jnp.ones(2)
    with pytest.raises(graphdbg.NumericsError, match=r"run #4\b") as raised, graphdbg.guard():
        for batches in ([GOOD] * 3, [BAD, GOOD, GOOD], [GOOD] * 3):
            weights -= sum(gradient_of(weights, x) for x in batches) / 100
    assert blamed(raised.value).endswith("# the root") and "skipped" not in capsys.readouterr().err


@pytest.mark.parametrize("skips", [True, False])
def test_a_nan_loss_with_finite_gradients_is_excused_only_by_a_skip(skips):
    step, weights = jax.jit(jax.value_and_grad(lambda w, x: jnp.log(w * x).sum())), jnp.ones(2)
    ending = nullcontext() if skips else pytest.raises(graphdbg.NumericsError, match=r"run #2\b")
    with ending, graphdbg.guard():
        for x in (GOOD, BAD, GOOD, GOOD):
            loss, gradient = step(weights, x)
            if loss > -9 or not skips:
                weights -= gradient / 100
    assert not skips or weights[0] == pytest.approx(0.97, abs=1e-3)


def test_a_sampler_in_python_is_stopped_only_if_every_proposal_is_nan(capsys):
    def sample(jumps):
        density, x = jax.jit(lambda x: loss_of(1, x)), 1.0
        with graphdbg.guard():
            for jump in jumps:
                if density(x + jump) > 0:
                    x += jump
        return x

    assert sample([1, -99, -99] * 9) == 10 and capsys.readouterr().err.count("graphdbg:") == 1
    with pytest.raises(graphdbg.NumericsError) as raised:
        sample([1, -99, 1] + [-99] * 40)
    assert blamed(raised.value).endswith("# the root")
