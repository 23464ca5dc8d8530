import threading
import warnings
from collections import OrderedDict, namedtuple

import numpy as np
import pytest

import graphdbg.mini as tf
from graphdbg.mini.tensor import flatten


def watched(sess, fetches, feed_dict=None):
    seen = {}
    sess.run(fetches, feed_dict, tf.RunOptions(on_op=lambda op, v: seen.update({op.name: v})))
    return seen


def test_results_are_nested_like_the_fetches(sess):
    Pair = namedtuple("Pair", "left right")
    one, op = tf.constant(1, name="one"), tf.no_op()
    result = sess.run({"a": [one, ("one:0", "one")], "b": Pair(op, OrderedDict(c=one)), "d": []})
    assert result == {"a": [1, (1, None)], "b": (None, {"c": 1}), "d": []}
    assert (type(result["b"]), type(result["b"].right)) == (Pair, OrderedDict)
    assert type(result["a"][0]) is np.int32
    assert [sess.run(empty) for empty in ([], (), {})] == [[], (), {}]


def test_fetches_flatten_in_order():
    assert flatten({"b": ["x", ("y", [])], "a": {"c": "z"}}) == ["x", "y", "z"]
    assert flatten("x:0") == ["x:0"]


def test_a_string_comes_back_as_bytes(sess):
    assert sess.run(tf.constant("héllo")) == "héllo".encode()


def test_the_callback_sees_feeds_first_then_ops_in_order(sess):
    offset = tf.constant(1.0, name="offset")
    x = tf.placeholder(tf.float32, name="x")
    tf.exp(x, name="unused")
    seen = watched(sess, tf.group(tf.square(x + offset), name="done"), {"x:0": 2})
    assert list(seen.items()) == [
        ("x", 2),
        ("offset", 1),
        ("add", 3),
        ("Square", 9),
        ("done", None),
    ]
    assert seen["x"].dtype == np.float32


def test_an_error_in_the_callback_is_not_blamed_on_the_op(sess):
    with pytest.raises(ZeroDivisionError):
        sess.run(tf.constant(1), options=tf.RunOptions(on_op=lambda op, value: 1 / 0))


def test_a_fed_tensor_cuts_off_what_made_it(sess):
    middle = tf.log(tf.placeholder(tf.float32))
    assert watched(sess, [-middle, middle.op], {middle: 3}) == {"Log": 3, "Neg": -3}


def test_neither_feeds_nor_results_alias_the_state(sess):
    x, fixed = tf.placeholder(tf.float32, [2]), tf.constant([1.0, 2.0])
    w = tf.Variable(fixed)
    fed = np.float32([3, 4])
    sess.run(w.assign(x), {x: fed})[:] = 0
    for array in (fed, sess.run(w), sess.run(w[::-1]), sess.run(fixed)):
        array[:] = 0
    assert [array.tolist() for array in sess.run([w, fixed])] == [[3, 4], [1, 2]]


def test_a_deep_graph_runs_and_differentiates(sess):
    y = x = tf.placeholder(tf.float32, [])
    for _ in range(3000):
        y = tf.negative(y)
    assert sess.run([y, *tf.gradients(y, x)], {x: 5}) == [5, 1]


def test_floating_point_faults_are_silent(sess):
    faults = [tf.log(-1.0), tf.exp(1e3), tf.divide(0.0, 0.0), tf.reduce_mean(tf.zeros([0]))]
    with warnings.catch_warnings(action="error"):
        np.testing.assert_equal(sess.run(faults), [np.nan, np.inf, np.nan, np.nan])


def test_a_failing_op_is_named(sess):
    x = tf.placeholder(tf.float32, name="x")
    product = tf.matmul(x, x)
    with pytest.raises(tf.errors.InvalidArgumentError, match="must feed") as unfed:
        sess.run(product)
    with pytest.raises(tf.errors.InvalidArgumentError, match="MatMul") as mismatched:
        sess.run(product, {x: np.ones((2, 3))})
    assert (unfed.value.op, mismatched.value.op) == (x.op, product.op)
    assert "inner sizes 3 and 2" in mismatched.value.message


