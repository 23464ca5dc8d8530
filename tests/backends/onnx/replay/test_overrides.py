"""Weights that come from a call's or a session's options, and not from the model's file."""

import mmap

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import OrtValue

import graphdbg
from graphdbg.backends.onnx.replay import buffers
from graphdbg.backends.onnx.replay import options as run_options
from tests.backends.onnx.models import feed, graph, model, node, session
from tests.support import ask

HIDING = [
    node("Add", "x w", "z"),
    node("Log", "z", "log"),
    node("IsNaN", "log", "bad"),
    node("Where", "bad x log", "y"),
]
WAYS = ["shared", "external", "files"]


def hunting(target, root, *more):
    return graphdbg.wrap(target, dump_root=root, commands=["run -f has_inf_or_nan", *more])


def adaptable():
    return session(HIDING, ["x", "w"], w=[0])


@pytest.fixture
def adapted(tmp_path):
    adapters = []

    def options_with(value):
        weights, path = onnxruntime.AdapterFormat(), str(tmp_path / f"{len(adapters)}.adapter")
        held = OrtValue.ortvalue_from_numpy(np.float32([value]))
        weights.set_parameters({"w": held})
        weights.export_adapter(path)
        adapters.append(onnxruntime.LoraAdapter())
        adapters[-1].Load(path)
        options = onnxruntime.RunOptions()
        options.add_active_adapter(adapters[-1])
        return options

    return options_with


@pytest.mark.parametrize("method", ["run", "run_with_ort_values"])
@pytest.mark.parametrize(("value", "origin"), [(-5, "log (Log)"), (np.nan, "w (Initializer)")])
def test_a_fault_that_only_an_adapter_brings(adapted, tmp_path, method, value, origin):
    x = np.float32([1])
    feeds = {"x": x if method == "run" else OrtValue.ortvalue_from_numpy(x)}
    call = getattr(hunting(adaptable(), tmp_path / "d"), method)
    for options in (None, adapted(3), adapted(value)):
        call(None, feeds, options)
    (run,) = graphdbg.open_dump(tmp_path / "d").runs
    np.testing.assert_equal((run.number, run.tensor("w")), (3, [value]))
    assert f"Origin  {origin}" in ask(run, "why log")
    assert any("LoRA" in note for note in run.notes) == np.isnan(value)


def test_an_adapter_wins_over_a_feed(adapted, tmp_path):
    graphdbg.record(adaptable(), tmp_path).run(None, {**feed(1), "w": np.float32([7])}, adapted(3))
    run = graphdbg.open_dump(tmp_path).latest
    assert (run.tensor("w"), run.tensor("z"), run.notes) == (3, 4, ())


def test_a_binding_ignores_adapters_as_the_runtime_does(adapted, tmp_path):
    recorder = graphdbg.record(adaptable(), tmp_path)
    binding = recorder.io_binding()
    binding.bind_cpu_input("x", np.float32([2]))
    binding.bind_output("y")
    recorder.run_with_iobinding(binding, adapted(3))
    run = graphdbg.open_dump(tmp_path).latest
    assert binding.copy_outputs_to_cpu() == pytest.approx(np.log([[2]]))
    assert (run.tensor("w"), run.tensor("z"), run.notes) == (0, 2, ())


@pytest.mark.parametrize(("injection", "verdict"), [("w [1]", True), ("x [2]", False)])
def test_inject_under_an_adapter(adapted, capsys, injection, verdict):
    target = session([node("Add", "x w", "z"), node("Log", "z", "y")], ["x", "w"], w=[0])
    graphdbg.wrap(target, commands=["run", f"inject {injection}"]).run(None, feed(1), adapted(-5))
    assert ("Cured" in capsys.readouterr().out) == verdict


def test_profile_takes_the_adapters_branch(adapted, tmp_path):
    first, second = (graph([node(op, "x", op)], [], [op]) for op in ("Neg", "Abs"))
    nodes = [
        node("Less", "x w", "low"),
        node("If", "low", "y", then_branch=first, else_branch=second),
    ]
    wrapped = graphdbg.wrap(
        session(nodes, ["x", "w"], w=[0]), dump_root=tmp_path, commands=["run -p"]
    )
    wrapped.run(None, feed(1), adapted(3))
    assert "Neg" in [each.op_type for each in graphdbg.open_dump(tmp_path).latest.timings]


def test_terminate_stops_only_the_programs_run(adapted, tmp_path):
    options = adapted(3)
    options.terminate = True
    with pytest.raises(Exception, match="terminate"):
        graphdbg.record(adaptable(), tmp_path).run(None, feed(1), options)
    assert graphdbg.open_dump(tmp_path).latest.tensor("z") == 4
    assert options.terminate and options.log_severity_level == -1


