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


@pytest.mark.parametrize(("ending", "status"), [("", 1), ("graphdbg.guard().close()", 0)])
def test_a_fault_that_shows_only_as_the_guard_detaches_is_told(tmp_path, ending, status):
    source = f"""
        import graphdbg, torch
        graphdbg.guard()
        model, average = torch.nn.Linear(1, 1), torch.ones(1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(torch.ones(1)).backward()
        optimizer.step()
        with torch.no_grad():
            average.add_(model.bias / 0)
        {ending}
    """
    done = run_python(tmp_path, source, preload="torch")
    assert "division by zero" in done.stderr and "Traceback" not in done.stderr
    assert done.returncode == status
