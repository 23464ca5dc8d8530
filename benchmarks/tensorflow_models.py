"""The models, each trained with Adam on a 10-class softmax loss."""

import numpy as np
import tensorflow.compat.v1 as tf


def weights(*shape, gain=1.0):
    return tf.Variable(tf.random_normal(shape, stddev=gain / np.sqrt(np.prod(shape[:-1]))))


def dense(x, width, gain=1.0):
    return tf.matmul(x, weights(int(x.shape[1]), width, gain=gain)) + tf.Variable(tf.zeros(width))


def mlp(x):
    return dense(tf.nn.relu(dense(tf.nn.relu(dense(x, 512)), 256)), 10)


def deep(x):
    for _ in range(50):
        x = x + tf.nn.relu(dense(x, 64, gain=0.1))
    return dense(x, 10)


def cnn(x):
    for channels in (32, 64, 128):
        x = tf.nn.conv2d(x, weights(3, 3, int(x.shape[3]), channels), 1, "SAME")
        x = tf.nn.max_pool(tf.nn.relu(x + tf.Variable(tf.zeros(channels))), 2, 2, "SAME")
    return dense(tf.reshape(x, [-1, 4 * 4 * 128]), 10)


def lstm(x, dropout=0.0):
    kernel, bias = weights(28 + 64, 4 * 64), tf.Variable(tf.zeros(4 * 64))

    def cell(state, row):
        hidden, memory = state
        gates = tf.matmul(tf.concat([row, hidden], 1), kernel) + bias
        enter, forget, new, leave = tf.split(gates, 4, 1)
        memory = tf.sigmoid(forget) * memory + tf.sigmoid(enter) * tf.tanh(new)
        hidden = tf.sigmoid(leave) * tf.tanh(memory)
        return tf.nn.dropout(hidden, rate=dropout) if dropout else hidden, memory

    zeros = tf.zeros([32, 64])
    return dense(tf.scan(cell, tf.transpose(x, [1, 0, 2]), (zeros, zeros))[0][-1], 10)


MODELS = {
    "mlp": (mlp, (128, 784)),
    "deep": (deep, (32, 64)),
    "cnn": (cnn, (64, 32, 32, 3)),
    "lstm": (lstm, (32, 28, 28)),
    "lstm-dropout": (lambda x: lstm(x, 0.1), (32, 28, 28)),
}


def build(name):
    """In the default graph. Returns the loss, the train op and a feed dictionary."""
    network, shape = MODELS[name]
    x = tf.placeholder(tf.float32, shape if "lstm" in name else (None, *shape[1:]))
    labels = tf.placeholder(tf.int32, [None])
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=network(x))
    loss = tf.reduce_mean(losses)
    # A tiny rate keeps the gradients away from denormal numbers, which would distort the times.
    train = tf.train.AdamOptimizer(1e-7).minimize(loss)
    random = np.random.default_rng(0)
    feeds = {
        x: np.float32(random.normal(size=shape)),
        labels: np.int32(random.integers(10, size=shape[0])),
    }
    return loss, train, feeds
