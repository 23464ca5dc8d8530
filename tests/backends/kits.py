"""sum(log(x * [2, 3])) on each framework, for the contract tests."""

import importlib
from dataclasses import dataclass
from typing import Any

from tests.support import started


@dataclass
class Kit:
    target: Any
    step: Any
    """Takes the target or a stand-in, and x as a list."""
    log: str = "log"
    weights: str = "weights"


def session_kit(tf):
    with tf.Graph().as_default():
        x = tf.placeholder(tf.float32, name="x")
        product = x * tf.Variable([2.0, 3.0], name="weights")  # the product
        logs = tf.log(product, name="log")  # the log
        total = tf.reduce_sum(logs)
        return Kit(started(tf), lambda session, value: session.run(total, {x: value}))


def mini_kit():
    import graphdbg.mini

    return session_kit(graphdbg.mini)


def tensorflow_kit():
    import tensorflow.compat.v1

    return session_kit(tensorflow.compat.v1)


def kit_in(folder):
    return lambda: importlib.import_module(f"tests.backends.{folder}.kit").kit()


KITS = {
    "mini": mini_kit,
    "tensorflow": tensorflow_kit,
    "onnx": kit_in("onnx"),
    "torch": kit_in("torch"),
}
