from tests.libraries.trial import assert_blamed, assert_silent

PROGRAM = """
    import gymnax
    import jax
    import jax.numpy as jnp

    env, settings = gymnax.make("CartPole-v1")

    def episode(weights, key):
        def advance(carried, key):
            seen, state = carried
            for_action, for_step = jax.random.split(key)
            features = jnp.log(seen + (0 if FAULTY else 9))  # origin: negative
            action = jax.random.categorical(for_action, features @ weights)
            seen, state, reward, *_ = env.step(for_step, state, action, settings)
            return (seen, state), reward - abs(seen[2])

        return jax.lax.scan(advance, env.reset(key, settings), jax.random.split(key, 20))[1].sum()

    @jax.jit
    def generation(weights, key):
        noise = jax.random.normal(key, (8, 4, 2))
        scores = jax.vmap(episode)(weights + noise, jax.random.split(key, 8))
        return weights + noise[scores.argmax()] / 2, scores.mean()

    weights = jnp.zeros((4, 2))
    for key in jax.random.split(jax.random.key(0), 3):
        weights, score = generation(weights, key)
    print(score)
"""


def test_a_healthy_program_is_left_alone():
    assert_silent(PROGRAM, "jax")


def test_a_fault_is_blamed_on_its_line():
    assert_blamed(PROGRAM, "jax")
