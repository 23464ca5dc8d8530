from tests.libraries.trial import assert_blamed, assert_silent

PROGRAM = """
    import diffrax
    import equinox as eqx
    import jax.numpy as jnp
    import optax

    class Growth(eqx.Module):
        rate: jnp.ndarray
        capacity: jnp.ndarray

        def __call__(self, time, size, _):
            return self.rate * size * jnp.log(self.capacity / size)  # origin: negative

    @eqx.filter_jit
    def step(model, state, times, sizes):
        def loss_of(model):
            solution = diffrax.diffeqsolve(
                diffrax.ODETerm(model), diffrax.Heun(), 0, 2, 0.25, sizes[0],
                saveat=diffrax.SaveAt(ts=times), max_steps=16,
            )
            return jnp.square(solution.ys - sizes).mean()

        loss, gradient = eqx.filter_value_and_grad(loss_of)(model)
        changes, state = optimizer.update(gradient, state)
        return eqx.apply_updates(model, changes), state, loss

    optimizer = optax.adam(3.0 if FAULTY else 0.01)
    model = Growth(jnp.array(1.0), jnp.array(2.0))
    state, times = optimizer.init(model), jnp.linspace(0, 2, 5)
    for _ in range(6):
        model, state, loss = step(model, state, times, 0.5 + times / 9)
    print(loss)
"""


def test_a_healthy_program_is_left_alone():
    assert_silent(PROGRAM, "jax")


def test_a_fault_is_blamed_on_its_line():
    assert_blamed(PROGRAM, "jax")
