"""A job of two processes on loopback, each with two devices."""

import json

from tests.support import python, script

JOB = """
import json, os, socket, sys
import graphdbg, jax, numpy as np
from jax import numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from graphdbg.backends.jax import processes
from graphdbg.backends.jax.replay import room, saved_call

reserved = socket.socket()
reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
reserved.bind(("127.0.0.1", 0))
address, rank = "%s:%d" % reserved.getsockname(), int(not os.fork())
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
with graphdbg.guard():  # which must leave the back end unstarted
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
mesh = Mesh(jax.devices(), "rows")

def spread(x, *axes):
    sharding = NamedSharding(mesh, PartitionSpec(*axes))
    return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

def train(params, x):
    loss, gradient = jax.value_and_grad(lambda w: jnp.sqrt(x @ w).mean())(params)
    return params - gradient / 100, loss

def report(step, params):
    try:
        with graphdbg.guard():
            for number in range(6):
                x = np.ones((8, 4), "f")
                x[6] *= -1 if number == 3 else 1
                params, _ = step(params, spread(x, "rows"))
    except graphdbg.NumericsError as error:
        return f"{error.report} raised in {number}"

ones = np.ones((4, 4), "f")
choose = jax.jit(lambda params, x: (params, jnp.log(x @ params).argmax(1)))
donating = jax.jit(train, donate_argnums=0)
found = [report(donating, spread(ones, "rows")), report(choose, spread(ones))]
saved_call.LARGE_BYTES = 40  # more than a batch, and less than a step holds
for room.spare_bytes in (lambda device: 1e9, lambda device: 1e9 if rank else 0):
    assert report(donating, spread(ones, "rows")) == found[0]
saved_call.LARGE_BYTES = 1 << 25
if rank:  # the other process has lost its guard
    processes.WAIT_SECONDS, processes.are_all_guarded = 0, lambda group: False
    found.append(report(jax.jit(lambda params, x: (params, jnp.log(x))), spread(ones)))
with open(f"{sys.argv[1]}/{rank}.json", "w") as file:
    json.dump(found, file)
jax.distributed.shutdown()
if not rank:
    os.wait()
"""


def test_each_process_replays_the_whole_step_and_all_stop_together(tmp_path):
    done = python(script(tmp_path, JOB), tmp_path, preload="jax")
    assert done.returncode == 0, done.stderr
    first, (*second, alone) = (json.loads((tmp_path / f"{k}.json").read_text()) for k in (0, 1))
    assert first == second
    for report, origin in zip(first, ("sqrt", "log"), strict=True):
        assert f"Origin  {origin}" in report and "in sample 6 of x" in report
        assert "process 1 held rows 4 to 7" in report and report.endswith("raised in 4")
    assert "Origin  log" in alone and "did not give their rows" in alone
    assert done.stderr.count("no room for another copy") == 2
    assert "Not every process of this job is guarded" in done.stderr
