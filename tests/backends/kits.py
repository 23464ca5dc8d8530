"""Two small programs on each framework, for the contract tests.

A `Kit` computes sum(log(x * [2, 3])). A `TrainingKit` multiplies x by its weights and by random
numbers, halves that three times in a loop, and lets Adam minimize the sum of the square roots. So
a zero in x leaves the loss finite and spoils only the gradient.
"""

import importlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from tests.support import started


@dataclass
class Kit:
    target: Any
    step: Any
    """Takes the target or a stand-in, and x as a list."""
    log: str = "log"
    weights: str = "weights"


@dataclass
class TrainingKit:
    target: Any
    step: Any
    """Takes the target or a stand-in, and x as a list. Gives the loss."""
    read_weights: Any
    count_effects: Any
    """Tells how often the program's side effect has happened."""
    weights: str = "weights"


def session_kit(tf):
    with tf.Graph().as_default():
        x = tf.placeholder(tf.float32, name="x")
        product = x * tf.Variable([2.0, 3.0], name="weights")  # the product
        logs = tf.log(product, name="log")  # the log
        total = tf.reduce_sum(logs)
        return Kit(started(tf), lambda session, value: session.run(total, {x: value}))


def session_training_kit(tf):
    with tf.Graph().as_default():
        x = tf.placeholder(tf.float32, [2], name="x")
        weights = tf.Variable([2.0, 3.0], name="weights")
        noise = tf.random_uniform([2], 1, 2, seed=1)  # the noise
        hidden = x * weights * noise

        def halve(count, value):
            half = value * 0.5  # the half
            return count + 1, half

        counter, calls = tf.Variable(0, trainable=False), []
        if hasattr(tf, "while_loop"):
            hidden = tf.while_loop(lambda count, _: count < 3, halve, [0, hidden])[1]
            one = tf.py_func(lambda: calls.append(1) or np.int32(1), [], tf.int32)
            effect = counter.assign_add(tf.reshape(one, []))
        else:
            for _ in range(3):
                hidden = halve(0, hidden)[1]
            effect = counter.assign_add(1)
        roots = tf.sqrt(hidden)  # the root
        loss = tf.reduce_sum(roots)
        update = tf.train.AdamOptimizer(0.1).minimize(loss)
        bare = started(tf)
    return TrainingKit(
        bare,
        lambda session, value: session.run([loss, update, effect.op], {x: value})[0],
        lambda: bare.run(weights),
        lambda: max(len(calls), bare.run(counter)),
    )


def on_engine(make, engine):
    return lambda: make(importlib.import_module(engine))


def in_folder(folder, name):
    return lambda: getattr(importlib.import_module(f"tests.backends.{folder}.kit"), name)()


KITS = {
    "mini": on_engine(session_kit, "graphdbg.mini"),
    "tensorflow": on_engine(session_kit, "tensorflow.compat.v1"),
    "tf.function": in_folder("tensorflow", "function_kit"),
    "onnx": in_folder("onnx", "kit"),
    "torch": in_folder("torch", "kit"),
    "jax": in_folder("jax", "kit"),
    "plain jax": in_folder("jax", "plain_kit"),
}
TRAINING_KITS = {
    "mini": on_engine(session_training_kit, "graphdbg.mini"),
    "tensorflow": on_engine(session_training_kit, "tensorflow.compat.v1"),
    "tf.function": in_folder("tensorflow", "function_training_kit"),
    "eager": in_folder("tensorflow", "eager_training_kit"),
    "torch": in_folder("torch", "training_kit"),
    "jax": in_folder("jax", "training_kit"),
    "plain jax": in_folder("jax", "plain_training_kit"),
}
