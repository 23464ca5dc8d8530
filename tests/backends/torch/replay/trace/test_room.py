import pytest
import torch

import graphdbg
from graphdbg.backends.torch.replay.trace import retention, room
from tests.support import ask


def test_the_limit_of_a_container_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(room, "_CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("file 9\nanon 1000\nanon_thp 0\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert 10**7 < room.bytes_to_capture() < 10**14
    (tmp_path / "memory.max").write_text("11000\n")
    assert room.bytes_to_capture() == pytest.approx(4000)


@pytest.mark.parametrize(("capacity", "is_whole"), [(10**6, False), (10**8, True)])
def test_a_step_that_does_not_fit_keeps_its_beginning_and_its_fault(
    capacity, is_whole, tmp_path, monkeypatch
):
    monkeypatch.setattr(room, "bytes_to_capture", lambda: capacity)
    monkeypatch.setattr(retention, "MOST_BYTES_HELD", 10**5)
    monkeypatch.setattr(retention, "MOST_BYTES_KEPT", 10**6)

    def step(x):
        for _ in range(100):
            x = x.cos()
        return (x - 1).log()

    graphdbg.record(step, tmp_path)(torch.ones(10_000))
    run = graphdbg.open_dump(tmp_path).latest
    assert run.tensor("cos_5").shape == (10_000,)
    assert bool(run.record("cos_50").missing) == bool(run.notes) != is_whole
    assert "0.739" in ask(run, "pt cos_50") and "log of a negative number" in ask(run, "why")
