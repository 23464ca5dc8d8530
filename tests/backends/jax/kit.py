import jax
import numpy as np
import optax
from jax import numpy as jnp

from tests.backends.kits import Kit, TrainingKit


def kit(prepare=jax.jit):
    weights = jnp.array([2.0, 3.0])

    def model(x):
        product = x * weights  # the product
        logs = jnp.log(product)  # the log
        return logs.sum()

    return Kit(prepare(model), lambda target, value: target(np.float32(value)))


def plain_kit():
    return kit(lambda function: function)


def training_kit(prepare=lambda step: jax.jit(step, donate_argnums=(0, 1))):
    optimizer, calls = optax.adam(0.1), []

    def loss_of(weights, x, key):
        noise = jax.random.uniform(key, (2,)) + 1  # the noise

        def halve(hidden, _):
            half = hidden * 0.5  # the half
            return half, None

        hidden = jax.lax.scan(halve, x * weights * noise, length=3)[0]
        roots = jnp.sqrt(hidden)  # the root
        return roots.sum()

    def step(weights, moments, key, x):
        jax.debug.callback(lambda: calls.append(1))
        key, used = jax.random.split(key)
        loss, gradient = jax.value_and_grad(loss_of)(weights, x, used)
        changes, moments = optimizer.update(gradient, moments)
        return optax.apply_updates(weights, changes), moments, key, loss

    state = [jnp.array([2.0, 3.0]), optimizer.init(jnp.zeros(2)), jax.random.key(1)]

    def advance(target, value):
        *state[:], loss = target(*state, np.float32(value))
        return loss

    def count_effects():
        jax.effects_barrier()
        return len(calls)

    return TrainingKit(prepare(step), advance, lambda: np.array(state[0]), count_effects)


def plain_training_kit():
    return training_kit(lambda function: function)
