from tests.libraries.trial import assert_blamed, assert_silent

PROGRAM = """
    import jax

    jax.config.update("jax_enable_x64", True)
    import gpjax as gpx
    import jax.numpy as jnp
    import optax

    class Trend(gpx.mean_functions.AbstractMeanFunction):
        def __call__(self, x):
            return jnp.sqrt(x - (0.3 if FAULTY else 0))  # origin: negative

    x = jnp.linspace(0, 1, 8)[:, None]
    prior = gpx.gps.Prior(mean_function=Trend(), kernel=gpx.kernels.Matern32())
    posterior = prior * gpx.likelihoods.Gaussian()
    _, losses = gpx.fit(
        model=posterior, objective=lambda model, data: -gpx.objectives.conjugate_mll(model, data),
        train_data=gpx.Dataset(x, jnp.sin(x)), optim=optax.adam(0.1), num_iters=5, verbose=False,
    )
    print(losses[-1])
"""


def test_a_healthy_program_is_left_alone():
    assert_silent(PROGRAM, "jax")


def test_a_fault_is_blamed_on_its_line():
    assert_blamed(PROGRAM, "jax")
