"""Samplers, line searches and solvers, in which a NaN may be an ordinary event."""

import jax
import jax.extend
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp
from jax.interpreters import mlir

import graphdbg
from graphdbg.backends.jax.check import lookouts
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


def with_a_trajectory(x, noise):
    """As HMC does, it makes its proposal in a loop, and returns the energy that it has judged."""
    proposal = lax.scan(lambda y, _: (y + noise[0] / 2, None), x, length=2)[0]
    change = density(proposal) - density(x)
    is_accepted = noise[1] < jnp.where(jnp.isnan(change), -jnp.inf, change)
    return lax.cond(is_accepted, lambda: proposal, lambda: x), change


def test_one_chain_that_is_stuck_among_many_is_a_fault(capsys):
    step = graphdbg.guard(jax.jit(lambda state, noise: jax.vmap(with_a_trajectory)(state, noise)))
    state, noise = jnp.ones(3), np.float32([[0.01, -9], [-9, -9], [0.01, -9]])
    for k in range(40):
        state, _ = step(state, np.roll(noise, k // 20, 0))
    assert not capsys.readouterr().err
    with pytest.raises(graphdbg.NumericsError, match=r"run #72\b") as raised:
        for _ in range(40):
            state, _ = step(state, noise)
    assert blamed(raised.value).endswith("# the log")


def test_a_chain_that_gets_stuck_in_the_midst_of_a_scan_is_a_fault():
    def sample(x, noise):
        return lax.scan(lambda x, y: (jax.vmap(metropolis)(x, y), None), x, noise)[0]

    noise = np.tile(np.float32([0.01, -9]), (50, 2, 1))
    noise[10:, 1, 0] = -9
    assert blamed(fault_of(sample, jnp.ones(2), noise)[0]).endswith("# the log")


def test_a_series_that_is_filled_forward_is_no_stuck_chain(capsys):
    def filled(series):
        return lax.scan(lambda x, y: (jnp.where(jnp.isnan(y), x, y), None), jnp.ones(2), series)[0]

    last = graphdbg.guard(jax.jit(filled))(np.tile(np.float32([2, np.nan]), (40, 1)))
    assert last.tolist() == [2, 1] and not capsys.readouterr().err


def test_a_solver_that_rejects_its_only_try_and_returns_it_is_a_fault():
    assert blamed(fault_of(with_a_trajectory, 1.0, np.float32([-9, -9]))[0]).endswith("# the log")


def test_a_primitive_of_a_librarys_own_is_looked_into():
    def best(x):
        return density(x).argmax()

    primitive = jax.extend.core.Primitive("best")
    primitive.def_impl(best)
    primitive.def_abstract_eval(lambda x: jax.core.ShapedArray((), np.int32))
    mlir.register_lowering(primitive, mlir.lower_fun(best, multiple_results=False))
    error, _ = fault_of(lambda x: primitive.bind(x), np.float32([1, -1]))
    assert blamed(error).endswith("# the log")


def test_a_step_that_is_computed_twice_is_said_to_be(monkeypatch, capsys):
    monkeypatch.setattr(lookouts, "NOTICEABLE_WORK", 1000)
    twice, once = (lambda x: density(x).argmax()), (lambda x: (y := density(x), y.argmax()))
    for function, count in ((twice, 1), (once, 0)):
        step = graphdbg.guard(jax.jit(function))
        assert all(step(jnp.arange(1.0, 3)) is not None for _ in range(9))
        assert capsys.readouterr().err.count("computed twice, which makes it slower") == count
