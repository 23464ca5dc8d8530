"""Graphs, sources and weights that the runs of a root share."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import xxhash

import graphdbg
from graphdbg.model.graph import Graph, Kind, Node
from graphdbg.model.run import Missing, RunBuilder
from graphdbg.store import layout
from graphdbg.store.shared_files import SharedFiles
from graphdbg.store.writer import DumpWriter
from tests.store.test_capping import numbers, size_of
from tests.store.test_format_1 import FIXTURE
from tests.support import ask, run_of

WEIGHT = np.arange(24_000, dtype=np.float32).reshape(20, 30, 40)


def run_with(weight=WEIGHT, number=1, tag="", attrs=(), writes=False, **others):
    """A variable `w` and some ops. The tag makes its graph and its source unlike any other's."""
    builder = RunBuilder()
    for name, value in {"w": weight, **others}.items():
        builder.add(name, 0, value)
    if writes:
        builder.add("op", 0, weight + 1, variable="w")
    nodes = [Node("w", "Variable", kind=Kind.VARIABLE), Node("op", f"Op{tag}", attrs=dict(attrs))]
    graph = Graph([*nodes, *(Node(name, "Op") for name in others)], {"a.py": [f"# {tag}"]})
    run = builder.build(graph, (), {})
    run.number = number
    return run


def count(root, folder):
    return len(list(root.glob(f"{folder}/*")))


def assert_whole(root):
    for run in graphdbg.open_dump(root).runs:
        assert not any("graph" in note for note in run.notes)
        assert all(run.graph.sources.values())
        assert all(run.value(record) is not None for record in run.with_values())


def test_attributes_that_change_stay_out_of_the_graph_file(tmp_path):
    writer = DumpWriter(tmp_path)
    given = [{"k": 1}, {"k": True}, {"k": 1.0}, {}, {"k": 0.0, "j": [2]}, {"k": -0.0}, {"k": 1}]
    for attrs in given:
        writer.write(run_with(attrs=attrs))
    assert repr([run.node("op").attrs for run in graphdbg.open_dump(tmp_path).runs]) == repr(given)
    assert count(tmp_path, "graphs") == 1


def test_step_and_micro_batch(tmp_path):
    for fields in ({}, {"step": 0, "micro_batch": (1, 4)}):
        DumpWriter(tmp_path).write(run_of({"a": 1}, **fields))
    found = [(run.step, run.micro_batch) for run in graphdbg.open_dump(tmp_path).runs]
    assert found == [(None, None), (0, (1, 4))]


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.complex64, bool])
@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)])
def test_a_weight_and_its_views_are_stored_once(tmp_path, dtype, axes):
    base = WEIGHT.astype(dtype)
    weight, views = base.transpose(axes), {"t": base.transpose(1, 2, 0), "flat": base.reshape(-1)}
    for writer in [DumpWriter(tmp_path)] * 2 + [DumpWriter(tmp_path)]:
        writer.write(run_with(weight, **views))
    assert size_of(tmp_path) < base.nbytes + 5000
    for name, value in {"w": weight, **views}.items():
        np.testing.assert_array_equal(graphdbg.open_dump(tmp_path).latest.tensor(name), value)
    (path,) = tmp_path.glob("values/*")
    assert safetensors.numpy.load_file(path)["value"].tobytes() == base.tobytes()
    assert (
        xxhash.xxh3_128_hexdigest(path.read_bytes()) == path.stem
        and path.stat().st_mode & 0o077 == 0
    )


@pytest.mark.parametrize("weight", [WEIGHT[::-1], WEIGHT[:, ::2], WEIGHT.astype(">f4")])
def test_odd_layouts(tmp_path, weight):
    DumpWriter(tmp_path).write(run_with(weight, base=WEIGHT))
    run = graphdbg.open_dump(tmp_path).latest
    np.testing.assert_equal((run.tensor("w"), run.tensor("base")), (weight, WEIGHT))


