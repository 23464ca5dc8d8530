"""A Keras model whose loss divides by its target, and one house that was given away.

python examples/keras_hunt.py
"""

import keras
import numpy as np

import graphdbg


def relative_error(price, estimate):
    return keras.ops.square(estimate / price - 1)


keras.utils.set_random_seed(0)
features = np.random.rand(256, 4).astype("float32")
prices = 1 + features.sum(1, keepdims=True)
prices[100] = 0

model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(16, "relu"), keras.layers.Dense(1)])
model.compile("adam", relative_error)

graphdbg.guard()  # or leave this out, and use: graphdbg run --guard examples/keras_hunt.py
model.fit(features, prices, batch_size=32, epochs=3, shuffle=False, verbose=0)
