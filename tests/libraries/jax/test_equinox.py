import graphdbg
from tests.libraries.trial import assert_blamed, assert_silent

PROGRAM = """
    import equinox as eqx
    import jax
    import jax.numpy as jnp
    import optax

    class Encoder(eqx.Module):
        cell: eqx.nn.GRUCell
        head: eqx.nn.Linear

        def __call__(self, inputs):
            last, _ = jax.lax.scan(lambda h, x: (self.cell(x, h), None), jnp.zeros(4), inputs)
            return self.head(last)[0]

    def loss_of(model, batch):
        rates = jax.vmap(model)(batch["inputs"])
        rates = rates if FAULTY else jax.nn.softplus(rates)
        return (rates - batch["counts"] * jnp.log(rates)).mean()  # origin: negative

    @eqx.filter_jit(donate="all-except-first")
    def step(batch, model, state):
        loss, gradient = eqx.filter_value_and_grad(loss_of)(model, batch)
        changes, state = optimizer.update(gradient, state, model)
        return eqx.apply_updates(model, changes), state, loss

    keys = jax.random.split(jax.random.key(0), 3)
    model = Encoder(eqx.nn.GRUCell(2, 4, key=keys[0]), eqx.nn.Linear(4, 1, key=keys[1]))
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.05))
    state = optimizer.init(eqx.filter(model, eqx.is_array))
    batch = {"inputs": jax.random.normal(keys[2], (8, 5, 2)), "counts": jnp.eye(8)[0]}
    for _ in range(20):
        model, state, loss = step(batch, model, state)
    print(loss)
"""


def test_a_healthy_program_is_left_alone():
    assert_silent(PROGRAM, "jax")


def test_a_fault_is_blamed_on_its_line():
    assert_blamed(PROGRAM, "jax")
    run = graphdbg.open_dump("dump").latest
    assert {"model/head/weight", "model/cell/weight_hh"} <= run.writes.keys()
    assert set(run.batch) == {"batch/inputs:0", "batch/counts:0"}
    assert run.record("loss").tensor_name == "result/2:0"
