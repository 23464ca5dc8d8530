"""Bodies in old opsets, and with inputs or outputs left out."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

from tests.backends.onnx.graph.test_build import each
from tests.backends.onnx.models import FLOAT, feed, graph, loop_body, model, node, session
from tests.support import ask


def summing_logs(inputs, **options):
    c, e, d, row = (helper.make_tensor_value_info(n, FLOAT, [1]) for n in ("c", "e", "d", "row"))
    nodes = [node("Log", "e", "log"), node("Add", "c log", "d"), node("Neg", "e", "row")]
    body = graph(nodes, [c, e], [d, row])
    return helper.make_node(
        "Scan", inputs, ["y", "rows"], "scan", body=body, num_scan_inputs=1, **options
    )


@pytest.mark.parametrize(
    ("lengths", "directions", "seen"),
    [
        ("", [0], [1, 2, 3, 4, -5, 6]),
        ("", [1], [3, 2, 1, 6, -5, 4]),
        ("lengths", [0], [1, 4, -5]),
        ("lengths", [1], [1, -5, 4]),
    ],
)
def test_a_scan_over_a_batch(recorded, lengths, directions, seen):
    scan = summing_logs([lengths, "start", "x"], directions=directions)
    target = session([scan], opset=8, start=[[10], [20]], lengths=np.int64([1, 2]))
    run = recorded(target, {"x": np.float32([[1, 2, 3], [4, -5, 6]])[..., None]})
    assert np.ravel(each(run, "scan/e")).tolist() == seen and not run.notes
    assert each(run, "scan/c")[1 if lengths else 3] == [20]
    assert [run.node(name).inputs for name in ("scan/c", "scan/e")] == [("start:0",), ("x:0",)]
    assert f"Origin  scan/log (Log, iteration {seen.index(-5)})" in ask(run, "why")


@pytest.mark.parametrize("opset", [7, 9, 10, 11, 12, 13])
def test_ops_keep_the_meaning_of_their_opset(recorded, opset):
    nodes = [
        node("Softmax", "v", "soft"),
        node("Hardmax", "v", "hard"),
        node("Unsqueeze", "soft", "wide", axes=[0]) if opset < 13 else node("Neg", "v", "wide"),
        node("ReduceSum", "wide", "sum", **({"axes": [2]} if opset < 13 else {})),
        node("Dropout", "hard", "kept", **({"ratio": 0.5} if opset < 12 else {})),
        node("Concat", "kept soft", "w", axis=0),
    ]
    body = loop_body(nodes, ["v"], ["w", "sum"])
    loop = node("Loop", "n  x", "y sums", "loop", body=body)
    target = session([loop], ["x"], ["y", "sums"], opset=opset, n=np.int64(1))
    feeds = {"x": np.float32([[[1, 2], [4, 3]]])}
    run, (y, sums) = recorded(target, feeds), target.run(None, feeds)
    np.testing.assert_allclose(run.tensor("loop/w"), y)
    np.testing.assert_allclose(run.tensor("loop/sum"), sums[0])
    assert run.tensor("loop/hard").sum() == (1 if opset < 13 else 2) and not run.notes
    assert len(run.graph.nodes) == len(nodes) + 7  # none but the user's own


@pytest.mark.parametrize("opset", [7, 10, 12])
def test_branches_in_a_loop_whose_shape_grows(recorded, opset):
    twice = graph([node("Concat", "v v", "twice", axis=0)], [], ["twice"])
    minus = graph([node("Neg", "v", "minus")], [], ["minus"])
    nodes = [node("Cast", "i", "k", to=FLOAT), node("Less", "k two", "early")]
    nodes.append(node("If", "early", "w", "if", then_branch=twice, else_branch=minus))
    loop = node("Loop", "n  x", "y", "loop", body=loop_body(nodes, ["v"], ["w"]))
    run = recorded(session([loop], opset=opset, n=np.int64(3), two=2), feed(1))
    assert each(run, "loop/if/then/twice") == [[1] * 2, [1] * 4] and each(run, "loop/k") == [
        0,
        1,
        2,
    ]
    assert each(run, "loop/if/else/minus") == [[-1] * 4] and not run.notes


def test_weights_that_are_listed_as_inputs(recorded):
    n = helper.make_tensor_value_info("n", onnx.TensorProto.INT64, [])
    body = loop_body([node("Add", "v step", "w")], ["v", "step"], ["w"], step=[2])
    proto = model([node("Loop", "n  x", "y", "loop", body=body)], ["x", n], opset=8, n=np.int64(2))
    proto.ir_version = 3
    run = recorded(onnxruntime.InferenceSession(proto.SerializeToString()), feed(1))
    assert each(run, "loop/w") == [[3], [5]] and not run.notes


@pytest.mark.parametrize("opset", [9, 12, 21])
def test_inputs_and_outputs_that_are_left_out(recorded, opset):
    nodes = [helper.make_node("Dropout", ["v"], ["same", ""]), node("Add", "same v", "w")]
    body = loop_body([*nodes, node("Neg", "w", "row")], ["v"], ["w", "row"])
    loop = helper.make_node("Loop", ["n", "", "x"], ["last", "y"], "loop", body=body)
    run = recorded(session([loop], opset=opset, n=np.int64(2)), feed(1))
    assert each(run, "loop/same") == [[1], [2]] and run.tensor("y").tolist() == [[-2], [-4]]
    assert not run.notes
