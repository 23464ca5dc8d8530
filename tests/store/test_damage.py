"""A dump that is damaged, or that someone has made to do harm."""

import contextlib
import functools
import json
import os
import shutil
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import graphdbg
from graphdbg.cli import main as cli
from graphdbg.cli.main import main
from graphdbg.model.notes import IDLE_OPTIMIZER
from graphdbg.store import layout
from graphdbg.store.history_file import read_history
from graphdbg.store.writer import DumpWriter
from graphdbg.ui import plain
from tests.store.test_format_1 import FIXTURE
from tests.support import run_of

TOUR = [
    "runs", "lt", "pt a -s", "pt big", "pt loop -n 1", "ni -a -d -t a", "why",
    "lp", "ri", "runs 2", "lt -s dump_size",
    "why", "pt root -a -s", "pf x", "ni -a -t root", "li -r loss", "lo -r w",
    "ls", "ps program.py", "graph",
    "tags", "plot loss", "hist -r w", "hist root", "heat w", "diff 1",
    "runs -f harmful_inf_or_nan",
]  # fmt: skip
READERS = {
    "sources": ["ni -a -d -t a", "why", "runs 2", "why", "ni -a -t root", "ls", "ps program.py"],
    "history": ["why", "runs 2", "why", "tags", "plot loss", "hist -r w", "hist root"],
}
"""The commands of the tour that read these folders."""


@pytest.fixture
def root(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "dump")


@pytest.fixture(autouse=True)
def quick_commands(monkeypatch):
    """There are 10,000, and neither the parser nor the thread that shows progress reads a dump."""
    monkeypatch.setattr(cli, "build_parser", functools.cache(cli.build_parser))
    monkeypatch.setattr(plain, "ticking", lambda message: contextlib.nullcontext(lambda news: None))


def tour(root, capsys, commands=TOUR):
    main(["open", str(root), *(word for typed in commands for word in ("-c", typed))])
    main(["why", str(root), "--json"])
    output = "".join(capsys.readouterr())
    assert "graphdbg itself failed" not in output
    return output


