"""Graphs in the style of TensorFlow 1."""

import importlib

import numpy as np

from tests.backends.ways import RATE, SCALE, WEIGHTS, Job, Way
from tests.support import started


class Mini(Way):
    engine = "graphdbg.mini"

    def __init__(self):
        tf = self.tf = importlib.import_module(self.engine)
        self.log, self.sqrt, self.tanh, self.sum = tf.log, tf.sqrt, tf.tanh, tf.reduce_sum

    def argmax(self, x):
        return self.tf.argmax(x, 0)

    def to_integer(self, x):
        return self.tf.cast(x, self.tf.int32)

    def is_positive(self, x):
        return self.tf.cast(self.tf.greater(x, 0.0), self.tf.float32)

    def take(self, x, index):
        return self.sum(x) * self.tf.cast(index, self.tf.float32)  # this engine cannot gather

    def noise(self):
        return self.tf.random_uniform([2], seed=1)

    def _job(self, build, weights):
        tf = self.tf
        with tf.Graph().as_default():
            x = tf.placeholder(tf.float32, [None], name="x")
            variable = tf.Variable(np.float32(weights), name="weights")
            fetches = build(x, variable)
            bare = started(tf)

        def call(session, value):
            return session.run(fetches, {x: self.tensor(value)})[0]

        return Job(bare, call, lambda: bare.__class__.run(bare, variable))

    def inference(self, program, weights=WEIGHTS):
        return self._job(lambda x, variable: [program(self, x, variable)], weights)

    def training(self, loss_of, policy="plain", weights=WEIGHTS):
        def build(x, variable):
            loss = loss_of(self, x, variable)
            return [loss, self._update(loss, variable, policy)]

        return self._job(build, weights)

    def _update(self, loss, variable, policy):
        return self.tf.train.GradientDescentOptimizer(RATE).minimize(loss)


class TensorFlow(Mini):
    engine = "tensorflow.compat.v1"

    def take(self, x, index):
        return self.tf.gather(x, index)

    def _update(self, loss, variable, policy):
        tf = self.tf
        optimizer = tf.train.GradientDescentOptimizer(RATE)
        if policy == "scale":
            scale = tf.mixed_precision.DynamicLossScale(SCALE)
            optimizer = tf.mixed_precision.MixedPrecisionLossScaleOptimizer(optimizer, scale)
        ((gradient, _),) = optimizer.compute_gradients(loss, [variable])
        step = tf.train.get_or_create_global_step()
        if policy == "clip":
            gradient = tf.clip_by_norm(gradient, 1.0)
        if policy == "zero":
            gradient = tf.where(tf.is_finite(gradient), gradient, tf.zeros_like(gradient))

        def apply():
            return tf.group(optimizer.apply_gradients([(gradient, variable)], step))

        if policy == "skip":
            return tf.cond(tf.reduce_all(tf.is_finite(gradient)), apply, tf.no_op)
        return apply()

    def unrepeatable(self):
        """The graph optimizer multiplies the constants first."""
        return self.inference(lambda ops, x, weights: x * 1e30 * 1e30)
