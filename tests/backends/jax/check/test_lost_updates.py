"""Training steps that deal with a NaN themselves, or lose an update to an infinite norm."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax.training.dynamic_scale import DynamicScale
from jax import lax
from jax import numpy as jnp

import graphdbg
from graphdbg.backends.jax.check import lookouts
from tests.backends.jax.support import blamed

pytestmark = pytest.mark.usefixtures("late")

GOOD, SINGULAR, HUGE = np.float32([[1, 2], [0, 2], [1e37, 1e37]])
PARAMS = {"a": np.float32([2, 3]), "b": np.float32([1, 1])}
ADAM, CLIP = optax.adam(0.01), optax.clip_by_global_norm(1.0)


def loss_of(params, x):
    root = jnp.sqrt(params["a"] * x[0])  # the root
    return root.sum() + (params["b"] * x).sum() / 100


def applied(optimizer, mend=lambda gradients: gradients):
    def step(params, state, x):
        loss, gradients = jax.value_and_grad(loss_of)(params, x)
        changes, state = optimizer.update(mend(gradients), state, params)
        return optax.apply_updates(params, changes), state, loss

    return step, optimizer.init(PARAMS)


def chosen_by(is_good):
    def step(params, state, x):
        *new, loss = applied(ADAM)[0](params, state, x)
        verdict = is_good(optax.tree.norm(jax.grad(loss_of)(params, x)))
        return *jax.tree.map(lambda x, y: jnp.where(verdict, x, y), new, [params, state]), loss

    return step, ADAM.init(PARAMS)


def train(
    step,
    state,
    batches,
):
    step, params = jax.jit(step, donate_argnums=(0, 1)), PARAMS
    state = jax.tree.map(jnp.array, state)
    with graphdbg.guard():
        for x in batches:
            params, state, _ = step(params, state, x)
    return params


@pytest.fixture
def second_looks(monkeypatch):
    """Each time that a part of a step is computed again."""
    looks, start = [], lookouts._Look.start
    monkeypatch.setattr(
        lookouts._Look, "start", lambda x, *y: looks.extend(list(x.places)[:1]) or start(x, *y)
    )
    return looks


SKIPPING = {
    "apply_if_finite": lambda: applied(optax.apply_if_finite(optax.chain(CLIP, ADAM), 99)),
    "zero_nans": lambda: applied(optax.chain(optax.zero_nans(), optax.clip(1), ADAM)),
    "nan_to_num": lambda: applied(
        ADAM, lambda x: jax.tree.map(lambda y: jnp.nan_to_num(y, 0, 0, 0), x)
    ),
    "a test of the norm": lambda: chosen_by(jnp.isfinite),
    "a limit on the norm": lambda: chosen_by(lambda norm: norm < 99),
}


@pytest.mark.parametrize("name", SKIPPING)
def test_a_lost_update_is_said_once_and_a_long_streak_is_a_fault(name, capsys, second_looks):
    batches = [GOOD] * 3 + [SINGULAR, GOOD, SINGULAR, GOOD] + [SINGULAR] * 40
    with pytest.raises(graphdbg.NumericsError, match=r"run #39\b") as raised:
        train(*SKIPPING[name](), batches)
    said = capsys.readouterr().err
    assert said.count("skipped the update") == 1 and "run #4, " in said
    assert blamed(raised.value).endswith("# the root")
    assert name == "nan_to_num" or len(second_looks) == 34


CLIPPING = {
    "adam": optax.chain(CLIP, ADAM),
    "bfloat16 moments": optax.chain(CLIP, optax.adamw(1e-3, mu_dtype=jnp.bfloat16)),
    "accumulated": optax.MultiSteps(optax.chain(CLIP, ADAM), 2),
    "behind apply_if_finite": optax.apply_if_finite(optax.chain(CLIP, optax.sgd(0.1)), 9),
}


@pytest.mark.parametrize("name", CLIPPING)
def test_an_infinite_norm_is_found_and_a_finite_one_costs_no_second_gradient(
    name, second_looks, usual_compiler
):
    with pytest.raises(graphdbg.NumericsError, match=r"(?s)run #6\b.*overflow"):
        train(*applied(CLIPPING[name]), [GOOD] * 5 + [HUGE, GOOD])
    assert len(second_looks) == 1


def test_an_infinite_norm_of_one_row_is_found():
    def step(params, state, x):
        gradient = jax.grad(lambda w: (w * x).sum())(params["b"] * jnp.eye(2))
        rows = jnp.linalg.norm(gradient, axis=1, keepdims=True)
        return params | {"b": params["b"] - (gradient / jnp.maximum(rows, 1)).sum(0)}, state, None

    with pytest.raises(graphdbg.NumericsError, match=r"(?s)run #2\b.*overflow"):
        train(step, (), [GOOD, HUGE, GOOD])


def test_an_infinite_norm_is_found_where_the_update_is_a_function_of_its_own():
    @jax.jit
    def update(params, grads):
        return optax.apply_updates(params, CLIP.update(grads, ())[0])

    with pytest.raises(graphdbg.NumericsError, match="overflow"), graphdbg.guard():
        update(PARAMS, jax.jit(jax.grad(loss_of))(PARAMS, HUGE))


def test_the_updates_of_a_scan_count_one_by_one(capsys):
    step, state = SKIPPING["apply_if_finite"]()

    def steps(params, state, batches):
        last, _ = lax.scan(lambda x, y: (step(*x, y)[:2], None), (params, state), batches)
        return *last, None

    mixed, bad = np.stack([GOOD, SINGULAR] * 4), np.stack([SINGULAR] * 8)
    with pytest.raises(graphdbg.NumericsError, match=r"(?s)run #14\b.*sqrt is singular"):
        train(steps, state, [mixed] * 10 + [bad] * 5)
    assert capsys.readouterr().err.count("skipped the update") == 1


def train_in_float16(loss_of, steps=12, skips=True, **options):
    model, x = nn.Dense(4, dtype=jnp.float16), np.linspace(0.5, 2, 8)

    def step(params, scaler, x):
        gradient_of = scaler.value_and_grad(lambda p: loss_of(jnp.float32(model.apply(p, x))))
        scaler, are_finite, loss, gradient = gradient_of(params)
        new = jax.tree.map(lambda x, y: x - y / 100, params, gradient)
        if skips:
            new = jax.tree.map(lambda x, y: jnp.where(are_finite, x, y), new, params)
        return new, scaler, {"loss": loss, "norm": optax.tree.norm(gradient)}

    params = {"params": {"kernel": jnp.full((8, 4), 0.1), "bias": jnp.zeros(4)}}
    scaler = DynamicScale(scale=jnp.float32(2**19), fin_steps=jnp.int32(0), **options)
    jitted = jax.jit(step, donate_argnums=(0, 1))
    with graphdbg.guard():
        for _ in range(steps):
            params, scaler, _ = jitted(params, scaler, x)
    return scaler.scale


def squared(y):
    return jnp.square(y).mean()


def test_a_scalers_skipped_step_that_logs_its_norm_is_no_fault(capsys):
    assert train_in_float16(squared) < 2**19
    assert capsys.readouterr().err.count("graphdbg:") == 1


def test_a_gradient_that_no_scale_cures_is_a_fault():
    with pytest.raises(graphdbg.NumericsError, match=r"(?s)skipped 8 steps.*sqrt is singular"):
        train_in_float16(lambda y: jnp.sqrt(y * 0).sum())


def test_a_scaler_that_stays_at_its_minimum_is_a_fault():
    with pytest.raises(graphdbg.NumericsError, match=r"(?s)run #32\b.*overflows float16"):
        train_in_float16(squared, 40, minimum_scale=2.0**19)


def test_an_overflow_that_is_applied_is_a_fault():
    with pytest.raises(graphdbg.NumericsError, match=r"(?s)run #1\b.*overflows float16"):
        train_in_float16(squared, skips=False)


def test_a_scan_that_loses_all_its_later_updates_is_a_fault():
    step, state = SKIPPING["apply_if_finite"]()

    def steps(params, state, batches):
        return *lax.scan(lambda x, y: (step(*x, y)[:2], None), (params, state), batches)[0], None

    with pytest.raises(graphdbg.NumericsError, match=r"(?s)run #1\b.*sqrt is singular"):
        train(steps, state, [np.stack([GOOD] * 5 + [SINGULAR] * 35)])


def test_a_limit_on_the_norm_is_seen_in_a_step_that_a_plain_function_calls():
    step, state = SKIPPING["a limit on the norm"]()
    jitted = jax.jit(step)
    guarded = graphdbg.guard(lambda params, state, x: jitted(params, state, x))
    with pytest.raises(graphdbg.NumericsError, match=r"(?s)run #32\b.*sqrt is singular"):
        for _ in range(40):
            guarded(PARAMS, state, SINGULAR)
