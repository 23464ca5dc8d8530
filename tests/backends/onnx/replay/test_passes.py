import numpy as np
import onnx
import onnxruntime
import pytest

import graphdbg
from graphdbg.backends.onnx.replay import passes

HEADER = '<ir_version: 10, opset_import: ["": 20]>'
SCALED = """g(float[1, 2] x) => (float[1, 2] y)
<float small = {1e-30}, float[2, 2] w = {1e30, 0, 0, 1e30}>
{ scaled = Mul(x, small)  y = MatMul(scaled, w) }"""
FOLDED = """g(float[1, 1, 2] x) => (float[1, 1, 2] y) <float[1, 1, 1] w = {1e30}, float s = {1e30}>
{ made = Conv(x, w)  y = Mul(made, s) }"""


def session_of(graph, **options):
    model = onnx.parser.parse_model(HEADER + graph)
    return onnxruntime.InferenceSession(model.SerializeToString(), **options)


@pytest.mark.parametrize(
    ("graph", "x", "culprit", "level"),
    [
        (SCALED, [[1e30, 1]], "MatMulScaleFusion", "ORT_ENABLE_BASIC"),
        (FOLDED, [[[1e-30, 0]]], "ConvMulFusion", "ORT_DISABLE_ALL"),
    ],
)
def test_guard_names_the_pass_that_makes_a_nan_and_the_advice_works(graph, x, culprit, level):
    feeds = {"x": np.float32(x)}
    with pytest.raises(graphdbg.NumericsError) as raised:
        graphdbg.guard(session_of(graph)).run(None, feeds)
    assert f"disabled_optimizers=['{culprit}']" in raised.value.report
    assert level in raised.value.report
    assert np.isfinite(session_of(graph, disabled_optimizers=[culprit]).run(None, feeds)).all()


def test_a_finite_result_that_differs_gets_the_advice_as_a_note(tmp_path):
    tiny = SCALED.replace("1e30", "1e-3").replace("1e-30", "1e30").replace("1e-3,", "1e-30,")
    graphdbg.record(session_of(tiny), tmp_path).run(None, {"x": np.float32([[1e-30, 0]])})
    assert "pass MatMulScaleFusion is the cause" in " ".join(
        graphdbg.open_dump(tmp_path).latest.notes
    )


def test_a_pass_that_is_not_listed_is_given_by_its_level(monkeypatch):
    monkeypatch.setattr(passes, "PASSES", ["ConstantFolding"])
    with pytest.raises(graphdbg.NumericsError, match="pass of the level ORT_ENABLE_EXTENDED"):
        graphdbg.guard(session_of(SCALED)).run(None, {"x": np.float32([[1e30, 1]])})


def test_two_passes_that_each_do_the_harm_are_both_named():
    harmful = {"ConstantFolding", "GeluFusionL2"}
    assert set(passes._culprits(lambda disabled: not harmful <= set(disabled))) == harmful
