from tests.libraries.trial import assert_blamed, assert_silent

PROGRAM = """
    import blackjax
    import jax
    import jax.numpy as jnp

    def log_density(x):
        return (2 * jnp.log(x) - x).sum()  # origin: negative

    @jax.jit
    @jax.vmap
    def step(key, state, size):
        return blackjax.hmc(log_density, size, jnp.ones(2), 3).step(key, state)

    sizes = jnp.array([0.6, 0.6, 99 if FAULTY else 0.6, 0.6])
    states = jax.vmap(lambda x: blackjax.hmc.init(x, log_density))(jnp.full((4, 2), 3.0))
    for keys in jax.random.split(jax.random.key(0), (60, 4)):
        states, _ = step(keys, states, sizes)
    print(states.position.sum())
"""


def test_a_healthy_program_is_left_alone():
    assert_silent(PROGRAM, "jax")


def test_a_fault_is_blamed_on_its_line():
    assert_blamed(PROGRAM, "jax")
