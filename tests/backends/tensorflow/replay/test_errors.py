import numpy as np
import pytest

import graphdbg
from graphdbg.model.run import Missing
from tests.support import started


def failed(tf, session, root, *arguments):
    with pytest.raises(tf.errors.OpError) as raised:
        session.run(*arguments)
    return raised.value, graphdbg.open_dump(root).latest


def test_the_error_is_the_bare_sessions_own(tf, tmp_path):
    x = tf.placeholder(tf.float32, name="x")
    y = tf.reshape(x * 2, [5], name="bad")
    with pytest.raises(tf.errors.InvalidArgumentError) as bare:
        tf.Session().run(y, {x: [1, 2]})
    error, run = failed(tf, graphdbg.record(tf.Session(), tmp_path), tmp_path, y, {x: [1, 2]})
    assert (type(error), error.op, error.message) == (bare.type, y.op, bare.value.message)
    assert run.error.node == "bad" and run.tensor("mul").tolist() == [2, 4]
    assert run.error.message.startswith("Input to reshape") and "File" not in run.error.message
    assert "{{node" not in run.error.message


def test_a_failure_inside_a_loop(tf, control_flow, tmp_path):
    table = tf.constant([1.0, 2.0])
    body = lambda i, total: (i + 1, total + tf.gather(table, i, name="pick"))  # noqa: E731
    y = tf.while_loop(lambda i, _: i < 5, body, [0, 0.0])
    _, run = failed(tf, graphdbg.record(tf.Session(), tmp_path), tmp_path, y)
    assert run.error.node == "while/pick"
    assert run.value(run.inputs_of(run.record("while/pick", -1))[1]) == 2


def test_a_single_step_keeps_the_batch_that_failed(tf, tmp_path):
    batch = tf.data.make_one_shot_iterator(tf.data.Dataset.range(7, 9)).get_next(name="batch")
    session = graphdbg.wrap(tf.Session(), dump_root=tmp_path, commands=["run"])
    _, run = failed(tf, session, tmp_path, tf.gather([1.0], batch))
    assert run.tensor("batch") == 7
    assert session.run(batch) == 8


def test_what_cannot_be_had_is_marked(tf, tmp_path):
    y = tf.check_numerics(tf.log(-tf.random_uniform([], 1, 2, name="r")), "no", name="check")
    _, run = failed(tf, graphdbg.record(tf.Session(), tmp_path), tmp_path, y)
    assert run.error.node == "check" and run.record("Log").missing == Missing.LOST


@pytest.mark.parametrize("resource", [True, False])
def test_an_uninitialized_variable(tf, tmp_path, resource):
    ready = tf.Variable(1.0, name="ready", use_resource=resource)
    session = started(tf)
    y = ready * tf.Variable(2.0, name="late", use_resource=resource)
    error, run = failed(tf, graphdbg.record(session, tmp_path), tmp_path, y)
    assert isinstance(error, tf.errors.FailedPreconditionError)
    assert run.tensor("ready") == 1 and run.record("late").missing == Missing.UNINITIALIZED


def test_a_missing_feed_names_the_placeholder(tf, tmp_path):
    y = tf.placeholder(tf.float32, name="x") + 1
    assert failed(tf, graphdbg.record(tf.Session(), tmp_path), tmp_path, y)[1].error.node == "x"


def test_bad_arguments_raise_before_any_prompt(tf, capsys):
    x = tf.placeholder(tf.float32, [2])
    with pytest.raises(ValueError, match="Cannot feed value of shape"):
        graphdbg.wrap(tf.Session(), commands=["run"]).run(x + 1, {x: np.ones(3)})
    assert capsys.readouterr().out == ""


RAISING = {
    "histogram": lambda tf, x: tf.summary.histogram("h", x),
    "check_numerics": lambda tf, x: tf.check_numerics(x, "bad"),
}


@pytest.mark.parametrize("raising", RAISING)
def test_a_nan_from_python_is_not_blamed_on_the_op_that_raised_on_it(tf, raising):
    def load():
        return np.float32([1, np.nan])

    y = RAISING[raising](tf, tf.py_func(load, [], tf.float32) * 2)
    with pytest.raises(tf.errors.InvalidArgumentError) as raised:
        graphdbg.guard(tf.Session()).run(y)
    assert "came from the Python function load" in raised.value.__notes__[0]


def test_a_nan_from_a_lost_batch_is_not_blamed_on_the_op_that_raised_on_it(tf):
    batch = tf.data.make_one_shot_iterator(tf.data.Dataset.from_tensors([np.nan])).get_next()
    with pytest.raises(tf.errors.InvalidArgumentError) as raised:
        graphdbg.guard(tf.Session()).run(tf.summary.histogram("h", batch * 2))
    assert "Origin  IteratorGetNext" in raised.value.__notes__[0]
    assert "the values were lost" in raised.value.__notes__[0]
