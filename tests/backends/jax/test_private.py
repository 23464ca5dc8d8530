"""What graphdbg assumes of the private API of JAX and Flax. The rest shows in the other tests."""

import jax
import pytest
from flax import nnx
from jax import numpy as jnp
from jax.experimental import sparse

from graphdbg.backends.jax import private

ONES = jnp.ones(2)


def test_a_trace_gives_paths_and_donation_and_serves_the_call_too():
    traces = []
    jitted = jax.jit(lambda a, b: traces.append(1) or {"y": a["w"] + b}, donate_argnums=1)
    traced = private.Definition(jitted).trace(({"w": ONES}, ONES), {})
    assert tuple(traced.argument_paths) == ("a['w']", "b")
    assert private.donated_places(traced.parameters) == [1]
    assert tuple(traced.result_paths) == ("result['y']",)
    assert jitted({"w": ONES}, ONES + 0)["y"][0] == 2 and traces == [1]


@pytest.mark.parametrize("statics", [1, ()])
def test_a_signature_tells_apart_what_jax_does(statics):
    definition = private.Definition(jax.jit(lambda x, mode: x, static_argnums=statics))
    last = definition.signature((ONES, 0), {})[0]

    def signature(*args):
        return definition.signature(args, {}, last)[0]

    with jax.default_matmul_precision("highest"):
        precise = signature(ONES, 0)
    unlike = (None, ONES[:1], [ONES], sparse.BCOO.fromdense(ONES))
    others = [precise, signature(ONES, 0.5), *(signature(each, 0) for each in unlike)]
    assert signature(ONES * 2, 0) == signature(ONES, 0) not in others


def test_a_diverted_function_asks_about_every_call_until_it_is_restored():
    jitted, calls = jax.jit(lambda x: x + 1), []
    jitted(ONES)
    private.divert(jitted, lambda twin, args, kwargs: calls.append(1) or twin(*args, **kwargs))
    assert [jitted(ONES)[0] for _ in range(3)] == [2] * 3
    private.restore(jitted)
    assert jitted(ONES)[0] == 2 and len(calls) == 3


def test_the_programs_functions_are_told_from_jaxs_own():
    assert private.is_the_programs(jax.grad(lambda x: x))
    assert private.is_the_programs(jax.tree_util.Partial(abs))
    assert not private.is_the_programs(private.Definition(jnp.sqrt).function)


def test_an_equation_tells_its_scopes_and_its_line():
    def function(x):
        with jax.named_scope("outer"):
            return jax.lax.sin(x)

    last = jax.make_jaxpr(jax.grad(function))(1.0).eqns[-1]
    assert private.name_stack(last) == (["outer"], ["transpose", "jvp"])
    assert function.__code__ in dict(private.places_in(last.source_info.traceback))


@pytest.mark.parametrize(("transform", "is_eager"), [(jax.vmap, True), (jax.jit, False)])
def test_an_eager_transformation_is_told_from_tracing(transform, is_eager):
    seen = []
    transform(jax.vmap(lambda x: seen.append(private.is_transforming_eagerly()) or x))(jnp.eye(2))
    assert seen == [is_eager]


def test_the_variables_of_a_split_module_have_paths():
    module = nnx.Sequential(nnx.Linear(1, 1, rngs=nnx.Rngs(0)))
    jitted = nnx.jit(lambda module: None)
    tree = jitted.trace(module).traced.in_tree.children()[0].children()[0]
    assert private.paths_in_graph(tree) == ["layers/0/bias", "layers/0/kernel"]
    assert private.is_jitted_by_flax(jitted)
