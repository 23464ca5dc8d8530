"""Fits a curve with one hidden layer, and writes summaries for training and validation.

    python examples/regression_summaries.py logs
    graphdbg board logs -c tags -c "plot loss/mse -l" -c "hist hidden/weights"

Runs on TensorFlow; with --mini, on the built-in session. With --debug it stops at the prompt:
type `run`, then `pt Merge/MergeSummary`.
"""

import argparse
from pathlib import Path

import numpy as np

import graphdbg

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("logdir", type=Path, help="the folder for the event files")
parser.add_argument("--mini", action="store_true", help="use the built-in session")
parser.add_argument("--debug", action="store_true", help="stop at the prompt")
arguments = parser.parse_args()

if arguments.mini:
    import graphdbg.mini as tf
else:
    import tensorflow.compat.v1 as tf

random = np.random.default_rng(0)


def layer(name, inputs, width_in, width_out, activation):
    with tf.name_scope(name):
        start = random.normal(0, width_in**-0.5, (width_in, width_out))
        weights = tf.Variable(start.astype(np.float32), name="W")
        biases = tf.Variable(tf.zeros([width_out]) + 0.1, name="b")
        outputs = activation(tf.matmul(inputs, weights) + biases)
        tf.summary.histogram("weights", weights)
        tf.summary.histogram("biases", biases)
        tf.summary.histogram("outputs", outputs)
        return outputs


def samples(count):
    xs = random.uniform(-1, 1, (count, 1))
    return {x: xs, y: xs**2 - 0.5 + random.normal(0, 0.05, xs.shape)}


tf.disable_eager_execution()
with tf.name_scope("inputs"):
    x = tf.placeholder(tf.float32, [None, 1], name="x")
    y = tf.placeholder(tf.float32, [None, 1], name="y")
hidden = layer("hidden", x, 1, 16, tf.nn.relu)
prediction = layer("output", hidden, 16, 1, tf.identity)
with tf.name_scope("loss"):
    loss = tf.reduce_mean(tf.square(prediction - y))
    tf.summary.scalar("mse", loss)
with tf.name_scope("train"):
    train = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
summaries = tf.summary.merge_all()

held_out = samples(200)
with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    if arguments.debug:
        sess = graphdbg.wrap(sess)
    train_writer = tf.summary.FileWriter(str(arguments.logdir / "train"), sess.graph)
    val_writer = tf.summary.FileWriter(str(arguments.logdir / "val"))
    for step in range(501):
        summary, _ = sess.run([summaries, train], samples(32))
        train_writer.add_summary(summary, step)
        if step % 20 == 0:
            summary, error = sess.run([summaries, loss], held_out)
            val_writer.add_summary(summary, step)
            by_hand = tf.Summary(value=[tf.Summary.Value(tag="loss/rmse", simple_value=error**0.5)])
            val_writer.add_summary(by_hand, step)
    train_writer.close()
    val_writer.close()
    print(f"validation loss {error:.4f}")
