"""Every release must open these dumps of format 1, whole. Never regenerate them."""

import json

import numpy as np
import pytest

import graphdbg
from graphdbg.model.run import Missing
from tests.support import ROOT, ask, python, rows

FIXTURE = ROOT / "tests/fixtures/format-1"


def test_training_runs_with_their_source_and_history():
    dump = graphdbg.open_dump(FIXTURE)
    first, second, _ = dump.runs
    assert [(entry.number, entry.fault) for entry in dump.entries] == [
        (1, False),
        (2, True),
        (3, False),
    ]
    assert (first.tensor("loss"), first.feeds["x:0"].tolist()) == (4, [4, 2])
    assert first.tensor("word")[()].decode() == "损失"
    assert first.value(first.writes["w"][0]).tolist() == [0.5, 1.75]
    report = ask(second, "why", dump=dump)
    assert "gradient of Sqrt is singular" in report and "program.py:4   loss = " in report
    assert "histogram 2 2 1.125 w:0" in rows(ask(second, "tags", dump=dump))


def test_every_other_field():
    run = graphdbg.open_dump(FIXTURE).latest
    assert (run.tensor("alias").dtype.name, run.tensor("a").tolist()) == ("bfloat16", [1.5, np.inf])
    assert run.tensor("loop", 0).tolist() == list(range(5000)) and run.tensor("loop", 1) == 2j
    assert run.record("loop", 1).source == ("a:0", 0)
    assert [run.record(name).missing for name in ("handle", "big")] == [
        Missing.HANDLE,
        Missing.DROPPED,
    ]
    assert (run.non_finite[4], run.summaries[4]) == ((1, 0, 0, 0), (0, 0, 99_999, 2, 2, 2, 0))
    assert (run.error, run.notes) == (("OpError", "it failed", "loop"), ("a note",))
    assert (run.timings, run.unreproduced) == ([("a", "Op", "cpu", 0, 1, 2)], ("a:0",))
    assert (run.node("a").attrs, run.node("a").device) == ({"k": [1]}, "cpu")
    assert run.node("big").control_inputs == ("a",)


@pytest.mark.parametrize("framework", ["tensorflow", "onnx", "torch"])
def test_why_follows_elements_past_a_decoy_with_no_framework_installed(framework):
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["tensorflow", "onnx", "onnxruntime", "torch"]))
from graphdbg.cli.main import main
main(["why", {f"{FIXTURE}-{framework}"!r}, "--json"])"""
    answer = json.loads(python("-c", program).stdout)
    assert answer["origin"]["node"] in ("origin", "div") and not answer["other_origins"]
    assert answer["cause"].startswith("division by zero: 1 of 4 elements, first at [0, 0]")
