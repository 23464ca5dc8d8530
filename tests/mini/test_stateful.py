"""Variables, optimizers and random numbers."""

import numpy as np
import pytest

import graphdbg.mini as tf


def test_an_uninitialized_variable_is_named(sess):
    w = tf.Variable(1.0, name="w")
    for fetch in (w * 2, w.assign_add(1)):
        with pytest.raises(tf.errors.FailedPreconditionError, match="uninitialized w") as failure:
            sess.run(fetch)
        assert failure.value.op is w.op


def test_an_initial_value_may_use_another_variable(sess):
    first = tf.Variable(2.0)
    second = tf.Variable(first * 3)
    sess.run(tf.global_variables_initializer())
    assert sess.run(second) == 6


def test_a_run_reads_the_old_value_and_its_updates_add_up(sess):
    w = tf.Variable([1.0], name="w")
    sess.run(w.initializer)
    old = sess.variables["w"]
    fetches = [w.assign_add([2]), w.assign_add([-10]), w, w * 1]
    assert np.ravel(sess.run(fetches)).tolist() == [3, -7, 1, 1]
    assert (old.tolist(), sess.variables["w"].tolist()) == ([1], [-7])


def test_a_read_that_waits_for_an_update_sees_it(sess):
    count = tf.Variable(0)
    with tf.control_dependencies([tf.group(count.assign_add(1))]):
        after = tf.identity(count)
    sess.run(count.initializer)
    assert [sess.run(after) for _ in range(2)] == [1, 2]


def test_an_update_cannot_change_the_shape(sess):
    w, x = tf.Variable([1.0, 2.0]), tf.placeholder(tf.float32)
    sess.run(w.initializer)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"has shape \(2,\), not \(3,\)"):
        sess.run(w.assign(x), {x: [1, 2, 3]})
    assert w.eval().tolist() == [1, 2]


def test_sessions_keep_their_own_variables(sess):
    w = tf.Variable(1.0, name="w")
    scratch = tf.Session()
    sess.run(w.initializer)
    scratch.variables["w"] = np.array(5, np.float32)
    assert (sess.run(w + 1), scratch.run(w + 1), sess.run(w + 1, {w: 7})) == (2, 6, 8)


def test_get_variable_shares_only_when_told_to(graph):
    with tf.variable_scope("net"):
        w = tf.get_variable("w", [2])
        with pytest.raises(ValueError, match="net/w already exists"):
            tf.get_variable("w", [2])
    with tf.variable_scope("net", reuse=True):
        assert tf.get_variable("w") is w
        with pytest.raises(ValueError, match=r"has shape \(2,\), not \(3,\)"):
            tf.get_variable("w", [3])
        with pytest.raises(ValueError, match="net/b does not exist"):
            tf.get_variable("b", [2])
    fixed = tf.get_variable("fixed", initializer=np.ones(2), trainable=False)
    assert (tf.global_variables(), tf.trainable_variables()) == ([w, fixed], [w])


@pytest.mark.parametrize(
    ("initializer", "mean", "stddev"),
    [
        (None, 0, 0.1),
        (tf.zeros_initializer(), 0, 0),
        (tf.constant_initializer(3), 3, 0),
    ],
)
def test_initializers_have_the_right_spread(sess, initializer, mean, stddev):
    tf.set_random_seed(0)
    w = tf.get_variable("w", [50, 150], initializer=initializer)
    sess.run(w.initializer)
    assert w.eval().dtype == np.float32
    assert w.eval().mean() == pytest.approx(mean, abs=0.05 * stddev)
    assert w.eval().std() == pytest.approx(stddev, rel=0.05)


def test_a_seed_repeats_across_sessions_but_not_across_runs_or_ops(graph):
    unseeded = tf.random_normal([])
    tf.set_random_seed(1)
    draws = [tf.random_uniform([]), tf.random_uniform([]), tf.truncated_normal([])]
    first, second = tf.Session(), tf.Session()
    values = first.run(draws)
    assert values == second.run(draws)
    assert len({*values, *first.run(draws)}) == 6
    assert first.run(unseeded) != second.run(unseeded)


def test_random_values_stay_in_range(sess):
    assert tf.random_uniform([50_000], seed=0).eval().max() < 1
    assert np.abs(tf.truncated_normal([5000], seed=0).eval()).max() <= 2


def test_dropout_scales_what_it_keeps_and_so_does_its_gradient(sess):
    x, keep = tf.ones([4000]), tf.placeholder(tf.float32)
    dropped = tf.nn.dropout(x, keep, seed=0)
    value, grad = sess.run([dropped, *tf.gradients(dropped, x)], {keep: 0.25})
    assert set(value) == {0, 4}
    assert value.mean() == pytest.approx(1, abs=0.1)
    np.testing.assert_array_equal(grad, value)


def test_a_variable_without_a_gradient_is_left_alone(sess):
    w, unused = tf.Variable(3.0), tf.Variable(0.0)
    optimizer = tf.train.GradientDescentOptimizer(0.25)
    step = optimizer.minimize(w * w)
    sess.run(tf.global_variables_initializer())
    step.run()
    assert sess.run([w, unused]) == [1.5, 0]
    with pytest.raises(ValueError, match="no gradient reaches"):
        optimizer.minimize(w * w, var_list=[unused])
