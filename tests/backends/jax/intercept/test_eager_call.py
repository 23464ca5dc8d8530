"""Plain functions."""

import sys
import warnings
from dataclasses import dataclass

import jax
import numpy as np
import pytest
from jax import numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import graphdbg
from graphdbg.backends.jax.intercept import eager_call
from tests.backends.jax.support import blamed, fault_of, two_devices

BAD = np.float32([1, -1])


def plain(function):
    return function


def log(x):
    return jnp.log(x)  # the log


@dataclass
class Metrics:
    values: list


def into_a_reference(total, x):
    total[...] = total[...] + log(x)


@pytest.mark.parametrize(
    "write",
    [into_a_reference, jax.jit(into_a_reference), lambda y, x: jax.ref.addupdate(y, ..., log(x))],
    ids=["assigned", "jitted", "added"],
)
def test_a_nan_in_a_reference_is_a_fault(write):
    total = jax.new_ref(jnp.ones(2))
    error, _ = fault_of(lambda x: write(total, x), BAD, prepare=plain)
    assert blamed(error).endswith("# the log") and total[0] == 1


def test_a_nan_is_followed_through_a_reference_of_the_functions_own():
    def step(x):
        total = jax.new_ref(jnp.ones(2))
        jax.jit(lambda x: into_a_reference(total, x))(x)
        return jax.freeze(total) * 2

    assert blamed(fault_of(step, BAD, prepare=plain)[0]).endswith("# the log")


@pytest.mark.parametrize("convert", [plain, np.array, lambda x: float(x.sum())])
def test_a_nan_in_a_list_inside_an_object_is_a_fault(convert):
    error, _ = fault_of(lambda x: Metrics([convert(log(x))]), BAD, prepare=plain)
    assert blamed(error).endswith("# the log")


def test_a_decision_inside_a_jitted_part_is_looked_into():
    error, _ = fault_of(lambda x: jax.jit(lambda y: log(y).argmax())(x) + 1, BAD, prepare=plain)
    assert blamed(error).endswith("# the log")


def root(x):
    return jnp.sqrt(x).sum()  # the root


DERIVATIVES = {
    "vjp": lambda x: jax.vjp(root, x)[1](1.0),
    "vjp under vmap": lambda x: jax.vmap(jax.vjp(root, x)[1])(jnp.ones(3)),
    "vjp with more": lambda x: jax.vjp(lambda y: (root(y), y), x, has_aux=True)[1](1.0),
    "linearize": lambda x: jax.linearize(root, x)[1](x + 1),
    "jvp": lambda x: jax.jvp(root, (x,), (x + 1,)),
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_each_eager_derivative_is_a_run(name, capsys):
    derivative = DERIVATIVES[name]
    bare = derivative(jnp.ones(2))
    with graphdbg.guard():
        assert np.array_equal(derivative(jnp.ones(2)), bare)
    assert not capsys.readouterr().err
    for bad in (0.0, -1.0):
        with pytest.raises(graphdbg.NumericsError) as raised, graphdbg.guard():
            derivative(jnp.array([1, bad]))
        assert blamed(raised.value).endswith("# the root")


@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacrev])
def test_a_derivative_that_was_made_earlier_is_checked(differentiate):
    derivative = differentiate(root)
    with pytest.raises(graphdbg.NumericsError) as raised, graphdbg.guard():
        derivative(jnp.zeros(2))
    assert blamed(raised.value).endswith("# the root")


def test_a_pullback_is_still_a_pytree_and_its_residuals_are_no_results(capsys):
    with graphdbg.guard():
        jax.vjp(root, jnp.zeros(2))
        assert jax.jit(lambda pullback: pullback(1.0))(jax.vjp(root, jnp.ones(1))[1]) == (0.5,)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("use", "said"), [(str, "the program read"), (id, "In the end")])