def test_a_change_in_place_is_seen_and_shared_once_it_stays(tmp_path):
    writer, weight = DumpWriter(tmp_path), np.zeros(100_001, np.float32)
    for weight[-1] in [*range(20), *[50] * 20]:
        writer.write(run_with(weight))
    found = [run.tensor("w")[-1] for run in graphdbg.open_dump(tmp_path).runs]
    assert found == [*range(20), *[50] * 20] and count(tmp_path, "values") == 2
    assert size_of(graphdbg.open_dump(tmp_path).entries[-1].path) < 2000


def test_a_value_that_is_nearly_a_weight_is_its_own(tmp_path):
    near = WEIGHT.copy()
    near[0, 0, 1] = -1
    DumpWriter(tmp_path).write(run_with(near=near))
    np.testing.assert_equal(graphdbg.open_dump(tmp_path).latest.tensor("near"), near)


def test_what_the_run_writes_is_not_shared(tmp_path):
    DumpWriter(tmp_path).write(run_with(writes=True))
    assert not count(tmp_path, "values")


def test_the_cap_holds_when_everything_changes(tmp_path):
    for program in range(10):
        writer = DumpWriter(tmp_path, 400_000)
        for step in range(10):
            writer.write(run_with(WEIGHT + program, step, f"{program}{step}" * 5000))
            assert size_of(tmp_path) <= 400_000
    assert count(tmp_path, "graphs") == count(tmp_path, "sources") == len(numbers(tmp_path)) > 5
    assert (graphdbg.open_dump(tmp_path).latest.tensor("w") == WEIGHT + 9).all()
    assert_whole(tmp_path)


def test_a_weight_that_a_fault_keeps_is_paid_for_once(tmp_path):
    writer = DumpWriter(tmp_path, 150_000)
    for number in range(1, 20):
        writer.write(run_with(number=number, x=np.ones(2000)), fault=number == 1)
    assert numbers(tmp_path)[0] == 1 and size_of(tmp_path) <= 150_000
    assert not any(record.missing for record in graphdbg.open_dump(tmp_path).latest.records)


def test_a_weight_over_the_cap_is_dropped(tmp_path):
    DumpWriter(tmp_path, 50_000).write(run_with(t=WEIGHT.T))
    run = graphdbg.open_dump(tmp_path).latest
    assert {record.missing for record in run.records} == {Missing.DROPPED}
    assert not count(tmp_path, "values")


def test_a_root_of_format_1_is_raised_and_its_fault_stays_whole(tmp_path):
    root = shutil.copytree(FIXTURE, tmp_path / "dump")
    (root / "graphs/mine.json").write_text("{}")
    writer = DumpWriter(root, 200_000)
    for number in range(10, 30):
        writer.write(run_with(number=number, tag=str(number) * 5000))
    assert json.loads((root / layout.MARKER).read_text())["format"] == 3
    assert numbers(root)[0] == 2 and count(root, "graphs") == len(numbers(root)) + 1
    assert "program.py:4   loss = " in ask(graphdbg.open_dump(root).run(2), "why")
    assert (root / "graphs/mine.json").exists()


def test_an_index_that_was_laid_out_anew_keeps_its_files(tmp_path):
    index = DumpWriter(tmp_path).write(run_with(), fault=True) / layout.INDEX
    index.write_text(json.dumps(json.loads(index.read_text()), indent=2, sort_keys=True))
    for number in range(2, 6):
        DumpWriter(tmp_path, 250_000).write(run_with(WEIGHT + number, number, str(number)))
    assert numbers(tmp_path) == [1, 5]
    assert_whole(tmp_path)


def test_another_writers_new_run_keeps_its_files(tmp_path):
    first = DumpWriter(tmp_path, 250_000)
    for number in range(1, 5):
        first.write(run_with(number=number, tag=str(number), x=np.ones(8000)))
    DumpWriter(tmp_path).write(run_with(number=99, tag="4", x=np.ones(1)))
    for number in range(5, 9):
        first.write(run_with(WEIGHT + 1, number, str(number), x=np.ones(4000)))
    assert 4 not in numbers(tmp_path) and 99 in numbers(tmp_path)
    assert_whole(tmp_path)


