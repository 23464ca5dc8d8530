"""The healthy call, the check that is read late, and donated arguments."""

import gc
import threading
from contextlib import nullcontext
from functools import partial

import jax
import numpy as np
import optax
import pytest
from jax import numpy as jnp

import graphdbg
from graphdbg.backends.jax import arrays
from graphdbg.store.history_file import read_history
from tests.backends.jax.support import IS_A_CPU, blamed, only_on_a_cpu
from tests.support import run_python

pytestmark = pytest.mark.usefixtures("late")

OPTIMIZER = optax.adam(0.01)


@pytest.fixture(params=["kept", "donated"])
def jitted(request):
    return jax.jit(step, donate_argnums=() if request.param == "kept" else (0, 1))


def step(weights, state, x):
    def loss_of(weights):
        return jnp.log(weights * x).sum()  # the log

    loss, gradient = jax.value_and_grad(loss_of)(weights)
    changes, state = OPTIMIZER.update(gradient, state)
    return optax.apply_updates(weights, changes), state, loss


def train(target, count, bad=None):
    """Gives the weights before each step. The one batch is refilled, as some loaders do."""
    weights, batch, seen = jnp.array([2.0, 3.0]), np.ones(2, np.float32), []
    state = OPTIMIZER.init(weights)
    for number in range(1, count + 1):
        seen.append(np.array(weights))
        batch[:] = -1 if number == bad else number
        weights, state, loss = target(weights, state, batch)
        loss.block_until_ready()
    return seen


def test_training_gives_the_same_bits(jitted, usual_compiler):
    assert np.array_equal(train(graphdbg.guard(jitted), 40), train(jitted, 40))


@pytest.mark.parametrize("bad", [2, 7])
def test_a_check_that_is_read_late_blames_the_right_run(jitted, bad, request):
    stand_in, is_kept = graphdbg.guard(jitted), request.node.callspec.params["jitted"] == "kept"
    with pytest.raises(graphdbg.NumericsError) as raised:
        train(stand_in, 50, bad)
    run = graphdbg.open_dump(raised.value.dump_path).latest
    assert (run.number, stand_in.run_call_count) == (bad, bad + (is_kept or not IS_A_CPU))
    assert run.tensor("weights").tolist() == train(jitted, bad)[-1].tolist()
    assert blamed(raised.value).endswith("# the log") and not run.notes


def test_the_last_call_is_checked_when_the_block_ends(jitted):
    with pytest.raises(graphdbg.NumericsError, match="run #5"), graphdbg.guard():
        train(jitted, 5, bad=5)


def test_the_last_call_is_checked_when_the_stand_in_goes(jitted, tmp_path, capsys):
    train(graphdbg.guard(jitted, dump_root=tmp_path), 5, bad=5)
    assert "log of a negative number" in capsys.readouterr().err
    assert graphdbg.open_dump(tmp_path).latest.number == 5


def test_the_last_call_is_checked_at_exit(tmp_path):
    source = """
    import graphdbg, jax
    from graphdbg.backends.jax.intercept import call

    call.PATIENCE_SECONDS = 0
    step = graphdbg.guard(jax.jit(lambda x: jax.numpy.log(x)))
    print(step(1.0), step(-1.0))
    """
    done = run_python(tmp_path, source, preload="jax")
    assert done.returncode == 1
    assert done.stdout == "0.0 nan\n" and "log of a negative number" in done.stderr


def test_arguments_that_another_function_donates_are_still_there_for_the_replay():
    gradient_of = graphdbg.guard(jax.jit(jax.grad(lambda w, x: jnp.sqrt(w * x).sum())))
    update = jax.jit(lambda weights, gradient: weights - gradient / 100, donate_argnums=0)
    weights = jnp.ones(2)
    with pytest.raises(graphdbg.NumericsError, match="gradient of sqrt is singular"):
        for x in (3.0, 2.0, 1.0, 1.0, 0.0, 1.0):
            weights = update(weights, gradient_of(weights, x))


def test_a_second_moment_that_overflows_is_seen_though_the_weights_stay_finite():
    def overflowing(weights, state):
        changes, state = OPTIMIZER.update(jax.grad(lambda w: w * 1e25)(weights), state)
        return weights + changes, state

    with pytest.raises(graphdbg.NumericsError, match=r"state/0/nu was left inf"):
        graphdbg.guard(jax.jit(overflowing))(jnp.ones(()), OPTIMIZER.init(jnp.ones(())))


def test_large_finite_results_are_no_fault(capsys):
    largest = jnp.full(8, jnp.finfo(jnp.float32).max)
    stand_in = graphdbg.guard(jax.jit(lambda x: (x * 1, -x, jnp.float16(x * 1e-34))))
    assert all(len(stand_in(largest)) == 3 for _ in range(6)) and not capsys.readouterr().err


def test_the_loss_has_a_point_for_every_run(jitted, tmp_path):
    train(graphdbg.guard(jitted, dump_root=tmp_path, watch=["weights$"]), 6)
    gc.collect()
    tags = read_history(tmp_path, None).tags
    for tag in ("loss", "weights:0"):
        assert [point.step for point in tags[tag][""].points] == [1, 2, 3, 4, 5, 6]


def test_a_tensor_in_a_loop_can_be_watched(tmp_path):
    looping = jax.jit(lambda x: jax.lax.fori_loop(0, 2, lambda _, y: jnp.exp(y), x))
    stand_in = graphdbg.guard(looping, dump_root=tmp_path, watch=[".*exp"])
    stand_in(0.0), stand_in(1.0)
    del stand_in
    gc.collect()
    points = read_history(tmp_path, None).tags["scan/exp:0"][""].points
    assert [point.value for point in points] == pytest.approx(np.exp(np.exp([0, 1])))


