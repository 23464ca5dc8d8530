import numpy as np

from tests.support import ask, recorded, rows


def test_pt_decodes_a_tensorboard_summary(engine, tmp_path):
    engine.summary.scalar("loss", engine.constant(np.nan))
    engine.summary.histogram("w", engine.constant([1.0, 1.0, 4.0]))
    _, run = recorded(engine.Session(), tmp_path, engine.summary.merge_all())
    shown = rows(ask(run, "pt Merge/MergeSummary"))
    assert shown[1:4] == ["A summary of 2 values", "loss nan", "w 3 elements mean 2 std 1.41421"]
    assert "█" in shown[-2] and shown[-1] == "1 4"
    assert r"\x04loss" in ask(run, "pt -a loss")


def test_pt_names_what_it_cannot_draw(tf, tmp_path):
    _, run = recorded(tf.Session(), tmp_path, tf.summary.image("cat", tf.zeros([1, 2, 2, 1])))
    assert "cat/image/0 image," in " ".join(rows(ask(run, "pt cat")))
