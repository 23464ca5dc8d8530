from tests.libraries.trial import assert_blamed, assert_silent

PROGRAM = """
    import jax
    import jax.numpy as jnp
    import jaxopt

    def cost(weights, x, y):
        chance = jax.nn.sigmoid(x @ weights)
        scale = jnp.linalg.norm(weights) if FAULTY else weights @ weights  # origin: singular
        return jnp.square(chance - y).mean() + 0.01 * scale

    x = jax.random.normal(jax.random.key(0), (16, 3))
    fit = jaxopt.LBFGS(cost, maxiter=10).run(jnp.zeros(3), x, x[:, 0] > 0)
    print(fit.params)
"""


def test_a_healthy_program_is_left_alone():
    assert_silent(PROGRAM, "jax")


def test_a_fault_is_blamed_on_its_line():
    assert_blamed(PROGRAM, "jax")
