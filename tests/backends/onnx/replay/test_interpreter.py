"""Bodies in each opset and form. A run has a note if a result is not the runtime's own."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import graphdbg
from graphdbg.backends.onnx.replay.segment import Segment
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


def parsed(text, opset=20):
    header = f'<ir_version: 10, opset_import: ["": {opset}]>'
    return onnxruntime.InferenceSession(onnx.parser.parse_model(header + text).SerializeToString())


FORMS = {
    "ends by its condition": """g(float[] x) => (float[] y, float[] rows)
        <bool yes = {1}, float limit = {20}> { y, rows = Loop<body = b(int64 i, bool go, float[] v)
            => (bool on, float[] w, float[] row)
            { w = Add(v, v)  top = ReduceMax<keepdims=0>(w)  on = Less(top, limit)  row = Neg(v) }
          >("", yes, x) }""",
    "never runs": """g(float[] x) => (float[] y) <int64 n = {3}, bool no = {0}>
        { y = Loop<body = b(int64 i, bool go, float[] v) => (bool on, float[] w)
            { on = Identity(go)  w = Neg(v) }>(n, no, x) }""",
    "counts in a vector": """g(float[] x) => (int64[] y) <int64 n = {3}, bool[1] yes = {1}>
        { y = Loop<body = b(int64[1] i, bool[1] go) => (bool[1] on, int64[1] k)
            { on = Identity(go)  k = Neg(i) }>(n, yes) }""",
    "carries a sequence": """g(float[] x) => (float[] y) <int64 n = {3}, bool yes = {1}>
        { none = SequenceEmpty()
          all = Loop<body = b(int64 i, bool go, seq(float[]) s) => (bool on, seq(float[]) t)
            { on = Identity(go)  k = Cast<to=1>(i)  item = Mul(x, k)  t = SequenceInsert(s, item) }
          >(n, yes, none)
          y = ConcatFromSequence<axis=0>(all) }""",
    "carries bfloat16 and text": """g(float[] x) => (float[] y, string[] said)
        <int64 n = {2}, bool yes = {1}> { small = Cast<to=16>(x)
          last, said = Loop<body = b(int64 i, bool go, bfloat16[] v)
            => (bool on, bfloat16[] w, string[] text)
            { on = Identity(go)  f = Cast<to=1>(v)  m = Neg(f)  w = Cast<to=16>(m)
              text = Cast<to=8>(m) }>(n, yes, small)
          y = Cast<to=1>(last) }""",
    "gives a weight or an optional": """g(float[] x) => (float[] y) <bool yes = {1}>
        { w, maybe = If<
            then_branch = t() => (float[] a, optional(float[]) p) <float[1] a = {5}>
                { p = Optional(x) },
            else_branch = e() => (float[] b, optional(float[]) q) { b = Neg(x)  q = Optional(b) }
          >(yes)
          there = OptionalGetElement(maybe)  y = Add(w, there) }""",
    "stacks backwards on another axis": """g(float[] x) => (float[] y, float[] rows)
        <float[2] zero = {0, 0}> { y, rows = Scan<num_scan_inputs=1, scan_input_axes=[-1],
            scan_output_axes=[1], scan_output_directions=[1],
            body = b(float[2] s, float[2] e) => (float[2] t, float[2] row)
                { t = Add(s, e)  row = Mul(t, e) }>(zero, x) }""",
}


@pytest.mark.parametrize("form", FORMS)
def test_a_body_that_is_carried_out_here_gives_the_runtimes_results(recorded, form):
    target, feeds = parsed(FORMS[form].replace("[] ", "[?, ?] ", 1)), feed([1, 2, 3], [4, 5, 6])
    run = recorded(target, feeds)
    assert not run.notes and not run.error
    for result, expected in zip(target.get_outputs(), target.run(None, feeds), strict=True):
        np.testing.assert_array_equal(run.tensor(result.name), expected, strict=True)


def test_inject_reaches_each_iteration_and_what_follows(capsys):
    body = loop_body([node("Log", "v", "w", "log")], ["v"], ["w"])
    nodes = [node("Loop", "n  x", "last", "loop", body=body), node("Neg", "last", "y")]
    commands = ["run", "inject loop/log [3]"]
    graphdbg.wrap(session(nodes, n=np.int64(2)), commands=commands).run(None, feed(0.5))
    assert "Cured" in capsys.readouterr().out


@pytest.mark.parametrize("opset", [11, 13, 21])
def test_a_loop_moves_each_value_once(recorded, opset, monkeypatch):
    moved, run = [], Segment.run

    def counting(*arguments):
        found = run(*arguments)
        moved.extend(np.size(each) for each in found[0].values())
        return found

    monkeypatch.setattr(Segment, "run", counting)
    body = loop_body([node("Tanh", "v", "w")], ["v"], ["w"])
    target = session([node("Loop", "n  x", "y", "loop", body=body)], opset=opset, n=np.int64(50))
    assert len(recorded(target, feed(*range(100))).executions("loop/w")) == 50
    assert sum(moved) < 50 * 102
