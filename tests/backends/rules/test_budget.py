import numpy as np
import pytest

from graphdbg.backends.rules import budget
from graphdbg.model.graph import Graph, Node

SIZE = 4000


def test_the_limit_of_a_container_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "_CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("file 9\nanon 1000\nanon_thp 0\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert 10**7 < budget.room(keeps_all=True) < 10**14
    assert budget.room(keeps_all=False) <= budget.BYTES_AT_A_FAULT
    assert budget.room(keeps_all=True, free_on_device=1000) == pytest.approx(400)
    (tmp_path / "memory.max").write_text("11000\n")
    assert budget.room(keeps_all=True) == pytest.approx(4000)


def chain(monkeypatch, fills, keeps_all=False):
    """A run in which each op takes the one before, with room for 10 values and 20 recent ones."""
    monkeypatch.setattr(budget, "room", lambda keeps_all: 10 * SIZE)
    monkeypatch.setattr(budget, "RECENT_BYTES", 20 * SIZE)
    monkeypatch.setattr(budget, "BYTES_AT_A_FAULT", 30 * SIZE)
    builder, given = budget.BudgetedBuilder(keeps_all), {}
    for k, fill in enumerate(fills):
        value = np.full(SIZE // 4, fill, np.float32)
        builder.add(f"op{k}", 0, value)
        builder.note_op(given, [k])
        given = {k: value}
    return builder.build(Graph(Node(f"op{k}", "Op") for k in range(len(fills))), (), {})


def kept(run):
    return [record.order for record in run.with_values()]


def test_what_fits_is_kept_whole_and_unread(monkeypatch):
    run = chain(monkeypatch, [1] * 10, keeps_all=True)
    assert kept(run) == list(range(10)) and run.counted is None and not run.notes


def test_past_the_room_the_start_of_a_fault_stays_and_the_rest_leaves_its_counts(monkeypatch):
    run = chain(monkeypatch, [2] * 100 + [np.nan] * 100)
    assert kept(run) == [*range(10), *range(87, 101), *range(180, 200)]
    assert list(run.non_finite) == list(range(100, 200)) and run.summaries[50].mean == 2


def test_masks_do_not_crowd_out_the_first_nan(monkeypatch):
    run = chain(monkeypatch, [1, -np.inf] * 200 + [np.nan] * 100)
    assert {398, 399, 400} <= set(kept(run)) and len(kept(run)) <= 10 + 20 + 2 * 30


def test_whoever_asked_for_every_value_is_told(monkeypatch):
    assert chain(monkeypatch, [1] * 31, keeps_all=True).notes == (budget.SHORT_OF_MEMORY,)
