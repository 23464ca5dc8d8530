from tests.libraries.trial import assert_blamed, assert_silent

PROGRAM = """
    import haiku as hk
    import jax
    import jax.numpy as jnp
    import optax

    class Pool(hk.Module):
        def __call__(self, x, mask):
            count = mask.sum(1, keepdims=True)
            count = count if FAULTY else jnp.maximum(count, 1)
            return (x * mask[..., None]).sum(1) / count  # origin: 0

    @hk.without_apply_rng
    @hk.transform_with_state
    def network(batch):
        pooled = Pool()(hk.Embed(9, 4)(batch["tokens"]), batch["tokens"] > 0)
        return hk.Linear(2)(hk.BatchNorm(True, True, 0.9)(pooled, is_training=True))

    @jax.jit
    def step(params, state, moments, batch):
        def loss_of(params):
            logits, new = network.apply(params, state, batch)
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
            return losses.mean(), (new, (logits.argmax(1) == batch["labels"]).mean())

        (loss, (state, accuracy)), gradient = jax.value_and_grad(loss_of, has_aux=True)(params)
        changes, moments = optimizer.update(gradient, moments)
        return optax.apply_updates(params, changes), state, moments, loss, accuracy

    tokens = jax.random.randint(jax.random.key(0), (6, 4, 3), 1, 9).at[3, 1].set(0)
    batches = [{"tokens": each, "labels": each[:, 0] % 2} for each in tokens]
    params, state = network.init(jax.random.key(1), batches[0])
    optimizer = optax.adam(0.01)
    moments = optimizer.init(params)
    for batch in batches:
        params, state, moments, loss, accuracy = step(params, state, moments, batch)
    print(loss, accuracy)
"""


def test_a_healthy_program_is_left_alone():
    assert_silent(PROGRAM, "jax")


def test_a_fault_is_blamed_on_its_line():
    assert_blamed(PROGRAM, "jax")
