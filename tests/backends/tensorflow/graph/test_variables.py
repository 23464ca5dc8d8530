"""Very large weights are not copied at each step, and a fault in them is still traced."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import graphdbg
from graphdbg.backends.rules import disk_copy
from graphdbg.backends.tensorflow import tensors
from graphdbg.backends.tensorflow.graph import variables
from graphdbg.backends.tensorflow.intercept import graph_call
from graphdbg.backends.tensorflow.intercept.session import fetch_plan
from graphdbg.backends.tensorflow.intercept.session.runner import Runner
from tests.backends.tensorflow.support import code, raised
from tests.support import started


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setattr(variables, "MOST_COPIED_BYTES", 100)


def address(variable):
    return np.asarray(memoryview(variable.read_value())).ctypes.data


def training():
    first, second = tf.Variable(tf.ones(64), name="first"), tf.Variable(tf.ones(64), name="second")

    def step(x):
        with tf.GradientTape() as tape:
            hidden = tf.sqrt(first * x)
            loss = tf.reduce_sum(hidden * second)
        for weight, slope in zip(
            (first, second), tape.gradient(loss, [first, second]), strict=True
        ):
            weight.assign_sub(0.01 * slope)
        return loss

    return step, first


@pytest.mark.parametrize("form", [lambda step: step, tf.function], ids=["eager", "traced"])
@pytest.mark.parametrize("bad", [-1.0, 0.0], ids=["forward", "gradient"])
def test_the_update_is_made_in_place(form, bad, capsys):
    (step, weight), (bare, expected) = training(), training()
    guarded, place = graphdbg.guard(form(step)), address(weight)
    assert guarded(tf.ones(())) == form(bare)(tf.ones(())) and np.array_equal(weight, expected)
    assert address(weight) == place and "graphdbg" not in capsys.readouterr().err
    details = raised(lambda: guarded(tf.constant(bad))).details
    assert "tf.sqrt" in code(details["origin"]) and not details["other_origins"]


@pytest.mark.parametrize("form", [lambda step: step, tf.function], ids=["eager", "traced"])
def test_a_fault_beside_finite_updates_is_replayed_with_the_updated_weights(form):
    step, _ = training()
    error = raised(lambda: graphdbg.guard(form(lambda x: tf.math.log(-step(x))))(tf.ones(())))
    assert "tf.math.log" in code(error.details["origin"]) and "updated values" in error.report


def test_rows_of_a_table_in_keras():
    model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(99, 1)])
    model.compile("sgd", lambda y, out: tf.sqrt(tf.abs(out) * y))
    guarded = graphdbg.guard(model)
    guarded.train_on_batch(np.arange(2), np.ones((2, 1)))
    error = raised(lambda: guarded.train_on_batch(np.arange(2), np.zeros((2, 1))))
    assert "tf.sqrt" in code(error.details["origin"])


@pytest.mark.parametrize("is_compiled", [False, True])
def test_on_a_gpu_a_healthy_step_fetches_no_weight(is_compiled, monkeypatch, capsys):
    fetched, to_array = [], tensors.to_array
    for module in (tensors, graph_call):
        monkeypatch.setattr(module, "is_on_the_host", lambda value: False)
    monkeypatch.setattr(tensors, "to_array", lambda x: fetched.append(x) or to_array(x))
    step, _ = training()
    guarded = graphdbg.guard(tf.function(step, jit_compile=True) if is_compiled else step)
    guarded(tf.ones(()))
    assert all(each.shape == () for each in fetched)
    assert ("on the GPU" in capsys.readouterr().err) == is_compiled
    assert "tf.sqrt" in code(raised(lambda: guarded(tf.constant(0.0))).details["origin"])


def in_a_loop(step):
    def steps(x):
        for _ in tf.range(2):
            step(x)

    return tf.function(steps)


@pytest.mark.parametrize("form", [lambda step: tf.function(step, jit_compile=True), in_a_loop])
def test_where_no_update_can_be_tapped_the_copy_is_on_disk(form, capsys):
    step, weight = training()
    guarded = graphdbg.guard(form(step))
    guarded(tf.ones(()))
    place, before = address(weight), weight.numpy()
    error = raised(lambda: guarded(tf.constant(-1.0)))
    assert "tf.sqrt" in code(error.details["origin"]) and address(weight) == place
    assert np.array_equal(graphdbg.open_dump(error.dump_path).latest.tensor("first"), before)
    assert "holds a copy" not in capsys.readouterr().err


@pytest.mark.parametrize("has_room", [True, False])
def test_a_sessions_copy_is_in_memory_only_if_the_disk_is_full(tf, has_room, monkeypatch, capsys):
    monkeypatch.setattr(disk_copy, "_SPARE_BYTES", 0 if has_room else 1 << 60)
    x, weight = tf.placeholder(tf.float32, []), tf.Variable(tf.random_uniform([64], 1, 2), name="w")
    step = tf.train.GradientDescentOptimizer(0.01).minimize(tf.reduce_sum(tf.sqrt(weight * x)))
    session = graphdbg.guard(tf.Session())
    session.run(weight.initializer)
    session.run(step, {x: 1})
    before, error = session.run(weight), raised(lambda: session.run(step, {x: -1}))
    assert "tf.sqrt" in code(error.details["origin"])
    assert np.array_equal(graphdbg.open_dump(error.dump_path).latest.tensor("w"), before)
    assert ("holds a copy" in capsys.readouterr().err) != has_room


def test_a_session_says_that_it_fetches_large_weights_from_a_gpu(tf, monkeypatch, capsys):
    monkeypatch.setattr(fetch_plan, "_MUCH_BYTES", 100)
    step = tf.train.GradientDescentOptimizer(1).minimize(tf.nn.l2_loss(tf.Variable(tf.ones(64))))
    graphdbg.guard(started(tf)).run(step)
    assert "graphdbg" not in capsys.readouterr().err
    monkeypatch.setattr(Runner, "has_a_gpu", True)
    graphdbg.guard(started(tf)).run(step)
    assert "fetches them from the GPU" in capsys.readouterr().err
