"""A forked program behaves as one that Python starts."""

import signal
import subprocess

import pytest

from tests.forking import interpreter
from tests.support import Terminal, python, script

LOOK_AROUND = """
import atexit, os, sys, tempfile
atexit.register(print, "at exit")
last = type("Last", (), {"__del__": lambda self, say=os.write: say(2, b"finalized")})()
print(__name__, sys.argv, sys.path[0], os.getcwd(), tempfile.gettempdir(), os.environ["COLUMNS"])
print(input(), sys.stdin.seekable(), sys.stdout.isatty(), file=sys.stderr)
"""
ENDINGS = [
    "1 / 0",
    "sys.exit('why')",
    "sys.exit(3)",
    "raise KeyboardInterrupt",
    "os.kill(os.getpid(), 9)",
]


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_script_sees_the_same_and_ends_the_same(tmp_path, ending):
    path = script(tmp_path, LOOK_AROUND + ending)
    usual, forked = (
        python(path, "--flag", typed="é\n", cwd=tmp_path, preload=preload)
        for preload in (None, "graphdbg")
    )
    assert usual.returncode and "é False False" in usual.stderr
    assert vars(forked) == {**vars(usual), "args": forked.args}


def test_a_module_or_a_command(tmp_path):
    script(tmp_path, LOOK_AROUND + "1 / 0")
    for start in (["-m", "program"], ["-c", LOOK_AROUND]):
        usual, forked = (
            python(*start, "x", typed="y\n", cwd=tmp_path, preload=preload)
            for preload in (None, "graphdbg")
        )
        assert "at exit" in usual.stdout and vars(forked) == {**vars(usual), "args": forked.args}


def test_ctrl_c_in_a_terminal_reaches_it():
    source = "import sys, time; print('tty', sys.stdin.isatty()); time.sleep(60)"
    with Terminal("-c", source, preload="graphdbg") as terminal:
        terminal.wait_until(lambda: "tty True" in terminal.text)
        terminal.press("\x03")
        assert terminal.exit_status() == -signal.SIGINT


def test_it_ends_with_its_client():
    source = "import time; print('begun', flush=True); time.sleep(600)"
    command = [*interpreter("graphdbg"), "-c", source]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as client:
        assert client.stdout.readline() == b"begun\n"
        client.kill()
        assert client.stdout.read() == b""  # the pipe has no writer left
