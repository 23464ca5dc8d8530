"""Every release must open this dump of format 2, whole. Never regenerate it."""

import numpy as np
import pytest

import graphdbg
from graphdbg.model.graph import Schema
from tests.support import ROOT, ask

FIXTURE = ROOT / "tests/fixtures/format-2"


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
