"""Pins the private API, so that a new TensorFlow fails here and says what moved."""

import numpy as np
import pytest
import tensorflow

from graphdbg.backends.tensorflow import private


def test_run_through_flattens_converts_and_rebuilds(tf):
    x = tf.placeholder(tf.float32)
    y, nothing, session = x + 1, tf.no_op(), tf.Session()

    def flat_run(targets, fetches, feeds):
        assert (targets, [each.name for each in fetches]) == ([nothing], [y.name])
        assert feeds[x.ref()].dtype == np.float32
        return private.run_flat(session, targets, fetches, feeds)

    assert private.run_through(session, {"a": [y, nothing]}, {x: 1}, flat_run) == {"a": [2, None]}


def test_a_callable_raises_with_the_op(tf):
    x = tf.placeholder(tf.float32)
    y = tf.reshape(x, [2])
    call = private.make_callable(tf.Session(), [x.name], [y.name], [])
    assert call([np.ones(2, np.float32)])[0].tolist() == [1, 1]
    with pytest.raises(tf.errors.InvalidArgumentError) as raised:
        call([np.ones(3, np.float32)])
    assert raised.value.op is y.op


def test_facts_about_ops(tf):
    x = tf.placeholder(tf.float32)
    y = tf.sqrt(x)
    assert private.forward_op(tf.gradients(y, x)[0].op) is y.op
    assert private.is_stateful(tf.random_normal([]).op.inputs[0].op.inputs[0].op)
    assert not private.is_stateful(y.op)
    assert private.is_ref(tf.Variable(1, use_resource=False).op.outputs[0].dtype)
    assert private.op_definition("Sqrt").name == "Sqrt" and private.op_definition("No") is None


def test_a_functions_graph_keeps_its_stacks(tf):
    call = tensorflow.function(lambda v: tf.sqrt(v, name="root"))(tf.constant(1.0)).op
    body = private.function_graph(call.graph, call.get_attr("f").name, 1)
    assert __file__ in [frame.filename for frame in body.get_operation_by_name("root").traceback]


def test_kernels_run_eagerly_under_a_graph(tf):
    with private.eager_execution():
        assert private.run_kernel("Neg", 1, [tf.constant(2.0)], {"T": 1})[0].numpy() == -2
    assert not tf.executing_eagerly()


def test_facts_about_sessions(tf):
    session = tf.Session()
    assert private.is_session(session) and not private.is_entered(session)
    with session:
        assert private.is_entered(session) and not private.is_closed(session)
    assert private.is_closed(session)
    with tf.train.MonitoredSession() as monitored, private.default_session(monitored):
        assert private.is_monitored(monitored) and tf.get_default_session() is monitored
        assert private.is_session(private.raw_session(monitored))


def test_an_ops_gradient_function_is_found(tf):
    file, name = private.gradient_function(tf.log(1.0).op)
    assert file.endswith("math_grad.py") and name == "_LogGrad"
    assert private.gradient_function(tf.no_op()) is None
