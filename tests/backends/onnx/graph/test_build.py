import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

import graphdbg
from graphdbg.model.run import Missing
from tests.backends.onnx.models import FLOAT, feed, graph, loop_body, model, node, session


def each(run, name):
    return [run.value(record).tolist() for record in run.executions(name)]


def test_unnamed_nodes_out_of_order(recorded):
    run = recorded(session([node("Neg", "a", "y"), node("Abs", "x", "a")]), feed(-2))
    assert [record.tensor_name for record in run.records] == ["x:0", "a:0", "y:0"]
    assert run.tensor("y").tolist() == [-2] and not run.notes


@pytest.mark.parametrize("opset", [11, 21])
def test_a_loop_whose_shape_grows(recorded, opset):
    body = loop_body([node("Concat", "v v", "w", "twice", axis=0)], ["v"], ["w"])
    nodes = [node("Loop", "n  x", "y", "loop", body=body)]
    run = recorded(session(nodes, n=np.int64(2), opset=opset), feed(1))
    assert each(run, "loop/twice") == [[1, 1], [1, 1, 1, 1]]
    assert [r.source for r in run.executions("loop/v")] == [("x:0", 0), ("loop/twice:0", 0)]
    assert run.record("y").source == ("loop/twice:0", 1)


def test_nested_loops_with_no_iteration_at_first(recorded):
    inner = helper.make_graph(
        [node("Identity", "on", "still"), node("Add", "u u", "z", "add")],
        "inner",
        [
            helper.make_tensor_value_info("j", TensorProto.INT64, []),
            helper.make_tensor_value_info("on", TensorProto.BOOL, []),
            helper.make_tensor_value_info("u", FLOAT, None),
        ],
        [
            helper.make_tensor_value_info("still", TensorProto.BOOL, []),
            helper.make_tensor_value_info("z", FLOAT, None),
        ],
    )
    outer = loop_body([node("Loop", "i  v", "w", "in", body=inner)], ["v"], ["w"])
    run = recorded(session([node("Loop", "n  x", "y", "out", body=outer)], n=np.int64(3)), feed(1))
    assert each(run, "out/in/add") == [[2], [4], [8]] and each(run, "out/in") == [[1], [2], [8]]


def test_a_backward_scan(recorded):
    s, e, t, row = (helper.make_tensor_value_info(n, FLOAT, [1]) for n in ("s", "e", "t", "row"))
    body = graph([node("Add", "s e", "t"), node("Neg", "t", "row")], [s, e], [t, row])
    options = {"num_scan_inputs": 1, "scan_input_directions": [1], "scan_input_axes": [1]}
    scan = node("Scan", "zero x", "last y", "scan", body=body, **options)
    run = recorded(session([scan], zero=[0]), feed([1, 2, 4]))
    assert each(run, "scan/t") == [[4], [6], [7]] and run.tensor("y").tolist() == [[-4], [-6], [-7]]


def test_branches_that_share_a_name(recorded):
    first, second = (graph([node(op, "x", "r")], [], ["r"]) for op in ("Neg", "Abs"))
    choice = node("If", "no", "y", "if", then_branch=first, else_branch=second)
    run = recorded(session([choice], no=np.bool_(False)), feed(-3))
    assert run.tensor("if/else/r").tolist() == [3]
    assert run.records[-1] == run.record("if/then/r") and run.records[-1].missing == Missing.UNTAKEN


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_small_floats(recorded, dtype):
    to = getattr(TensorProto, dtype.replace("_", "").upper())
    nodes = [node("Cast", "x", "small", to=to), node("Cast", "small", "y", to=FLOAT)]
    value = recorded(session(nodes), feed(1.5, -2)).tensor("small")
    assert value.dtype.name == dtype and value.astype(float).tolist() == [1.5, -2]


