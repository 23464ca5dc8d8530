import json
import stat

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis.extra import numpy as arrays

import graphdbg
from graphdbg.model.notes import IDLE_OPTIMIZER, Note, code_of
from graphdbg.store import shards
from graphdbg.store.writer import DumpWriter
from tests.support import run_of


def read_back(root, values):
    return graphdbg.open_dump(DumpWriter(root).write(run_of(values))).latest


NUMERIC = arrays.boolean_dtypes() | arrays.integer_dtypes() | arrays.floating_dtypes()


@given(
    arrays.arrays(
        NUMERIC | arrays.complex_number_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)
    )
)
def test_any_numeric_array(tmp_path, array):
    run = read_back(tmp_path, {"a": array, "transposed": array.T})
    np.testing.assert_array_equal(run.tensor("a"), array)
    np.testing.assert_array_equal(run.tensor("transposed"), array.T)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4"])
def test_dtypes_that_numpy_lacks(tmp_path, name):
    array = np.array([[1, 2]], getattr(ml_dtypes, name))
    loaded = read_back(tmp_path, {"a": array}).tensor("a")
    assert (loaded.dtype, loaded.tolist()) == (array.dtype, [[1, 2]])


def test_strings_stay_bytes_or_text(tmp_path):
    items = [[b"\xff\0", "损失"], [b"", "a\0"]]
    assert read_back(tmp_path, {"a": np.array(items, object)}).tensor("a").tolist() == items


def test_large_arrays_and_their_views(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_MAPPED_FROM_BYTES", 1000)
    square = np.arange(10_000.0).reshape(100, 100)
    values = {"a": square, "t": square.T, "flat": square.reshape(-1), "t2": (square + 1).T}
    run = read_back(tmp_path, values)
    for name, value in values.items():
        np.testing.assert_array_equal(run.tensor(name), value)
    (file,) = tmp_path.rglob("*.safetensors")
    entries = safetensors.numpy.load_file(file)
    places = json.loads(file.with_name("index.json").read_text())["places"]
    for value, (_, entry, offset, size, _) in zip(values.values(), places, strict=True):
        assert entries[entry][offset : offset + size].tobytes() == value.tobytes()
    assert entries[entry].size == 3 * square.nbytes


def test_files_are_private_plain_json_and_not_named_after_nodes(tmp_path):
    read_back(tmp_path / "dump", {"../secret": [np.nan]})
    for path in [tmp_path / "dump", *tmp_path.rglob("*")]:
        assert "secret" not in path.name and stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
        if path.suffix == ".json":
            json.loads(path.read_text(), parse_constant=pytest.fail)


def test_a_second_program_adds_to_a_root_and_leaves_other_files_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for value in (1, 2):
        DumpWriter(tmp_path).write(run_of({"a": value}))
    dump = graphdbg.open_dump(tmp_path)
    assert [run.tensor("a") for run in dump.runs] == [1, 2] and dump.run(1).tensor("a") == 2
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert len(list((tmp_path / "graphs").iterdir())) == 1


def test_one_runs_folder_opens_at_that_run(tmp_path):
    writer = DumpWriter(tmp_path)
    first = writer.write(run_of({"a": 1}))
    writer.write(run_of({"a": 2}, number=2))
    assert graphdbg.open_dump(first).latest.number == 1


@pytest.mark.parametrize(("path", "message"), [("absent", "does not exist"), (".", "not a dump")])
def test_what_is_no_dump(tmp_path, path, message):
    with pytest.raises(graphdbg.GraphdbgError, match=message):
        graphdbg.open_dump(tmp_path / path)


def test_a_runs_facts_and_the_codes_of_its_notes(tmp_path):
    facts = {"loss": "a:0", "batch": {"x:0": 1, "y:0": None}, "loss_scale": np.float32(1024)}
    notes = (Note("some-code", "Reworded."), str(IDLE_OPTIMIZER))
    folder = DumpWriter(tmp_path).write(run_of({"a": 1.0}, notes=notes, **facts))
    run = graphdbg.open_dump(tmp_path).latest
    assert facts.items() <= vars(run).items() and run.notes == notes
    assert list(map(code_of, run.notes)) == ["some-code", ""]
    index = json.loads((folder / "index.json").read_text())
    del index["note_codes"]  # as in formats 1 and 2
    (folder / "index.json").write_text(json.dumps(index))
    assert graphdbg.open_dump(tmp_path).latest.has_note(IDLE_OPTIMIZER)
