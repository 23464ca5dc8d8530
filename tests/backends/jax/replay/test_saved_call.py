"""What is kept of a jitted call, and for how long."""

import jax
import numpy as np
import pytest
from jax import numpy as jnp

import graphdbg
from graphdbg.backends.jax.replay import saved_call
from tests.backends.jax.support import blamed

pytestmark = pytest.mark.usefixtures("late")
SIZE = 4321


def step(weights, x):
    return weights + jnp.log(x).mean()  # the log


def copies_of_the_weights():
    return sum(each.shape == (SIZE,) for each in jax.live_arrays())


def test_no_weights_are_held_for_each_shape_of_batch():
    with graphdbg.guard():
        jitted, weights = jax.jit(step), jnp.zeros(SIZE)
        for rows in range(1, 7):
            weights = jitted(weights, np.ones(rows, np.float32))
        assert copies_of_the_weights() == 2


@pytest.mark.parametrize(("donated", "bare"), [((), 2), (0, 1)])
def test_a_large_call_is_read_before_the_next_is_made(donated, bare, monkeypatch):
    monkeypatch.setattr(saved_call, "LARGE_BYTES", SIZE)
    counts, leaves = [], jax.tree.leaves
    monkeypatch.setattr(
        jax.tree, "leaves", lambda x: counts.append(copies_of_the_weights()) or leaves(x)
    )
    guarded, weights = graphdbg.guard(jax.jit(step, donate_argnums=donated)), jnp.zeros(SIZE)
    with pytest.raises(graphdbg.NumericsError, match=r"run #5\b"):
        for x in np.float32([1, 1, 1, 1, -1, 1]):
            weights = guarded(weights, x)
    assert guarded.run_call_count == 5 and max(counts) == bare + (donated == 0)


def test_a_batch_that_shares_a_refilled_buffer_is_replayed_as_it_was():
    memory = np.empty(128, np.float32)
    start = -memory.ctypes.data % 64 // 4
    buffer, guarded = memory[start : start + 64], graphdbg.guard(jax.jit(step))
    with pytest.raises(graphdbg.NumericsError, match=r"run #4\b") as raised:
        for value in (1, 1, 1, -1, 1):
            buffer[:] = value
            x = jax.device_put(buffer)
            assert x.unsafe_buffer_pointer() == buffer.ctypes.data
            guarded(jnp.zeros(2), x).block_until_ready()
    assert blamed(raised.value).endswith("# the log")


def test_small_donated_arrays_come_back_from_their_packs():
    def advance(state, x):
        return jax.tree.map(lambda each: each + 1, state), jnp.log(x)

    state = {"a": jnp.zeros(2), "b": jnp.ones(2), "c": jnp.int32(3), "d": jnp.int32(5)}
    guarded = graphdbg.guard(jax.jit(advance, donate_argnums=0))
    with pytest.raises(graphdbg.NumericsError) as raised:
        for x in (1.0, 1.0, -1.0, 1.0):
            state, _ = guarded(state, x)
    run = graphdbg.open_dump(raised.value.dump_path).latest
    assert [run.tensor(f"state/{x}").tolist() for x in "abcd"] == [[2, 2], [3, 3], 5, 7]
    assert run.tensor("result/0/b").tolist() == [4, 4]
