import pickle
from functools import partial

import numpy as np
import pytest

import graphdbg
from tests.support import started


def test_the_error_carries_the_report_and_the_dump(drive):
    with pytest.raises(graphdbg.NumericsError) as raised:
        drive(graphdbg.guard, [2, 1, -1, 3])
    error = pickle.loads(pickle.dumps(raised.value))
    assert error.report.startswith("log:0 is nan in run #3") and error.details["run"] == 3
    assert f"graphdbg open {error.dump_path}" in str(error)
    assert graphdbg.open_dump(error.dump_path).latest.tensor("x") == -1


def test_a_healthy_program_leaves_nothing_on_disk(drive, private_home):
    assert drive(graphdbg.guard, [1]) == [0] and not list((private_home / "TMPDIR").iterdir())


def test_results_are_bit_identical(engine):
    engine.set_random_seed(3)
    x = engine.placeholder(engine.float32, [8, 4])
    hidden = engine.tanh(engine.matmul(x, engine.Variable(engine.random_normal([4, 5]))))
    loss = -engine.reduce_mean(
        engine.log(engine.nn.softmax(engine.nn.dropout(hidden, keep_prob=0.7)))
    )
    step = engine.train.AdamOptimizer(0.1).minimize(loss)
    sessions = started(engine), graphdbg.guard(started(engine))
    for batch in np.random.default_rng(0).normal(size=(5, 8, 4)):
        bare, guarded = (each.run([loss, step], {x: batch})[0] for each in sessions)
        assert bare.tobytes() == guarded.tobytes()


@pytest.mark.parametrize("ignore", [["metrics"], ["metrics/ratio:0"], [r".*ratio"], "metrics/copy"])
def test_ignore_exempts_a_result_or_an_origin(mini, ignore):
    x = mini.placeholder(mini.float32)
    with mini.name_scope("metrics"):
        copy = mini.identity(mini.divide(x, x, name="ratio"), name="copy")
    session = graphdbg.guard(mini.Session(), ignore=ignore)
    assert np.isnan(session.run(copy, {x: 0}))
    with pytest.raises(graphdbg.NumericsError, match="log of zero"):
        session.run([copy, mini.log(x)], {x: 0})


def test_the_prompt_in_place_of_the_error(drive, capsys):
    results = drive(partial(graphdbg.guard, commands=["run -t 2", "run", "pt x"]), [0, 1, -1])
    assert results == pytest.approx([-np.inf, 0, np.nan], nan_ok=True)
    output = capsys.readouterr().out
    assert output.count("--- guard: run") == output.count("Origin") == 2 and "no flags" in output


def test_a_guard_around_a_recorder_does_both(drive, tmp_path):
    with pytest.raises(graphdbg.NumericsError):
        drive(lambda session: graphdbg.guard(graphdbg.record(session, tmp_path)), [1, 2, 0])
    assert [entry.fault for entry in graphdbg.open_dump(tmp_path).entries] == [False, False, True]


def test_a_fault_that_the_replay_does_not_show_is_reported_as_such(tf, monkeypatch):
    def body(i, total):
        # Far too rare for a replay with new random numbers to meet it.
        return i + 1, total + 1 / (tf.random_uniform([], seed=1) - x)

    x = tf.placeholder(tf.float32, [])
    y = tf.while_loop(lambda i, _: i < 1, body, [0, 0.0])[1]
    first_draw = 1 / tf.Session().run(y, {x: 0})
    with pytest.raises(graphdbg.NumericsError, match="division by zero"):
        graphdbg.guard(tf.Session()).run(y, {x: first_draw})
    monkeypatch.setattr(
        "graphdbg.backends.tensorflow.intercept.session.debug_watches._SPARE_BYTES", float("inf")
    )
    with pytest.raises(graphdbg.NumericsError, match="the replay did not show") as raised:
        graphdbg.guard(tf.Session()).run(y, {x: first_draw})
    assert raised.value.details["origin"] is None and "drawn anew" in raised.value.report


def test_much_optimizer_state_is_checked_on_close_at_the_latest(tf):
    loss = tf.add_n([tf.Variable(1.0) for _ in range(30)]) * 1e25
    step = tf.train.AdamOptimizer().minimize(loss)
    session = graphdbg.guard(started(tf))
    session.run(step)
    with pytest.raises(graphdbg.NumericsError, match="the update overflows"):
        session.close()


def test_the_replay_repeats_no_side_effect(tf):
    calls = []
    x = tf.py_func(lambda: calls.append(1) or np.float32(-1), [], tf.float32)
    counter = tf.Variable(0)
    bare = started(tf)
    with pytest.raises(graphdbg.NumericsError, match="negative"):
        graphdbg.guard(bare).run([tf.log(x), counter.assign_add(1)])
    assert (calls, bare.run(counter)) == ([1], 1)


@pytest.mark.parametrize("then", ["step", "other fetch", "close"])
def test_with_many_variables_the_next_run_blames_the_one_that_wrote(tf, then):
    x = tf.placeholder(tf.float32, [1], name="x")
    loss = tf.add_n([tf.sqrt(tf.Variable([1.0]) * x) for _ in range(50)])
    step = tf.train.GradientDescentOptimizer(0.01).minimize(loss)
    session, batch = graphdbg.guard(started(tf)), np.float32([1])
    for value in (1, 0):
        batch[0] = value
        session.run(step, {x: batch})
    batch[0] = 1
    with pytest.raises(graphdbg.NumericsError, match="gradient of Sqrt is singular") as raised:
        session.close() if then == "close" else session.run(
            step if then == "step" else -x, {x: batch}
        )
    assert raised.value.details["run"] == 2
