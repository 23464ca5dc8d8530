"""Fits y = 3x + 2. Type `run`, `pt w` and `pt b`, then `run -t 100` and look again.

Runs on TensorFlow; with --mini, on the built-in session.
"""

import sys

import numpy as np

import graphdbg

if "--mini" in sys.argv:
    import graphdbg.mini as tf
else:
    import tensorflow.compat.v1 as tf

tf.disable_eager_execution()
x = tf.placeholder(tf.float32, [None], name="x")
y = tf.placeholder(tf.float32, [None], name="y")
w = tf.Variable(0.5, name="w")
b = tf.Variable(0.0, name="b")
loss = tf.reduce_mean(tf.square(w * x + b - y), name="loss")
train = tf.train.GradientDescentOptimizer(0.2).minimize(loss)

xs = np.linspace(-1, 1, 20)
with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    sess = graphdbg.wrap(sess)
    for _ in range(200):
        sess.run([loss, train], {x: xs, y: 3 * xs + 2})
    print("w = {:.3f}, b = {:.3f}".format(*sess.run([w, b])))
