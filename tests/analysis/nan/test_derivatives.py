"""A fault in a second derivative is one fault, at the line of the forward op."""

import linecache

import pytest

import graphdbg


def only_origin(step, *values):
    with pytest.raises(graphdbg.NumericsError) as caught:
        guarded = graphdbg.guard(step)
        guarded(*values)
        guarded(*values)  # JAX's first call is read after the second
    answer = caught.value.details
    assert not answer["other_origins"], caught.value.report
    return linecache.getline(answer["origin"]["file"], answer["origin"]["line"]).strip()


@pytest.mark.parametrize("outer", ["jacfwd", "jacrev"])
def test_jax(outer):
    import jax

    def field(x):
        radius = jax.numpy.sqrt((x * x).sum())
        return jax.numpy.tanh(x[0]) * radius

    step = jax.jit(getattr(jax, outer)(jax.jacfwd(field)))
    assert only_origin(step, jax.numpy.zeros(2)) == "radius = jax.numpy.sqrt((x * x).sum())"


@pytest.mark.parametrize("is_traced", [False, True])
def test_tensorflow(is_traced):
    import tensorflow as tf

    def step(x):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                energy = x**1.5
            force = inner.gradient(energy, x)
        return outer.gradient(force, x)

    target = tf.function(step, autograph=False) if is_traced else step
    assert only_origin(target, tf.constant([0.0, 1.0])) == "energy = x**1.5"
