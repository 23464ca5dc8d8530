"""An infinite constant is a fault only where it spoils a number."""

import jax
import jax.numpy as jnp
import pytest
import torch

import graphdbg
from tests.analysis.nan.support import INF, raised, weight


def padded_on_jax(w):
    slope = jax.grad(lambda w: (w**2).sum())(w)
    saved = jnp.full(4, INF).at[:2].set(slope)
    return w - slope, saved, saved.max(), jnp.sort(saved), saved.astype(jnp.float16)


def padded_on_torch(x):
    w, places = weight(1.0, 1.0), torch.tensor([0, 1])
    (slope,) = torch.autograd.grad((w * x).sum(), w)
    saved = torch.full((4,), INF).scatter(0, places, slope)
    return slope, saved, saved.index_copy(0, places, slope), saved.half()


@pytest.mark.parametrize(
    ("step", "ones"), [(jax.jit(padded_on_jax), jnp.ones), (padded_on_torch, torch.ones)]
)
def test_padding_that_is_copied_into_a_result_is_no_fault(step, ones):
    assert graphdbg.guard(step)(ones(2))[1].tolist()[2:] == [INF, INF]


def test_an_infinite_learning_rate_is_one():
    step = graphdbg.guard(jax.jit(lambda w: w - INF * jax.grad(lambda w: (w**2).sum())(w)))
    assert "constant holds an infinity" in raised(lambda: step(jnp.ones(2))).details["cause"]
