import numpy as np
import pytest

import graphdbg
from graphdbg.formats.events.reader import LogFolder


def build(engine):
    x = engine.placeholder(engine.float32, [None], name="x")
    with engine.name_scope("layer"):
        engine.summary.histogram("the values", x)
        engine.summary.scalar("total", engine.reduce_sum(x))
        engine.summary.scalar("total", engine.size(x))
    return x, engine.summary.merge_all()


def test_summaries_are_those_of_tensorflow(engine):
    assert engine.summary.merge_all() is None
    x, merged = build(engine)
    assert merged.name == "Merge/MergeSummary:0"
    spread, *scalars = engine.Summary.FromString(engine.Session().run(merged, {x: [1, 2, 5]})).value
    assert [(v.tag, v.simple_value) for v in scalars] == [("layer/total", 8), ("layer/total_1", 3)]
    histogram = spread.histo
    assert (spread.tag, histogram.min, histogram.max) == ("layer/the_values", 1, 5)
    moments = (histogram.num, sum(histogram.bucket), histogram.sum, histogram.sum_squares)
    assert moments == pytest.approx((3, 3, 8, 30))


def test_a_nan_fails_a_histogram_as_in_tensorflow(engine):
    x, merged = build(engine)
    with pytest.raises(
        engine.errors.InvalidArgumentError, match="Nan in summary histogram for: layer"
    ):
        engine.Session().run(merged, {x: [1, np.nan]})


@pytest.mark.parametrize("how", ["wrap", "guard", "record"])
def test_a_program_writes_the_same_tensorboard_file_when_debugged(engine, how, tmp_path):
    x, merged = build(engine)
    bare = engine.Session()
    options = {"commands": ["run"] * 4} if how == "wrap" else {}
    debugged = getattr(graphdbg, how)(bare, dump_root=tmp_path / "dump", **options)
    for name, sess in {"bare": bare, "debugged": debugged}.items():
        with engine.summary.FileWriter(str(tmp_path / "logs" / name), sess.graph) as writer:
            for step in range(3):
                writer.add_summary(sess.run(merged, {x: [step, 0]}), np.int64(step))
            writer.add_summary(
                engine.Summary(value=[engine.Summary.Value(tag="own", simple_value=2)]), 4
            )
            writer.flush()
    logs = LogFolder(tmp_path / "logs")
    logs.refresh()
    tags = logs.history.tags
    assert [point[:2] for point in tags["layer/total"]["debugged"].points] == [
        (0, 0),
        (1, 1),
        (2, 2),
    ]
    assert tags["own"]["debugged"].points[0][:2] == (4, 2) and len(tags) == 4
    assert all(each["bare"].points == each["debugged"].points for each in tags.values())
    assert logs.graph.node("layer/total").op_type == "ScalarSummary"


def test_tensorflow_reads_the_built_in_writers_file(mini, tmp_path):
    from tensorflow.compat.v1.train import summary_iterator

    loss = mini.summary.scalar("loss", 0.0)
    with mini.summary.FileWriter(tmp_path, loss.graph) as writer:
        writer.add_summary(mini.Session().run(loss), 3)
        with pytest.raises(TypeError, match="the result of running"):
            writer.add_summary(loss)
    version, graph, event = summary_iterator(str(next(tmp_path.iterdir())))
    assert version.file_version == "brain.Event:2" and b"ScalarSummary" in graph.graph_def
    assert (event.step, event.summary.value[0].WhichOneof("value")) == (3, "simple_value")
