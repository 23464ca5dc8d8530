import numpy as np
import pytest

import graphdbg
from graphdbg.model.graph import Frame, Graph, Node, Owner
from graphdbg.model.history import History, Point
from graphdbg.model.run import Missing
from graphdbg.store.history_file import read_history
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
    y = tf.while_loop(lambda i, _: i < 1000, body, [0, tf.zeros([4000])])[1]
    graphdbg.record(tf.Session(), tmp_path, max_bytes=10e6).run(y, {x: np.full(4000, 820.5)})
    run = graphdbg.open_dump(tmp_path).latest
    assert size_of(tmp_path) <= 10e6 and run.record("while/root", 800).missing == Missing.DROPPED
    report = ask(run, "why")
    assert "while/root (Sqrt, iteration 821)" in report and "[0] = -0.5" in report


def test_a_cap_must_be_a_size(mini):
    with pytest.raises(ValueError, match="max_bytes"):
        graphdbg.guard(mini.Session(), max_bytes="1GB")


def test_separate_faults_keep_the_first_and_the_latest_under_the_cap(tmp_path):
    writer = DumpWriter(tmp_path, 500_000)
    for number in range(1, 81):
        values = {"big": np.ones(45_000), "a": np.ones(3000)}
        writer.write(run_of(values, number=number), fault=number % 2 == 1)
        assert size_of(tmp_path) <= 500_000
    dump = graphdbg.open_dump(tmp_path)
    assert numbers(tmp_path)[0] == 1 and dump.run(1).tensor("big").sum() == 45_000
    assert dump.run(79).tensor("a").sum() == 3000


def test_each_programs_fault_outlasts_ordinary_runs(tmp_path):
    for session, number in (("first", 10), ("second", 20)):
        DumpWriter(tmp_path).write(run_of({"a": 1}, number=number, session=session), fault=True)
    writer = DumpWriter(tmp_path, 100_000)
    for number in range(30, 40):
        writer.write(run_of({"a": np.ones(5000)}, number=number))
    assert numbers(tmp_path) == [10, 20, 38, 39]


def test_sources_that_are_too_large_keep_the_lines_that_stacks_name(tmp_path):
    sources = {
        "mine.py": ["mine = 1", "mine = 2"],
        "library.py": [f"line = {number}" for number in range(1, 20_001)],
    }
    stack = (Frame("mine.py", 2, "f", Owner.USER), Frame("library.py", 70, "g", Owner.LIBRARY))
    graph = Graph([Node("a", "Op", stack=stack)], sources)
    writer = DumpWriter(tmp_path, 100_000)
    for number in range(1, 11):
        writer.write(run_of({"a": np.ones(100)}, number=number, graph=graph))
    stored = graphdbg.open_dump(tmp_path).latest.graph
    assert size_of(tmp_path) <= 100_000 and len(numbers(tmp_path)) == 10
    assert stored.sources["mine.py"] == sources["mine.py"]
    assert stored.source_line(stack[1]) == "line = 70"
    assert "left out" in stored.sources["library.py"][0]


def history_of(tags, steps):
    history = History()
    for tag in range(tags):
        for step in range(steps):
            history.series(f"t{tag}").add(Point(step, {300: 1e9, 500: np.nan}.get(step, step / 7)))
    return history


def test_a_long_history_is_thinned_but_keeps_its_spike_its_nan_and_its_end(tmp_path):
    DumpWriter(tmp_path, 50_000).write_history("s", history_of(2, 2000))
    series = read_history(tmp_path, "s").series("t1")
    assert size_of(tmp_path / "history") <= 5000 and series.count == 2000
    assert {0, 300, 500, 1998, 1999} <= {point.step for point in series.points}


def test_a_history_says_that_series_were_left_out(tmp_path):
    DumpWriter(tmp_path, 50_000).write_history("s", history_of(500, 3))
    history = read_history(tmp_path, "s")
    assert size_of(tmp_path / "history") <= 5000 and history.is_full and "t0" in history.tags


def test_a_history_goes_with_its_programs_last_run(tmp_path):
    for program in range(30):
        writer = DumpWriter(tmp_path, 100_000)
        writer.write(run_of({"a": np.ones(1000)}, session=str(program)), fault=program == 0)
        writer.write_history(str(program), history_of(1, 300))
        assert size_of(tmp_path) <= 100_000
    sessions = [run.session for run in graphdbg.open_dump(tmp_path).runs]
    assert sessions[0] == "0" and len(sessions) > 4
    assert all(read_history(tmp_path, each).tags for each in sessions)


def test_what_killed_writers_left_goes_before_any_run(tmp_path):
    DumpWriter(tmp_path).write(run_of({"a": 1}))
    for name in (".unfinished-a/tensors-0.safetensors", "values/.unfinished-b"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(bytes(200_000))
    DumpWriter(tmp_path, 100_000).write(run_of({"a": np.ones(5000)}, number=2))
    assert size_of(tmp_path) <= 100_000 and numbers(tmp_path) == [1, 2]
    assert graphdbg.open_dump(tmp_path).latest.tensor("a").sum() == 5000


def test_a_writer_that_is_taken_for_a_killed_one_starts_again(tmp_path, monkeypatch):
    publish = DumpWriter._publish

    def another_needs_the_room(*arguments):
        monkeypatch.setattr(DumpWriter, "_publish", publish)
        DumpWriter(tmp_path, 50_000).write(run_of({"a": 1}))
        assert not list(tmp_path.glob(".unfinished-*"))
        return publish(*arguments)

    monkeypatch.setattr(DumpWriter, "_publish", another_needs_the_room)
    DumpWriter(tmp_path).write(run_of({"a": np.ones(10_000)}, number=2))
    assert graphdbg.open_dump(tmp_path).run(2).tensor("a").sum() == 10_000
