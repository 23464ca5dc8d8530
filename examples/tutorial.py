"""Trains a small classifier until its loss turns NaN. docs/tutorial.md hunts the cause."""

import numpy as np

import graphdbg.mini as tf

random = np.random.default_rng(0)
readings = random.normal(size=(100, 8, 4))  # 100 batches of 8 samples, from 4 sensors
classes = np.eye(3)[readings[..., :3].argmax(-1)]
readings[40, 5, 3] = -999


def dense(inputs, shape, name):
    with tf.name_scope(name):
        weights = tf.Variable(np.float32(random.normal(0, 0.5, shape)), name="weights")
        return tf.matmul(inputs, weights)


x = tf.placeholder(tf.float32, [8, 4], name="x")
y = tf.placeholder(tf.float32, [8, 3], name="y")
hidden = tf.nn.relu(dense(x, (4, 16), "hidden"))
logits = dense(hidden, (16, 3), "head")
chances = tf.nn.softmax(logits)
loss = tf.reduce_mean(-y * tf.log(chances), name="loss")
train = tf.train.AdamOptimizer(0.01).minimize(loss)

with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for step in range(100):
        value, _ = session.run([loss, train], {x: readings[step], y: classes[step]})
        if step % 25 == 24:
            print(f"step {step + 1}: loss = {value:.3f}")
