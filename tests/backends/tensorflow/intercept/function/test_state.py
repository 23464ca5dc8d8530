"""Seeded random ops go on with their sequence, whenever the watching begins or ends."""

import gc
import threading
import weakref

import pytest
import tensorflow as tf

import graphdbg
from tests.backends.tensorflow.support import code, raised


def noisy():
    total = tf.Variable(0.0)

    @tf.function(autograph=False)
    def draw(x):
        noise = tf.random.uniform([], seed=1)
        total.assign_add(tf.sqrt(x - noise))
        return noise

    return draw


def draws(function, count=2):
    return [float(function(tf.constant(1.0))) for _ in range(count)]


@pytest.mark.parametrize("calls_before", [0, 2])
def test_before_during_and_after_the_watching(calls_before, tmp_path, capsys):
    function = noisy()
    drawn = draws(function, calls_before)
    for watching in (graphdbg.guard, lambda: graphdbg.record(dump_root=tmp_path)):
        with watching():
            drawn += draws(function)
            worker = threading.Thread(target=lambda found=drawn: found.extend(draws(function)))
            worker.start()
            worker.join()
        drawn += draws(function)
    assert drawn == draws(noisy(), len(drawn))
    assert ("may have run before" in capsys.readouterr().err) == bool(calls_before)


def test_the_bare_function_beside_its_stand_in():
    function = noisy()
    guarded = graphdbg.guard(function)
    assert draws(guarded) + draws(function) + draws(guarded) == draws(noisy(), 6)


@pytest.mark.parametrize("calls_before", [0, 2])
def test_a_replay_finds_the_fault_and_draws_nothing_from_the_sequence(calls_before):
    function = noisy()
    drawn = draws(function, calls_before)
    guarded = graphdbg.guard(function, ignore="Variable")
    error = raised(lambda: graphdbg.guard(function)(tf.constant(-1.0)))
    assert "tf.sqrt" in code(error.details["origin"])
    assert ("drawn anew" in error.report) == bool(calls_before)
    expected = draws(noisy(), calls_before + 3)
    assert drawn + draws(guarded) == expected[:calls_before] + expected[-2:]


def test_seeded_draws_in_a_sessions_loop(tf, control_flow):
    body = lambda i, total: (i + 1, total + tf.random_uniform([], seed=1))  # noqa: E731
    y = tf.while_loop(lambda i, _: i < 3, body, [0, 0.0], parallel_iterations=1)[1]
    session, bare = tf.Session(), tf.Session()
    drawn = [each.run(y) for each in (session, graphdbg.guard(session), session)]
    assert drawn == [bare.run(y) for _ in drawn]


def test_a_function_that_the_program_has_dropped_is_freed():
    with graphdbg.guard():
        function = noisy()
        draws(function)
        graph = weakref.ref(function.get_concrete_function(tf.constant(1.0)).graph)
        del function
        tf.function(tf.abs)(1.0)
        for _ in range(3):
            gc.collect()
        assert graph() is None
