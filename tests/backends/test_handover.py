"""What `graphdbg attach` gets from each way of running, and that the job does not notice."""

from contextlib import ExitStack

import pytest

import graphdbg
from tests.attaching import asking, on_linux
from tests.backends.ways import ALL, on
from tests.support import ask

pytestmark = on_linux
OBSERVERS = {
    "guard": graphdbg.guard,
    "record": lambda *target: graphdbg.record(*target, dump_root="dump", runs=[1]),
}


def program(ops, x, weights):
    has_a_generator = not ops.__module__.endswith("jax")
    return ops.sum(ops.tanh(x * weights + (ops.noise() if has_a_generator else 0.0)))


@on(ALL)
@pytest.mark.parametrize(("observer", "has_target"), [("guard", False), ("record", True)])
def test_a_step_is_handed_over_and_the_results_are_the_bare_ones(way, observer, has_target, capsys):
    def new_job():
        return (way.training if way.trains else way.inference)(program)

    def results(job, steps):
        return [way.to_array(job([1, step])).tobytes() for step in steps]

    bare = results(new_job(), range(7))
    with ExitStack() as stack:
        if has_target or way.needs_a_target:
            job = new_job().under(OBSERVERS[observer])
        else:
            stack.enter_context(OBSERVERS[observer]())
            job = new_job()
        watched = results(job, range(3))
        request = stack.enter_context(asking())
        watched += results(job, range(3, 7))
        assert request.problem == ""
    assert watched == bare and capsys.readouterr().err == ""
    dump = graphdbg.open_dump(request.dump_root)
    (run,) = dump.runs
    assert [1, 3] in [run.value(each).tolist() for each in run.with_values()]
    assert "tanh" in ask(run, "lt").lower() and bool(run.gradients) == way.trains
