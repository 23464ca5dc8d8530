"""Gradients take their forward line, and the rest of what `why` says on JAX."""

import jax
import pytest
from jax import lax
from jax import numpy as jnp
from jax.experimental.ode import odeint

import graphdbg
from tests.backends.jax.support import blamed, fault_of

ZERO = jnp.array([1.0, 0.0])


def root(x):
    y = jnp.sqrt(x)  # the root
    return y * 3


@pytest.mark.parametrize(
    "function",
    [root, jax.jit(root), jax.checkpoint(root), jax.vmap(root), lambda x: lax.map(root, x)],
    ids=["inline", "jit", "remat", "vmap", "scan"],
)
@pytest.mark.parametrize("differentiate", [jax.grad, jax.value_and_grad])
def test_a_gradient_names_its_forward_op_and_line(function, differentiate):
    error, _ = fault_of(differentiate(lambda x: function(x * 2).sum()), ZERO)
    assert blamed(error).endswith("# the root")
    assert error.details["cause"].startswith("the gradient of sqrt is singular")


def test_an_op_that_only_the_gradient_needs_is_still_a_forward_op():
    error, _ = fault_of(jax.grad(jnp.linalg.norm), ZERO * 0)
    assert error.details["cause"].startswith("the gradient of sqrt is singular")


@pytest.mark.parametrize("differentiate", [jax.grad, jax.value_and_grad])
@pytest.mark.parametrize(
    ("name", "vectors", "singular"),
    [
        ("eigh", lambda x: jnp.linalg.eigh(x)[1], jnp.eye(2)),
        ("svd", lambda x: jnp.linalg.svd(x, full_matrices=False)[0], jnp.eye(2)),
        ("qr", lambda x: jnp.linalg.qr(x)[0], jnp.diag(ZERO)),
    ],
)
def test_the_gradient_of_a_factorization_names_it(name, vectors, singular, differentiate):
    def loss(x):
        return sum(vectors(x + each)[0].sum() for each in (jnp.diag(ZERO + 2), 0))

    error, run = fault_of(differentiate(loss), singular)
    forward = run.node(error.details["origin"]["node"]).forward
    assert (forward.name, forward.op_type) == (f"{name}/{name}_1", name)


def test_of_the_ops_of_one_line_in_a_python_loop_the_right_one_is_named():
    def loss(x):
        for shift in (1, 2, -jnp.sqrt(jnp.sqrt(1.0) + 2), 1):
            x = jnp.sqrt(x + shift)
        return x.sum()

    error, run = fault_of(jax.grad(loss), jnp.zeros(1))
    forward = run.node(error.details["origin"]["node"]).forward
    assert run.tensor(forward.name) == 0


def test_a_rule_written_by_hand_keeps_its_own_line():
    @jax.custom_vjp
    def backward(x):
        return x * 2

    @jax.custom_jvp
    def forward(x):
        return x * 2

    def pull(x, gradient):
        return (gradient / x,)  # the rule

    def push(given, tangents):
        return forward(*given), tangents[0] / given[0]  # the rule

    backward.defvjp(lambda x: (backward(x), x), pull)
    forward.defjvp(push)
    for function in (backward, forward):
        error, _ = fault_of(jax.grad(lambda x, function=function: function(x).sum()), ZERO)
        assert blamed(error).endswith("# the rule") and "hand-written" in error.report


HARMLESS = {
    "where": lambda x: jnp.where(x > 0, jnp.log(x - 0.5), 0),
    "cond under vmap": jax.vmap(lambda x: lax.cond(x > 0, lambda y: jnp.log(y - 0.5), abs, x)),
    "mask": lambda x: jax.nn.softmax(jnp.where(x > 0, x, -jnp.inf)),
    "argmax under a mask": lambda x: jnp.where(x > 0, x, -jnp.inf).argmax(),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_fault_that_is_discarded_is_harmless(name, capsys):
    step = jax.jit(HARMLESS[name])
    assert (graphdbg.guard(step)(ZERO) == step(ZERO)).all()
    graphdbg.wrap(step, commands=["run -f has_inf_or_nan"])(ZERO)
    assert "These values are harmless" in capsys.readouterr().out


def test_literals_are_not_listed_as_harmless(capsys):
    step = jax.jit(lambda x: HARMLESS["mask"](x) + HARMLESS["where"](x))
    graphdbg.wrap(step, commands=["run", "why"])(ZERO)
    listed = capsys.readouterr().out.partition("Harmless")[2].splitlines()[0]
    assert "log:0" in listed and "literal" not in listed and "broadcast" not in listed


def test_the_literals_in_jaxs_own_functions_stop_no_filter(capsys):
    def step(x):
        picked = jnp.take_along_axis(x, jnp.zeros(1, int), 0)
        return jax.nn.log_softmax(x) + jnp.var(x) + jax.nn.logsumexp(x) + picked

    for typed in ("run -f has_inf_or_nan -t 1", "run -f has_inf_or_nan -t 2"):
        stand_in = graphdbg.wrap(jax.jit(step), commands=[typed])
        stand_in(ZERO), stand_in(ZERO)
        assert "No tensor passed has_inf_or_nan" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: jnp.var(x[:1], ddof=1), "came from JAX's var"),
        (lambda x: jnp.take(x, jnp.array([1, 5])), "index 5 is out of range for an axis of size 2"),
        (lambda x: jnp.linalg.solve(jnp.ones((2, 2)), x), "the matrix is singular"),
        (lambda x: jnp.linalg.cholesky(jnp.diag(x - 1)), "not positive definite"),
        (lambda x: jnp.log(x - 0.5).argmax(), "log of a negative number"),
        (lambda x: (jnp.log(x - 0.5).argmax() == 0) * 1.0, "log of a negative number"),
        (lambda x: jnp.log(x - 0.5) > 0, "log of a negative number"),
    ],
)
def test_the_cause_is_put_in_words(function, cause):
    assert cause in fault_of(function, ZERO)[0].details["cause"]


def test_a_softmax_that_underflows_leads_to_log_softmax():
    error, _ = fault_of(lambda x: jnp.log(jax.nn.softmax(x * 200)), ZERO)
    assert "log_softmax" in error.details["remedy"]


def test_the_rule_of_one_of_jaxs_functions_is_put_down_to_that_function():
    def solved(y):
        return odeint(lambda y, _: -jnp.sqrt(y), y, jnp.arange(2.0), mxstep=2)[-1]

    error, _ = fault_of(jax.grad(solved), 0.0)
    assert "the gradient of odeint" in error.report, error.report


def test_the_constants_inside_a_test_of_finiteness_are_never_listed():
    def step(x):
        kept = jnp.isfinite(x) & ~jnp.isinf(x) & ~jnp.isneginf(x) & (abs(x) < jnp.inf)
        return jnp.log(jnp.nan_to_num(x) * kept) + jax.nn.logsumexp(x) + jnp.nanmax(x)

    error, _ = fault_of(step, ZERO)
    assert "Harmless" not in error.report and not error.details["other_origins"]


def test_a_fault_in_a_second_derivative_is_told_once_and_names_its_op():
    def slope(w):
        return jax.vmap(jax.grad(lambda x: abs(w * x) ** 1.5))(ZERO).sum()

    error, _ = fault_of(jax.grad(slope), 2.0)
    assert "the gradient of pow is singular" in error.report and not error.details["other_origins"]
