"""A restart that `purge_step` marks, from PyTorch's writer, against TensorBoard's reader."""

import numpy as np
import pytest
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import (
    STORE_EVERYTHING_SIZE_GUIDANCE,
    EventAccumulator,
)
from tensorboard.summary.writer import event_file_writer
from torch.utils.tensorboard import SummaryWriter

from graphdbg.formats import protos
from graphdbg.formats.events.reader import LogFolder
from graphdbg.formats.events.records import framed


def log(writer, steps, everything=True):
    for step in steps:
        writer.add_scalar("loss", step, step)
        if everything:
            writer.add_scalar("old_style", step, step)
            writer.add_scalar("new_style", step, step, new_style=True)
            writer.add_histogram("weights", np.arange(5.0), step, bins=3)
    writer.flush()


@pytest.fixture(autouse=True)
def file_names_in_order(monkeypatch):
    """Files of one second differ by a counter, and TensorBoard would read 10 before 9."""
    monkeypatch.setattr(event_file_writer._global_uid, "_value", 1000)


def train(folder, steps, purge_step=None, everything=True):
    with SummaryWriter(folder, purge_step=purge_step) as writer:
        log(writer, steps, everything)


def write_events(folder, *events):
    event = protos.message_class("Event")
    data = b"".join(framed(event(**each).SerializeToString()) for each in events)
    (folder / "events.out.tfevents.1.host").write_bytes(data)


def scalar(step):
    return {"step": step, "summary": {"value": [{"tag": "loss", "simple_value": 1}]}}


def start(step):
    return {"step": step, "session_log": {"status": "START"}}


class Readers:
    def __init__(self, folder):
        self.ours = LogFolder(folder)
        self.theirs = EventAccumulator(str(folder), STORE_EVERYTHING_SIZE_GUIDANCE)

    def agreed_steps(self):
        self.ours.refresh()
        theirs = self.theirs.Reload()
        kinds = {"scalars": theirs.Scalars, "histograms": theirs.Histograms}
        wanted = {
            tag: [event.step for event in events(tag)]
            for kind, events in kinds.items()
            for tag in theirs.Tags()[kind]
        }
        if theirs.Tags()["tensors"]:  # this reader forgets to purge them; the server's does not
            wanted["new_style"] = wanted["old_style"]
        found = {tag: sources[""] for tag, sources in self.ours.history.tags.items()}
        assert {tag: [p.step for p in each.points] for tag, each in found.items()} == wanted
        assert all(each.count == len(each.points) for each in found.values())
        return wanted


@pytest.mark.parametrize("is_open", [False, True], ids=["afterwards", "while open"])
@pytest.mark.parametrize("resumed", [[], [6, 7], [12]])
@pytest.mark.parametrize("purge_step", [0, 6, 9, 11])
def test_every_kind_of_tag_is_purged(tmp_path, purge_step, resumed, is_open):
    resumed = [step for step in resumed if step >= purge_step]
    readers = Readers(tmp_path)
    train(tmp_path, range(10))
    if is_open:
        readers.agreed_steps()
    train(tmp_path, resumed, purge_step, everything=False)
    kept = list(range(min(purge_step, 10)))
    others = dict.fromkeys(["old_style", "new_style", "weights"], kept)
    assert readers.agreed_steps() == {"loss": kept + resumed, **others}


def test_several_restarts_with_a_file_that_grows(tmp_path):
    readers = Readers(tmp_path)
    train(tmp_path, range(10), purge_step=0)
    train(tmp_path, range(8, 12), purge_step=8)
    with SummaryWriter(tmp_path, purge_step=3) as writer:
        writer.flush()
        assert readers.agreed_steps()["weights"] == [0, 1, 2]
        log(writer, [5, 20])
        assert readers.agreed_steps()["weights"] == [0, 1, 2, 5, 20]


def test_the_servers_reader_agrees_on_every_kind(tmp_path):
    train(tmp_path, range(10), purge_step=0)  # it passes over the first mark
    train(tmp_path, [7], purge_step=4, everything=False)
    sizes = plugin_event_accumulator.STORE_EVERYTHING_SIZE_GUIDANCE
    server = plugin_event_accumulator.EventAccumulator(str(tmp_path), sizes).Reload()
    wanted = {tag: [e.step for e in server.Tensors(tag)] for tag in server.Tags()["tensors"]}
    assert Readers(tmp_path).agreed_steps() == wanted and wanted["new_style"] == [0, 1, 2, 3]


def test_what_the_old_program_still_writes_is_left_out(tmp_path):
    readers = Readers(tmp_path)
    with SummaryWriter(tmp_path) as old:
        log(old, range(5))
        train(tmp_path, [3], purge_step=3)
        readers.agreed_steps()
        log(old, [5, 6])
    assert readers.agreed_steps()["loss"] == [0, 1, 2, 3]


def test_other_folders_are_not_purged(tmp_path):
    logs = LogFolder(tmp_path)
    with SummaryWriter(tmp_path / "eval") as other:
        log(other, range(4))
        train(tmp_path / "train", range(4))
        train(tmp_path / "train", [], purge_step=1)
        logs.refresh()
        log(other, [4])
    logs.refresh()
    counts = {source: each.count for source, each in logs.history.tags["loss"].items()}
    assert counts == {"eval": 5, "train": 1}


@pytest.mark.parametrize(
    ("version", "status", "steps"),
    [
        ("2", "START", [1]),
        ("2", "CHECKPOINT", [1, 2]),
        ("1", "START", [1, 2]),
        ("x", "START", [1, 2]),
    ],
)
def test_only_a_start_in_version_2_is_a_restart(tmp_path, version, status, steps):
    mark = {"step": 2, "session_log": {"status": status}}
    write_events(tmp_path, {"file_version": f"brain.Event:{version}"}, scalar(1), scalar(2), mark)
    assert Readers(tmp_path).agreed_steps() == {"loss": steps}


def test_thinned_points_leave_the_count_too(tmp_path):
    scalars = map(scalar, range(0, 50_000, 10))
    write_events(tmp_path, {"file_version": "brain.Event:2"}, *scalars, start(12_345))
    logs = LogFolder(tmp_path)
    logs.refresh()
    series = logs.history.tags["loss"][""]
    assert series.count == 1235 > len(series.points) and series.points[-1].step < 12_345
