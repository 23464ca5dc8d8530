import numpy as np
import tensorflow as tf

from tests.backends.kits import Kit, TrainingKit


def function_kit():
    weights = tf.Variable([2.0, 3.0], name="weights")

    @tf.function(input_signature=[tf.TensorSpec([None])])
    def step(x):
        product = x * weights  # the product
        logs = tf.math.log(product, name="log")  # the log
        return tf.reduce_sum(logs)

    return Kit(step, lambda target, value: target(tf.constant(value, tf.float32)))


def _training_kit(traced):
    tf.random.set_seed(0)
    weights, calls = tf.Variable([2.0, 3.0], name="weights"), []

    def step(x):
        tf.numpy_function(lambda: calls.append(1) or np.int32(1), [], tf.int32)
        with tf.GradientTape() as tape:
            noise = tf.random.uniform([2], 1, 2, seed=1)  # the noise
            hidden = x * weights * noise
            for _ in tf.range(3):
                hidden = hidden * 0.5  # the half
            roots = tf.sqrt(hidden)  # the root
            loss = tf.reduce_sum(roots)
        weights.assign_sub(0.1 * tape.gradient(loss, weights))
        return loss

    return TrainingKit(
        traced(step),
        lambda target, value: target(tf.constant(value, tf.float32)),
        weights.numpy,
        lambda: len(calls),
    )


def function_training_kit():
    return _training_kit(tf.function)


def eager_training_kit():
    return _training_kit(lambda step: step)
