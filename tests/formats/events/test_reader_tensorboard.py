import math
import os
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from graphdbg.formats import protos
from graphdbg.formats.events import records
from graphdbg.formats.events.reader import LogFolder
from graphdbg.formats.events.summaries import Decoder
from graphdbg.formats.events.writer import encode_points
from graphdbg.model.history import MOST_POINTS, point_of

NUMBERS = np.random.default_rng(0).normal(3, 2, 5000).astype(np.float32)


def record(step, value, tag="loss"):
    summary = {"value": [{"tag": tag, "simple_value": value}]}
    event = protos.message_class("Event")(step=step, summary=summary)
    return records.framed(event.SerializeToString())


def loaded(folder):
    logs = LogFolder(folder)
    logs.refresh()
    return logs


def pairs(logs, tag="loss", source=""):
    return [point[:2] for point in logs.history.tags[tag][source].points]


def check_histogram(logs, source=""):
    (point,) = logs.history.tags["w"][source].points
    spread = point.spread
    assert (point.step, sum(spread.counts)) == (7, NUMBERS.size)
    assert (spread.min, spread.max) == pytest.approx((NUMBERS.min(), NUMBERS.max()))
    assert (point.value, spread.std) == pytest.approx((NUMBERS.mean(), NUMBERS.std()), rel=0.01)
    assert spread.counts == pytest.approx(np.histogram(NUMBERS, 30)[0], abs=40)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "events.out.tfevents.100.host"


def test_tensorflow_1_files(tf, tmp_path):
    x = tf.placeholder(tf.float32, name="x")
    loss, histogram = tf.summary.scalar("loss", x * 2), tf.summary.histogram("w", NUMBERS)
    with tf.Session() as sess, tf.summary.FileWriter(str(tmp_path / "a/b"), sess.graph) as writer:
        for step in (1, 2):
            writer.add_summary(sess.run(loss, {x: step}), step)
        writer.add_summary(sess.run(histogram), 7)
    logs = loaded(tmp_path)
    assert pairs(logs, source="a/b") == [(1, 2), (2, 4)]
    assert logs.graph.node("mul").inputs == ("x:0", "mul/y:0")
    check_histogram(logs, "a/b")


def test_tensorflow_2_files(tmp_path):
    import tensorflow as tf

    writer = tf.summary.create_file_writer(str(tmp_path))
    with writer.as_default():
        for step in range(3):
            tf.summary.scalar("loss", step / 2, step)
        tf.summary.histogram("w", NUMBERS, 7)
        tf.summary.text("note", "hello", 1)
        tf.summary.trace_on()
        tf.function(lambda x: tf.square(x, name="squared"), autograph=False)(tf.constant(2.0))
        tf.summary.trace_export("trace", 0)
    writer.close()
    logs = loaded(tmp_path)
    assert (sorted(logs.history.tags), logs.problems) == (["loss", "w"], [])
    assert pairs(logs) == [(0, 0), (1, 0.5), (2, 1)]
    assert logs.graph.node("squared").op_type == "Square"
    check_histogram(logs)


def test_tensorflow_names_a_plugin_only_at_a_tags_first_event(tf, tmp_path):
    from tensorboard.plugins.scalar.summary_v2 import scalar_pb

    with tf.summary.FileWriter(str(tmp_path)) as writer:
        for step in range(3):
            writer.add_summary(scalar_pb("loss", step + 0.5).SerializeToString(), step)
    assert next(tmp_path.iterdir()).read_bytes().count(b"scalars") == 1
    assert pairs(loaded(tmp_path)) == [(0, 0.5), (1, 1.5), (2, 2.5)]


@pytest.mark.filterwarnings("ignore")
def test_torch_files(tmp_path):
    import torch
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("loss", 0.25, 1)
        writer.add_scalar("loss", 0.125, 2, new_style=True, double_precision=True)
        writer.add_histogram("w", NUMBERS, 7)
        writer.add_graph(torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.ones(1, 2))
    logs = loaded(tmp_path)
    assert pairs(logs) == [(1, 0.25), (2, 0.125)]
    assert "aten::linear" in {node.op_type for node in logs.graph.nodes.values()}
    check_histogram(logs)


