"""A Flax classifier whose embeddings are normalised, and a batch with an empty sample.

python examples/jax_hunt.py
"""

from functools import partial

import flax.linen as nn
import jax
import optax
from flax.training.train_state import TrainState
from jax import numpy as jnp

import graphdbg


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x):
        embedding = nn.Dense(16, use_bias=False, name="encoder")(x)
        length = jnp.linalg.norm(embedding, axis=1, keepdims=True)
        return nn.Dense(3, name="head")(embedding / (length + 1e-6))


@graphdbg.guard  # or leave this out, and use: graphdbg run --guard examples/jax_hunt.py
@partial(jax.jit, donate_argnums=0)
def step(state, x, labels):
    def loss_of(params):
        logits = state.apply_fn({"params": params}, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradients), loss


features = jax.random.normal(jax.random.key(0), (10, 32, 8)).at[6, 20].set(0)
model = Classifier()
params = model.init(jax.random.key(1), features[0])["params"]
state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(1e-2))
for x in features:
    state, loss = step(state, x, x[:, :3].argmax(1))
    print(f"loss {loss:.3f}")
