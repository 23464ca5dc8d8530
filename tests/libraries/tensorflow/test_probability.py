"""TensorFlow Probability: a sampler, a line search and a variational fit."""

import pytest

from tests.libraries.trial import assert_blamed, assert_silent

IMPORTS = """
import numpy as np, tensorflow as tf, tensorflow_probability as tfp
tf.random.set_seed(0)
"""

SAMPLER = """
def log_density(x):  # a leapfrog step may cross zero, and is then rejected
    spread = tf.sqrt(1.0 - 2 * FAULTY + 0 * x)  # origin: negative
    return 2 * tf.math.log(x) - x / spread

kernel = tfp.mcmc.HamiltonianMonteCarlo(log_density, step_size=1.5, num_leapfrog_steps=2)

def sample():
    return tfp.mcmc.sample_chain(40, tf.constant(1.0), kernel=kernel, trace_fn=None, seed=(1, 2))

print(float(tf.reduce_mean(FORM(sample)())))
"""

LINE_SEARCH = """
def objective(x):  # the first try lands below zero
    scale = tf.math.log(2.0 - 3 * FAULTY)  # origin: negative
    return tf.reduce_sum(9 * x - scale * tf.math.log(x))

def solve():
    both = lambda x: tfp.math.value_and_gradient(objective, x)
    return tfp.optimizer.lbfgs_minimize(both, tf.ones(2), max_iterations=5).objective_value

print(float(FORM(solve)()))
"""

VARIATIONAL = """
import tf_keras
counts = tf.constant([3.0, 1, 0, 4])
raw = tf.Variable(0.5)
posterior = tfp.distributions.Normal(tf.Variable(1.0), tfp.util.DeferredTensor(raw, tf.nn.softplus))

def log_joint(z):
    rate = z - 1 if FAULTY else tf.exp(z)
    return tf.reduce_sum(counts * tf.math.log(rate) - rate)  # origin: log of a negative

optimizer = tf_keras.optimizers.Adam(0.05)
losses = tfp.vi.fit_surrogate_posterior(log_joint, posterior, optimizer, 20, seed=(1, 2))
print(float(losses[-1]))
"""

PROGRAMS = {
    "sampler": "FORM = tf.function" + SAMPLER,
    "eager sampler": "FORM = lambda each: each" + SAMPLER,
    "line search": "FORM = tf.function" + LINE_SEARCH,
    "eager line search": "FORM = lambda each: each" + LINE_SEARCH,
    "variational": VARIATIONAL,
}


@pytest.mark.parametrize("judge", [assert_silent, assert_blamed])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program(name, judge):
    judge(IMPORTS + PROGRAMS[name], preload="tensorflow")
