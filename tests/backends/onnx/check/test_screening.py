import numpy as np
import pytest

import graphdbg
from tests.backends.onnx.models import FLOAT, feed, node, session


@pytest.mark.parametrize(
    "ending, other",
    [("Greater", 0), ("Div", 1), ("Mul", [])],
    ids=["compared", "divisor", "broadcast to nothing"],
)
def test_run_until_finds_an_infinity_that_vanishes(ending, other, tmp_path):
    nodes = [node("Exp", "x", "big"), node("Neg", "big", "low"), node(ending, "other low", "z")]
    target = session([*nodes, node("Cast", "z", "y", to=FLOAT)], other=other)
    wrapped = graphdbg.wrap(target, dump_root=tmp_path, commands=["run -f has_inf_or_nan"])
    for x in (1, 2, 100):
        wrapped.run(None, feed(x))
    (run,) = graphdbg.open_dump(tmp_path).runs
    assert run.number == 3 and run.tensor("big") == np.inf


@pytest.mark.parametrize(
    "nodes, other",
    [
        ([node("MatMul", "big other", "y")], [[0]]),
        ([node("MatMul", "other big", "y")], [[0]]),
        ([node("ReduceMean", "big", "y")], 0),
        ([node("Mul", "big other", "none"), node("ReduceSum", "none", "y")], []),
        ([node("Mul", "big other", "none"), node("MatMul", "none none", "y")], []),
    ],
    ids=["times zero", "zero times", "mean", "sum of nothing", "product of nothing"],
)
def test_run_until_finds_an_infinity_before_a_reduction(nodes, other, tmp_path):
    ending = [node("IsNaN", "y", "bad"), node("Cast", "bad", "z", to=FLOAT)]
    target = session([node("Exp", "x", "big"), *nodes, *ending], ["x"], ["z"], other=other)
    wrapped = graphdbg.wrap(target, dump_root=tmp_path, commands=["run -f has_inf_or_nan"])
    for x in (1, 2, 100):
        wrapped.run(None, feed(x))
    (run,) = graphdbg.open_dump(tmp_path).runs
    assert run.number == 3 and run.tensor("big") == np.inf