def test_files_that_go_just_before_a_run_shows_are_written_again(tmp_path, monkeypatch):
    publish = DumpWriter._publish

    def sweep_first(*arguments):
        SharedFiles(tmp_path).remove_unused(())
        assert not count(tmp_path, "graphs")
        return publish(*arguments)

    monkeypatch.setattr(DumpWriter, "_publish", sweep_first)
    DumpWriter(tmp_path).write(run_with())
    assert_whole(tmp_path)


def test_a_run_that_shows_while_its_files_are_hidden_gets_them_back(tmp_path, monkeypatch):
    folder = DumpWriter(tmp_path).write(run_with())
    waiting, survey = folder.rename(tmp_path / "waiting"), SharedFiles._survey

    def publish_late(self):
        if not list(tmp_path.glob("graphs/*.json")):
            waiting.rename(folder)
        return survey(self)

    monkeypatch.setattr(SharedFiles, "_survey", publish_late)
    assert SharedFiles(tmp_path).remove_unused(()) and numbers(tmp_path) == [1]
    assert_whole(tmp_path)


def test_writers_at_their_caps_side_by_side(tmp_path):
    def write():
        writer = DumpWriter(tmp_path, 300_000)
        for k in range(150):
            writer.write(run_with(WEIGHT + k // 9 % 3, k, str(k % 7), x=np.ones(8000)))

    with ThreadPoolExecutor(3) as pool:
        [job.result() for job in [pool.submit(write) for _ in range(3)]]
    assert_whole(tmp_path)


@pytest.mark.parametrize("damage", ["cut", "missing", "link"])
def test_a_damaged_value_is_named_and_a_later_program_mends_it(tmp_path, damage):
    DumpWriter(root := tmp_path / "dump").write(run_with())
    (path,) = root.glob("values/*")
    outside = path.rename(tmp_path / "outside")
    if damage == "cut":
        path.write_bytes(outside.read_bytes()[:5000])
    elif damage == "link":
        path.symlink_to(outside)
    with pytest.raises(graphdbg.GraphdbgError, match=path.name):
        graphdbg.open_dump(root).latest.tensor("w")
    DumpWriter(root).write(run_with())
    assert_whole(root)


@pytest.mark.parametrize(
    "fields",
    [
        *({"places": [each]} for each in (["../x", None], ["0" * 32, [0, 0, 1]], [], "ab", 7)),
        *({"attrs": each} for each in ({"absent": {}}, {"op": 1}, [])),
        {"step": "x"},
        {"micro_batch": [1]},
    ],
)
def test_bad_fields_name_the_index(tmp_path, fields):
    index = DumpWriter(tmp_path).write(run_with()) / layout.INDEX
    index.write_text(json.dumps(json.loads(index.read_text()) | fields))
    with pytest.raises(graphdbg.GraphdbgError, match=r"index\.json is damaged"):
        graphdbg.open_dump(tmp_path).latest.tensor("w")


def test_a_saved_run_and_a_copied_root_stand_alone(tmp_path):
    writer = DumpWriter(tmp_path / "first")
    for k in (1, 2):
        writer.write(run_with(attrs={"k": k}, t=WEIGHT.T))
    ask(graphdbg.open_dump(writer.root).latest, f"save {tmp_path / 'saved'}")
    shutil.copytree(writer.root, tmp_path / "copied")
    shutil.rmtree(writer.root)
    for name in ("saved", "copied"):
        run = graphdbg.open_dump(tmp_path / name).latest
        np.testing.assert_equal((run.tensor("w"), run.tensor("t")), (WEIGHT, WEIGHT.T))
        assert run.node("op").attrs == {"k": 2}
