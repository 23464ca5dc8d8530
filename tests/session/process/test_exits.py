import pytest

from tests.support import run_python

LAST_CALL = """
    import atexit
    atexit.register(print, "an earlier handler")
    log = open("log.txt", "w")
    log.write("never closed")
    import graphdbg, jax, jax.numpy as jnp

    def train(step):
        for value in (3.0, 2.0, 1.0, {last}):
            step(jnp.full(4, value))

    step = jax.jit(lambda x: jnp.log(x).sum())
    {watching}
    print("finished")
"""


@pytest.mark.parametrize(
    "watching",
    [
        "graphdbg.guard(); train(step)",
        "step = graphdbg.guard(step); train(step)",
        "train(graphdbg.guard(step))",
    ],
)
def test_a_fault_in_the_last_call_on_jax_fails_the_process(tmp_path, watching):
    source = LAST_CALL.format(last=-1.0, watching=watching)
    done = run_python(tmp_path, source, cwd=tmp_path, preload="jax")
    assert done.returncode == 1 and done.stderr.count("log of a negative number") == 1
    assert "an earlier handler" in done.stdout
    assert (tmp_path / "log.txt").read_text() == "never closed"


def test_a_healthy_last_call_on_jax_does_not(tmp_path):
    source = LAST_CALL.format(last=1.0, watching="train(graphdbg.guard(step))")
    done = run_python(tmp_path, source, cwd=tmp_path, preload="jax")
    assert (done.returncode, done.stderr) == (0, "")


def test_a_break_out_of_steps_on_torch_fails_the_process(tmp_path):
    source = """
        import graphdbg, torch
        norm = torch.nn.BatchNorm1d(2)
        for batch in graphdbg.steps([torch.full((3, 2), torch.inf)], guard=True):
            norm(batch)
            break
    """
    done = run_python(tmp_path, source, preload="torch")
    assert done.returncode == 1 and "Origin" in done.stderr
