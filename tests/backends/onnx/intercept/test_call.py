import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnxruntime import InferenceSession, OrtValue, RunOptions, SessionOptions
from onnxruntime.capi._pybind_state import OrtDevice, OrtValueVector

import graphdbg
from tests.backends.onnx.models import FLOAT, feed, graph, model, node, session
from tests.support import ROOT, python, script, shell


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
    bad, good = (
        graph([node("Abs", "a", "size"), node("Add", f"size {b}", "r", "add")], [], ["r"])
        for b in ("pair", "a")
    )
    nodes = [node("Neg", "x", "a"), node("If", "yes", "y", "if", then_branch=bad, else_branch=good)]
    with pytest.raises(Exception, match="Add node"):
        target = session(nodes, pair=[1, 2], yes=np.bool_(True))
        graphdbg.record(target, tmp_path).run(None, feed(1, 2, 3))
    run = graphdbg.open_dump(tmp_path).latest
    assert run.error.node == "if/then/add" and run.tensor("a").tolist() == [-1, -2, -3]
    assert run.tensor("if/then/size").tolist() == [1, 2, 3] and not run.notes


@pytest.mark.parametrize("injection", ["a np.abs(`a`)", "x -`x`"])
def test_inject(injection, capsys):
    (result,) = graphdbg.wrap(logs(), commands=["run", f"inject {injection}"]).run(None, feed(2))
    assert np.isnan(result) and "Cured" in capsys.readouterr().out


def test_profile(tmp_path):
    graphdbg.wrap(logs(), dump_root=tmp_path, commands=["run -p"]).run(None, feed(-1))
    timings = graphdbg.open_dump(tmp_path).latest.timings
    assert [(each.node, each.op_type) for each in timings] == [("a", "Neg"), ("log", "Log")]


def test_an_unedited_script(tmp_path):
    source = (ROOT / "examples/onnx_hunt.py").read_text()
    path = script(tmp_path, source.replace("graphdbg.wrap(session)", "session"))
    done = shell("run", path, typed="run -f has_inf_or_nan\nwhy\n")
    assert "score:0 is nan in run #3" in done.stdout and "Traceback" not in done.stderr


def test_the_example():
    typed = "run -f has_inf_or_nan\nwhy\npt count\n"
    done = python(ROOT / "examples/onnx_hunt.py", typed=typed, preload="onnx")
    assert "Origin  mean (Div)" in done.stdout and "Traceback" not in done.stderr


def test_vectors_of_ort_values():
    feeds, fetches = OrtValueVector(), OrtValueVector()
    feeds.push_back((fed := OrtValue.ortvalue_from_numpy(np.float32([1])))._get_c_value())
    cpu = OrtDevice(OrtDevice.cpu(), OrtDevice.default_memory(), 0)
    with pytest.raises(graphdbg.NumericsError, match=r"Origin +log"):
        graphdbg.guard(logs()).run_with_ortvaluevector(
            RunOptions(), ["x"], feeds, ["y"], fetches, [cpu]
        )
    assert np.isnan(fetches[0].numpy()) and fed.numpy() == 1


def test_a_sequence_that_is_returned_as_an_ort_value():
    nodes = [node("Sqrt", "x", "root"), node("SequenceConstruct", "other root", "y")]
    result = helper.make_tensor_sequence_value_info("y", FLOAT, None)
    guarded = graphdbg.guard(session(nodes, ["x"], [result], other=[1, 2, 3]))
    with pytest.raises(graphdbg.NumericsError, match=r"Origin +root"):
        guarded.run_with_ort_values(None, {"x": OrtValue.ortvalue_from_numpy(np.float32([-1]))})


