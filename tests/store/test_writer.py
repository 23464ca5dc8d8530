"""Bad days for a writer."""

import errno
import os
import signal
import subprocess
import threading
import time

import pytest

import graphdbg
from graphdbg.store import layout
from graphdbg.store.writer import DumpWriter
from tests.forking import interpreter
from tests.support import python, run_of, script

RECORDER = """
    import itertools, sys, numpy as np, graphdbg, graphdbg.mini as tf
    x = tf.placeholder(tf.float32, name="x")
    y = tf.reduce_max(x)
    session = graphdbg.record(tf.Session(), sys.argv[1], max_bytes=3e6)
    {before}
    for number in {numbers}:
        print(session.run(y, {{x: np.full(100_000, number)}}), flush=True)
"""


def test_a_writer_killed_at_any_moment_leaves_every_finished_run_readable(tmp_path):
    path = script(
        tmp_path,
        RECORDER.format(before="import os; print(os.getpid())", numbers="itertools.count(1)"),
    )
    for attempt in range(6):
        root = tmp_path / str(attempt)
        with subprocess.Popen(
            [*interpreter("graphdbg"), path, root], stdout=subprocess.PIPE
        ) as child:
            pid = int(child.stdout.readline())
            for _ in range(10):
                child.stdout.readline()
            time.sleep(attempt * 0.0007)
            os.kill(pid, signal.SIGKILL)
        runs = list(graphdbg.open_dump(root).runs)
        assert runs[-1].number >= 10 and all((run.tensor("x") == run.number).all() for run in runs)


def test_a_failing_write_gives_one_message_and_correct_results(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))"
    done = python(
        script(tmp_path, RECORDER.format(before=limit, numbers="(1, 2, 3)")), tmp_path / "d"
    )
    assert (done.returncode, done.stdout.split()) == (0, ["1.0", "2.0", "3.0"])
    (message,) = done.stderr.splitlines()
    assert f"Cannot write to {tmp_path}/d" in message and "ulimit -f" in message
    assert not list((tmp_path / "d").glob(f"{layout.UNFINISHED}*"))


def test_what_a_killed_writer_left_is_cleared_away_later(tmp_path):
    old, new = (tmp_path / f"{layout.UNFINISHED}{name}" for name in ("old", "new"))
    old.mkdir(), new.mkdir()
    os.utime(old, (0, 0))
    DumpWriter(tmp_path).write(run_of({"a": 1}))
    assert (old.exists(), new.exists()) == (False, True)


def test_several_writers_can_share_a_root(tmp_path):
    def write():
        writer = DumpWriter(tmp_path)
        for _ in range(20):
            writer.write(run_of({"a": 1}))

    threads = [threading.Thread(target=write) for _ in range(3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert [run.tensor("a") for run in graphdbg.open_dump(tmp_path).runs] == [1] * 60


@pytest.mark.parametrize(
    ("root", "advice"),
    [
        ("file/dump", "A file is in the way"),
        ("file", "A file is in the way"),
        ("x" * 300, "shorter"),
    ],
)
def test_a_root_that_cannot_be_made(tmp_path, root, advice):
    (tmp_path / "file").touch()
    with pytest.raises(graphdbg.GraphdbgError, match=advice):
        DumpWriter(tmp_path / root).write(run_of({"a": 1}))


@pytest.mark.parametrize(
    ("number", "advice"),
    [
        (errno.ENOSPC, "Free some space"),
        (errno.EACCES, "permissions"),
        (errno.EROFS, "a disk that"),
    ],
)
def test_the_advice_fits_the_cause(tmp_path, monkeypatch, number, advice):
    def refuse(*arguments):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(layout, "create_private", refuse)
    with pytest.raises(graphdbg.GraphdbgError, match=f"{os.strerror(number)}.*{advice}"):
        DumpWriter(tmp_path).write(run_of({"a": 1}))
