import numpy as np
import pytest

import graphdbg
from graphdbg.backends.onnx.replay.segment import Segment
from graphdbg.backends.rules import budget
from tests.backends.onnx.models import loop_body, node, session

SIZE = 1000


def test_values_that_do_not_fit_are_captured_in_portions(monkeypatch):
    nodes = [node("Tanh", f"t{k}" if k else "x", f"t{k + 1}") for k in range(30)]
    body = loop_body([node("Neg", "v", "minus"), node("Log", "minus", "w", "log")], ["v"], ["w"])
    nodes += [node("Loop", "n  t30", "looped", "loop", body=body), node("Add", "looped t1", "y")]
    fetched, run = [], Segment.run

    def counting(*arguments):
        found = run(*arguments)
        fetched.append(sum(np.size(each) for each in found[0].values()))
        return found

    monkeypatch.setattr(Segment, "run", counting)
    monkeypatch.setattr(budget, "room", lambda keeps_all: 10 * 4 * SIZE)
    monkeypatch.setattr(budget, "RECENT_BYTES", 4 * 4 * SIZE)
    with pytest.raises(graphdbg.NumericsError, match=r"Origin +loop/log") as raised:
        graphdbg.guard(session(nodes, n=np.int64(1))).run(None, {"x": np.ones(SIZE, np.float32)})
    dumped = graphdbg.open_dump(raised.value.dump_path).latest
    assert len(fetched) > 6 and max(fetched) < 6 * SIZE and not dumped.notes
    assert dumped.tensor("t2")[0] == pytest.approx(np.tanh(np.tanh(1)))
    assert dumped.record("t20").missing and np.isnan(dumped.tensor("y")).all()
