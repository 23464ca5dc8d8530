"""The stand-in passes for the jitted function, and the no-target form finds each call."""

import copy
import threading
from functools import partial

import jax
import numpy as np
import pytest
from jax import numpy as jnp

import graphdbg
from graphdbg.backends.registry import adapter_for
from tests.support import script, shell

ONES = jnp.ones(2)


@jax.jit
def made_earlier(x):
    return jnp.log(x)


def test_static_and_keyword_arguments_and_the_number_of_traces():
    traces = []

    @partial(jax.jit, static_argnums=1, static_argnames="how")
    def step(x, count, *, how, shift=0.0):
        traces.append(count)
        return getattr(jnp, how)(x[:count] + shift)

    stand_in = graphdbg.guard(step)
    results = [stand_in(ONES, count, how="log").tolist() for count in (1, 2, 1)]
    assert results == [[0], [0, 0], [0]] and traces == [1, 2]
    with pytest.raises(graphdbg.NumericsError, match="square root of a negative"):
        stand_in(ONES, 1, how="sqrt", shift=-2.0)


def test_donated_arguments_are_still_donated():
    x = jnp.ones(2)
    graphdbg.guard(jax.jit(lambda x: x * 2, donate_argnums=0))(x)
    assert x.is_deleted()


def test_it_can_be_lowered_and_what_is_compiled_from_it_is_watched():
    stand_in = graphdbg.guard(made_earlier)
    assert stand_in.lower(ONES).as_text() == made_earlier.lower(ONES).as_text()
    assert stand_in.eval_shape(ONES).shape == (2,) and stand_in.__name__ == "made_earlier"
    with pytest.raises(graphdbg.NumericsError, match="log of a negative"):
        stand_in.lower(ONES).compile()(-ONES)


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.jacrev, jax.checkpoint])
def test_it_goes_under_a_transformation_and_says_that_this_is_not_checked(transform, capsys):
    stand_in = graphdbg.guard(made_earlier)
    assert np.array_equal(transform(stand_in)(ONES * 2), transform(made_earlier)(ONES * 2))
    assert "such calls are not checked" in capsys.readouterr().err
    stand_in(ONES)


def test_it_serves_as_a_method_and_is_copied_bare():
    class Trainer:
        shift = 2.0

        @graphdbg.guard
        @partial(jax.jit, static_argnums=0)
        def step(self, x):
            return jnp.log(x - self.shift)

    with pytest.raises(graphdbg.NumericsError):
        Trainer().step(ONES)
    stand_in = graphdbg.guard(made_earlier)
    assert stand_in(ONES)[0] == 0 and np.isnan(copy.copy(stand_in)(-ONES)).all()


def test_an_error_while_tracing_is_the_programs_own_and_the_code_runs_once():
    traces = []
    with pytest.raises(jax.errors.TracerBoolConversionError):
        graphdbg.guard(jax.jit(lambda x: traces.append(1) or bool(x[0])))(ONES)
    assert traces == [1]


def test_a_plain_function_may_branch_on_values_and_its_state_is_checked():
    kept = {"weights": ONES}

    def step(x):
        if x[0] < 0:
            kept["weights"] = jnp.log(kept["weights"] * x)
        return x.sum()

    stand_in = graphdbg.guard(step)
    assert stand_in(ONES) == 2
    with pytest.raises(graphdbg.NumericsError, match="log of a negative") as raised:
        stand_in(-ONES)
    assert graphdbg.open_dump(raised.value.dump_path).latest.tensor("kept/weights")[0] == 1


def test_functions_go_to_jax_although_other_frameworks_are_imported():
    import tensorflow  # noqa: F401
    import torch  # noqa: F401

    for target in (made_earlier, partial(made_earlier), lambda x: jnp.log(x), jax.nn.relu):
        assert adapter_for(target).title == "JAX"


def test_a_function_that_was_compiled_ahead_of_time_is_refused():
    with pytest.raises(TypeError, match="cannot debug a Compiled of jax"):
        graphdbg.guard(made_earlier.lower(ONES).compile())


FOUND = {
    "made earlier": lambda earlier, x: earlier(x),
    "made in the block": lambda _, x: jax.jit(lambda y: jnp.log(y))(x),
    "compiled ahead of time": lambda earlier, x: earlier.lower(x).compile()(x),
    "pmap": lambda _, x: jax.pmap(lambda y: jnp.log(y))(x),
    "scan without jit": lambda _, x: jax.lax.scan(lambda y, _: (jnp.log(y), None), x, length=1),
    "vmap of a jitted function": lambda earlier, x: jax.vmap(earlier)(x),
    "vmap of a gradient": lambda _, x: jax.vmap(jax.grad(lambda y: jnp.log(y) ** 2))(x),
    "vmap around a gradient": lambda _, x: jax.vmap(lambda y: jax.jvp(jnp.log, [y], [y]))(x),
    "vmaps around a jit": lambda earlier, x: jax.vmap(jax.vmap(lambda y: earlier(y) + 1))(x[None]),
    "vectorize": lambda earlier, x: jnp.vectorize(earlier)(x),
    "hessian without jit": lambda _, x: jax.hessian(lambda y: jnp.log(y) ** 2)(x),
    "gradient without jit": lambda _, x: jax.value_and_grad(lambda y: jnp.log(y).sum())(x),
}


@pytest.mark.parametrize("way", FOUND)
def test_with_no_target_each_kind_of_call_is_found(way):
    earlier = jax.jit(lambda x: jnp.log(x))
    earlier(ONES)
    with pytest.raises(graphdbg.NumericsError, match="log of a negative"), graphdbg.guard():
        FOUND[way](earlier, -ONES)
    assert np.isnan(earlier(-ONES)).all()


def test_a_vmap_is_a_run_for_as_long_as_it_holds_a_step(capsys):
    with pytest.raises(graphdbg.NumericsError, match=r"run #4\b"), graphdbg.guard():
        for x in (ONES, ONES, ONES * 0):
            logs = jax.vmap(jax.vmap(lambda y: jnp.log(y)))(-ONES[None])
            assert not jnp.nan_to_num(logs).any() and not capsys.readouterr().err
            jax.vmap(lambda y: jax.grad(jnp.sqrt)(y) + 1)(x)


def test_only_the_outermost_jitted_calls_of_the_program_are_runs(tmp_path):
    outer = jax.jit(lambda x: made_earlier(x) + made_earlier(x))
    with graphdbg.record(dump_root=tmp_path):
        outer(jax.nn.softmax(jnp.arange(2.0)))
        other = threading.Thread(target=outer, args=[ONES])
        other.start()
        other.join()
    runs = graphdbg.open_dump(tmp_path).runs
    assert len(runs) == 2 and "made_earlier/log_1" in runs[0].graph.nodes


def test_an_unedited_script_fails_with_the_report(tmp_path):
    source = """
    import jax
    from jax import numpy as jnp

    step = jax.jit(lambda weights: jnp.log(weights), donate_argnums=0)
    weights = jnp.full(2, 20.0)
    for _ in range(5):
        weights = step(weights)
    """
    done = shell("run", "--guard", script(tmp_path, source))
    assert done.returncode == 1 and "is nan in run #" not in done.stdout
    assert "log of a negative number" in done.stderr and "For simplicity" not in done.stderr
