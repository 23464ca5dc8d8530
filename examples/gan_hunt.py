"""A GAN whose discriminator lacks its final sigmoid. Type `run -f has_inf_or_nan`.

Runs on TensorFlow; with --mini, on the built-in session.
"""

import sys

import numpy as np

import graphdbg as tfdbg

if "--mini" in sys.argv:
    import graphdbg.mini as tf
else:
    import tensorflow.compat.v1 as tf

tf.disable_eager_execution()
random = np.random.default_rng(0)
BATCH = 32


def layer(inputs, outputs, bias=0.0):
    weights = random.normal(0, 0.3 / np.sqrt(inputs), (inputs, outputs))
    biases = np.full(outputs, bias)
    return [tf.Variable(np.float32(weights), name="w"), tf.Variable(np.float32(biases), name="b")]


real = tf.placeholder(tf.float32, [BATCH, 2], name="real")
noise = tf.placeholder(tf.float32, [BATCH, 4], name="noise")

with tf.name_scope("Gen"):
    generator = gw1, gb1, gw2, gb2 = [*layer(4, 16), *layer(16, 2)]
    fake = tf.matmul(tf.nn.relu(tf.matmul(noise, gw1) + gb1), gw2) + gb2

with tf.name_scope("Discrim"):
    critic = w1, b1, w2, b2, w3, b3 = [*layer(2, 16), *layer(16, 16), *layer(16, 1, 0.5)]
    hidden = tf.nn.relu(tf.matmul(tf.concat([real, fake], 0), w1) + b1)
    hidden = tf.nn.relu(tf.matmul(hidden, w2) + b2)
    score = tf.matmul(hidden, w3) + b3

label = tf.constant(np.repeat(np.float32([[0.7], [0]]), BATCH, 0), name="label")
with tf.name_scope("d_loss"):
    d_loss = -tf.reduce_mean(label * tf.log(score) + (1 - label) * tf.log(1 - score))
with tf.name_scope("g_loss"):
    g_loss = -tf.reduce_mean((1 - label) * tf.log(score))

train_critic = tf.train.AdamOptimizer(1e-3).minimize(d_loss, var_list=critic)
train_generator = tf.train.AdamOptimizer(1e-4).minimize(g_loss, var_list=generator)

sess = tf.Session()
sess.run(tf.global_variables_initializer())
sess = tfdbg.LocalCLIDebugWrapperSession(sess)
sess.add_tensor_filter("has_inf_or_nan", tfdbg.has_inf_or_nan)

for step in range(1, 401):
    feeds = {real: random.normal(0.4, 0.1, (BATCH, 2)), noise: random.normal(size=(BATCH, 4))}
    loss, _, _ = sess.run([d_loss, train_critic, train_generator], feeds)
    if step % 50 == 0:
        print(f"step {step}: d_loss = {loss:.4f}")
