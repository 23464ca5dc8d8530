"""Loss scalers in a program's own steps: silent while they find their scale, not when stuck."""

import keras
import pytest
import tensorflow as tf
import tf_keras

import graphdbg
from tests.backends.tensorflow.support import code, raised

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
