"""Values that are recomputed: for a capture, or with one tensor replaced."""

import numpy as np
import pytest

import graphdbg
from tests.support import recorded, started


def injected(session, capsys, command, *arguments):
    graphdbg.wrap(session, ui="plain", commands=["run", command]).run(*arguments)
    return " ".join(capsys.readouterr().out.partition(command)[2].split())


def test_ops_that_become_views_of_a_ref_variable_show_the_old_value(tf, tmp_path):
    w = tf.Variable([[1.0, 2.0]], use_resource=False)
    nothing = [[0, 0], [0, 0]]
    views = [
        w**1,
        tf.reverse(w, [0]),
        tf.guarantee_const(w),
        tf.where_v2(True, w, w * 3),
        tf.where([[True, True]], w, w * 3),
        tf.pad(w, nothing, "REFLECT"),
        tf.pad(w, nothing, constant_values=3),
        tf.raw_ops.ConjugateTranspose(x=w, perm=[0, 1]),
    ]
    with tf.control_dependencies(views):
        update = tf.assign_add(w, [[10, 10]]).op
    _, run = recorded(started(tf), tmp_path, update)
    assert [run.tensor(view.name).tolist() for view in views] == [[[1, 2]]] * len(views)


def test_a_loop_over_no_rows_inside_a_branch(tf, control_flow, tmp_path):
    x = tf.placeholder(tf.float32, [None, 3])
    y = tf.cond(tf.size(x) < 9, lambda: tf.exp(tf.map_fn(tf.sin, x), name="exp"), lambda: x)
    _, run = recorded(tf.Session(), tmp_path, y, {x: np.zeros([0, 3])})
    assert run.tensor("cond/exp").shape == (0, 3)


def test_inject_keeps_a_fed_output_of_an_op_that_runs(tf, capsys):
    x = tf.placeholder(tf.float32, [2], name="x")
    first, second = tf.unstack(x)
    total = tf.add(first, second, name="total")
    text = injected(tf.Session(), capsys, "inject x [5, 7]", total, {x: [1, 2], first: 100})
    assert "102.0 107.0 5 total:0" in text


def test_inject_says_when_a_check_would_fail(tf, control_flow, capsys):
    x = tf.placeholder(tf.float32, [], name="x")
    y = tf.cond(x < 9, lambda: tf.check_numerics(tf.log(x), "log", name="check"), lambda: x)
    assert "fails at cond/check" in injected(tf.Session(), capsys, "inject x -1", y, {x: 1})


def test_inject_says_where_the_change_cannot_pass(tf, capsys):
    x = tf.placeholder(tf.float32, [], name="x")
    y = tf.py_func(np.sqrt, [x * 2], tf.float32, name="outside") + 1
    assert "change stops at outside" in injected(tf.Session(), capsys, "inject x 8", y, {x: 2})


def test_a_broken_graph_does_not_make_variables_look_uninitialized(tf, tmp_path):
    w = tf.Variable(2.0, name="w")
    y = tf.while_loop(lambda v: v < 9, lambda v: v * w, [1.0])
    session = started(tf)
    gradients = tf.gradients(y, w)  # rewrites a loop that the session has already taken in
    with pytest.raises(tf.errors.InvalidArgumentError):
        recorded(session, tmp_path, gradients)
    assert graphdbg.open_dump(tmp_path).latest.record("w").missing == "lost with the failed run"
