"""Holds the terminal for the length of one stop, and gives it back whatever happens."""

import atexit
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TextIO

import urwid

from graphdbg.commands.shell.console import Console
from graphdbg.commands.state.resume import Resume
from graphdbg.system import termination
from graphdbg.system.terminal import is_terminal, wants_colour
from graphdbg.ui.command_history import CommandHistory
from graphdbg.ui.screen.cells import palette
from graphdbg.ui.screen.device import TidyScreen
from graphdbg.ui.screen.window import Window

_SIZE_POLL_SECONDS = 0.2
_FOLLOW_SECONDS = 2.0


class ScreenFrontEnd:
    def __init__(self) -> None:
        self._history = CommandHistory()
        self._mouse: bool | None = None

    def interact(self, console: Console) -> Resume | None:
        if self._mouse is None:
            self._mouse = console.context.settings["mouse_mode"]
        with _output_held_back() as terminal:
            stop = _Stop(console, self._history, terminal, bool(self._mouse))
            try:
                return stop.run()
            finally:
                self._mouse = stop.window.mouse


class _Stop:
    def __init__(
        self, console: Console, history: CommandHistory, terminal: TextIO, mouse: bool
    ) -> None:
        self._on_main_thread = threading.current_thread() is threading.main_thread()
        self._resume: Resume | None = None
        self._interrupted = False
        self._signal_keys: Any = None
        urwid.set_encoding(terminal.encoding)
        self._screen = TidyScreen(sys.stdin, terminal, install_signal_handlers=self._on_main_thread)
        self._size = self._screen.get_cols_rows()
        self._progress_due = 0.0
        self.window = Window(
            console,
            history,
            self._size,
            self._finish,
            self._screen.set_mouse_tracking,
            mouse,
            self._show_progress,
        )
        self._loop = urwid.MainLoop(
            self.window, palette(wants_colour()), self._screen, mouse, input_filter=self._filter
        )
        if console.context.source.grows:
            self._loop.set_alarm_in(_FOLLOW_SECONDS, self._follow_files)

    def run(self) -> Resume | None:
        atexit.register(self._let_go)  # the main thread may end while this one waits
        try:
            with termination.before_ending(self._let_go, self._restart):
                if not self._on_main_thread:
                    self._poll_size()
                self._serve()
        finally:
            atexit.unregister(self._let_go)
        if self._interrupted:
            if self._on_main_thread:
                raise KeyboardInterrupt
            os.kill(os.getpid(), signal.SIGINT)
            raise SystemExit(1)
        return self._resume

    def _serve(self) -> None:
        while True:
            try:
                self._take_signal_keys()
                return self._loop.run()
            except KeyboardInterrupt:
                if not self.window.interrupt():
                    self._interrupted = True
                    return None
            finally:
                self._let_go()

    def _finish(self, resume: Resume | None) -> None:
        self._resume = resume
        self._loop.set_alarm_in(0, _leave)
        self._loop.input_filter = lambda keys, raw: []  # type: ignore[method-assign]

    def _follow_files(self, *_: Any) -> None:
        self.window.follow_files()
        self._loop.set_alarm_in(_FOLLOW_SECONDS, self._follow_files)

    def _show_progress(self, message: str) -> None:
        if time.monotonic() > self._progress_due and self._screen.started:
            self._progress_due = time.monotonic() + _SIZE_POLL_SECONDS
            self.window.say(f"{message} (Ctrl-C stops)")
            self._loop.draw_screen()
            self.window.say("")

    def _take_signal_keys(self) -> None:
        """Only the main thread gets signals, so elsewhere Ctrl-C and Ctrl-Z must come as keys."""
        if not self._on_main_thread:
            self._signal_keys = self._screen.tty_signal_keys(intr="undefined", susp="undefined")

    def _let_go(self) -> None:
        self._screen.stop()
        if self._signal_keys:
            self._screen.tty_signal_keys(*self._signal_keys)
            self._signal_keys = None

    def _restart(self) -> None:
        self._take_signal_keys()
        self._screen.start()
        self._screen.notify_resize()

    def _poll_size(self, *_: Any) -> None:
        if (size := self._screen.get_cols_rows()) != self._size:
            self._size = size
            self._screen.notify_resize()
        self._loop.set_alarm_in(_SIZE_POLL_SECONDS, self._poll_size)

    def _filter(self, keys: list[Any], raw: list[int]) -> list[Any]:
        if "ctrl c" in keys and not self.window.interrupt():
            self._interrupted = True
            raise urwid.ExitMainLoop
        if "ctrl z" in keys and not self._on_main_thread:
            self._let_go()
            _suspend()
            self._restart()
        return keys


def _suspend() -> None:
    """Stops the whole job, and returns only when it goes on.

    The job's signal may go to another thread, while this one runs on. So this thread sends itself
    one too. Whichever stops the process, SIGCONT discards the other.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTSTP])
    signal.raise_signal(signal.SIGTSTP)
    os.killpg(os.getpgrp(), signal.SIGTSTP)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _leave(*_: Any) -> None:
    raise urwid.ExitMainLoop


@contextmanager
def _output_held_back() -> Iterator[TextIO]:
    """Gives the terminal to the screen alone. What else is printed meanwhile follows afterwards.

    This works on descriptors, since other threads and a framework's C++ write there too.
    """
    streams = [stream for stream in (sys.stdout, sys.stderr) if is_terminal(stream)]
    with ExitStack() as stack:
        for stream in streams:
            stream.flush()
        descriptor = os.dup(sys.stdout.fileno())
        terminal = stack.enter_context(
            open(descriptor, "w", encoding=sys.stdout.encoding, errors="replace")
        )
        with suppress(OSError):  # with no room for a file, stray output lands on the screen
            held = stack.enter_context(tempfile.TemporaryFile())

            def release() -> None:
                held.seek(0)
                terminal.flush()
                terminal.buffer.write(held.read())

            stack.callback(release)
            for stream in streams:
                original = os.dup(stream.fileno())
                stack.callback(os.close, original)
                stack.callback(os.dup2, original, stream.fileno())
                stack.callback(stream.flush)
                os.dup2(held.fileno(), stream.fileno())
        yield terminal
