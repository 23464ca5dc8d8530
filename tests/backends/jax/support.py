import jax
import pytest

import graphdbg

IS_A_CPU = jax.default_backend() == "cpu"
only_on_a_cpu = pytest.mark.skipif(not IS_A_CPU, reason="it is about the host's own memory")


def two_devices():
    return jax.devices()[:2] if jax.device_count() > 1 else jax.devices("cpu")[:2]


def fault_of(function, *arguments, prepare=jax.jit):
    """The error of one guarded call, and its run."""
    with pytest.raises(graphdbg.NumericsError) as raised:
        graphdbg.guard(prepare(function))(*arguments)
    return raised.value, graphdbg.open_dump(raised.value.dump_path).latest


def blamed(error):
    """The text of the origin's line."""
    run = graphdbg.open_dump(error.dump_path).latest
    return run.graph.source_line(run.node(error.details["origin"]["node"]).location)


def recorded(function, root, *arguments):
    result = graphdbg.record(jax.jit(function), root)(*arguments)
    return result, graphdbg.open_dump(root).latest


def values(run, name):
    return [run.value(each).tolist() for each in run.executions(name)]
