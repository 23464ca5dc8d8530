"""Every release must open these dumps of format 2, whole. Never regenerate them.

The release of commit 98c3131 wrote those in RELEASED, with paths cut short and only the programs'
own sources. as-released.json is what that release read back from them.
"""

import hashlib
import json
import shutil

import numpy as np
import pytest

import graphdbg
from graphdbg.cli.main import main
from graphdbg.commands.state.settings import Settings
from graphdbg.model.graph import Schema
from graphdbg.store.history_file import read_history
from tests.support import ROOT, ask

FIXTURE = ROOT / "tests/fixtures/format-2"
RELEASED = ROOT / "tests/fixtures/format-2-released"
AS_RELEASED = json.loads((RELEASED / "as-released.json").read_text())


def test_what_runs_share_and_what_is_their_own():
    runs = list(graphdbg.open_dump(FIXTURE).runs)
    frozen = np.arange(4200.0).reshape(2, 2100)
    assert all((run.tensor("frozen") == frozen).all() for run in runs)
    assert (runs[1].tensor("t") == frozen.T).all()
    sizes = [run.node("optimizer/addcdiv_").attrs["value"] for run in runs]
    assert sizes == pytest.approx([-0.1 / (1 - 0.9**step) for step in (2, 3, 4)])
    assert [(run.step, run.micro_batch) for run in runs] == [(k, (2, 4)) for k in (11, 12, 13)]


def test_the_framework_and_its_schemas_explain_the_fault():
    dump = graphdbg.open_dump(FIXTURE)
    run = dump.latest
    assert run.graph.translation.framework == "torch"
    assert run.node("clamp").schema == Schema("aten", 0, (0, 2), ("pointwise",))
    report = ask(run, "why", dump=dump)
    assert "gradient of sqrt is singular" in report and "program.py:7   loss = " in report
    assert "result" in ask(run, "tags", dump=dump)


@pytest.mark.parametrize("framework", AS_RELEASED)
def test_every_run_value_and_series_reads_as_its_release_read_it(framework):
    dump, expected = graphdbg.open_dump(RELEASED / framework), AS_RELEASED[framework]
    assert [facts_of(run) for run in dump.runs] == expected["runs"] and not dump.problems
    tags = read_history(dump.root, None).tags
    history = {tag: [str(point.value) for point in tags[tag][""].points] for tag in tags}
    assert history == expected["history"]


def facts_of(run):
    digest = hashlib.sha256()
    for each in run.with_values():
        row = (each.tensor_name, each.iteration, each.dtype, each.shape, run.value(each).tolist())
        digest.update(repr(row).encode())
    return {
        "number": run.number,
        "nodes": len(run.graph.nodes),
        "records": len(run.records),
        "feeds": sorted(name for name, value in run.feeds.items() if value is not None),
        "notes": list(run.notes),
        "values": digest.hexdigest()[:16],
    }


@pytest.mark.parametrize("framework", AS_RELEASED)
def test_the_report_blames_what_its_release_blamed(framework, capsys):
    main(["why", str(RELEASED / framework), "--json"])
    report, expected = json.loads(capsys.readouterr().out), AS_RELEASED[framework]["report"]
    for key in ("run", "origin", "cause", "inputs", "path"):
        assert report[key] == expected[key]
    if framework == "jax":
        assert report["spike"]["leaps"] == expected["spike"]["leaps"]
        assert report["spike"]["samples"] == expected["spike"]["samples"]


def test_a_shared_weight_the_source_and_the_settings():
    dump = graphdbg.open_dump(RELEASED / "torch")
    assert dump.run(1).tensor("0.weight").shape == (64, 72)
    assert "loss = (model(x) / scale)" in ask(dump.latest, "ps train_torch.py")
    settings = Settings(RELEASED / "settings.json")
    assert (settings["mouse_mode"], settings["graph_recursion_depth"]) == (False, 7)


def test_a_shared_weight_is_tested_against_its_name(tmp_path):
    root = shutil.copytree(RELEASED / "torch", tmp_path / "dump")
    (path,) = root.glob("values/*")
    path.write_bytes(path.read_bytes()[:-1] + b"\x41")
    with pytest.raises(graphdbg.GraphdbgError, match=f"{path.name} is damaged"):
        graphdbg.open_dump(root).latest.tensor("0.weight")
