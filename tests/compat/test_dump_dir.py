"""On graphdbg's own format."""

import pytest

import graphdbg
from graphdbg.compat.dump_dir import DebugDumpDir, WatchKeyDoesNotExistInDebugDumpDirError
from tests.support import next_line, python


def record_two_runs(mini, root):
    x = mini.placeholder(mini.float32, [2], name="x")
    line = next_line()
    y = mini.log(x, name="y")
    z = mini.exp(y, name="z")
    session = graphdbg.record(mini.Session(), root)
    session.run(z, {x: [1, 1]})
    session.run(z, {x: [1, -1]})
    return line


def test_a_run_folder_and_a_root(mini, tmp_path):
    line = record_two_runs(mini, tmp_path)
    first, latest = DebugDumpDir(min(tmp_path.glob("run_*"))), DebugDumpDir(tmp_path)
    assert first.get_tensors("y", 0, "DebugIdentity")[0].tolist() == [0, 0]
    assert first.find(graphdbg.has_inf_or_nan) == []
    assert [datum.node_name for datum in latest.find(graphdbg.has_inf_or_nan)] == ["y", "z"]
    assert latest.get_tensors("y", 0, "DebugNanCount")[0].tolist() == [1]
    assert (latest.nodes(), latest.node_inputs("z"), latest.size) == (["x", "y", "z"], ["y"], 3)
    assert latest.find_some_path("x", "z") == ["x", "y", "z"]
    assert latest.core_metadata[3:] == (["x:0"], ["z:0"], [])
    frame = (__file__, line, "record_two_runs", 'y = mini.log(x, name="y")')
    assert frame in latest.node_traceback("y:0")
    with pytest.raises(WatchKeyDoesNotExistInDebugDumpDirError, match="y:0:DebugIdentity"):
        latest.get_tensors("y", 1, "DebugIdentity")


def test_a_missing_folder(tmp_path):
    with pytest.raises(OSError, match="no dump folder"):
        DebugDumpDir(tmp_path / "absent")


@pytest.mark.twice
def test_the_base_install_is_enough(mini, tmp_path):
    record_two_runs(mini, tmp_path)
    program = (
        "import sys; from graphdbg.compat.dump_dir import DebugDumpDir as D;"
        "print(D(sys.argv[1]).get_tensors('y', 0, 'DebugNumericSummary')[0][:3],"
        "{'tensorflow', 'tensorboard', 'google.protobuf'} & set(sys.modules))"
    )
    assert python("-c", program, tmp_path).stdout == "[1. 2. 1.] set()\n"