def test_a_guard_needs_no_transfer_that_the_program_has_forbidden(capsys):
    stand_in, x = graphdbg.guard(jax.jit(lambda x: jnp.log(x).sum())), jnp.ones(2)
    bad = -x
    with (
        pytest.raises(graphdbg.NumericsError, match="log of a neg"),
        jax.transfer_guard("disallow"),
    ):
        for each in (x, x, bad, x):
            stand_in(each)
    assert "The program goes on" not in capsys.readouterr().err


@only_on_a_cpu
def test_a_view_of_a_large_array_outlasts_its_donation():
    weights = jnp.ones(1 << 16) * 2
    view = arrays.on_host(weights)
    assert view.ctypes.data == weights.unsafe_buffer_pointer()
    assert jax.jit(lambda x: x + 1, donate_argnums=0)(weights)[0] == 3 and view[0] == 2


def test_a_long_series_has_its_whole_history(jitted, tmp_path):
    with pytest.raises(graphdbg.NumericsError):
        train(graphdbg.guard(jitted, dump_root=tmp_path), 99, bad=90)
    points = read_history(tmp_path, None).tags["loss"][""].points
    weights = train(jitted, 89)
    assert [each.step for each in points[:90]] == list(range(1, 91))
    expected = [np.log(each * number).sum() for number, each in enumerate(weights, 1)]
    assert [each.value for each in points[:89]] == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(("bad", "run"), [(20, 21), (21, 23)])
def test_other_calls_between_the_steps_keep_their_places(jitted, bad, run):
    evaluate, calls = jax.jit(lambda x: x * 2), iter(range(1, 99))

    def with_evaluations(*given):
        results = jitted(*given)
        if next(calls) % 10 == 0:
            evaluate(1.0)
        return results

    with pytest.raises(graphdbg.NumericsError, match=f"run #{run}\\b"), graphdbg.guard():
        train(with_evaluations, 40, bad)


def test_the_last_call_of_a_worker_is_checked_by_the_thread_that_ends_the_watch(jitted):
    worker = threading.Thread(target=train, args=(jitted, 20, 20), name="worker")
    watch = partial(graphdbg.guard, thread_name_filter="worker")
    with pytest.raises(graphdbg.NumericsError, match="run #20"), watch():
        worker.start()
        worker.join()


def test_an_error_in_the_midst_of_a_series_is_the_programs_own():
    double = graphdbg.guard(jax.jit(lambda x: jnp.log(x)))
    for _ in range(20):
        double(jnp.ones(2))
    (gone := jnp.ones(2)).delete()
    with pytest.raises(RuntimeError, match="deleted"):
        double(gone)
    assert double.run_call_count == 21


def test_a_warning_guard_goes_on_after_a_fault_in_a_series(capsys):
    with graphdbg.guard(on_fault="warn"):
        logarithm = jax.jit(lambda x: jnp.log(x))
        for number in range(1, 41):
            logarithm(-1.0 if number in (15, 35) else 1.0)
    said = capsys.readouterr().err
    assert "run #15" in said and "#35" in said


@pytest.mark.parametrize("has_a_target", [True, False])
@pytest.mark.parametrize("clears_all", [True, False])
def test_a_function_whose_cache_is_cleared_is_traced_anew(has_a_target, clears_all):
    factors, seen = [], []
    jitted = jax.jit(lambda x: jnp.log(x * factors[-1]))
    watch = nullcontext() if has_a_target else graphdbg.guard()
    with pytest.raises(graphdbg.NumericsError, match="log of a negative number"), watch:
        target = graphdbg.guard(jitted) if has_a_target else jitted
        for factor in (1.0, 2.0, -1.0):
            factors.append(factor)
            (jax.clear_caches if clears_all else jitted.clear_cache)()
            seen += [target(1.0) for _ in range(10)]
    assert seen == pytest.approx([0] * 10 + [np.log(2)] * 10)


@pytest.mark.parametrize("prepare", [jax.jit, lambda function: function], ids=["jitted", "plain"])
def test_no_key_is_consumed_by_a_check(prepare, capsys):
    sample = prepare(lambda key, w: jax.random.categorical(key, jnp.tanh(w)))
    with jax.debug_key_reuse(True):
        bare, guarded = (
            [int(each(jax.random.key(k), jnp.arange(4.0))) for k in range(3)]
            for each in (sample, graphdbg.guard(sample))
        )
    assert guarded == bare and not capsys.readouterr().err


def test_a_check_leaks_no_tracer(capsys):
    step = jax.jit(lambda x: jax.lax.map(lambda y: jnp.exp(y).argmax(), x))
    with jax.checking_leaks():
        assert graphdbg.guard(step)(np.eye(2)).tolist() == [0, 1]
    assert not capsys.readouterr().err


def test_a_rebuilt_model_is_no_spike():
    def fit(weights, x):
        loss, gradient = jax.value_and_grad(lambda w: jnp.square(w - x).sum() + 1)(weights)
        return weights - gradient / 4, loss

    guarded = graphdbg.guard(jax.jit(fit), spikes=True)
    for _ in range(2):
        weights = jnp.full(2, 99.0)
        for _ in range(120):
            weights, _ = guarded(weights, 0.0)
    with pytest.raises(graphdbg.NumericsError, match=r"run #241\b"):
        for x in (99.0, 0.0):
            weights, _ = guarded(weights, x)
