from tests.libraries.trial import assert_blamed, assert_silent

PROGRAM = """
    import jax
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide

    def model(doses, effects):
        slope = numpyro.sample("slope", dist.Normal(1, 1))
        half = numpyro.sample("half", (dist.Normal if FAULTY else dist.LogNormal)(0.2, 1))
        mean = slope * doses / jnp.sqrt(half)  # origin: negative
        numpyro.sample("effects", dist.Normal(mean, 1, validate_args=False), obs=effects)

    data = jnp.linspace(0, 1, 8), jnp.linspace(0, 4, 8)
    start = numpyro.infer.init_to_value(values={"half": 0.1})
    guide = autoguide.AutoNormal(model, init_loc_fn=start)
    svi = SVI(model, guide, numpyro.optim.Adam(0.01), Trace_ELBO())
    fitted = svi.run(jax.random.key(0), 50, *data, progress_bar=False)
    chains = MCMC(NUTS(model), num_warmup=20, num_samples=20, progress_bar=False)
    chains.run(jax.random.key(1), *data)
    print(fitted.losses[-1], chains.get_samples()["slope"].mean())
"""


def test_a_healthy_program_is_left_alone():
    assert_silent(PROGRAM, "jax")


def test_a_fault_is_blamed_on_its_line():
    assert_blamed(PROGRAM, "jax")