def test_strings_and_sequences(recorded):
    nodes = [
        node("Cast", "x", "text", to=TensorProto.STRING),
        node("SequenceConstruct", "x x", "even"),
        node("SequenceInsert", "even one", "ragged"),
        node("ConcatFromSequence", "ragged", "y", axis=0),
    ]
    run = recorded(session(nodes, one=[1]), feed(2, 3))
    assert run.record("text").dtype == "string" and run.tensor("even").tolist() == [[2, 3]] * 2
    assert run.record("ragged").missing == "a sequence of 3" and run.tensor("ragged:3") == [1]


def test_linked_external_weights_stay_in_place(recorded, tmp_path, monkeypatch):
    nodes = [node("Gather", "table row", "found"), node("Add", "found x", "y")]
    proto = model(nodes, row=np.int64(3))
    table = proto.graph.initializer.add(name="table", data_type=FLOAT, dims=[1 << 21, 4])
    table.data_location = TensorProto.EXTERNAL
    table.external_data.add(key="location", value="weights")
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    (tmp_path / "blobs/model").write_bytes(proto.SerializeToString())
    with open(tmp_path / "blobs/data", "wb") as file:
        file.write(np.arange(16, dtype=np.float32).tobytes())
        file.truncate(32 << 20)
    (tmp_path / "snapshot/weights").symlink_to("../blobs/data")
    (tmp_path / "snapshot/model.onnx").symlink_to("../blobs/model")
    monkeypatch.chdir(tmp_path)
    run = recorded(onnxruntime.InferenceSession("snapshot/model.onnx"), feed(1))
    assert run.tensor("found").tolist() == [12, 13, 14, 15]
    assert run.record("table").missing == Missing.NOT_KEPT


def test_the_users_options_are_left_as_they_were(recorded, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(saved := tmp_path / "optimized.onnx")
    data = model([node("Abs", "x", "a"), node("Neg", "a", "y")]).SerializeToString()
    target = onnxruntime.InferenceSession(data, options)
    recorded(target, feed(1))
    assert len(onnx.load(saved).graph.output) == 1
    assert target.get_session_options().optimized_model_filepath == str(saved)


def test_a_trace_from_another_machine_gives_its_own_text(recorded):
    log = node("Log", "x", "y")
    trace = (
        'File "/elsewhere/net.py", line 7, in forward\n    return self.act(x)\n'
        '  File "/env/site-packages/torch/nn/m.py", line 2, in forward\n    return F.log(x)'
    )
    helper.set_metadata_props(log, {"pkg.torch.onnx.stack_trace": trace, "namespace": "net/act"})
    run = recorded(session([log]), feed(1))
    assert run.graph.source_line(run.node("y").location) == "return self.act(x)"
    assert run.node("y").attrs["scope"] == "net/act"


def test_a_fault_that_only_the_real_session_has(tmp_path):
    # Seeded, so the second session repeats the first draw when the program is at a later one.
    nodes = [node("RandomNormal", "", "r", shape=[1], seed=1.0), node("Sub", "r x", "d")]
    nodes.append(node("Sqrt", "d", "y"))
    draw = session(nodes, ["x"], ["r"])
    draws = [draw.run(None, feed(0))[0].item() for _ in range(50)]
    lowest = int(np.argmin(draws))
    assert lowest
    guarded = graphdbg.guard(session(nodes), dump_root=tmp_path)
    with pytest.raises(graphdbg.NumericsError):
        for _ in draws:
            guarded.run(None, feed(draws[lowest] + 1e-4))
    run = graphdbg.open_dump(tmp_path).latest
    assert run.unreproduced == ("y:0",) and np.isnan(run.tensor("y")) and "not show" in run.notes[1]


def test_float16_computed_as_float32_is_noted(recorded):
    half = TensorProto.FLOAT16
    nodes = [node("Mul", "x x", "square"), node("Div", "square x", "y")]
    run = recorded(session(nodes, [("x", half)], [("y", half)]), {"x": np.float16([300])})
    assert np.isinf(run.tensor("square")) and any("float32" in note for note in run.notes)