def test_a_cut_record_is_waited_for(path):
    data = record(1, 1) + record(2, 2)
    logs, gains = loaded(path.parent), []
    for size in range(1, len(data) + 1):
        path.write_bytes(data[:size])
        gains += [size] * logs.refresh()
    assert gains == [len(data) // 2, len(data)]
    assert (pairs(logs), logs.problems, logs.refresh()) == ([(1, 1), (2, 2)], [], False)


def test_any_corrupt_byte_costs_only_its_record(path):
    for position in range(len(record(2, 2))):
        middle = bytearray(record(2, 2))
        middle[position] ^= 0x55
        path.write_bytes(record(1, 1) + middle + record(3, 3))
        logs = loaded(path.parent)
        assert pairs(logs) == [(1, 1), (3, 3)]
        assert logs.problems == [f"{path} has a corrupt record, which was skipped."]


def test_a_record_over_the_limit_is_skipped(path):
    length = struct.pack("<Q", records.MAX_RECORD_BYTES + 1)
    with path.open("wb") as file:
        file.write(length + records.framed(length)[-4:])
        file.seek(records.MAX_RECORD_BYTES + 5, os.SEEK_CUR)
        file.write(record(1, 1))
    logs = loaded(path)
    assert pairs(logs) == [(1, 1)] and "over the limit of 256 MiB" in logs.problems[0]


def test_malformed_events_are_reported_and_the_rest_loads(path):
    event = protos.message_class("Event")
    histogram = {"value": [{"tag": "w", "histo": {"bucket": [-1], "bucket_limit": [1]}}]}
    events = [event(summary=histogram), event(graph_def=b"\xff")]
    bad = [b"\xff" * (1 << 19), *(each.SerializeToString() for each in events)]
    path.write_bytes(b"".join(map(records.framed, bad)) + record(1, 1))
    logs = loaded(path.parent)
    assert (pairs(logs), len(logs.problems)) == ([(1, 1)], 3)


def test_a_later_file_restarts_the_steps(path):
    path.write_bytes(record(2, 20) + record(3, 30))
    path.with_name("events.out.tfevents.99.host").write_bytes(
        b"".join(record(k, k) for k in range(5))
    )
    (path.parent / "loop").symlink_to(path.parent)
    logs = loaded(path.parent)
    assert pairs(logs) == [(0, 0), (1, 1), (2, 20), (3, 30)]
    assert list(logs.history.tags["loss"]) == [""]


def test_a_long_file_is_thinned_but_keeps_its_spike_and_its_nan(path):
    special = {777: 1e6, 5555: math.nan}
    path.write_bytes(b"".join(record(k, special.get(k, 1)) for k in range(20_000)))
    logs, told = LogFolder(path.parent), []
    logs.refresh(lambda done, total: told.append(done / total))
    values = dict(pairs(logs))
    assert len(values) <= MOST_POINTS and values[777] == 1e6 and math.isnan(values[5555])
    assert logs.history.tags["loss"][""].count == 20_000
    assert told == sorted(told) and told[0] < told[-1] == 1


@given(arrays(np.float32, st.integers(2, 40), elements=st.floats(-1e6, 1e6, width=32)))
def test_a_histogram_reads_back_as_it_was_written(array):
    point = point_of(0, array)
    (value,) = protos.parse("Summary", encode_points({"w": point})).value
    back = Decoder().point(0, value)
    assert back.spread[1:] == point.spread[1:] and back.value == pytest.approx(point.value)


@pytest.mark.parametrize("value", [1e300, 1e-300])
def test_minis_summaries_stay_as_tensorflows_are(tf, mini, value):
    def summaries(engine):
        x = engine.constant(np.float64(value))
        made = engine.Session().run(
            [engine.summary.scalar("s", x), engine.summary.histogram("h", x)]
        )
        scalar, histogram = (protos.parse("Summary", each).value[0] for each in made)
        return scalar, histogram.histo.min, histogram.histo.max

    assert summaries(mini) == summaries(tf)
