"""The insides of loops, branches and functions."""

import numpy as np
import pytest
import tensorflow

import graphdbg
from graphdbg.model.run import Missing
from tests.support import ask, next_line, recorded, rows, started


def series(run, name):
    return [run.value(record).tolist() for record in run.executions(name)]


def test_each_iteration_under_the_users_name(tf, control_flow, tmp_path):
    def body(i, value):
        # The runtime fuses these ops into one, and renames that.
        return i + 1, tf.exp(tf.log(tf.square(value, name="squared"), name="log"))

    x = tf.placeholder(tf.float32, [])
    _, y = tf.while_loop(lambda i, _: i < 3, body, [0, x], name="loop")
    result, run = recorded(tf.Session(), tmp_path, y, {x: 2})
    assert result == pytest.approx(256)
    assert series(run, "loop/squared") == pytest.approx([4, 16, 256])
    assert run.graph.source_line(run.node("loop/log").location).startswith("return i + 1, tf.exp")


def test_pt_picks_an_iteration_and_lt_shows_it(tf, control_flow, tmp_path):
    x = tf.placeholder(tf.float32, [])
    _, y = tf.while_loop(lambda i, _: i < 4, lambda i, v: (i + 1, tf.log(v, name="log")), [0, x])
    _, run = recorded(tf.Session(), tmp_path, y, {x: 2})
    assert rows(ask(run, "lt -f has_inf_or_nan"))[2].endswith("while/log:0 (iteration 2)")
    assert "ran 4 times" in ask(run, "pt while/log")
    assert "-0.366512" in ask(run, "pt while/log -n 1")


def test_the_untaken_branch_is_listed_with_its_reason(tf, control_flow, tmp_path):
    x = tf.placeholder(tf.float32, [])
    y = tf.cond(x > 0, lambda: tf.sqrt(x, name="root"), lambda: tf.negative(x, name="flip"))
    result, run = recorded(tf.Session(), tmp_path, y, {x: 9})
    assert result == run.tensor("cond/root") == 3
    assert run.record("cond/flip").missing == Missing.UNTAKEN


def test_nested_bodies_with_variables_and_gradients(tf, control_flow, tmp_path):
    w = tf.Variable(2.0, name="w")

    def outer(i, total):
        def inner(j, value):
            return j + 1, tf.cond(j > 0, lambda: tf.multiply(value, w, name="m"), lambda: value + 1)

        return i + 1, tf.while_loop(lambda j, _: j < 2, inner, [0, total], name="in")[1]

    y = tf.while_loop(lambda i, _: i < 2, outer, [0, 1.0], name="out")[1]
    train = tf.train.GradientDescentOptimizer(0.1).minimize(y)
    session = started(tf)
    (result, _), run = recorded(session, tmp_path, [y, train])
    assert result == 10 and series(run, "out/in/cond/m") == [4, 10]
    assert session.run(w) == pytest.approx(2 - 0.1 * 9)
    assert {record.missing for record in run.records} <= {None, Missing.HANDLE, Missing.UNTAKEN}


def test_tensor_arrays(tf, control_flow, tmp_path):
    x = tf.placeholder(tf.float32, [3])
    y = tf.map_fn(lambda v: tf.sqrt(v, name="root"), x)
    (_, gradient), run = recorded(tf.Session(), tmp_path, [y, tf.gradients(y, x)], {x: [1, 4, 16]})
    assert series(run, "map/while/root") == [1, 2, 4]
    (name,) = (name for name in run.graph.nodes if name.endswith("root_grad/SqrtGrad"))
    assert series(run, name) == gradient[0].tolist()[::-1]
    assert run.node(name).forward.name == "map/while/root"


def test_random_numbers_in_a_loop_are_the_ones_that_were_drawn(tf, control_flow, tmp_path):
    def body(i, total):
        return i + 1, total + tf.identity(tf.random_uniform([]), name="draw")

    _, y = tf.while_loop(lambda i, _: i < 5, body, [0, 0.0])
    session = graphdbg.record(tf.Session(), tmp_path)
    results = [session.run(y) for _ in range(2)]
    for result, run in zip(results, graphdbg.open_dump(tmp_path).runs, strict=True):
        assert sum(series(run, "while/draw")) == pytest.approx(result) and not run.notes


def test_side_effects_in_a_loop_happen_once(tf, control_flow, tmp_path):
    calls = []
    counter = tf.Variable(0.0, name="counter", use_resource=control_flow == "v2")

    def body(i):
        seen = tf.py_func(lambda k: calls.append(k) or np.int32(k * 10), [i], tf.int32, name="seen")
        with tf.control_dependencies([seen, tf.assign_add(counter, 1.0)]):
            return [i + 1]

    loop = tf.while_loop(lambda i: i < 3, body, [0], parallel_iterations=1)
    session = started(tf)
    _, run = recorded(session, tmp_path, loop)
    assert (calls, session.run(counter)) == ([0, 1, 2], 3)
    assert series(run, "while/seen") == [0, 10, 20]
    assert [float(run.value(each)) for each in run.writes["counter"]] == [1, 2, 3]


def test_function_calls(tf, tmp_path):
    w = tf.Variable(4.0)
    line = next_line()
    inner = tensorflow.function(lambda v: tf.sqrt(v * w, name="root"))
    outer = tensorflow.function(lambda v: inner(v) + 1)
    x = tf.placeholder(tf.float32, [])
    result, run = recorded(started(tf), tmp_path, outer(x), {x: 9})
    (name,) = (name for name in run.graph.nodes if name.endswith("/root"))
    assert (result, run.tensor(name), run.node(name).location.line) == (7, 6, line)


def test_switch_case(tf, control_flow, tmp_path):
    k = tf.placeholder(tf.int32, [])
    branches = [lambda n=n: tf.multiply(k, 10, name=f"b{n}") for n in range(3)]
    result, run = recorded(tf.Session(), tmp_path, tf.switch_case(k, branches), {k: 1})
    taken = [r.node_name[-2:] for r in run.with_values() if r.node_name[-2:] in ("b0", "b1", "b2")]
    assert (result, taken) == (10, ["b1"])


def test_an_imported_graph(tf, control_flow, tmp_path):
    with tf.Graph().as_default() as original:
        x = tf.placeholder(tf.float32, [], name="x")
        y = tf.while_loop(lambda v: v < 9, lambda v: [tf.add(v, 4, name="step")], [x])
        tf.identity(tf.squeeze(y), name="y")
    tf.import_graph_def(original.as_graph_def(), name="")
    result, run = recorded(tf.Session(), tmp_path, "y:0", {"x:0": 0})
    assert result == 12 and series(run, "while/step") == [4, 8, 12]


def test_a_recurrent_network_trains_as_it_does_bare(tf, tmp_path):
    import tf_keras

    x = tf.placeholder(tf.float32, [2, 4, 3])
    loss = tf.reduce_sum(tf_keras.layers.GRU(5)(x))
    train = tf.train.AdamOptimizer().minimize(loss)
    bare, session = started(tf), tf.Session()
    for variable in tf.global_variables():
        variable.load(bare.run(variable), session)
    watched = graphdbg.record(session, tmp_path)
    feeds = {x: np.ones((2, 4, 3))}
    for _ in range(2):
        assert watched.run([loss, train], feeds)[0] == pytest.approx(
            bare.run([loss, train], feeds)[0]
        )
    run = graphdbg.open_dump(tmp_path).latest
    assert {record.missing for record in run.records} <= {None, Missing.HANDLE, Missing.UNTAKEN}
