"""`run -f has_inf_or_nan` skips checks, and must miss nothing by it."""

import numpy as np
import pytest

import graphdbg
from tests.support import recorded, started


def stops(session, root, *arguments):
    graphdbg.wrap(session, dump_root=root, commands=["run -f has_inf_or_nan -t 1"]).run(*arguments)
    return graphdbg.open_dump(root).entries[-1].fault


def discarded(tf, tensor):
    return tf.reduce_sum(tf.cast(tf.is_nan(tensor), tf.int32))


@pytest.mark.parametrize(
    "compute",
    [
        lambda tf, w: tf.pow(w, 0.5),
        lambda tf, w: tf.cast(w, tf.float16),
        lambda tf, w: tf.reduce_prod(w),
        lambda tf, w: tf.add_n([w, w]),
        lambda tf, w: tf.reduce_sum(tf.tile(w, [2])),
    ],
)
def test_what_is_computed_from_a_ref_variable_that_the_run_updates(tf, tmp_path, compute):
    w = tf.Variable([-2.0, 3e38], use_resource=False)
    made = compute(tf, w)
    with tf.control_dependencies([made]):
        fetches = [discarded(tf, made), tf.assign(w, [1.0, 1.0]).op]
    assert stops(started(tf), tmp_path, fetches)
    assert recorded(started(tf), tmp_path, fetches)[1].non_finite


@pytest.mark.parametrize("use_resource", [False, True])
def test_a_write_that_a_second_one_covers(tf, tmp_path, use_resource):
    w = tf.Variable(3e38, use_resource=use_resource)
    with tf.control_dependencies([w.assign_add(3e38, read_value=False)]):
        reset = w.assign(0.0, read_value=False)
    assert stops(started(tf), tmp_path, reset)


@pytest.mark.parametrize(
    "hide",
    [
        lambda tf, bad: bad * 0.0,
        lambda tf, bad: bad * tf.zeros_like(bad),
        lambda tf, bad: tf.matmul(bad, tf.zeros([2, 2])),
        lambda tf, bad: tf.matmul(bad, tf.identity(tf.ones([2, 2]) - 1)),
        lambda tf, bad: tf.matmul(bad, tf.placeholder_with_default(tf.ones([2, 2]), [2, 2]) * 0),
        lambda tf, bad: tf.reduce_sum(bad + tf.ones([0, 1, 1])),
        lambda tf, bad: tf.reduce_sum(tf.broadcast_to(bad, [0, 2, 2])),
        lambda tf, bad: tf.concat([tf.matmul(bad, tf.ones([2, 0])), tf.ones([2, 1])], 1),
        lambda tf, bad: 1 / (bad * bad),
    ],
)
def test_a_fault_that_a_later_op_does_not_show(tf, tmp_path, hide):
    x = tf.placeholder(tf.float32, [2, 2])
    assert stops(tf.Session(), tmp_path, hide(tf, tf.log(x)), {x: [[0, 2], [2, 2]]})


@pytest.mark.parametrize("order", ["guard over record", "record over guard"])
def test_record_beside_guard_switches_off_no_rewrite(tf, tmp_path, order):
    x = tf.placeholder(tf.float32, [1, 2])
    y = tf.reduce_sum(tf.log(tf.nn.softmax(x, name="chances")))
    if order == "guard over record":
        session = graphdbg.guard(graphdbg.record(tf.Session(), tmp_path))
    else:
        session = graphdbg.record(graphdbg.guard(tf.Session()), tmp_path)
    assert session.run(y, {x: [[-200, 100]]}) == -300
    assert graphdbg.open_dump(tmp_path).latest.tensor("chances").tolist() == [[0, 1]]


def test_a_profiled_run_under_guard_is_not_passed_in_silence(engine):
    x = engine.placeholder(engine.float32)
    session = graphdbg.guard(graphdbg.wrap(engine.Session(), commands=["run -p"]))
    with pytest.raises(graphdbg.NumericsError, match="Not finite in run #1"):
        session.run(engine.log(x), {x: np.float32(-1)})
