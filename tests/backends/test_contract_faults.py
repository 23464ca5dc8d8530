"""What is a fault, on every way of running: hidden NaNs, lost updates, the program's own errors."""

import contextlib

import numpy as np
import pytest

import graphdbg
from graphdbg.session.streaks import HOPELESS
from tests.backends.ways import ALL, IN_PYTHON, WITH_OPTIMIZER_LIBRARIES, on, origin_of

GOOD, NEGATIVE, ZERO = [1, 2], [1, -2], [1, 0]
HIDING = {
    "an argmax": lambda ops, x, w: ops.argmax(ops.log(x * w)),
    "a cast": lambda ops, x, w: ops.to_integer(ops.log(x * w)),
    "a comparison under floats": lambda ops, x, w: ops.is_positive(ops.log(x * w)),
    "an argmax under floats": lambda ops, x, w: ops.take(w, ops.argmax(ops.log(x * w))),
}


def roots(ops, x, weights):
    """For ZERO the loss is finite, and its gradient is not."""
    return ops.sum(ops.sqrt(x * weights))


@contextlib.contextmanager
def raises_from(op):
    with pytest.raises(graphdbg.NumericsError) as raised:
        yield raised
    assert origin_of(raised.value) == op


@on(ALL)
@pytest.mark.parametrize("place", HIDING)
def test_a_nan_that_becomes_an_ordinary_number_is_a_fault(way, place):
    job = way.inference(HIDING[place]).guarded()
    job(GOOD)
    with raises_from("log"):
        job(NEGATIVE)


@on(ALL)
def test_an_infinity_is_a_fault_in_a_cast_but_not_in_an_argmax(way, capsys):
    way.inference(HIDING["an argmax"]).guarded()(ZERO)
    assert not capsys.readouterr().err
    with raises_from("log"):
        way.inference(HIDING["a cast"]).guarded()(ZERO)


@on(WITH_OPTIMIZER_LIBRARIES)
def test_an_infinite_norm_that_clips_the_gradients_to_zero_is_a_fault(way):
    job = way.training(lambda ops, x, weights: ops.sum(x * weights), "clip").guarded()
    job(GOOD)
    with pytest.raises(graphdbg.NumericsError, match="overflow"):
        job([3e38, 3e38])
        job(GOOD)  # a check may be read one call late


@on(WITH_OPTIMIZER_LIBRARIES)
@pytest.mark.parametrize("policy", ["skip", "zero", "scale"])
def test_a_lost_update_is_said_once_and_is_a_fault_only_without_recovery(way, policy, capsys):
    batches = [GOOD, ZERO, GOOD, ZERO, ZERO, GOOD, GOOD]
    bare, job = way.training(roots, policy), way.training(roots, policy).guarded()
    for x in batches:
        bare(x), job(x)
    assert job.read_weights().tobytes() == bare.read_weights().tobytes()
    said = capsys.readouterr().err
    assert said.count("graphdbg:") == 1 and "skipped the update of run #2" in said
    with pytest.raises(graphdbg.NumericsError, match=r"(?i)gradient of sqrt is singular"):
        for _ in range(HOPELESS + 1):
            job(ZERO)


@on(ALL)
def test_an_ops_error_reaches_the_program_and_the_guard_stays_on(way):
    bare = way.inference(lambda ops, x, weights: ops.sum(ops.log(x * weights)))
    with pytest.raises(Exception) as expected:
        bare([1, 2, 3])
    job = bare.guarded()
    with pytest.raises(expected.type) as raised:
        job([1, 2, 3])
    assert str(raised.value).splitlines()[0] == str(expected.value).splitlines()[0]
    with raises_from("log"):
        job(NEGATIVE)


@on(IN_PYTHON)
def test_the_programs_own_test_for_a_nan_keeps_its_error_and_gains_the_origin(way):
    def program(ops, x, weights):
        total = ops.sum(ops.log(x * weights))
        if not np.isfinite(way.to_array(total)):
            raise ValueError("the total is NaN")
        return total

    with pytest.raises(ValueError, match="the total is NaN") as raised:
        way.inference(program).guarded()(NEGATIVE)
    assert "log of a negative number" in "".join(raised.value.__notes__)
