"""Samplers, line searches and solvers, in which a NaN may be an ordinary event."""

import jax
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp

import graphdbg
from tests.backends.jax.support import blamed, fault_of


def density(x):
    return jnp.log(x) - x  # the log


def metropolis(x, noise):
    proposal = x + noise[0]
    return jnp.where(noise[1] < density(proposal) - density(x), proposal, x)


def with_a_test(x, noise):
    """As a Hamiltonian sampler does."""
    proposal = x + noise[0] + jax.grad(density)(x) / 100
    change = jax.value_and_grad(density)(proposal)[0] - density(x)
    change = jnp.where(jnp.isnan(change), -jnp.inf, change)
    return lax.cond(noise[1] < change, lambda: proposal, lambda: x)


def chain(x, noise):
    return lax.scan(lambda x, y: (metropolis(x, y), None), x, jnp.stack([noise] * 2))[0]


@pytest.mark.parametrize("sampler", [metropolis, with_a_test, chain])
def test_a_sampler_is_stopped_only_if_every_proposal_is_nan(sampler, capsys):
    step, x = graphdbg.guard(jax.jit(sampler)), jnp.float32(1)
    for jump in [0.01, -9, -9, -9] * 12:
        x = step(x, np.float32([jump, -9]))
    assert x > 1.1 and not capsys.readouterr().err
    with pytest.raises(graphdbg.NumericsError) as raised:
        for _ in range(40):
            x = step(x, np.float32([-9, -9]))
    assert blamed(raised.value).endswith("# the log")


def test_a_sampler_may_return_the_density_that_it_has_rejected(capsys):
    def step(state, noise):
        state = jax.vmap(metropolis)(state, noise)
        return state, density(state + noise[:, 0])

    step, state = graphdbg.guard(jax.jit(step)), jnp.ones(2)
    for _ in range(3):
        state, densities = step(state, np.float32([[0.01, -9], [-9, -9]]))
    assert np.isnan(densities[1]) and not capsys.readouterr().err


def test_of_many_chains_one_may_reject_a_nan_in_every_step(capsys):
    step, x = graphdbg.guard(jax.jit(jax.vmap(metropolis))), jnp.ones(2)
    for k in range(40):
        x = step(x, np.roll(np.float32([[0.01, -9], [-9, -9]]), k, 0))
    assert (x > 1.1).all() and not capsys.readouterr().err


def test_a_line_search_may_back_off_from_a_nan(capsys):
    def search(x):
        return lax.while_loop(lambda size: ~(density(x - size) > -9), lambda size: size / 2, 8.0)

    assert graphdbg.guard(jax.jit(search))(1.5) == 1 and not capsys.readouterr().err


def test_a_nan_that_ends_a_solvers_loop_early_is_a_fault():
    def solve(b):
        return jax.scipy.sparse.linalg.cg(lambda x: 2 * x, density(b))[0]

    error, _ = fault_of(solve, np.float32([1, -1]))
    assert "finite but wrong" in error.report and blamed(error).endswith("# the log")


def test_padding_with_infinities_is_no_fault(capsys):
    def solve(count):
        def advance(k, saved):
            return saved.at[k].set(jnp.exp(-0.1 * k))

        return lax.fori_loop(0, count, advance, jnp.full(9, jnp.inf))

    step = graphdbg.guard(jax.jit(solve))
    assert [int(np.isinf(step(count)).sum()) for count in range(1, 9)] == [8, 7, 6, 5, 4, 3, 2, 1]
    assert not capsys.readouterr().err


def test_a_running_minimum_may_begin_at_infinity(capsys):
    step = graphdbg.guard(jax.jit(lambda best, k, x: best.at[k].min(x)))
    best = jnp.full(3, jnp.inf)
    for k in range(3):
        best = step(best, k, 1.0)
    assert best.tolist() == [1, 1, 1] and not capsys.readouterr().err


def test_a_callback_that_is_not_on_the_way_to_a_decision_costs_no_replay(capsys):
    def step(x):
        logged = jax.pure_callback(np.sin, x, x)
        return logged, jnp.exp(x).argmax()

    step = graphdbg.guard(jax.jit(step))
    assert [step(jnp.arange(2.0))[1] for _ in range(6)] == [1] * 6
    assert not capsys.readouterr().err