@pytest.mark.parametrize(
    ("fetch", "feeds", "error", "message"),
    [
        (None, {}, TypeError, "expected a tensor"),
        ("inptu:0", {}, KeyError, "did you mean 'input'"),
        ("input:1", {}, KeyError, "no output 1"),
        ("input:0", {"input:0": [1, 2, 3]}, ValueError, r"shape \(3,\) to input:0"),
        ("input:0", {"input:0": [[1], [2, 3]]}, ValueError, "cannot feed input:0"),
        ("input:0", {"input:0": None}, TypeError, "cannot feed input:0"),
        ("input:0", {"input:0": ["1", "2"]}, TypeError, "expected float32"),
        ("input:0", {"input": [1, 2]}, TypeError, "cannot feed the operation"),
    ],
)
def test_bad_fetches_and_feeds_are_explained(sess, fetch, feeds, error, message):
    tf.placeholder(tf.float32, [2], name="input")
    with pytest.raises(error, match=message):
        sess.run(fetch, feeds)


def test_make_callable_feeds_by_position(sess):
    x, y = tf.placeholder(tf.int32), tf.placeholder(tf.int32)
    difference = sess.make_callable([x - y], [x, y.name])
    assert difference(5, 3) == [2]
    with pytest.raises(TypeError, match="expected 2 values"):
        difference(5)


def test_eval_and_run_go_through_a_subclass(graph):
    class Counting(tf.Session):
        runs = 0

        def run(self, *args, **kwargs):
            self.runs += 1
            return super().run(*args, **kwargs)

    w = tf.Variable(3)
    with Counting() as sess:
        w.initializer.run()
        assert (w.eval(), (w + 1).eval(), sess.runs) == (3, 4, 3)
    with pytest.raises(RuntimeError, match="closed"):
        sess.run(w)
    with pytest.raises(ValueError, match="no default session"):
        w.eval()


def test_interactive_sessions_close_in_any_order(graph):
    first, second = tf.InteractiveSession(), tf.InteractiveSession()
    first.close()
    assert tf.get_default_session() is second
    second.close()
    assert tf.get_default_session() is None


def test_defaults_belong_to_one_thread(sess):
    seen = []
    thread = threading.Thread(
        target=lambda: seen.extend([tf.get_default_session(), tf.get_default_graph()])
    )
    thread.start()
    thread.join()
    assert seen[0] is None
    assert seen[1] is not sess.graph


def test_print_writes_its_first_runs_to_standard_error(sess, capsys):
    x = tf.constant([1, 2, 3, 4])
    printed = tf.Print(x, [x, "end"], "x is ", first_n=2)
    assert [sess.run(printed).tolist() for _ in range(3)] == [[1, 2, 3, 4]] * 3
    assert capsys.readouterr().err == "x is [1 2 3...][end]\n" * 2


def test_assert_stops_the_ops_that_depend_on_it(sess):
    x = tf.placeholder(tf.float32, [])
    check = tf.Assert(x > 0, ["x is", x])
    with tf.control_dependencies([check]):
        root = tf.sqrt(x)
    assert sess.run(root, {x: 4}) == 2
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\[x is\] \[-1.0\]") as failure:
        sess.run(root, {x: -1})
    assert failure.value.op is check


def test_what_tutorials_set_up_is_there(mini):
    config = mini.ConfigProto(allow_soft_placement=True)
    config.gpu_options.allow_growth = True
    least = mini.cast(mini.arg_min(mini.constant([3.0, 1, 2]), 0), mini.int16)
    found = mini.Session(config=config).run(least)
    assert found == 1 and found.dtype == "int16"


@pytest.mark.parametrize("part", ["", "nn", "train", "math", "summary"])
def test_a_missing_name_says_to_use_tensorflow(mini, part):
    with pytest.raises(AttributeError, match=r"has no conv9d.*tensorflow\.compat\.v1"):
        _ = getattr(mini, part, mini).conv9d if part else mini.conv9d


def test_a_missing_member_or_error_also_points_to_tensorflow():
    for owner in (tf.errors, tf.Session(), tf.Variable(1.0), tf.constant(1.0)):
        with pytest.raises(AttributeError, match=r"has no scatter.*tensorflow\.compat\.v1"):
            _ = owner.scatter
