"""The compiled copy of a session's bodies must show just what a replay would."""

import numpy as np
import pytest

import graphdbg
from graphdbg.backends.tensorflow.check import shadow
from graphdbg.backends.tensorflow.replay import interpreter
from tests.support import started


def recurrent(tf):
    x, w = tf.placeholder(tf.float32, [None, 2]), tf.Variable([0.5, 2.0])

    def cell(state, row):
        kept = tf.where(tf.equal(row, 0), row, 1 / row)
        return tf.nn.dropout(tf.tanh(state * w + kept), rate=0.3, seed=1)

    loss = tf.reduce_sum(tf.scan(cell, x, tf.zeros(2)))
    return x, [loss, tf.train.GradientDescentOptimizer(0.1).minimize(loss)]


def branching(tf):
    x = tf.placeholder(tf.float32, [None, 2])

    def row_of(row):
        return tf.cond(row[0] > 1, lambda: tf.where(tf.equal(row, 0), row, 1 / row), lambda: -row)

    return x, [tf.map_fn(row_of, x)]


def in_the_condition(tf):
    x = tf.placeholder(tf.float32, [None, 2])
    total = tf.while_loop(
        lambda i, _: (i < 2) & (1 / x[-1, 1] > -1), lambda i, y: (i + 1, y * 2), [0, x]
    )
    return x, [total[1]]


PROGRAMS = [recurrent, branching, in_the_condition]
BATCHES = [[[2, 3], [1, 1]], [[1, 3], [2, 5]], [[2, 2]] * 3, [[2, 3], [4, 0]]]


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_filter_replays_only_the_run_at_which_it_stops(tf, program, tmp_path, monkeypatch):
    replays, run = [], interpreter.Replay.run
    monkeypatch.setattr(interpreter.Replay, "run", lambda self: replays.append(1) or run(self))
    x, fetches = program(tf)
    session = graphdbg.wrap(started(tf), commands=["run -f has_inf_or_nan"], dump_root=tmp_path)
    for batch in BATCHES:
        assert not replays
        session.run(fetches, {x: batch})
    assert [each.number for each in graphdbg.open_dump(tmp_path).runs] == [4]


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_recorded_run_is_the_one_that_a_replay_gives(tf, program, tmp_path, monkeypatch):
    x, fetches = program(tf)

    def runs(root):
        session = graphdbg.record(started(tf), root)
        for batch in BATCHES:
            session.run(fetches, {x: batch})
        return graphdbg.open_dump(root).runs

    quick = runs(tmp_path / "quick")
    monkeypatch.setattr(shadow, "_part_to_run", lambda *_: [])
    for one, other in zip(quick, runs(tmp_path / "replayed"), strict=True):
        assert list(one.records) == list(other.records) and one.non_finite == other.non_finite
        for record in one.with_values():
            assert np.allclose(one.value(record), other.value(record), equal_nan=True), record


def test_a_body_with_an_effect_is_not_run_again(tf, tmp_path):
    calls, count = [], tf.Variable(0.0)

    def body(i):
        noted = tf.py_func(lambda: calls.append(1), [], [])
        with tf.control_dependencies([noted, count.assign_add(1)]):
            return [i + 1]

    loop = tf.while_loop(lambda i: i < 3, body, [0])
    session = graphdbg.record(started(tf), tmp_path)
    session.run(loop)
    assert (len(calls), session.run(count)) == (3, 3)