@pytest.mark.parametrize("damage", ["cut", "garbled", "missing"])
@pytest.mark.parametrize(
    "pattern",
    [
        "graphdbg.json",
        "graphs/*",
        "sources/*",
        "history/*",
        "run_*_2_fault/index.json",
        "run_*_2_fault/tensors*",
    ],
)
def test_a_damaged_file_is_named_and_the_rest_opens(root, capsys, pattern, damage):
    path = max(root.glob(pattern), key=lambda each: each.stat().st_size)
    data = path.read_bytes()
    path.unlink()
    if damage != "missing":
        path.write_bytes(data[: len(data) // 2] if damage == "cut" else b"\xff" * 12 + data[12:])
    is_unknowable = (pattern, damage) == ("history/*", "missing")
    assert str(path) in tour(root, capsys) or is_unknowable
    assert graphdbg.open_dump(root).run(1).tensor("loss") == 4


def test_a_newer_format_says_to_upgrade(root):
    (root / "graphdbg.json").write_text('{"format": 4}')
    with pytest.raises(graphdbg.GraphdbgError, match="Upgrade graphdbg"):
        graphdbg.open_dump(root)


def places_in(nest):
    if isinstance(nest, dict | list):
        for key in nest if isinstance(nest, dict) else range(min(len(nest), 4)):
            yield nest, key
            yield from places_in(nest[key])


ODD = [
    None,
    True,
    -1,
    0,
    1,
    7,
    10**30,
    1e308,
    "",
    "\x1b[2J",
    "../..",
    "x:0",
    [],
    [[]],
    [0],
    {},
    {"0": 0},
]


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    """One of each format. The last holds the runs of the first, and what only it can store."""
    old, writer = graphdbg.open_dump(FIXTURE), DumpWriter(tmp_path_factory.mktemp("format-3"))
    facts = {"loss": "loss:0", "batch": {"x:0": 0}, "loss_scale": 2.0, "notes": (IDLE_OPTIMIZER,)}
    for entry in old.entries:
        writer.write(replace(entry.read(), **facts), entry.fault)
    writer.write_history(old.run(1).session, read_history(FIXTURE, None))
    return {1: FIXTURE, 2: FIXTURE.with_name("format-2"), 3: writer.root}


@pytest.mark.parametrize("version", [1, 2, 3])
@settings(max_examples=100)
@given(st.randoms(use_true_random=False), st.integers(0, 10**6), st.sampled_from(ODD))
def test_any_field_of_any_file_may_be_anything(
    dumps, tmp_path, capsys, version, random, choice, value
):
    shutil.rmtree(tmp_path / "dump", ignore_errors=True)
    root = shutil.copytree(dumps[version], tmp_path / "dump")
    path = random.choice(sorted(root.rglob("*.json")))
    content = layout.read_json(root, path)  # without its checksum
    places = list(places_in(content))
    nest, key = places[choice % len(places)]
    nest[key] = value
    path.write_bytes(data := json.dumps(content).encode())
    if path.parent.name == "graphs":  # as one who means harm would, make its name match
        for index in root.glob("*/index.json"):
            index.write_text(index.read_text().replace(path.stem, layout.digest_of(data)))
        path.rename(path.with_stem(layout.digest_of(data)))
    assert "\x1b" not in tour(root, capsys, READERS.get(path.parent.name, TOUR))


@given(st.randoms(use_true_random=False))
def test_any_byte_of_a_shard_may_be_anything(tmp_path, capsys, random):
    shutil.rmtree(tmp_path / "dump", ignore_errors=True)
    root = shutil.copytree(FIXTURE, tmp_path / "dump")
    path = random.choice(sorted(root.rglob("*.safetensors")))
    data = bytearray(path.read_bytes())
    data[random.randrange(min(len(data), 500))] = random.randrange(256)
    path.write_bytes(data)
    assert "Run #3" in tour(root, capsys)


@pytest.mark.parametrize(
    "pattern", ["sources/*", "run_*_2_fault/tensors*", "run_*_2_fault", "history"]
)
def test_a_link_out_of_the_dump_is_not_followed(root, tmp_path, capsys, pattern):
    path = next(root.glob(pattern))
    path.symlink_to(path.rename(tmp_path / "outside"))
    assert "a link to a place outside the dump" in tour(root, capsys)


def test_a_pipe_in_place_of_a_file_does_not_hang_the_reader(root, capsys):
    path = next(root.glob("run_*_3/index.json"))
    path.unlink()
    os.mkfifo(path)
    assert "not a regular file" in tour(root, capsys)


def test_limits_are_refused_quickly_and_clearly(root, capsys):
    next(root.glob("run_*_3/index.json")).write_text("[" * 100_000)
    os.truncate(next(root.glob("run_*_1/index.json")), layout.MAX_JSON_BYTES + 1)
    output = tour(root, capsys)
    assert "nested too deeply" in output and "over the limit of 1 GiB" in output


def test_opening_writes_nothing_and_reads_no_source_from_outside(
    root, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "program.py").write_text("SECRET\n" * 20)
    shutil.rmtree(root / "sources")
    before = sorted(tmp_path.rglob("*"))
    assert "SECRET" not in tour(root, capsys) and sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    "value",
    [
        np.full(3, 4.5),
        np.full((300, 600), 4.5).T,
        np.full(3, 4.5, ml_dtypes.bfloat16),
        np.array([b"some text"], object),
    ],
    ids=["small", "large", "bfloat16", "string"],
)
def test_one_changed_bit_is_named_and_other_values_still_read(tmp_path, capsys, value):
    run = run_of({"a": value, "b": np.full(3, 7.25)}, feeds={"a:0": value})
    (path,) = DumpWriter(tmp_path).write(run).glob("*.safetensors")
    data = bytearray(path.read_bytes())
    data[data.rindex(value.flat[0] if value.dtype == object else value.flat[:1].tobytes())] ^= 1
    path.write_bytes(data)
    run = graphdbg.open_dump(tmp_path).latest
    for read in (lambda: run.tensor("a"), lambda: run.feeds["a:0"]):
        with pytest.raises(graphdbg.GraphdbgError, match=f"{path} is damaged: a:0 does not match"):
            read()
    assert run.tensor("b").tolist() == [7.25] * 3
    assert main(["open", str(tmp_path), "-c", "pt a"]) == 1
    assert "checksum" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("pattern", "old", "new"),
    [
        ("run_*_2_fault/index.json", b'"loss_scale":2.0', b'"loss_scale":3.0'),
        ("history/*", b'"count":', b'"count":7'),
        ("graphs/*", b'"Sqrt"', b'"Sqrd"'),
    ],
)
def test_a_change_that_leaves_a_file_well_formed_is_named(
    dumps, tmp_path, capsys, pattern, old, new
):
    root = shutil.copytree(dumps[3], tmp_path / "dump")
    path = next(each for each in root.glob(pattern) if old in each.read_bytes())
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    assert f"{path} is damaged or cut short (it" in tour(root, capsys)
