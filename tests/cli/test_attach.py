import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import pytest

from graphdbg.cli.main import main
from tests.attaching import on_linux
from tests.forking import interpreter
from tests.support import PATIENCE_SECONDS, Terminal, script, shell

pytestmark = on_linux
attach = partial(shell, "attach", preload="graphdbg")

JOB = """
    import os, select, signal, sys
    import graphdbg, graphdbg.mini as tf
    weights = tf.Variable([1.0, 2.0], name="weights")
    loss = tf.reduce_sum(tf.tanh(weights), name="loss")
    train = tf.train.GradientDescentOptimizer(1e-4).minimize(loss)
    session = tf.Session()
    session.run(tf.global_variables_initializer())
    print(os.getpid(), flush=True)
    for order in sys.stdin:  # so many steps, or with 0 until the next order
        for _ in range(int(order)):
            session.run([loss, train])
        while not (int(order) or select.select([sys.stdin], [], [], 0.01)[0]):
            session.run([loss, train])
        print("done", flush=True)
"""


class Job:
    def __init__(self, process):
        self.process, self.pid = process, int(process.stdout.readline())

    def order(self, steps):
        print(steps, file=self.process.stdin, flush=True)

    def train(self, steps):
        self.order(steps)
        assert self.process.stdout.readline() == "done\n"

    def wait_for_a_request(self):
        (link,) = {x.readlink(): x for x in self.files if "mailbox" in str(x.readlink())}.values()
        wait_until(lambda: link.read_bytes()[0])

    @property
    def files(self):
        return list(Path(f"/proc/{self.pid}/fd").iterdir())

    def ends_well(self):
        return self.process.communicate()[1] == "" and self.process.returncode == 0


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def running(*arguments):
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [*interpreter("graphdbg"), *map(str, arguments)]
    with subprocess.Popen(command, text=True, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:

        def start(*runner, source=JOB):
            return Job(stack.enter_context(running(*runner, script(tmp_path, source))))

        yield start


@pytest.fixture
def job(start):
    return start("-m", "graphdbg", "run", "--guard")


def test_the_prompts_commands_work_and_run_fetches_later_steps(job):
    job.train(5)
    job.order(0)
    commands = ["ri", "lt", "pt weights", "health", "tags", "run", "run -t 3", "runs", "exit"]
    done = attach(job.pid, *(word for each in commands for word in ("-c", each)))
    assert (done.returncode, done.stderr) == (0, "")
    assert all(x in done.stdout for x in ("Tanh:0", "weights:0  float32 (2,)", "3 runs in"))
    first, second, third = map(int, re.findall(r"^ *#(\d+) ", done.stdout, re.M))
    assert 6 < first < second <= third - 3
    assert re.search(rf"scalar +{first - 1} +{first} .* loss:0", done.stdout)  # the history
    assert job.ends_well() and not os.listdir(tempfile.gettempdir())


def test_what_needs_a_stopped_program_says_the_way_out(job):
    job.order(0)
    done = attach(job.pid, "-c", "run -f '`loss` > 1'", "-c", "inject weights 0", "-c", "watch w")
    assert done.returncode == 1
    assert all(x in done.stderr for x in ("takes only -t", "--guard --prompt", "takes --watch"))


def test_the_screen_outlives_the_job(job):
    job.order(0)
    with Terminal("-m", "graphdbg", "attach", job.pid, preload="graphdbg") as terminal:
        terminal.expect("attached: run #")
        assert job.ends_well()
        terminal.enter("run", "has ended")
        terminal.enter("pt weights", "float32 (2,)")
        terminal.press("exit\r")
        assert terminal.exit_status() == 0


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_stalled_attach_does_not_hold_the_job(job, number):
    source = (
        "import os, sys; from graphdbg.cli.main import main; print(os.getpid(), flush=True); "
        f"main(['attach', '{job.pid}', '-c', 'lt'])"
    )
    with running("-c", source) as process:
        pid = int(process.stdout.readline())
        job.wait_for_a_request()
        os.kill(pid, number)
        job.train(3)
        assert job.ends_well()


def test_a_job_that_ends_first_is_told_of(job):
    with running("-m", "graphdbg", "attach", job.pid, "-c", "lt") as process:
        job.wait_for_a_request()
        assert job.ends_well() and "has ended" in process.communicate()[1]
        assert process.returncode == 2


def test_a_job_has_no_socket_signal_handler_or_thread_for_it(start, job):
    def traits(job):
        job.train(1)
        status = Path(f"/proc/{job.pid}/status").read_text()
        sockets = [each for each in job.files if str(each.readlink()).startswith("socket")]
        return re.findall(r"^(?:SigCgt|SigBlk|SigIgn|Threads):.*", status, re.M), len(sockets)

    assert traits(job) == traits(start())


def test_only_what_is_watched_is_listed_and_another_process_is_left_alone(start, job, capsys):
    bare = start()
    closed = start(
        source=JOB.replace("print(os", "watching = graphdbg.guard(); watching.close(); print(os")
    )
    assert main(["attach"]) == 0
    listed = {row.split()[0] for row in capsys.readouterr().out.splitlines()}
    assert listed & {str(each.pid) for each in (job, bare, closed)} == {str(job.pid)}
    assert main(["attach", str(bare.pid)]) == 2
    assert f"no process {bare.pid} of yours that runs under graphdbg" in capsys.readouterr().err
    bare.train(1)
    assert bare.ends_well()


@pytest.mark.parametrize(
    ("words", "message"),
    [(["99999999"], "no process 99999999"), (["-c", "lt"], "needs a job's PID")],
)
def test_bad_arguments(words, message, capsys):
    assert main(["attach", *words]) == 2 and message in capsys.readouterr().err


def test_with_no_temporary_folder_it_says_so(job, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "tempdir", "missing")
    assert main(["attach", str(job.pid)]) == 2
    assert "No such file or directory" in capsys.readouterr().err and job.ends_well()


def test_a_child_is_a_job_of_its_own(start):
    source = JOB.replace(
        "print(os", "if os.fork(): os._exit(os.wait()[1])\n    session.run(loss); print(os"
    )
    child = start("-m", "graphdbg", "run", "--guard", source=source)
    child.order(0)
    assert "Tanh:0" in attach(child.pid, "-c", "lt").stdout and child.ends_well()


def test_a_parent_that_only_launches_is_refused(start, capsys):
    launch = "import multiprocessing as m; (child := m.Process()).start(); child.join(); print(os"
    parent = start(
        "-m",
        "graphdbg",
        "run",
        "--guard",
        source=JOB.replace("session.run(tf", "(tf").replace("print(os", launch),
    )
    assert main(["attach", str(parent.pid)]) == 2
    assert "each rank or child is a job" in capsys.readouterr().err


def test_elsewhere_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert main(["attach"]) == 2 and "needs Linux" in capsys.readouterr().err
