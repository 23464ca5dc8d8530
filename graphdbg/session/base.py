"""What every way of observing a session has in common."""

import os
import re
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self, TypeVar

from graphdbg.analysis.filters import Filters, TensorFilter
from graphdbg.analysis.nan.origin import harmful_places
from graphdbg.backends.processes import current_rank
from graphdbg.backends.protocol import Call, Outcome, Request
from graphdbg.backends.shared.stacks import remember_sources
from graphdbg.commands.state.run_source import LiveSession
from graphdbg.model.errors import DumpError, describe
from graphdbg.model.run import Run
from graphdbg.session.watching import Watching
from graphdbg.store.capping import DEFAULT_MAX_BYTES
from graphdbg.store.layout import rank_name
from graphdbg.store.writer import DumpWriter
from graphdbg.temporary import temporary_folder
from graphdbg.ui.terminal import notify, ticking
from graphdbg.ui.termination import finishing_first

Folder = str | os.PathLike[str]
_MANY_RECORDS = 20_000
_Result = TypeVar("_Result")


def compiled(name: str, pattern: str | re.Pattern[str] | None) -> re.Pattern[str] | None:
    try:
        return re.compile(pattern) if pattern else None
    except (re.error, TypeError) as error:
        raise ValueError(
            f"{name} must be a regular expression; {pattern!r} is not: {error}."
        ) from None


def _save_at_the_end(writer: DumpWriter, session_id: str, watching: Watching) -> None:
    if watching.is_unsaved and watching.was_saved and writer.root.exists():
        with suppress(DumpError):  # an earlier write has reported it
            writer.write_history(session_id, watching.history)


class Turn:
    """One observed call."""

    __slots__ = ("number", "request", "started")

    def __init__(self, number: int) -> None:
        self.number = number
        self.started = time.time()
        self.request: Request | None = None


