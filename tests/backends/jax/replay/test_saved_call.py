"""What is kept of a jitted call, and for how long."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax import numpy as jnp

import graphdbg
from graphdbg.backends.jax import arrays, private
from graphdbg.backends.jax.intercept import call, jitted_call
from graphdbg.backends.jax.replay import room, saved_call
from tests.backends.jax.support import blamed, only_on_a_cpu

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
def test_on_a_cpu_a_large_call_is_read_before_the_next_is_made(donated, bare, monkeypatch):
    monkeypatch.setattr(room, "spare_bytes", lambda device: None)
    monkeypatch.setattr(saved_call, "LARGE_BYTES", SIZE)
    counts, check = [], jitted_call.are_finite
    monkeypatch.setattr(
        jitted_call, "are_finite", lambda x: counts.append(copies_of_the_weights()) or check(x)
    )
    guarded, weights = graphdbg.guard(jax.jit(step, donate_argnums=donated)), jnp.zeros(SIZE)
    with pytest.raises(graphdbg.NumericsError, match=r"run #5\b"):
        for x in np.float32([1, 1, 1, 1, -1, 1]):
            weights = guarded(weights, x)
    assert guarded.run_call_count == 5 and max(counts) == bare + (donated == 0)


@pytest.mark.parametrize("donated", [(), 0])
@pytest.mark.parametrize("spare", [SIZE * 5, SIZE * 3])
def test_on_a_device_with_room_a_large_call_is_read_after_the_next(
    donated, spare, monkeypatch, capsys
):
    monkeypatch.setattr(saved_call, "LARGE_BYTES", SIZE)
    monkeypatch.setattr(room, "spare_bytes", lambda device: spare)
    guarded, weights = graphdbg.guard(jax.jit(step, donate_argnums=donated)), jnp.zeros(SIZE)
    with pytest.raises(graphdbg.NumericsError, match=r"run #5\b") as raised:
        for x in np.float32([3, 1, 1, 1, -1, 1]):
            weights = guarded(weights, x)
    run, has_room = graphdbg.open_dump(raised.value.dump_path).latest, spare > SIZE * 4
    assert guarded.run_call_count == 5 + has_room and not run.notes
    assert run.tensor("weights")[0] == pytest.approx(np.log(3))
    assert ("no room" in capsys.readouterr().err) != has_room


def test_the_room_that_a_held_call_has_taken_is_not_asked_for_twice():
    stats = {"bytes_limit": 1000, "peak_bytes_in_use": 500}
    device = room.Room()
    assert not device.fits(1, None)
    device.devices = [SimpleNamespace(memory_stats=lambda: stats)]
    assert not device.fits(401, None) and device.fits(300, None)
    stats["peak_bytes_in_use"] += 300
    assert device.fits(300, None) and not device.fits(500, None)
    stats["peak_bytes_in_use"] = 950
    assert not device.fits(300, None)


@pytest.mark.parametrize("donated", [(), 0])
def test_small_calls_after_a_step_do_not_wait_for_it(donated, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(saved_call, "LARGE_BYTES", SIZE)
    jitted, weights, done = jax.jit(step, donate_argnums=donated), jnp.zeros(SIZE), []
    count, total = jax.jit(lambda x: x + 1, donate_argnums=donated), jnp.int32(0)
    with pytest.raises(graphdbg.NumericsError, match=r"run #10\b") as raised, graphdbg.guard():
        for x in np.float32([1, 1, 1, -1, 1]):
            weights = jitted(weights, x)
            done.append(total := count(count(total)))
    assert len(done) == 4 and blamed(raised.value).endswith("# the log")


def test_a_call_does_not_stay_unread_for_ever(monkeypatch):
    monkeypatch.setattr(call, "MOST_UNREAD", 3)
    jitted, other, calls = jax.jit(step), jax.jit(lambda x: x + 1), iter(range(9))
    with pytest.raises(graphdbg.NumericsError, match=r"run #3\b"), graphdbg.guard():
        other(0.0), jitted(0.0, 1.0), jitted(0.0, -1.0)
        for _ in calls:
            other(0.0)
    assert next(calls) == 3


def test_off_a_cpu_a_small_donating_call_is_made_before_the_last_is_read(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    guarded, state = graphdbg.guard(jax.jit(advance, donate_argnums=0)), jnp.zeros(2)
    with pytest.raises(graphdbg.NumericsError, match=r"run #5\b") as raised:
        for x in np.float32([1, 1, 1, 1, -1, 1]):
            state, _ = guarded(state, x)
    run = graphdbg.open_dump(raised.value.dump_path).latest
    assert guarded.run_call_count == 6 and not run.notes
    assert (run.tensor("state")[0], run.tensor("result/0")[0]) == (4, 5)


@only_on_a_cpu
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


def advance(state, x):
    return jax.tree.map(lambda each: each + 1, state), jnp.log(x)


@pytest.mark.parametrize("count", [3, 6, 7, 8])
@only_on_a_cpu
def test_a_small_donated_state_is_seldom_copied_and_comes_back_exactly(count, monkeypatch):
    monkeypatch.setattr(saved_call, "MOST_REPEATS", 4)
    copies, copy = [], arrays._copies
    monkeypatch.setattr(arrays, "_copies", lambda x: copies.append(1) or copy(x))
    state, batch = {"a": jnp.zeros(2), "b": jnp.int32(3)}, np.ones((), np.float32)
    guarded = graphdbg.guard(jax.jit(advance, donate_argnums=0))
    for _ in range(count):
        state, _ = guarded(state, batch)
    assert len(copies) == (3 if count < 7 else 4)
    batch[...] = -1
    with pytest.raises(graphdbg.NumericsError) as raised:
        for _ in range(2):
            state, _ = guarded(state, batch)
    run = graphdbg.open_dump(raised.value.dump_path).latest
    assert [run.tensor(f"state/{x}").tolist() for x in "ab"] == [[count] * 2, count + 3]
    assert run.tensor("result/0/a").tolist() == state["a"].tolist() == [count + 1] * 2


@only_on_a_cpu
def test_steps_that_do_not_repeat_exactly_are_not_passed_off_as_the_real_ones(monkeypatch):
    again = private.call_again
    monkeypatch.setattr(private, "call_again", lambda *x: [y + 1e-3 for y in again(*x)])
    guarded, state = graphdbg.guard(jax.jit(advance, donate_argnums=0)), jnp.zeros(2)
    with pytest.raises(graphdbg.NumericsError, match="did not repeat exactly"):
        for x in np.float32([1, 1, 1, 1, 1, -1, 1]):
            state, _ = guarded(state, x)


def test_an_argument_that_the_next_call_donates_is_not_relied_on():
    guarded = graphdbg.guard(jax.jit(lambda old, new, x: step(old + new, x), donate_argnums=0))
    old, new = jnp.zeros(2), jnp.ones(2)
    with pytest.raises(graphdbg.NumericsError, match=r"run #7\b") as raised:
        for x in np.float32([1] * 6 + [-1, 1]):
            old, new = new, guarded(old, new, x)
    assert blamed(raised.value).endswith("# the log")
