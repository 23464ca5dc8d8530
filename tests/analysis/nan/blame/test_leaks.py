"""A non-finite feed that is masked out is intended, until it leaks into a gradient."""

import pytest
import torch

import graphdbg
from tests.analysis.nan.support import NAN, code, raised, weight
from tests.support import started

X, KNOWN = torch.tensor([[1.0], [NAN]]), torch.tensor([True, False])


def backward(loss_of):
    w = weight([2.0])
    graphdbg.guard(lambda x: loss_of(w, x).backward())(X)
    return w.grad


def indexed(w, x):
    y = x @ w
    return y[KNOWN].sum()


def selected(w, x):
    y = (w - x).square()
    return torch.where(KNOWN[:, None], y, 0).sum()


def skipped_by_the_sum(w, x):
    y = w * x
    return y.nansum()


@pytest.mark.parametrize("loss_of", [indexed, selected, skipped_by_the_sum])
def test_the_op_that_lets_it_through_is_blamed(loss_of):
    details = raised(lambda: backward(loss_of)).details
    assert code(details["origin"]).startswith("y =") and not details["other_origins"]
    assert "fed to x are masked out of the results, but leak" in details["cause"]


def test_a_feed_that_is_masked_in_time_is_no_fault():
    assert backward(lambda w, x: (x.nan_to_num() @ w)[KNOWN].sum()) == 1


def test_a_feed_that_is_not_masked_is_its_own_origin():
    assert "the fed value" in raised(lambda: backward(lambda w, x: (x @ w).sum())).details["cause"]


@pytest.mark.parametrize("is_masked", [True, False])
def test_a_session_that_fetches_no_loss(engine, is_masked):
    x, w = engine.placeholder(engine.float32, [2, 1]), engine.Variable([[2.0]])
    y = engine.matmul(x, w)
    kept = engine.where(KNOWN.numpy(), y, engine.zeros_like(y)) if is_masked else y
    step = engine.train.GradientDescentOptimizer(0.1).minimize(engine.reduce_sum(kept))
    error = raised(lambda: graphdbg.guard(started(engine)).run(step, {x: X.numpy()}))
    assert code(error.details["origin"]).startswith("y =" if is_masked else "x, w =")


@pytest.mark.parametrize("power", ["square", "pow"])
def test_through_a_derivative_that_has_a_constant_factor(tf, power):
    x, w = tf.placeholder(tf.float32, [2, 1]), tf.Variable([[2.0]])
    y = tf.square(w - x) if power == "square" else (w - x) ** 2
    loss = tf.reduce_sum(tf.where(tf.is_nan(x), tf.zeros_like(y), y))
    step = tf.train.AdamOptimizer().minimize(loss)
    error = raised(lambda: graphdbg.guard(started(tf)).run([loss, step], {x: X.numpy()}))
    assert code(error.details["origin"]).startswith("y =")