class BaseObserver:
    """Numbers the runs, keeps threads apart, and keeps its own failures from the program."""

    any_run_seen = False

    def __init__(self, dump_root: Folder | None, thread_name_filter: str | None = None) -> None:
        remember_sources()
        self.watching = Watching()
        self.filters = Filters()
        self.run_count = 0
        self._thread_names = compiled("thread_name_filter", thread_name_filter)
        self._session_id = uuid.uuid4().hex[:12]
        self._turns: dict[int, Turn] = {}
        self._lock = threading.Lock()
        self._has_written = self._was_fault = False
        self._reported: set[str] = set()
        self._max_bytes = DEFAULT_MAX_BYTES
        self._root = None if dump_root is None else Path(dump_root).expanduser().absolute()
        self._writer: DumpWriter | None = None

    def add_tensor_filter(self, filter_name: str, tensor_filter: TensorFilter) -> None:
        self.filters.add(filter_name, tensor_filter)

    def begin(self, call: Call) -> Request | None:
        thread = threading.get_ident()
        with self._lock:
            if thread in self._turns or not self._observes(threading.current_thread()):
                return None
            BaseObserver.any_run_seen = True
            self.run_count += 1
            turn = self._turns[thread] = Turn(self.run_count)
        try:
            turn.request = self._before(turn, call)
            if turn.request and self.watching.patterns:
                return replace(turn.request, watch=tuple(self.watching.patterns))
            return turn.request
        finally:
            if turn.request is None:
                del self._turns[thread]

    def end(self, outcome: Outcome | None) -> None:
        thread = threading.get_ident()
        try:
            if outcome is not None and outcome.trouble is not None:
                self.report(
                    "capture", f"A run could not be captured ({describe(outcome.trouble)})."
                )
            if outcome is not None and not outcome.routine_error:
                turn = self._turns[thread]
                if outcome.error is None and not outcome.trouble:
                    self._attempt(turn, lambda: self.watching.take(turn.number, outcome.watched()))
                with nullcontext() if self._is_alone else finishing_first():
                    self._after(turn, outcome)
                if self._keeps_history and self.watching.is_due:
                    self._save_history()
        finally:
            del self._turns[thread]

    def close(self) -> None:
        """The program is done with the session."""
        if self._keeps_history:
            self._save_history()

    def configured(self, watch: Iterable[str] | str, max_bytes: int) -> Self:
        names = [watch] if isinstance(watch, str) else watch
        self.watching.patterns += filter(None, (compiled("watch", each) for each in names))
        if not isinstance(max_bytes, int | float) or not max_bytes > 0:
            raise ValueError(f"max_bytes must be a number of bytes above 0, not {max_bytes!r}.")
        self._max_bytes = int(min(max_bytes, sys.maxsize))
        return self

    def _open_writer(self) -> DumpWriter:
        """Not before it is needed: the process may join its distributed job after `wrap`."""
        if self._writer is None:
            root, rank = self._root or self._default_root(), current_rank()
            root = root if rank is None else root / rank_name(rank)
            self._writer = DumpWriter(root, self._max_bytes)
            # A program need not close its session.
            weakref.finalize(self, _save_at_the_end, self._writer, self._session_id, self.watching)
        return self._writer

    @property
    def _keeps_history(self) -> bool:
        """Scalar results alone are no reason to start a dump."""
        return self._has_written or (self._root is not None and bool(self.watching.patterns))

    def _save_history(self) -> None:
        if self.watching.is_unsaved:
            self.watching.mark_saved()
            try:
                self._open_writer().write_history(self._session_id, self.watching.history)
            except Exception as error:
                self.report("write", describe(error))

    @cached_property
    def _is_alone(self) -> bool:
        return current_rank() is None

    def _observes(self, thread: threading.Thread) -> bool:
        if self._thread_names:
            return bool(self._thread_names.match(thread.name))
        return not thread.name.startswith("QueueRunnerThread")

    def _before(self, turn: Turn, call: Call) -> Request | None:
        raise NotImplementedError

    def _after(self, turn: Turn, outcome: Outcome) -> None:
        raise NotImplementedError

    def report(self, kind: str, message: str) -> None:
        """Says it once for each kind of trouble, since it is likely to recur on every run."""
        if kind not in self._reported:
            self._reported.add(kind)
            notify(f"{message} The program goes on.")

    def _attempt(self, turn: Turn, work: Callable[[], _Result]) -> _Result | None:
        try:
            return work()
        except Exception as error:
            self.report("capture", f"Run #{turn.number} could not be examined ({describe(error)}).")
            return None

    def _collect(self, turn: Turn, outcome: Outcome, with_state: bool) -> Run | None:
        # The state is asked for only on the way to a stop, where a thread's cost does not matter.
        with ticking(f"Examining run #{turn.number}") if with_state else nullcontext():
            run = self._attempt(turn, lambda: outcome.to_run(with_state))
        if run is None:
            return None
        run.number, run.started, run.session = turn.number, turn.started, self._session_id
        return run.selected(turn.request.selection) if turn.request and not run.error else run

    def _write(self, run: Run, fault: bool = False) -> Path | None:
        try:
            fault = fault or bool(run.error or harmful_places(run))
            is_long = fault or len(run.records) > _MANY_RECORDS
            with ticking(f"Writing run #{run.number}") if is_long else nullcontext():
                path = self._open_writer().write(run, fault)
            # Once every run is faulty, saving the history with each would dominate.
            if fault and not self._was_fault:
                self._save_history()
            self._has_written, self._was_fault = True, fault
            return path
        except Exception as error:
            self.report("write", describe(error))
            return None

    def _source(self) -> LiveSession:
        watching = self.watching

        def set_watches(patterns: Iterable[re.Pattern[str]]) -> None:
            watching.patterns = list(patterns)

        dump_root = self._writer.root if self._writer and self._has_written else None
        return LiveSession(watching.history, dump_root, lambda: watching.patterns, set_watches)

    def _default_root(self) -> Path:
        return temporary_folder(self)
