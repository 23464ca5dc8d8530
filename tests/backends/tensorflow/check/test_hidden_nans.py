"""NaNs that TensorFlow's own kernels and rewrites would hide."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import graphdbg
from tests.backends.tensorflow.support import code, raised
from tests.support import recorded, started

ONES = np.ones((4, 8), "f")


@pytest.mark.parametrize("spoilt", ["input", "activation", "weight"])
def test_a_dense_layer_that_is_fused_with_its_relu(spoilt):
    logs = keras.layers.Lambda(lambda x: tf.math.log(x))
    model = keras.Sequential([keras.Input((8,)), logs, keras.layers.Dense(8, "relu", name="dense")])
    if spoilt == "weight":
        model.layers[1].kernel.assign(np.full((8, 8), np.nan))
    x = ONES * {"input": np.nan, "activation": -1, "weight": 2}[spoilt]
    origin = raised(lambda: graphdbg.guard(model).predict(x, verbose=0)).details["origin"]
    assert {"input": "data", "activation": "Log", "weight": "kernel"}[spoilt] in origin["node"]


def test_a_fused_layer_in_a_session(tf):
    x, weight = tf.placeholder(tf.float32, ONES.shape), tf.Variable(np.ones((8, 8), "f"))
    logs = tf.log(x)
    y = tf.nn.relu(tf.nn.bias_add(logs @ weight, tf.Variable(ONES[0])))
    bare = started(tf)
    session = graphdbg.guard(bare)
    assert session.run(y, {x: ONES * 3}).tobytes() == bare.run(y, {x: ONES * 3}).tobytes()
    origin = raised(lambda: session.run(y, {x: -ONES})).details["origin"]
    assert code(origin) == "logs = tf.log(x)"


def test_a_decision_in_a_late_iteration_of_a_loop():
    @tf.function
    def count(rows):
        right = 0.0
        for row in rows:
            right += tf.cast(tf.argmax(tf.sqrt(row) * 2) == 0, tf.float32)
        return right

    step = graphdbg.guard(count)
    assert step(tf.ones((3, 2))) == 3
    error = raised(lambda: step(tf.constant([[1.0, 1], [1, 1], [-1, 1]])))
    assert "tf.sqrt" in code(error.details["origin"])


def test_a_decision_under_xla_beside_a_float_is_said_to_be_out_of_sight(capsys):
    step = tf.function(lambda x: (x + 1, tf.argmax(tf.sqrt(x) * 2)), jit_compile=True)
    graphdbg.guard(step)(tf.ones(2))
    assert "A NaN that only this op takes would go unnoticed" in capsys.readouterr().err


def test_a_capture_leaves_log_of_softmax_fused_in_a_session(tf, tmp_path):
    x = tf.placeholder(tf.float32, [1, 2])
    y = tf.reduce_sum(tf.log(tf.nn.softmax(x, name="chances")))
    result, run = recorded(tf.Session(), tmp_path, y, {x: [[-200, 100]]})
    assert result == -300 and run.tensor("chances").tolist() == [[0, 1]]
    searching = graphdbg.wrap(tf.Session(), commands=["run -f has_inf_or_nan -t 1"])
    assert searching.run(y, {x: [[-200, 100]]}) == -300


def test_a_search_leaves_log_of_softmax_fused_in_a_function():
    step = tf.function(lambda x: tf.reduce_sum(tf.math.log(tf.nn.softmax(x))))
    searching = graphdbg.wrap(step, commands=["run -f has_inf_or_nan -t 1"])
    assert searching(tf.constant([[-200.0, 100]])) == -300


@pytest.mark.parametrize("source", ["weights", "a dataset", "Python"])
def test_a_decision_on_floats_that_are_not_fed(tf, source):
    bad = np.float32([1, np.nan])
    scores = {
        "weights": lambda: tf.Variable(bad) * 2,
        "a dataset": lambda: tf.data.make_one_shot_iterator(
            tf.data.Dataset.from_tensors(bad)
        ).get_next(),
        "Python": lambda: tf.py_func(lambda _: bad, [1], tf.float32),
    }[source]()
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        error = raised(lambda: graphdbg.guard(session).run(tf.argmax(scores * 2)))
    assert "finite but wrong" in error.report
