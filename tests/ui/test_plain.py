import os
import subprocess
import sys

import numpy as np
import pytest

from graphdbg.store.writer import DumpWriter
from tests.forking import interpreter
from tests.support import Terminal, run_of, script

COMMANDS = "# look at it, café\r\n\r\ntfdbg> pt a[1]\r\n  graphdbg> pt a[2]\r\n"


@pytest.fixture
def opening(tmp_path):
    DumpWriter(tmp_path).write(run_of({"a": np.arange(1e6) + 0.5, "损失": [1, 2, 2]}))
    return [*interpreter("graphdbg"), "-m", "graphdbg", "open", str(tmp_path)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "latin-1", "utf-16"])
def test_a_command_file_as_people_save_it(opening, encoding):
    done = subprocess.run(opening, input=COMMANDS.encode(encoding), capture_output=True)
    assert b"[]  1.5\n" in done.stdout and b"[]  2.5\n" in done.stdout
    assert b"Error" not in done.stdout + done.stderr


def test_a_command_file_with_bare_carriage_returns(opening):
    done = subprocess.run(opening, input=COMMANDS.replace("\n", "").encode(), capture_output=True)
    assert b"[]  1.5\n" in done.stdout and b"[]  2.5\n" in done.stdout


def test_an_ascii_locale(opening):
    ascii_only = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run(
        [sys.executable, *opening[-4:]],
        input="hist 损失\n".encode(),
        capture_output=True,
        env=ascii_only,
    )
    assert b"\\u635f\\u5931:0  (3,)" in done.stdout and b"0+##" in done.stdout and not done.stderr


def test_a_closed_pipe(opening):
    with subprocess.Popen(
        [*opening, "-c", "pt a -a"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        assert child.stdout.readline().startswith(b"a:0")
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 0)


@pytest.mark.parametrize("ui", ["screen", "line"])
def test_a_home_that_cannot_be_written(opening, ui):
    homes = dict.fromkeys(["HOME", "XDG_STATE_HOME", "XDG_CONFIG_HOME"], "/dev/null/home")
    with Terminal(*opening[-4:], "--ui", ui, **homes) as terminal:
        terminal.expect()
        terminal.enter("pt a[7]", "7.5")
        assert b"Traceback" not in terminal.raw


def test_the_prompt_opens_again_after_a_ctrl_c(tmp_path):
    source = """
        import contextlib, graphdbg, graphdbg.mini as tf
        session = graphdbg.guard(tf.Session(), prompt=True, ui="plain")
        for number in (-1.0, -2.0):
            with contextlib.suppress(KeyboardInterrupt):
                session.run(tf.log(tf.constant(number)))
    """
    with Terminal(script(tmp_path, source)) as terminal:
        terminal.expect("guard: run #1")
        terminal.press("\x03")
        terminal.expect("guard: run #2")
