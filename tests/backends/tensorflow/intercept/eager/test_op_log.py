"""An eager step holds a bounded amount, and a replay computes what it has let go."""

import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import graphdbg
from graphdbg.backends.tensorflow.intercept import step_finder
from graphdbg.backends.tensorflow.intercept.eager import op_log
from tests.backends.tensorflow.support import code, found, raised

SIZE = 1000


@pytest.fixture(autouse=True)
def small_budgets(monkeypatch):
    monkeypatch.setattr(op_log, "SPARE_BYTES", 0)
    monkeypatch.setattr(step_finder, "_MOST_HELD_BYTES", 10 * 4 * SIZE)


def descend(weight, x, optimizer=None):
    with tf.GradientTape() as tape:
        noisy = weight * x * tf.random.uniform([SIZE], 1, 2)
        loss = tf.reduce_sum(tf.sqrt(noisy))
    gradient = tape.gradient(loss, weight)
    optimizer.apply([gradient], [weight]) if optimizer else weight.assign_sub(1e-3 * gradient)
    return weakref.ref(noisy)


@pytest.mark.parametrize("bad", [-1.0, 0.0], ids=["forward", "gradient"])
def test_a_fault_among_tensors_that_were_let_go(bad):
    weight, optimizer = tf.Variable(tf.ones(SIZE)), keras.optimizers.Adam()

    def train():
        for x in (1.0, 1.0, bad):
            assert descend(weight, x, optimizer)() is None

    details = found(train).details
    assert "tf.sqrt" in code(details["origin"]) and not details["other_origins"]


def alive(references):
    return sum(each() is not None for each in references)


def test_an_evaluation_after_the_last_step_ends_it():
    weight, batches = tf.Variable(tf.ones(SIZE)), []

    def program(x):
        descend(weight, x)
        for _ in range(40):
            batch = tf.constant(np.ones(SIZE, "f"))
            batches.append(weakref.ref(batch))
            tf.reduce_sum(batch * weight)
            assert alive(batches) < 15

    with graphdbg.guard():
        program(1.0)
    assert "tf.sqrt" in code(found(lambda: program(-1.0)).details["origin"])


def test_a_marked_function_that_is_a_whole_loop_is_checked_in_parts(capsys):
    weight, batches = tf.Variable(tf.ones(SIZE)), []

    @graphdbg.guard
    def train():
        for k in range(60):
            batch = tf.constant(np.full(SIZE, 1 if k != 30 else -1, "f"))
            batches.append(weakref.ref(batch))
            descend(weight, batch)
            assert alive(batches) < 15

    assert "tf.sqrt" in code(raised(train).details["origin"]) and len(batches) < 45
    assert capsys.readouterr().err.count("checked in parts") == 1


def test_a_caught_error_frees_the_tensors_of_the_failed_try():
    with graphdbg.guard():
        batch = tf.constant(np.ones(SIZE, "f"))
        held = weakref.ref(batch)
        try:
            with tf.GradientTape():
                tf.square(batch)
                raise MemoryError
        except MemoryError:
            del batch
        assert held() is None
