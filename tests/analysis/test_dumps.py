"""Which process's dump a root of several opens at."""

import json
import time

import pytest

import graphdbg
from graphdbg.cli.main import main
from graphdbg.store.writer import DumpWriter


@pytest.fixture
def write(mini, tmp_path):
    """write(folder, x, ...) records the log of each x as a process of one job would."""
    x = mini.placeholder(mini.float32, [], name="x")
    y, began = mini.log(x), time.time()

    def write_runs(folder, *values, job_started=began):
        scratch = tmp_path / f"scratch-{time.time_ns()}"
        with graphdbg.record(mini.Session(), scratch) as session:
            for value in values:
                session.run(y, {x: value})
        writer = DumpWriter(tmp_path / folder, job_started=job_started)
        for entry in graphdbg.open_dump(scratch).entries:
            writer.write(entry.read(), entry.fault)

    return write_runs


def why(root, capsys):
    assert main(["why", str(root), "--json"]) == 0
    answer = json.loads(capsys.readouterr().out)
    return answer["rank"], answer["pid"], answer["run"]


def test_the_child_with_the_first_fault_beside_a_healthy_parent(write, tmp_path, capsys):
    write("root", 1, 2)
    write("root/process-30", 1)
    write("root/process-20", 1, 1, -1, -2)
    write("root/process-10", -3)
    dump = graphdbg.open_dump(tmp_path / "root")
    assert dump.verdict == "The first fault was in process 20. Later ones were in process 10."
    assert (dump.pid, dump.latest.tensor("x")) == (20, -2)
    assert why(tmp_path / "root", capsys) == (None, 20, 3)
    assert main(["open", str(tmp_path / "root"), "-c", "pt x"]) == 0
    assert "process 20" in capsys.readouterr().err


def test_a_guilty_parent_and_a_lone_child(write, tmp_path):
    write("a", -1)
    write("a/process-5", 1)
    write("b/process-5", -1)
    assert graphdbg.open_dump(tmp_path / "a").verdict == "The fault was in the main process."
    assert graphdbg.open_dump(tmp_path / "b").verdict == "The fault was in process 5."


def test_ranks_go_by_the_number_of_the_run(write, tmp_path, capsys):
    write("root/rank-0", 1, 1, -1)
    write("root/rank-1", 1, -1)
    verdict = graphdbg.open_dump(tmp_path / "root").verdict
    assert verdict == "The fault was born on rank 1. It then reached rank 0."
    assert why(tmp_path / "root", capsys) == (1, None, 2)


def test_with_no_fault_it_is_the_first_process(write, tmp_path):
    write("root/rank-1", 2)
    write("root/rank-0", 1)
    dump = graphdbg.open_dump(tmp_path / "root")
    assert dump.rank == 0 and dump.verdict.startswith("This is rank 0; each process has a folder")


def test_an_earlier_jobs_fault_is_not_blamed(write, tmp_path, capsys):
    write("root/rank-1", -1)
    write("root/process-7", -1)
    write("root/rank-0", 1, -1, job_started=time.time())
    assert why(tmp_path / "root", capsys) == (0, None, 2)
    write("root", 1, 1, -1, job_started=time.time())
    assert why(tmp_path / "root", capsys) == (None, None, 3)
    write("root", 1, 1, 1, 1, -1, job_started=time.time())
    for healthy in sorted((tmp_path / "root").glob("run_*"))[-5:-1]:  # as a guard leaves it
        healthy.rename(tmp_path / healthy.name)
    assert why(tmp_path / "root", capsys) == (None, None, 5)


def test_a_damaged_process_is_named_and_the_others_are_judged(write, tmp_path):
    write("root/rank-0", -1)
    write("root/rank-1", -1)
    next(tmp_path.glob("root/rank-0/run_*/index.json")).write_text("{")
    dump = graphdbg.open_dump(tmp_path / "root")
    assert dump.rank == 1 and "rank-0" in dump.problems[0]


def test_the_default_folder_opens_at_its_latest_job(write, tmp_path, capsys):
    write("graphdbg-dumps/b", -1)
    write("graphdbg-dumps/a/process-3", 1, -1)
    (tmp_path / "graphdbg-dumps/.gitignore").write_text("*")
    assert why(tmp_path / "graphdbg-dumps", capsys) == (None, 3, 2)