def test_an_asynchronous_call_gets_its_answer_and_its_fault_fails_the_process(tmp_path):
    program = f"""
        import queue
        import numpy as np, onnxruntime, graphdbg

        options, answers = onnxruntime.SessionOptions(), queue.Queue()
        options.intra_op_num_threads = 2
        data = {model([node("Log", "x", "y", "log")]).SerializeToString()}
        guarded = graphdbg.guard(onnxruntime.InferenceSession(data, options))
        for x in (np.float32([1]), np.int32([1]), np.float32([-1])):
            feeds = dict(x=x)
            guarded.run_async(None, feeds, lambda *answer: answers.put(answer), "mine")
            results, data, message = answers.get()
            print(data, bool(message), *results[:1])
        """
    done = python(script(tmp_path, program), preload="onnx")
    assert done.stdout.splitlines() == ["mine False [0.]", "mine True", "mine False [nan]"]
    assert "Origin  log (Log)" in done.stderr and done.returncode == 1


@pytest.mark.parametrize("fate", ["deleted", "replaced"])
def test_the_models_file_need_not_stay(tmp_path, fate):
    path, other = tmp_path / "model.onnx", tmp_path / "other.onnx"
    onnx.save(model([node("Log", "x", "y", "log")]), path)
    onnx.save(model([node("Neg", "x", "y")]), other)
    guarded = graphdbg.guard(InferenceSession(path))
    path.unlink()
    if fate == "replaced":
        other.rename(path)
    with pytest.raises(graphdbg.NumericsError, match=r"Origin +log"):
        guarded.run(None, feed(-1))


def test_of_a_model_that_cannot_be_read_the_results_are_checked(tmp_path, capsys):
    options = SessionOptions()
    options.optimized_model_filepath = path = str(tmp_path / "model.ort")
    InferenceSession(model([node("Log", "x", "y")]).SerializeToString(), options)
    guarded = graphdbg.guard(InferenceSession(path))
    for _ in range(2):
        guarded.run(None, feed(1))
    assert capsys.readouterr().err.count("only its results are checked") == 1
    with pytest.raises(graphdbg.NumericsError, match="cause not found: y"):
        guarded.run(None, feed(-1))


def of_text(text):
    header = '<ir_version: 10, opset_import: ["": 20, "ai.onnx.ml": 3]>'
    return InferenceSession(onnx.parser.parse_model(header + text).SerializeToString())


ODD_FEEDS = {
    "a map in, and maps out": (
        """g(map(string, float[]) x) => (y) { v = ai.onnx.ml.DictVectorizer<
            string_vocabulary=["a", "b"]>(x)  origin = Log(v)
            y = ai.onnx.ml.ZipMap<classlabels_int64s=[0, 1]>(origin) }""",
        {"a": 1.0, "b": -1.0},
    ),
    "a list of text": (
        "g(string[2] x) => (y) { v = Cast<to=1>(x)  origin = Log(v)  y = ArgMax(origin) }",
        ["1", "-1"],
    ),
    "a sequence": (
        """g(seq(float[?]) x) => (y) <float one = {1}>
            { all = SequenceMap<body = b(float[?] v) => (float[?] w) { w = Mul(v, one) }>(x)
              v = ConcatFromSequence<axis=0>(all)  origin = Log(v)  y = ArgMax(origin) }""",
        [np.float32([1]), np.float32([2, -1])],
    ),
    "an optional that is left out": (
        """g(optional(float[1]) x) => (y) <float one = {1}> { has = OptionalHasElement(x)
            v = Cast<to=1>(has)  w = Sub(v, one)  origin = Log(w)  y = Cast<to=7>(origin) }""",
        None,
    ),
    "a strided array": (
        """g(float[2] x) => (y)
            { b = Cast<to=16>(x)  v = Cast<to=1>(b)  origin = Log(v)  y = Neg(origin) }""",
        np.float32([1, 2, -1, 2])[::2],
    ),
}


@pytest.mark.parametrize("form", ODD_FEEDS)
def test_feeds_that_are_no_plain_arrays(form, capsys):
    text, x = ODD_FEEDS[form]
    with pytest.raises(graphdbg.NumericsError, match=r"Origin +origin \(Log"):
        graphdbg.guard(of_text(text)).run(None, {"x": x})
    graphdbg.wrap(of_text(text), commands=["run -f has_inf_or_nan"]).run(None, {"x": x})
    said = "".join(capsys.readouterr())
    assert "filter hit" in said and "goes on." not in said and "second session" not in said
