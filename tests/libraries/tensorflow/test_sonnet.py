"""Sonnet: its own modules, batch norm and optimizers, and a batch that is a dict."""

import pytest

from tests.libraries.trial import assert_blamed, assert_silent

PROGRAM = """
import numpy as np, sonnet as snt, tensorflow as tf
tf.random.set_seed(0)

class Net(snt.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.norm, self.head = snt.Linear(8), snt.BatchNorm(True, True), snt.Linear(1)

    def __call__(self, x):
        return self.head(tf.nn.relu(self.norm(self.hidden(x), is_training=True)))[:, 0]

net, optimizer = Net(), snt.optimizers.Adam(0.01)
prices = np.linspace(1, 2, 24, dtype="f")
prices[13] *= not FAULTY
rows = {"features": np.random.default_rng(0).random((24, 3), "f"), "price": prices}

@FORM
def step(batch):
    with tf.GradientTape() as tape:
        error = net(batch["features"]) / batch["price"] - 1  # origin: division by zero
        loss = tf.reduce_mean(error**2)
    optimizer.apply(tape.gradient(loss, net.trainable_variables), net.trainable_variables)
    return loss

for batch in tf.data.Dataset.from_tensor_slices(rows).batch(4):
    loss = step(batch)
print(float(loss))
"""


@pytest.mark.parametrize("form", ["tf.function", "(lambda each: each)"])
def test_training(form):
    program = PROGRAM.replace("FORM", form)
    assert_silent(program, preload="tensorflow")
    assert "batch.price" in str(assert_blamed(program, preload="tensorflow"))
