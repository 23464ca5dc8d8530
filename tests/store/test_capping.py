import numpy as np
import pytest

import graphdbg
from graphdbg.model.run import Missing
from graphdbg.store.writer import DumpWriter
from tests.support import ask, rows, run_of


def size_of(root):
    return sum(path.stat().st_size for path in root.rglob("*") if path.is_file())


def numbers(root):
    return [entry.number for entry in graphdbg.open_dump(root).entries]


def test_the_oldest_runs_go_first_but_never_the_one_where_a_fault_began(mini, tmp_path):
    x = mini.placeholder(mini.float32)
    y, session = mini.log(x), graphdbg.record(mini.Session(), tmp_path, max_bytes=4_000_000)
    for number in range(1, 13):
        session.run(y, {x: np.full(100_000, 2.5 - number)})
        assert size_of(tmp_path) <= 4_000_000
    assert numbers(tmp_path)[:1] + numbers(tmp_path)[-2:] == [3, 11, 12] and 8 not in numbers(
        tmp_path
    )


def test_the_cap_covers_an_earlier_programs_runs_and_spares_other_peoples_files(tmp_path):
    folders = [DumpWriter(tmp_path).write(run_of({"a": np.ones(10_000)}, number=k)) for k in (1, 2)]
    (folders[0] / "notes.txt").write_text("mine")
    DumpWriter(tmp_path, 200_000).write(run_of({"a": np.ones(10_000)}, number=3))
    assert numbers(tmp_path) == [1, 3] and (folders[0] / "notes.txt").read_text() == "mine"


def test_a_tensor_over_the_cap_keeps_its_statistics(tmp_path):
    big = np.arange(100_000.0)
    big[70] = np.nan
    DumpWriter(tmp_path, 100_000).write(run_of({"big": big, "small": np.ones(100)}))
    run = graphdbg.open_dump(tmp_path).latest
    assert run.record("big").missing == Missing.DROPPED and run.tensor("small").sum() == 100
    lines = rows(ask(run, "pt big"))
    assert "1 nan of 100,000; first at [70]" in lines and lines[-1].startswith("0 99999 ")


def test_a_long_loop_under_the_cap_still_names_its_first_bad_iteration(tf, tmp_path):
    def body(i, total):
        return i + 1, total + tf.sqrt(x - tf.cast(i, tf.float32), name="root")

    x = tf.placeholder(tf.float32, [4000])
    y = tf.while_loop(lambda i, _: i < 5000, body, [0, tf.zeros([4000])])[1]
    graphdbg.record(tf.Session(), tmp_path, max_bytes=50e6).run(y, {x: np.full(4000, 4320.5)})
    run = graphdbg.open_dump(tmp_path).latest
    assert size_of(tmp_path) <= 50e6 and run.record("while/root", 4000).missing == Missing.DROPPED
    report = ask(run, "why")
    assert "while/root (Sqrt, iteration 4321)" in report and "[0] = -0.5" in report


def test_a_cap_must_be_a_size(mini):
    with pytest.raises(ValueError, match="max_bytes"):
        graphdbg.guard(mini.Session(), max_bytes="1GB")
