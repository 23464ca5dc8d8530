"""Helpers that many tests share."""

import gc
import inspect
import os
import socket
import subprocess
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pexpect
import pyte

import graphdbg
from graphdbg.commands.registry import console_for
from graphdbg.commands.shell.console import PROMPT
from graphdbg.commands.state.context import Context
from graphdbg.commands.state.display import Display
from graphdbg.commands.state.run_source import DumpFolder, RunSource
from graphdbg.commands.state.stop import Reason, Stop
from graphdbg.model.graph import Graph, Node
from graphdbg.model.history import History
from graphdbg.model.run import RunBuilder
from tests.forking import interpreter
from tests.frameworks import note_output

ROOT = Path(__file__).parents[1]
PATIENCE_SECONDS = 300
"""Only a test that fails waits this long, however busy the machine is."""


def started(engine):
    session = engine.Session()
    session.run(engine.global_variables_initializer())
    return session


def recorded(session, root, *arguments, **options):
    """Makes one run under `record`. Returns its result, and the run as read back from disk."""
    result = graphdbg.record(session, root, **options).run(*arguments)
    return result, graphdbg.open_dump(root).latest


def run_of(values, **fields):
    """A run of unconnected nodes with these values."""
    builder = RunBuilder()
    for name, value in values.items():
        builder.add(name, 0, np.asarray(value))
    run = builder.build(Graph(Node(name, "Op") for name in values), (), {})
    vars(run).update({"number": 1, **fields})
    return run


class _OnlyHistory(RunSource):
    def __init__(self, history):
        self._history = history

    def history(self, run):
        return self._history


def console_on(run, reason=Reason.DUMP, dump=None, history=None):
    source = DumpFolder(dump) if dump else _OnlyHistory(history or History())
    return console_for(Context(Stop(reason, run), source))


def ask(run, typed, width=100, **options):
    return console_on(run, **options).execute(typed, Display(width)).text()


def rows(text):
    """The lines with their runs of spaces squeezed, so that tests do not depend on padding."""
    return [" ".join(line.split()) for line in text.splitlines()]


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


def script(folder, source, name="program.py"):
    path = folder / name
    path.write_text(textwrap.dedent(source), encoding="utf-8")
    return path


def python(*arguments, typed="", timeout=PATIENCE_SECONDS, preload=None, **options):
    """With `preload`, a name in `forking.BUNDLES`, the program finds those modules imported."""
    done = subprocess.run(
        [*interpreter(preload, options.get("env")), *map(str, arguments)],
        input=typed,
        capture_output=True,
        encoding="utf-8",
        timeout=timeout,
        **options,
    )
    note_output(done.stderr)
    return done


def shell(*arguments, **options):
    return python("-m", "graphdbg", *arguments, **options)


class Terminal:
    """A Python program in a pseudo-terminal, and the screen that it draws."""

    prompt = PROMPT

    def __init__(self, *arguments, columns=100, lines=30, program=None, preload=None, **variables):
        environment = {**os.environ, "TERM": "xterm-256color", "LC_ALL": "C.UTF-8", **variables}
        environment.pop("COLUMNS", None)
        self.screen = pyte.Screen(columns, lines)
        self.raw = b""
        self._stream = pyte.ByteStream(self.screen)
        first, *rest = [program] if program else interpreter(preload, environment)
        self.child = pexpect.spawn(
            first, [*rest, *map(str, arguments)], env=environment, dimensions=(lines, columns)
        )
        self.child.delaybeforesend = None
        self.screen.write_process_input = self.child.send

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.child.close(force=True)
        note_output(self.raw.decode(errors="replace"))

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display)

    def _read(self):
        try:
            data = self.child.read_nonblocking(65536, timeout=0.05)
        except pexpect.TIMEOUT:
            return True
        except pexpect.EOF:
            return False
        self.raw += data
        self._stream.feed(data)
        return True

    @property
    def typed(self):
        """The cursor's line up to the cursor. None in the midst of drawing, which hides it."""
        cursor = self.screen.cursor
        return None if cursor.hidden else self.screen.display[cursor.y][: cursor.x]

    def wait_until(self, condition, what="the condition"):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            alive = self._read()
            assert condition() or (alive and time.monotonic() < deadline), f"{what}?\n{self.text}"

    def expect(self, text="", typed=""):
        """Waits until the text is on show, and the program has drawn all and waits at its prompt.

        Only then, or after `exit_status`, may a test look at `text`, `screen` or `raw`.
        """
        line = self.prompt + typed
        self.wait_until(lambda: self.typed == line and text in self.text, f"{text!r} and {line!r}")

    def press(self, keys):
        self.child.send(keys)

    def enter(self, typed, expected=""):
        """Waits for the echo, so that the prompt before it cannot pass for the one after it."""
        line = (self.typed or "").removeprefix(self.prompt) + typed
        self.press(typed)
        self.expect(typed=line)
        self.press("\r")
        self.expect(expected)

    def exit_status(self):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._read():
            assert time.monotonic() < deadline, self.text
        self.child.close()
        return (
            self.child.exitstatus if self.child.signalstatus is None else -self.child.signalstatus
        )


@contextmanager
def reserved_port():
    """On the loopback. A server may listen on it, but the system gives it to nobody else."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def run_python(folder, source, *launcher, **options):
    return python(*launcher, script(folder, source), **options)


def left_for_the_collector(work):
    """The types of the tensors that `work` leaves held by reference cycles alone."""
    gc.collect()
    gc.disable()
    try:
        work()
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        kinds = {type(each).__name__ for each in gc.get_referents(*gc.garbage)}
        return sorted(kinds & {"ndarray", "Tensor", "EagerTensor", "ArrayImpl"})
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()
