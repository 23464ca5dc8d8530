import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from onnxruntime import OrtValue

import graphdbg
from tests.backends.onnx.models import FLOAT, feed, graph, node, session
from tests.support import ROOT, python


def logs():
    return session([node("Neg", "x", "a"), node("Log", "a", "y", "log")])


def test_bfloat16_ort_values(tmp_path):
    small = TensorProto.BFLOAT16
    nodes = [
        node("Cast", "x", "a", to=FLOAT),
        node("Log", "a", "b"),
        node("Cast", "b", "y", to=small),
    ]
    guarded = graphdbg.guard(session(nodes, [("x", small)], [("y", small)]), dump_root=tmp_path)
    bits = np.array([2, -1], ml_dtypes.bfloat16).view(np.uint16)
    with pytest.raises(graphdbg.NumericsError, match=r"Origin +b \(Log\)"):
        guarded.run_with_ort_values(
            None, {"x": OrtValue.ortvalue_from_numpy_with_onnx_type(bits, small)}
        )
    assert graphdbg.open_dump(tmp_path).latest.tensor("x").astype(float).tolist() == [2, -1]


def test_a_binding_that_writes_over_its_input(tmp_path):
    guarded, buffer = graphdbg.guard(logs(), dump_root=tmp_path), np.float32([-1, 1])
    binding = guarded.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, [2], buffer.ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float32, [2], buffer.ctypes.data)
    with pytest.raises(graphdbg.NumericsError, match=r"Origin +log"):
        guarded.run_with_iobinding(binding)
    assert buffer[0] == 0 and graphdbg.open_dump(tmp_path).latest.tensor("a").tolist() == [1, -1]


def test_a_binding_made_before_wrapping(tmp_path):
    binding = (bare := logs()).io_binding()
    binding.bind_cpu_input("x", np.float32([-1]))
    binding.bind_output("y")
    graphdbg.record(bare, tmp_path).run_with_iobinding(binding)
    assert (
        binding.copy_outputs_to_cpu() == [0]
        and graphdbg.open_dump(tmp_path).latest.tensor("a") == 1
    )


@pytest.mark.parametrize(
    "names, feeds",
    [
        (None, {}),
        (None, {"x": np.int32([1])}),
        (["a"], feed(1)),
        (None, None),
        (None, {"x": ["?"]}),
    ],
)
def test_a_bad_call_raises_what_the_bare_one_does(names, feeds, tmp_path):
    with pytest.raises(Exception) as bare:
        logs().run(names, feeds)
    with pytest.raises(bare.type) as wrapped:
        graphdbg.wrap(logs(), dump_root=tmp_path, commands=["run"]).run(names, feeds)
    assert str(wrapped.value) == str(bare.value)


def test_an_error_in_a_branch_names_the_inner_node(tmp_path):
    bad, good = (graph([node("Add", f"a {b}", "r", "add")], [], ["r"]) for b in ("pair", "a"))
    nodes = [node("Neg", "x", "a"), node("If", "yes", "y", "if", then_branch=bad, else_branch=good)]
    with pytest.raises(Exception, match="Add node"):
        target = session(nodes, pair=[1, 2], yes=np.bool_(True))
        graphdbg.record(target, tmp_path).run(None, feed(1, 2, 3))
    run = graphdbg.open_dump(tmp_path).latest
    assert run.error.node == "if/then/add" and run.tensor("a").tolist() == [-1, -2, -3]


@pytest.mark.parametrize("injection", ["a np.abs(`a`)", "x -`x`"])
def test_inject(injection, capsys):
    (result,) = graphdbg.wrap(logs(), commands=["run", f"inject {injection}"]).run(None, feed(2))
    assert np.isnan(result) and "Cured" in capsys.readouterr().out


def test_profile(tmp_path):
    graphdbg.wrap(logs(), dump_root=tmp_path, commands=["run -p"]).run(None, feed(-1))
    timings = graphdbg.open_dump(tmp_path).latest.timings
    assert [(each.node, each.op_type) for each in timings] == [("a", "Neg"), ("log", "Log")]


def test_an_unedited_script(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        (ROOT / "examples/onnx_hunt.py").read_text().replace("graphdbg.wrap(session)", "session")
    )
    done = python("-m", "graphdbg", "run", script, typed="run -f has_inf_or_nan\nwhy\n")
    assert "score:0 is nan in run #3" in done.stdout and "Traceback" not in done.stderr


def test_the_example():
    done = python(ROOT / "examples/onnx_hunt.py", typed="run -f has_inf_or_nan\nwhy\npt count\n")
    assert "Origin  mean (Div)" in done.stdout and "Traceback" not in done.stderr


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
