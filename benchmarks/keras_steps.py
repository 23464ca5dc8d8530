"""The cost of a training step in a tf.function, beside enable_check_numerics.

python benchmarks/keras_steps.py [MODEL...] [--record]
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path

import keras
import tensorflow as tf
from timing import print_table, ratios, recording_ratios

import graphdbg


def mlp():
    hidden = [keras.layers.Dense(512, "relu"), keras.layers.Dropout(0.1)]
    return [*hidden, keras.layers.Dense(256, "relu")], (128, 784)


class DroppingCell(keras.layers.LSTMCell):
    """With TensorFlow's own dropout, which draws new numbers in each iteration."""

    def call(self, inputs, states, training=False):
        return super().call(tf.nn.dropout(inputs, 0.1), states, training)


MODELS = {
    "keras": mlp,
    "lstm": lambda: ([keras.layers.LSTM(64)], (32, 28, 28)),
    "lstm-dropout": lambda: ([keras.layers.RNN(DroppingCell(64))], (32, 28, 28)),
}


def training(name):
    """A step that takes its batch, and the batch."""
    keras.utils.set_random_seed(0)
    layers, shape = MODELS[name]()
    model = keras.Sequential([keras.Input(shape[1:]), *layers, keras.layers.Dense(10)])
    optimizer = keras.optimizers.Adam(1e-7)
    optimizer.build(model.trainable_weights)

    def step(x, labels):
        with tf.GradientTape() as tape:
            logits = model(x, training=True)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    return step, (tf.random.normal(shape), tf.random.uniform(shape[:1], 0, 10, tf.int32))


def measure(name, folder, is_recording):
    step, batch = training(name)
    # Each has its own function, since one with seeded draws stays instrumented once it is watched.
    traced, checked = tf.function(step), tf.function(step)

    if is_recording:
        recorder = graphdbg.record(tf.function(step), folder)
        return recording_ratios(lambda: traced(*batch), lambda: recorder(*batch), folder)
    tf.debugging.enable_check_numerics()
    checked(*batch)
    tf.debugging.disable_check_numerics()
    targets = {
        "bare": traced,
        "`guard`": graphdbg.guard(tf.function(step)),
        "`run -f has_inf_or_nan`": graphdbg.wrap(
            tf.function(step), commands=["run -f has_inf_or_nan"]
        ),
        "`enable_check_numerics`": checked,
    }
    variants = {key: lambda target=target: target(*batch) for key, target in targets.items()}
    return ratios(variants, rounds=61)


def main():
    columns = {}
    for name in [each for each in sys.argv[1:] if each != "--record"] or MODELS:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            columns[name] = measure(name, Path(folder), "--record" in sys.argv)
    print_table(columns)


if __name__ == "__main__":
    main()
