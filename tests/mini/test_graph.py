import inspect

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import graphdbg.mini as tf

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def test_an_op_remembers_the_line_that_made_it(graph):
    op, line = tf.log(1.0).op, inspect.currentframe().f_lineno
    assert (__file__, line, "test_an_op_remembers_the_line_that_made_it") in op.traceback
    assert "mini" in op.traceback[-1][0]


def test_gradient_nodes_point_at_their_forward_op(graph):
    x = tf.placeholder(tf.float32)
    y = tf.log(x)
    before = graph.version
    tf.gradients(y, x)
    assert graph.get_operation_by_name("gradients/Log_grad/Reciprocal").forward_op is y.op
    assert {op.forward_op for op in graph.get_operations()[before:]} == {y.op}
    assert tf.exp(x).op.forward_op is None


def test_stateful_ops_say_so_and_name_what_they_write(graph):
    w = tf.Variable(tf.random_normal([]), name="w")
    tf.train.AdamOptimizer().minimize(tf.Print(w, [w]))
    tf.Assert(True, [])
    stateful = {op.type for op in graph.get_operations() if op.stateful}
    assert stateful == {
        "RandomStandardNormal",
        "VariableV2",
        "Assign",
        "Print",
        "ApplyAdam",
        "Assert",
    }
    update = graph.get_operation_by_name("Adam/update_w/ApplyAdam")
    assert [op.name for op in update.updates] == ["w", "w/Adam", "w/Adam_1"]
    assert (w.initializer.updates, w.op.updates) == ((w.op,), ())


def test_ops_join_the_graph_of_their_inputs(graph):
    with tf.Graph().as_default() as other:
        x = tf.constant([1.0])
    assert tf.reduce_mean(x / 2).graph is other
    assert graph.version == 0
    with pytest.raises(ValueError, match="different graphs"):
        x + tf.constant(1.0)
    with pytest.raises(ValueError, match="another graph"):
        tf.Session().run(x)


def test_resetting_the_default_graph_frees_its_names():
    tf.reset_default_graph()
    tf.constant(1, name="c")
    tf.reset_default_graph()
    assert tf.constant(1, name="c").name == "c:0"


def test_control_dependencies_nest_and_lift(graph):
    first, second = tf.no_op(), tf.constant(1)
    with tf.control_dependencies([first]), tf.control_dependencies([second]):
        assert tf.no_op().control_inputs == [first, second.op]
        assert tf.Variable(0).initializer.control_inputs == []
        with tf.control_dependencies(None):
            assert tf.no_op().control_inputs == []


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x: tf.ones([3]) + tf.ones([2]), ValueError, r"broadcast.*ones:0.*\(3,\)"),
        (lambda x: x + tf.constant(1), TypeError, "is int32, not float32; use cast"),
        (lambda x: tf.constant(1) * 0.5, TypeError, "input y of Mul: expected int32"),
        (lambda x: tf.log(1), TypeError, "Log cannot be int32"),
        (lambda x: tf.log(None), TypeError, "cannot make a tensor of None"),
        (lambda x: tf.ones([2, 3]) @ tf.ones([4, 1]), ValueError, "inner sizes 3 and 4"),
        (lambda x: tf.reduce_sum([1], 2), ValueError, "axis 2 is out of bounds"),
        (lambda x: tf.reshape(tf.ones([3]), [2]), ValueError, "cannot reshape"),
        (lambda x: tf.concat([[[1]], [[1, 2]]], 0), ValueError, "must match"),
        (lambda x: tf.concat(0, [x, x]), TypeError, "must be a list of tensors"),
        (lambda x: tf.squeeze([1, 2], 0), ValueError, "not equal to one"),
        (lambda x: tf.transpose([[1]], [0, 0]), ValueError, "repeated axis"),
        (lambda x: tf.ones([3])[3], ValueError, "index 3 is out of bounds"),
        (lambda x: tf.ones([3])[0, 0], ValueError, "too many indices"),
        (lambda x: x[[0, 1]], TypeError, "an index is an integer"),
        (lambda x: bool(x > 0), TypeError, "no truth value"),
        (list, TypeError, "not iterable"),
        (np.asarray, TypeError, "no value until it is run"),
        (lambda x: tf.exp(x, name="two words"), ValueError, "not a valid name"),
        (lambda x: tf.placeholder(np.complex64), TypeError, "unsupported dtype"),
        (lambda x: tf.placeholder(tf.float32, [-1]), ValueError, "from 0 up"),
        (lambda x: tf.Variable(x), ValueError, "needs a known shape"),
        (lambda x: tf.assign(x, 1), TypeError, "only a variable"),
        (lambda x: tf.reshape(x, size=3), TypeError, r"arguments \(tensor, shape, name\)"),
        (lambda x: tf.nn.dropout(x, 0.0), ValueError, "share above 0"),
        (lambda x: tf.random_normal([1], dtype=tf.int32), TypeError, "cannot draw int32"),
        (lambda x: tf.gradients(tf.Variable(0.0).assign(x[0, 0]), x), LookupError, "no gradient"),
        (lambda x: tf.train.AdamOptimizer().minimize(x), ValueError, "no variables"),
    ],
)
def test_bad_graphs_are_explained(graph, build, error, message):
    with pytest.raises(error, match=message):
        build(tf.placeholder(tf.float32, [None, 3], name="x"))


@quick
@given(st.lists(st.sampled_from(["a", "A", "a_1", "a_2", "a_1_1", "b"]), max_size=12))
def test_names_never_collide(wanted):
    with tf.Graph().as_default():
        names = [tf.no_op(name).name for name in wanted]
    assert len({name.lower() for name in names}) == len(wanted)
    assert all(map(str.startswith, names, wanted))


@quick
@given(hnp.mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_side=3), st.booleans())
def test_a_broadcast_gradient_counts_each_use(shapes, static):
    with tf.Graph().as_default(), tf.Session() as sess:
        feeds = {
            tf.placeholder(tf.float32, shape if static else [None] * len(shape)): np.ones(shape)
            for shape in shapes.input_shapes
        }
        grads = sess.run(tf.gradients(tf.multiply(*feeds), list(feeds)), feeds)
    for grad, shape in zip(grads, shapes.input_shapes, strict=True):
        assert grad.shape == shape
        assert np.all(grad * grad.size == np.prod(shapes.result_shape))


@quick
@given(hnp.basic_indices((2, 3, 4), allow_newaxis=True))
def test_indexing_agrees_with_numpy(index):
    array = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    with tf.Graph().as_default(), tf.Session():
        x = tf.constant(array)
        part = x[index]
        assert part.shape == array[index].shape
        np.testing.assert_array_equal(part.eval(), array[index])
        np.testing.assert_array_equal(tf.gradients(part, x)[0].eval(), np.isin(array, array[index]))
