"""The models of jax_steps.py, each with an Adam step."""

from itertools import pairwise

import jax
import optax
from jax import numpy as jnp


def _dense_layers(widths):
    keys = jax.random.split(jax.random.key(0), len(widths))
    return [
        {"kernel": jax.random.normal(key, shape) / shape[0] ** 0.5, "bias": jnp.zeros(shape[1])}
        for key, shape in zip(keys, pairwise(widths), strict=False)
    ]


def _dense(layer, x):
    return x @ layer["kernel"] + layer["bias"]


def _mlp(params, x):
    for layer in params[:-1]:
        x = jax.nn.relu(_dense(layer, x))
    return _dense(params[-1], x)


def _deep(params, x):
    for layer in params[:-1]:
        x = x + 0.1 * jax.nn.relu(_dense(layer, x))
    return _dense(params[-1], x)


MODELS = {
    "mlp": (_mlp, [784, 512, 256, 10], 128),
    "deep": (_deep, [64] * 51 + [10], 32),
    "large": (_deep, [4096] * 7 + [10], 8192),
}


def training(name, clips=False):
    """The step before it is jitted, and a function that makes its first arguments."""
    model, widths, batch = MODELS[name]
    optimizer = optax.adam(1e-7)
    if clips:
        optimizer = optax.chain(optax.clip_by_global_norm(1.0), optimizer)

    def loss_of(params, x, labels):
        return optax.softmax_cross_entropy_with_integer_labels(model(params, x), labels).mean()

    def step(params, state, x, labels):
        loss, grads = jax.value_and_grad(loss_of)(params, x, labels)
        changes, state = optimizer.update(grads, state)
        return optax.apply_updates(params, changes), state, loss

    def arguments():
        params, key = _dense_layers(widths), jax.random.key(1)
        x = jax.random.normal(key, (batch, widths[0]))
        return params, optimizer.init(params), x, jax.random.randint(key, (batch,), 0, 10)

    return step, arguments
