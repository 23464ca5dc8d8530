"""Side by side with the real reader."""

from itertools import product

import numpy as np
import pytest

import graphdbg
from graphdbg.compat.dump_dir import DebugDumpDir, WatchKeyDoesNotExistInDebugDumpDirError
from tests.formats.tfdbg import dumps

FIELDS = (
    "file_path node_name output_slot tensor_name debug_op watch_key device_name timestamp "
    "extended_timestamp dump_size_bytes"
)


def described(data):
    return sorted([getattr(datum, name) for name in FIELDS.split()] for datum in data)


def assert_same_value(ours, theirs):
    assert type(ours).__name__ == type(theirs).__name__
    if isinstance(theirs, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    else:
        assert ours.initialized == theirs.initialized


def assert_agree(tf, folder, *arguments, paths=True):
    ours = DebugDumpDir(str(folder), *arguments)
    theirs = dumps.real().DebugDumpDir(str(folder), *arguments, validate=False)

    def same(member, *given, view=lambda result: result):
        results = [view(getattr(each, member)(*given)) for each in (ours, theirs)]
        assert results[0] == results[1], (member, given)

    for name in ("size", "t0", "core_metadata", "run_fetches_info", "run_feed_keys_info"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert ours.size and described(ours.dumped_tensor_data) == described(theirs.dumped_tensor_data)
    assert [d.timestamp for d in ours.dumped_tensor_data] == [
        d.timestamp for d in theirs.dumped_tensor_data
    ]
    same("devices", view=sorted)
    same("nodes", view=sorted)
    same("loaded_partition_graphs")
    same("partition_graphs", view=lambda graphs: sorted(graphs, key=lambda g: g.node[0].device))
    same("reconstructed_non_debug_partition_graphs")
    same("find", graphdbg.has_inf_or_nan, view=described)
    same("find", lambda *_: True, 0, None, "w|_arg", view=described)
    for datum in theirs.dumped_tensor_data:
        key = (datum.node_name, datum.output_slot, datum.debug_op)
        for member in ("get_tensor_file_paths", "get_rel_timestamps", "get_dump_sizes_bytes"):
            same(member, *key)
        same("watch_key_to_data", datum.watch_key, view=described)
        for pair in zip(ours.get_tensors(*key), theirs.get_tensors(*key), strict=True):
            assert_same_value(*pair)
        assert_same_value(graphdbg.load_tensor_from_event_file(datum.file_path), datum.get_tensor())
    for device in theirs.devices():
        same("nodes", device, view=list)
        names = ours.nodes(device)
        for name in names:
            for member in ("node_exists", "node_device", "node_op_type"):
                same(member, name)
            same("node_attributes", name, device, view=dict)
            same("debug_watch_keys", name, view=sorted)
            for flag in (False, True):
                same("node_inputs", name, flag)
                same("node_recipients", name, flag)
                same("transitive_inputs", name, flag)
                same("transitive_inputs", name, flag, True)
        for pair in product(names, names):
            # Past a Merge the real reader loses count of its depth, and gives broken paths.
            same("find_some_path", *pair, view=(lambda path: path) if paths else bool)
    return ours, theirs


@pytest.mark.parametrize("debug_ops", [["DebugIdentity"], dumps.ALL_OPS])
def test_a_sessions_runs(tf, tmp_path, debug_ops):
    for folder in dumps.model_runs(tf, tmp_path, debug_ops):
        ours, theirs = assert_agree(tf, folder)
    assert DebugDumpDir(tmp_path).t0 == ours.t0
    found = ours.find(graphdbg.has_inf_or_nan, 1, dumps.CPU1)
    assert [datum.node_name for datum in found] == ["y"]
    for reader in (ours, theirs):
        with pytest.raises(LookupError):
            reader.node_traceback("y")
        reader.set_python_graph(tf.get_default_graph())
        assert reader.python_graph is tf.get_default_graph()
        assert (reader.debug_watch_keys("no"), reader.watch_key_to_data("no")) == ([], [])
        with pytest.raises(KeyError):
            reader.node_traceback("no")
        with pytest.raises(ValueError):
            reader.node_inputs("no")
        with pytest.raises(ValueError):
            reader.find_some_path("y", "z")
    assert ours.node_traceback("y:0") == theirs.node_traceback("y:0")
    with pytest.raises(WatchKeyDoesNotExistInDebugDumpDirError):
        ours.get_tensors("y", 1, "DebugIdentity")


def test_loops(tf, control_flow, tmp_path):
    assert_agree(tf, dumps.loop_run(tf, tmp_path), paths=False)


def test_a_bare_folder_with_and_without_graph_files(tf, tmp_path):
    graphs = dumps.watched_run(tf, tmp_path)
    assert_agree(tf, tmp_path)
    dumps.file_of(tmp_path, "_tfdbg_graph_*").unlink()
    assert_agree(tf, tmp_path, graphs)
    bare = DebugDumpDir(tmp_path)
    assert not bare.loaded_partition_graphs()
    assert bare.get_tensors("y", 0, "DebugIdentity")[0].tolist() == [-2, -3]


def test_validation_minds_unknown_nodes_but_not_time(tf, tmp_path):
    dumps.watched_run(tf, tmp_path)
    path = dumps.file_of(tmp_path, "y_0_*")
    path = path.rename(path.with_name("y_0_DebugIdentity_1"))
    assert DebugDumpDir(tmp_path).t0 == 1
    path.rename(path.with_name("other_0_DebugIdentity_1"))
    with pytest.raises(ValueError, match="validate=False"):
        DebugDumpDir(tmp_path)
    assert DebugDumpDir(tmp_path, validate=False).size == 3


def test_summaries_of_our_own_dumps_are_what_the_debug_ops_write(tf, tmp_path):
    x = tf.placeholder(tf.float32, name="x")
    y = tf.log(x, name="y")
    for k, fed in enumerate([[[1, -1, 0], [0.5, 7, np.inf]], [-1], []]):
        dumps.dumping(tf, tmp_path / f"theirs{k}", dumps.ALL_OPS).run(y, {x: fed})
        graphdbg.record(tf.Session(), tmp_path / f"ours{k}").run(y, {x: fed})
        ours, theirs = (DebugDumpDir(tmp_path / f"{side}{k}") for side in ("ours", "theirs"))
        for op in dumps.ALL_OPS:
            values = (each.get_tensors("y", 0, op)[0] for each in (ours, theirs))
            mine, original = values
            assert (mine.dtype, mine.shape) == (original.dtype, original.shape)
            np.testing.assert_allclose(mine, original)
    assert [(n.name, n.input) for n in ours.partition_graphs()[0].node] == [("x", []), ("y", ["x"])]
