"""Steps that are sharded over two devices."""

from functools import partial

import jax
import numpy as np
import optax
import pytest
from jax import lax
from jax import numpy as jnp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import graphdbg
from tests.backends.jax.support import blamed, fault_of, two_devices

ROWS, WHOLE = PartitionSpec("data"), PartitionSpec()


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    made = jax.make_mesh((2,), ("data",), (request.param,), devices=two_devices())
    with jax.set_mesh(made):
        yield made


def test_a_sharded_step_keeps_its_bits_and_shardings_and_its_fault_is_found(mesh, capsys):
    optimizer, rows = optax.adam(0.1), NamedSharding(mesh, ROWS)

    @partial(jax.jit, in_shardings=(WHOLE, WHOLE, ROWS), donate_argnums=(0, 1))
    def step(weights, state, x):
        def loss_of(weights):
            return jnp.log(x @ weights).mean()  # the log

        changes, state = optimizer.update(jax.grad(loss_of)(weights), state)
        return weights + changes, state, x * 2

    def train(target, *lasts):
        weights = jnp.ones(2)
        state = optimizer.init(weights)
        for last in lasts:
            x = jax.device_put(np.float32([[1, 2], [3, 4], [5, 6], [last, 0]]), rows)
            weights, state, doubled = target(weights, state, x)
        return np.array(weights).tolist(), doubled.sharding

    screened = graphdbg.wrap(step, commands=["run -f has_inf_or_nan"])
    assert train(graphdbg.guard(step), 1, 2) == train(screened, 1, 2) == train(step, 1, 2)
    with pytest.raises(graphdbg.NumericsError, match="in sample 3 of x") as raised:
        train(graphdbg.guard(step), 1, 2, 0, 1)
    assert blamed(raised.value).endswith("# the log")
    assert "The program goes on" not in capsys.readouterr().err


def test_the_shard_is_named_also_in_a_loop_with_a_collective(mesh):
    @partial(jax.shard_map, in_specs=ROWS, out_specs=WHOLE)
    def step(x):
        def add(total, row):
            return total + lax.psum(jnp.log(row), "data"), None

        return lax.scan(add, 0.0, x)[0]

    error, _ = fault_of(step, jax.device_put(jnp.array([1.0, 2, 3, -4]), ROWS))
    origin = error.details["origin"]
    assert (origin["node"], origin["iteration"]) == ("shard_map/scan/shard_1/log", 1)


INSIDE = {
    "psum": lambda x: lax.psum(x, "data") + x,
    "pmean": lambda x: lax.pmean(x, "data") + x,
    "pmax": lambda x: lax.pmax(x, "data") - lax.pmin(x, "data") + x,
    "all_gather": lambda x: lax.all_gather(x, "data").sum(0),
    "tiled all_gather": lambda x: lax.all_gather(x, "data", axis=1, tiled=True),
    "psum_scatter": lambda x: lax.psum_scatter(x, "data", scatter_dimension=1, tiled=True),
    "all_to_all": lambda x: lax.all_to_all(x, "data", 1, 0, tiled=True),
    "ppermute": lambda x: lax.ppermute(x, "data", [(0, 1)]),
    "axis_index": lambda x: x * lax.axis_index("data"),
    "cond": lambda x: lax.cond(x[0, 0] > 2, jnp.sin, jnp.cos, x),
    "while": lambda x: lax.while_loop(lambda y: y[0, 0] < 6, lambda y: y + 1, x),
    "gradient": jax.grad(lambda x: lax.psum((x * x).sum(), "data")),
}


@pytest.mark.parametrize("name", INSIDE)
def test_a_replay_of_shard_map_gives_the_real_values(mesh, name, tmp_path):
    step = jax.jit(jax.shard_map(INSIDE[name], in_specs=ROWS, out_specs=ROWS))
    result = graphdbg.record(step, tmp_path)(jax.device_put(jnp.arange(8.0).reshape(4, 2), ROWS))
    run = graphdbg.open_dump(tmp_path).latest
    (replayed,) = run.inputs_of(run.record("result"))
    assert not run.notes and np.allclose(run.value(replayed), np.array(result))
