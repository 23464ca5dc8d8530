"""A program that skips bad updates is left alone while it recovers, and not when it is stuck."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import graphdbg
from graphdbg.session.streaks import HOPELESS
from tests.backends.tensorflow.support import code, found, raised
from tests.support import started

STEPS = 18


class Learner:
    """Its first dozen steps overflow."""

    def __init__(self, library, is_singular):
        self.weight, self.factor = tf.Variable([1.0, 2]), float(not is_singular)
        inner = library.optimizers.SGD(0.001)
        self.optimizer = library.mixed_precision.LossScaleOptimizer(inner, initial_scale=2.0**28)
        self.is_old = library is tf_keras

    def gradient(self):
        scale = self.optimizer.get_scaled_loss if self.is_old else self.optimizer.scale_loss
        with tf.GradientTape() as tape:
            half = tf.cast(tf.cast(self.weight, tf.float16), tf.float32)
            loss = scale(tf.sqrt(tf.reduce_sum(half) * self.factor))
        return tape.gradient(loss, self.weight)

    def apply(self, gradient):
        if self.is_old:
            (gradient,) = self.optimizer.get_unscaled_gradients([gradient])
        self.optimizer.apply_gradients([(gradient, self.weight)])


def judge(step, learner, is_singular):
    def train():
        with graphdbg.guard():
            for _ in range(STEPS):
                step()

    if is_singular:
        error = raised(train)
        assert "tf.sqrt" in code(error.details["origin"]) and "No scale cures" in error.report
    else:
        train()
        assert learner.weight[0] < 1


@pytest.mark.parametrize("is_singular", [False, True])
@pytest.mark.parametrize("form", [lambda step: step, tf.function], ids=["eager", "traced"])
@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf_keras"])
def test_the_second_of_two_scalers(library, form, is_singular):
    learners = [Learner(library, False), Learner(library, is_singular)]

    def step():
        for each in learners:
            each.apply(each.gradient())

    judge(form(step), learners[1], is_singular)


@pytest.mark.parametrize("is_singular", [False, True])
def test_gradients_that_the_program_adds_up(is_singular):
    learner = Learner(keras, is_singular)
    judge(lambda: learner.apply(sum(learner.gradient() for _ in range(3))), learner, is_singular)


@pytest.mark.parametrize("library", [keras, tf_keras])
@pytest.mark.parametrize("steps_per_call", [2, 3])
def test_a_scale_that_falls_within_one_call_is_no_fault(library, steps_per_call):
    weight = tf.Variable([1.0, 2])
    inner = library.optimizers.SGD(0.001)
    optimizer = library.mixed_precision.LossScaleOptimizer(inner, initial_scale=2.0**26)
    (optimizer if library is keras else inner).build([weight])
    scale = optimizer.scale_loss if library is keras else optimizer.get_scaled_loss

    @graphdbg.guard
    @tf.function
    def steps():
        for _ in tf.range(steps_per_call):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.cast(weight, tf.float16)) / 4
                loss = scale(tf.cast(loss, tf.float32) if library is keras else loss)
            gradients = [tape.gradient(loss, weight)]
            if library is tf_keras:
                gradients = optimizer.get_unscaled_gradients(gradients)
            optimizer.apply_gradients(zip(gradients, [weight], strict=True))

    for _ in range(8):
        steps()
    assert weight[0] < 1


def roots_with(weight, x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.sqrt(weight * x))
    return loss, tape.gradient(loss, weight)


def recovers_and_then_does_not(step, capsys, good=1.0, bad=0.0):
    for x in (good, bad, good, bad, bad, good):
        step(tf.constant(x))
    assert capsys.readouterr().err.count("skipped the update of run #2") == 1
    error = raised(lambda: [step(tf.constant(bad)) for _ in range(HOPELESS + 1)])
    assert "tf.sqrt" in code(error.details["origin"])


@pytest.mark.parametrize("tested", ["gradient", "loss"])
def test_a_branch_under_xla(tested, capsys):
    weight = tf.Variable(1.0)

    @tf.function(jit_compile=True)
    def step(x):
        loss, gradient = roots_with(weight, x)
        if not tf.math.is_nan(loss if tested == "loss" else gradient):
            weight.assign_sub(0.01 * gradient)
        return loss

    recovers_and_then_does_not(graphdbg.guard(step), capsys, bad=-1.0)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_scaler_whose_scale_can_fall_no_further(jit_compile, capsys):
    weight, inner = tf.Variable(1.0), tf_keras.optimizers.legacy.SGD(0.01)
    optimizer = tf_keras.mixed_precision.LossScaleOptimizer(inner, initial_scale=1)

    @tf.function(jit_compile=jit_compile)
    def step(x):
        optimizer.minimize(lambda: tf.sqrt(weight * x), [weight])

    recovers_and_then_does_not(graphdbg.guard(step), capsys)


def test_gradients_that_are_zeroed_under_xla_are_said_to_be_out_of_sight(capsys):
    weight = tf.Variable(1.0)

    @tf.function(jit_compile=True)
    def step(x):
        gradient = roots_with(weight, x)[1]
        weight.assign_sub(tf.where(tf.math.is_finite(gradient), gradient, 0.0))

    graphdbg.guard(step)(tf.constant(1.0))
    assert "A NaN that it replaces would go unnoticed" in capsys.readouterr().err


@pytest.mark.parametrize("differentiates", [False, True])
def test_a_batch_that_an_eager_loop_skips_by_a_test_in_numpy(differentiates, capsys):
    weight = tf.Variable(1.0)

    def train(batches):
        for x in batches:
            with tf.GradientTape() as tape:
                loss = tf.sqrt(weight * x)
            early = tape.gradient(loss, weight) if differentiates else None
            if not np.isnan(loss):
                weight.assign_sub(0.01 * (early if differentiates else tape.gradient(loss, weight)))

    with graphdbg.guard():
        train([1, -1, 1, -1, -1, 1])
    assert capsys.readouterr().err.count("skipped the update of run #2") == 1
    assert "tf.sqrt" in code(found(lambda: train([1] + [-1] * 40)).details["origin"])


def test_a_loop_that_adds_its_gradients_up_skips_nothing():
    weight = tf.Variable(1.0)

    def train():
        for batch in ([1.0, 1.0], [-1.0, 1.0]):
            weight.assign_sub(0.01 * sum([roots_with(weight, x)[1] for x in batch]))

    assert "tf.sqrt" in code(found(train).details["origin"])


@pytest.mark.parametrize("policy", ["branch", "zero", "scaler"])
def test_in_a_session(tf, control_flow, policy, capsys):
    x, weight = tf.placeholder(tf.float32, []), tf.Variable(1.0)
    loss, optimizer = tf.sqrt(weight * x), tf.train.GradientDescentOptimizer(0.01)
    (gradient,) = tf.gradients(loss, weight)
    if policy == "scaler":
        scaling = tf.mixed_precision.MixedPrecisionLossScaleOptimizer
        train = scaling(optimizer, "dynamic").minimize(loss)
    elif policy == "zero":
        train = weight.assign_sub(0.01 * tf.where(tf.is_nan(gradient), 0.0, gradient)).op
    else:
        update = lambda: tf.group(weight.assign_sub(0.01 * gradient))  # noqa: E731
        train = tf.cond(tf.is_finite(gradient), update, tf.no_op)
    session = graphdbg.guard(started(tf))
    for value in (1, 0, 1, 0, 0, 1):
        session.run(train, {x: value})
    assert capsys.readouterr().err.count("skipped the update of run #2") == 1
    error = raised(lambda: [session.run(train, {x: 0}) for _ in range(HOPELESS + 1)])
    assert "tf.sqrt" in code(error.details["origin"])


@tf.function
def search(starts, tries):
    """Each chain tries its points in turn, and keeps the last at which the gradient is finite."""
    for each in tries:
        with tf.GradientTape() as tape:
            tape.watch(each)
            height = tf.sqrt(each)
        starts = tf.where(tf.math.is_finite(tape.gradient(height, each)), each, starts)
    return tf.math.log(starts)


def test_chains_that_take_turns_to_fail_within_one_call_are_healthy(capsys):
    graphdbg.guard(search)(tf.ones(2), tf.constant([[1.0, -1], [-1, 1]] * HOPELESS))
    assert "graphdbg" not in capsys.readouterr().err


def test_a_chain_that_is_stuck_within_one_call():
    tries = tf.constant([[1.0, -1]] * HOPELESS)
    error = raised(lambda: graphdbg.guard(search)(tf.ones(2), tries))
    assert "tf.sqrt" in code(error.details["origin"])


def test_a_search_that_ends_in_a_nan_is_not_excused_by_its_tests():
    error = raised(lambda: graphdbg.guard(search)(-tf.ones(2), -tf.ones((2, 2))))
    assert "tf.math.log" in code(error.details["origin"])