def test_a_nan_from_outside_any_run_is_told(use, said, capsys):
    with graphdbg.guard():
        positive = jax.jit(jnp.abs)(jax.jit(lambda x: x)(BAD))
        use(jnp.where(BAD > 0, jnp.log(BAD), positive))
        assert not capsys.readouterr().err
        use(stray := jnp.log(BAD))
    assert capsys.readouterr().err.count(said) == 1 and np.isnan(stray[1])


@pytest.mark.parametrize("read", [np.asarray, np.exp])
@pytest.mark.parametrize(("size", "is_mapped"), [(3, False), (3, True), (1 << 20, False)])
def test_a_stray_that_only_numpy_reads_is_told_though_it_is_freed(read, size, is_mapped, capsys):
    with graphdbg.guard():
        x = -jnp.ones(size)
        assert not np.isnan(read(jnp.where(x > 0, jnp.sqrt(x), 0))).any()
        line = sys._getframe().f_lineno + 1
        assert np.isnan(read(jax.vmap(root)(x) if is_mapped else jnp.sqrt(x))).all()
    assert capsys.readouterr().err.count(f"At test_eager_call.py:{line} the program") == 1


def test_a_stray_is_told_on_several_devices_and_not_after_the_guards_have_ended(capsys):
    rows = NamedSharding(Mesh(two_devices(), "rows"), PartitionSpec("rows"))
    with graphdbg.guard():
        graphdbg.guard().__exit__(None, None, None)
    with graphdbg.guard():
        np.asarray(jnp.log(jax.device_put(BAD, rows)))
    assert "the program" in capsys.readouterr().err.partition("At test_eager_call")[2]
    np.asarray(jnp.log(np.tile(BAD, 1 << 19)))
    assert not capsys.readouterr().err


def test_debug_nans_still_works_under_a_guard():
    with graphdbg.guard(), jax.debug_nans(True), pytest.raises(FloatingPointError):
        jnp.log(jnp.ones(2)), jnp.log(-jnp.ones(2))


@pytest.mark.parametrize("is_a_constant", [False, True])
def test_data_with_missing_values_is_no_stray(is_a_constant, capsys):
    with graphdbg.guard():
        data = jnp.array([1, np.nan])
        masked = jax.jit(lambda x=None: jnp.where(jnp.arange(2) < 1, data if x is None else x, 0))
        masked() if is_a_constant else masked(data)
        assert "nan" in str(data)
    assert not capsys.readouterr().err


@pytest.fixture
def short_log(monkeypatch):
    monkeypatch.setattr(eager_call, "MOST_EQUATIONS", 20)
    monkeypatch.setattr(eager_call, "MOST_NEW_BYTES", 1 << 12)


def test_a_whole_training_loop_is_stopped_soon_after_its_fault(short_log):
    steps = []

    def train(weights):
        for number in range(999):
            x = np.float32(-1 if number == 20 else 1)
            weights = weights - jax.grad(lambda w, x=x: (w * log(x)).sum())(weights)
            steps.append(number)

    error, run = fault_of(train, jnp.ones(2), prepare=plain)
    assert blamed(error).endswith("# the log") and len(steps) < 40 and len(run.records) < 150


def test_a_long_loop_holds_only_its_last_batches(short_log):
    def evaluate():
        total = jnp.zeros(())
        for number in range(50):
            total += log(np.full(256, 48.0 - number, np.float32)).sum()
        return total

    error, run = fault_of(evaluate, prepare=plain)
    assert blamed(error).endswith("# the log") and "many more ops" in run.notes[0]
    assert len(run.feeds) < 12


def test_a_warning_keeps_the_line_of_the_functions_caller():
    def step(x):
        warnings.warn("old", DeprecationWarning, stacklevel=2)
        return jnp.exp(x)

    with pytest.warns(DeprecationWarning) as heard:
        graphdbg.guard(step)(BAD)
    assert [each.filename for each in heard] == [__file__]
