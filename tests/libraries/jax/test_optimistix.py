from tests.libraries.trial import assert_blamed, assert_silent

PROGRAM = """
    import jax.numpy as jnp
    import optimistix as optx

    def residuals(params, data):
        times, heights = data
        return params["scale"] * jnp.log(times) + params["shift"] - heights  # origin: negative

    times = jnp.linspace(-0.5 if FAULTY else 0.5, 4, 8)
    start = {"scale": jnp.array(1.0), "shift": jnp.array(0.0)}
    solver = optx.LevenbergMarquardt(1e-4, 1e-4)
    data, bfgs = (times, times / 2), optx.BFGS(1e-4, 1e-4)
    fit = optx.least_squares(residuals, solver, start, data, max_steps=20, throw=False)
    best = optx.minimise(lambda x, _: (9 * x - jnp.log(x)).sum(), bfgs, jnp.ones(2))
    print(fit.value, best.value)
"""


def test_a_healthy_program_is_left_alone():
    assert_silent(PROGRAM, "jax")


def test_a_fault_is_blamed_on_its_line():
    assert_blamed(PROGRAM, "jax")
