import os

import numpy as np
import pytest

import graphdbg
from graphdbg.model.graph import Kind, node_of
from graphdbg.model.run import Missing
from tests.formats.tfdbg import dumps
from tests.support import ask, python, rows


def test_a_session_root_opens_under_the_users_names(tf, tmp_path):
    first, _ = dumps.model_runs(tf, tmp_path)
    dump = graphdbg.open_dump(tmp_path)
    run = dump.latest
    assert [each.number for each in dump.runs] == [1, 2]
    assert set(run.graph.nodes) == {
        "in/x_1", "text", "w", "product/ReadVariableOp", "product", "y", "z", "joined",
    }  # fmt: skip
    assert (run.node("z").inputs, run.node("joined").control_inputs) == (("y:0",), ("y",))
    assert (run.node("y").device, run.node("z").device) == (dumps.CPU1, dumps.CPU0)
    assert (run.node("in/x_1").kind, run.node("w").kind) == (Kind.FEED, Kind.VARIABLE)
    assert run.feeds["in/x_1:0"].tolist() == [1, -1, 0]
    assert (set(run.fetches), run.notes) == ({"z:0", "joined:0"}, ())
    assert run.tensor("joined").tolist() == [b"a\0a\0", b""]
    np.testing.assert_equal(run.tensor("y"), [0, np.nan, -np.inf])
    assert run.record("w").missing == Missing.HANDLE
    assert [run.records[k].node_name for k in run.non_finite] == ["y", "z"]
    assert "y:0" in ask(run, "lt -f has_inf_or_nan")
    assert "product:0" in ask(run, "ni y")
    start = graphdbg.open_dump(first).latest
    assert (start.number, start.fetches) == (1, ("init",))
    assert start.record("old").missing == Missing.UNINITIALIZED


def test_loop_iterations(tf, control_flow, tmp_path):
    run = graphdbg.open_dump(dumps.loop_run(tf, tmp_path)).latest
    inner = run.executions("while/inner")
    assert [run.value(each) for each in inner] == [6, 10, 14]
    assert 0 <= inner[0].microseconds < inner[1].microseconds < inner[2].microseconds
    assert sorted(float(run.value(each)) for each in run.inputs_of(inner[2])) == [4, 10]
    for node in run.graph.nodes.values():
        assert not node.name.startswith(("_", "Func/")) and "Recv" not in node.op_type
        assert {*map(node_of, node.inputs), *node.control_inputs} <= run.graph.nodes.keys()


def test_a_value_wins_over_its_summaries(tf, tmp_path):
    dumps.model_runs(tf, tmp_path, dumps.ALL_OPS)
    run = graphdbg.open_dump(tmp_path).latest
    assert run.tensor("product").tolist() == [1, -2, 0]
    assert run.non_finite[run.record("y").order] == (1, 1, 0, 1)


def test_numeric_summaries_alone(tf, tmp_path):
    dumps.model_runs(tf, tmp_path, ["DebugNumericSummary"])
    start, run = graphdbg.open_dump(tmp_path).runs
    record = run.record("y")
    assert record[4:7] == ("float32", (3,), "only a summary was dumped")
    assert run.non_finite[record.order] == (1, 1, 0, -1)
    assert run.summaries[run.record("product").order][:5] == (1, 1, 1, -2, 1)
    assert "y:0" in ask(run, "lt -f has_inf_or_nan")
    assert "nan -inf zero total" in rows(ask(run, "pt y"))
    assert "first" not in ask(run, "pt y")
    assert start.record("old").missing == Missing.UNINITIALIZED


def test_nan_counts_alone(tf, tmp_path):
    dumps.model_runs(tf, tmp_path, ["DebugNanCount"])
    run = graphdbg.open_dump(tmp_path).latest
    assert {run.records[k].node_name: n.nan for k, n in run.non_finite.items()} == {"y": 1, "z": 1}
    assert "y:0" in ask(run, "lt -f has_inf_or_nan")


def test_inputs_come_first_whatever_the_timestamps(tf, tmp_path):
    dumps.watched_run(tf, tmp_path)
    path = dumps.file_of(tmp_path, "y_0_*")
    path.rename(path.with_name("y_0_DebugIdentity_1"))
    assert [*graphdbg.open_dump(tmp_path).latest.by_name] == ["x:0", "root:0", "y:0"]


def test_without_graph_files(tf, tmp_path):
    dumps.watched_run(tf, tmp_path)
    dumps.file_of(tmp_path, "_tfdbg_graph_*").unlink()
    run = graphdbg.open_dump(tmp_path).latest
    assert (run.node("y").op_type, run.tensor("y").tolist()) == ("?", [-2, -3])
    assert run.feeds["x:0"].tolist() == [4, 9]


@pytest.mark.parametrize("pattern", ["root_0_*", "_tfdbg_graph_*", "_tfdbg_core_*"])
@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b"\xff" * 9, lambda b: b""]
)
def test_a_damaged_file_is_named_and_the_rest_opens(tf, tmp_path, pattern, damage):
    dumps.watched_run(tf, tmp_path, np.full(10_000, 4.0))
    path = dumps.file_of(tmp_path, pattern)
    path.write_bytes(damage(path.read_bytes()))
    run = graphdbg.open_dump(tmp_path).latest
    assert str(path) in run.notes[0]
    assert run.tensor("y").tolist() == [-2] * 10_000
    assert "y:0" in ask(run, "lt")


def test_a_link_out_of_the_dump_is_not_followed(tf, tmp_path):
    dumps.watched_run(tf, tmp_path / "dump")
    path = dumps.file_of(tmp_path, "root_0_*")
    os.symlink(path.rename(tmp_path / "elsewhere"), path)
    run = graphdbg.open_dump(tmp_path / "dump").latest
    assert run.record("root").missing and "outside the dump" in run.notes[0]


@pytest.mark.parametrize(
    ("absent", "expected"),
    [("tensorflow", "-3.0"), ("tensorboard", 'pip install ".[tensorboard]"')],
)
def test_the_shell_needs_only_the_extra(tf, tmp_path, absent, expected):
    dumps.watched_run(tf, tmp_path)
    program = f"import sys, runpy; sys.modules[{absent!r}] = None; runpy.run_module('graphdbg', "
    done = python("-c", program + "run_name='__main__')", "open", tmp_path, "-c", "pt y")
    assert expected in done.stdout + done.stderr
    assert "Traceback" not in done.stderr