def test_run_entries_reach_the_second_session(tmp_path):
    key, options = "memory.enable_memory_arena_shrinkage", onnxruntime.RunOptions()
    options.add_run_config_entry(key, "no such device")
    with pytest.raises(Exception, match="no such device"):
        graphdbg.record(adaptable(), tmp_path).run(None, feed(1), options)
    assert not any(
        "without this error" in each for each in graphdbg.open_dump(tmp_path).latest.notes
    )
    assert run_options.entries_only(options).get_run_config_entry(key) == "no such device"


def given(way, array, folder=None, nodes=HIDING):
    """A session whose `w` is the array, and what must outlive it. The file, if any, has zeros."""
    proto, options = model(nodes, w=np.zeros_like(array)), onnxruntime.SessionOptions()
    value = OrtValue.ortvalue_from_numpy(array)
    if way == "shared":
        options.add_initializer("w", value)
    else:
        onnx.external_data_helper.set_external_data(proto.graph.initializer[0], "w.bin")
        proto.graph.initializer[0].ClearField("raw_data")
        if way == "external":
            options.add_external_initializers(["w"], [value])
        else:
            views = [array.view(np.uint8)]
            options.add_external_initializers_from_files_in_memory(["w.bin"], views, [array.nbytes])
    source = proto.SerializeToString()
    if folder:
        (folder / "w.bin").write_bytes(bytes(array.nbytes))
        (folder / "model.onnx").write_bytes(source)
    return onnxruntime.InferenceSession(folder / "model.onnx" if folder else source, options), value


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_a_nan_only_in_memory_is_blamed_on_its_weight(way, on_disk, tmp_path):
    array = np.float32([2, np.nan] * 100)
    target, _held = given(way, array, tmp_path if on_disk else None)
    hunting(target, tmp_path / "d").run(None, feed(1))
    run = graphdbg.open_dump(tmp_path / "d").latest
    np.testing.assert_equal((run.tensor("w"), run.tensor("z")), (array, array + 1))
    assert "Origin  w (Initializer)" in ask(run, "why log")


def test_weights_in_files_are_not_copied(recorded, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(model(HIDING, w=[2]), path, save_as_external_data=True, size_threshold=0)
    target = onnxruntime.InferenceSession(path, onnxruntime.SessionOptions())
    assert (
        buffers.copy_buffers(target, onnx.load(path, load_external_data=False), str(tmp_path))
        is None
    )
    assert recorded(target, feed(1)).tensor("z") == 3


@pytest.mark.parametrize("way", WAYS)
def test_inject_replaces_a_weight_in_memory(way, capsys):
    target, _held = given(way, np.float32([np.nan]), nodes=[node("Add", "x w", "y")])
    graphdbg.wrap(target, commands=["run", "inject w [1]"]).run(None, feed(1))
    assert "Cured" in capsys.readouterr().out


def test_a_shared_weight_that_changes_between_runs(tmp_path):
    array = np.float32([0])
    target, _held = given(
        "shared",
        array,
        nodes=[
            node("Less", "x w", "b"),
            node("Neg", "x", "n"),
            node("Where", "b x n", "m"),
            node("Neg", "m", "y"),
        ],
    )
    wrapped = hunting(target, tmp_path)
    for array[0] in (0, 5, np.nan):
        wrapped.run(None, feed(1))
    (run,) = graphdbg.open_dump(tmp_path).runs
    assert run.number == 3 and np.isnan(run.tensor("w"))


@pytest.mark.parametrize("way", WAYS[1:])
def test_buffers_may_be_reused_once_the_session_is_wrapped(way, tmp_path):
    array = np.float32([2] * 100)
    recorder = graphdbg.record(given(way, array)[0], tmp_path)
    array[:] = 9
    recorder.run(None, feed(1))
    run = graphdbg.open_dump(tmp_path).latest
    assert (run.tensor("w") == 2).all() and not run.notes


@pytest.mark.parametrize("way", WAYS[1:])
def test_buffers_that_changed_before_wrapping_are_not_trusted(way, tmp_path):
    array = np.float32([2] * 100)
    target, _held = given(way, array)
    array[:] = 9
    with pytest.warns(RuntimeWarning, match="may be wrong"):
        hunting(target, tmp_path).run(None, feed(1))


@pytest.mark.parametrize("way", WAYS[1:])
def test_buffers_that_are_gone_end_nothing(way, tmp_path):
    # Too large for any later mapping to fill the gap.
    memory = mmap.mmap(-1, 1 << 30)
    target = given(way, np.frombuffer(memory, np.float32, 1000, 1 << 20))[0]
    memory.close()
    with pytest.warns(RuntimeWarning, match="no longer be read"):
        recorder = graphdbg.record(target, tmp_path)
    recorder.run(None, feed(1))
    run = graphdbg.open_dump(tmp_path).latest
    assert run.record("w").missing and "no longer be read" in run.notes[0]
    assert not run.tensor("y").any()
