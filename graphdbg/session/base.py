"""What every way of observing a program has in common."""

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import TypeVar
from weakref import WeakSet

from graphdbg.analysis.elements import is_given_a_fault
from graphdbg.analysis.filters import Filters, TensorFilter
from graphdbg.backends.needs import Needs
from graphdbg.backends.outcome import Outcome, Reading
from graphdbg.backends.protocol import Call
from graphdbg.backends.registry import current_rank, is_background
from graphdbg.backends.shared import leads
from graphdbg.backends.shared.stacks import remember_sources
from graphdbg.backends.trainers import current_averaging
from graphdbg.commands.state.run_source import LiveSession
from graphdbg.model.errors import describe
from graphdbg.model.history import LOSS
from graphdbg.model.run import Run
from graphdbg.session.dumping import Dumper
from graphdbg.session.means import TOO_COARSE, RunningMeans
from graphdbg.session.options import Options
from graphdbg.session.process.exits import close_at_exit, fail_at_exit
from graphdbg.session.process.handover import REPLAYABLE, Handover
from graphdbg.session.spikes import Spikes
from graphdbg.session.streaks import Streaks
from graphdbg.session.turns import Turn, Turns
from graphdbg.session.watches import Watches, watched_in
from graphdbg.system.notices import notify, ticking
from graphdbg.system.termination import finishing_first

_Result = TypeVar("_Result")
_observers: WeakSet["BaseObserver"] = WeakSet()


class BaseObserver(ABC):
    """Takes each call through its turn, and keeps the debugger's own failures from the program."""

    def __init__(self, options: Options) -> None:
        remember_sources()
        leads.note_earlier_warnings()
        weakref.finalize(self, leads.NUMPY_WARNINGS.acquire())
        self.options = options
        self.filters = Filters()
        self._turns = Turns()
        self._watches = Watches(options.watched)
        self._dumper = Dumper(options, self._watches)
        self._means = RunningMeans()
        self._streaks = Streaks()
        self._spikes: Spikes | None = None
        self._said: set[str] = set()
        self._unread: dict[int, list[tuple[Turn, Outcome]]] = {}
        """For each thread, the outcomes that were not ready, in order."""
        self.reads_at_once = False
        """No outcome is left unread, since the process may end without warning."""
        self._handover: Handover | None = Handover.of_this_process()
        _observers.add(self)

    def for_a_child(self) -> Callable[[], "BaseObserver"] | None:
        """A picklable maker of a child process's observer. None leaves children unwatched."""
        return None

    def after_fork(self) -> None:
        """In the child, where the parent's unread outcomes and its dump must be left to it."""
        self.options = self.options.for_a_child()
        self._unread.clear()
        self.unlist()
        self._watches.is_unsaved = False
        self._watches = Watches(self._watches.patterns)
        self._dumper = Dumper(self.options, self._watches)

    def unlist(self) -> None:
        """`graphdbg attach` finds this observer no more, until it observes another call."""
        self._handover = None

    @abstractmethod
    def _before(self, turn: Turn) -> Needs | None: ...

    @abstractmethod
    def _after(self, turn: Turn, outcome: Outcome) -> None:
        """As soon as the call has ended, whether or not its outcome has been read."""

    def _on_reading(self, turn: Turn, outcome: Outcome, reading: Reading) -> None:  # noqa: B027
        """Once for each call that did not raise, in the order of its thread's calls."""

    @property
    def run_count(self) -> int:
        return self._turns.count

    @run_count.setter
    def run_count(self, count: int) -> None:
        self._turns.count = count

    def add_tensor_filter(self, filter_name: str, tensor_filter: TensorFilter) -> None:
        self.filters.add(filter_name, tensor_filter)

    def begin(self, call: Call) -> Needs | None:
        needs = None
        try:
            turn = self._turns.open(call, self._observes)
            needs = self._needs_of(turn) if turn else None
            return needs
        finally:
            if needs is None:
                self._turns.close(call)

    def _needs_of(self, turn: Turn) -> Needs | None:
        needs = self._before(turn)
        if needs is None:
            return None
        turn.averaging = self._attempt(turn, current_averaging)
        if self._watches.patterns or self.reads_at_once:
            waits = needs.waits or self.reads_at_once
            needs = replace(needs, watch=self._watches.patterns, waits=waits)
        turn.needs = needs
        handover = self._handover = self._handover or Handover.of_this_process()
        if handover.is_asked and not needs.timings:
            turn.requests = handover.due_for(self._dumper.session, turn.number)
        return needs | REPLAYABLE if turn.requests and not needs.keep else needs

    def minds_only_faults(self) -> bool:
        return False

    def count_call(self) -> None:
        self._turns.skip()

    def checkpoint(self, outcome: Outcome) -> None:
        self._read(self._turns.current, outcome)

    def end(self, outcome: Outcome) -> None:
        turn, thread = self._turns.current, threading.get_ident()
        try:
            if outcome.trouble is not None:
                cause = describe(outcome.trouble)
                self._complain("capture", f"A run could not be captured ({cause}).")
            with self._finishing_first():
                is_late = outcome.error is None and not outcome.ready
                while (due := self._unread.get(thread)) and not (is_late and due[0][1].can_wait()):
                    self._take(*due.pop(0), is_last=False)
                if outcome.is_routine:
                    return
                if outcome.error is None and outcome.ready:
                    self._take(turn, outcome, is_last=False)
                elif is_late:
                    self._unread.setdefault(thread, []).append((turn, outcome))
                    close_at_exit(self)
                self._after(turn, outcome)
            self._save_history(only_if_due=True)
        finally:
            self._turns.close(turn.call)

    def abandon(self, call: Call) -> None:
        self._turns.close(call)

    def settle(self) -> None:
        for thread in list(self._unread):
            while due := self._unread.get(thread):
                self._take(*due.pop(0), is_last=not due)
            self._unread.pop(thread, None)

    def fail(self, error: Exception) -> None:
        """The program has raised, perhaps in the midst of a step."""
        self._turns.give_way(error)

    def close(self) -> None:
        """The program is done with the target."""
        try:
            self._turns.give_way()
            self.settle()
        finally:
            self._save_history(only_if_due=False)

    def close_unattended(self) -> None:
        """For when nothing could catch an error: at exit, or as the stand-in is freed."""
        try:
            self.close()
        except Exception as error:
            self.report_late(error)
        except SystemExit:  # `exit` at the last prompt
            fail_at_exit()

    def report_late(self, error: Exception) -> None:
        notify(f"In a step that had already ended:\n{describe(error)}")
        fail_at_exit()

    def say_once(self, kind: str, message: str) -> None:
        """Once for each kind, since what limits one run is likely to limit every run."""
        if kind not in self._said:
            self._said.add(kind)
            notify(message)

    def _read(self, turn: Turn, outcome: Outcome, is_last: bool = False) -> Reading | None:
        reading = self._attempt(turn, lambda: outcome.read(is_last))
        turn.values = reading.values if reading else {}
        if reading and reading.updates:
            kind = tuple(turn.call.fetch_names())
            turn.streak = self._streaks.count(kind, reading.updates)
        return reading

    def _take(self, turn: Turn, outcome: Outcome, is_last: bool) -> None:
        if reading := self._read(turn, outcome, is_last):
            self._attempt(turn, lambda: self._keep_values(turn, outcome, reading))
            if turn.requests:
                self._hand_over(turn, outcome)
            self._on_reading(turn, outcome, reading)

    def _hand_over(self, turn: Turn, outcome: Outcome) -> None:
        @cache
        def make_run() -> Run:
            if outcome.trouble:
                raise outcome.trouble
            return self._completed(turn, outcome.recipe.run(thorough=True))

        kind = (outcome.program, *turn.call.fetch_names(), *turn.values)
        for search in turn.requests:
            search.offer(kind, make_run, self._watches.history, self.options.max_bytes)

    def _keep_values(self, turn: Turn, outcome: Outcome, reading: Reading) -> None:
        values = reading.values
        if reading.lacks_watched and not outcome.trouble:
            values = {**values, **watched_in(outcome.recipe.run(thorough=False), turn.needs)}
        of_the_batch = turn.values = values
        if turn.averaging and LOSS not in values:
            of_the_batch = self._means.undo(turn.averaging, values, turn.call.feeds)
            if LOSS in of_the_batch:
                turn.values = {**values, LOSS: of_the_batch[LOSS]}
            elif self.options.spikes and values and not of_the_batch:
                self.say_once("means", TOO_COARSE)
        self._watches.take(turn.number, turn.values)
        if self._spikes:
            turn.spike = self._spikes.judge(turn, outcome, of_the_batch, is_final=True)

    def _complain(self, kind: str, message: str) -> None:
        self.say_once(kind, f"{message} The program goes on.")

    def _finishing_first(self) -> AbstractContextManager[None]:
        """When one rank fails, its launcher ends the others, which may be writing their reports."""
        return nullcontext() if self._is_alone else finishing_first()

    @cached_property
    def _is_alone(self) -> bool:
        return current_rank() is None

    def _observes(self, thread: threading.Thread) -> bool:
        if self.options.thread_names:
            return bool(self.options.thread_names.match(thread.name))
        return not is_background(thread)

    def _attempt(self, turn: Turn, work: Callable[[], _Result]) -> _Result | None:
        try:
            return work()
        except Exception as error:
            self._complain(
                "capture", f"Run #{turn.number} could not be examined ({describe(error)})."
            )
            return None

    def _collect(self, turn: Turn, outcome: Outcome, thorough: bool) -> Run | None:
        # The ticking needs a thread, which is too costly for a run that is only glanced at.
        with ticking(f"Examining run #{turn.number}") if thorough else nullcontext():
            return self._attempt(turn, lambda: self._completed(turn, outcome.recipe.run(thorough)))

    def _completed(self, turn: Turn, run: Run) -> Run:
        run.number, run.started, run.session = turn.number, turn.started, self._dumper.session
        run.spike = turn.spike
        if (heard := leads.heard_since(self.options.job.started)) and is_given_a_fault(run):
            run.graph = leads.added_to(run.graph, heard)
        if turn.streak:
            turn.streak.mark(run)
        return run if run.error else run.selected(turn.needs.selection)

    def _write(self, run: Run, fault: bool = False) -> Path | None:
        try:
            path = self._dumper.write(run, fault)
        except Exception as error:
            self._complain("write", describe(error))
            return None
        self._save_history(only_if_due=True)
        return path

    def _save_history(self, only_if_due: bool) -> None:
        try:
            self._dumper.save_history(only_if_due)
        except Exception as error:
            self._complain("write", describe(error))

    def _source(self) -> LiveSession:
        watches, root = self._watches, self._dumper.root_with_runs
        return LiveSession(watches.history, root, lambda: watches.patterns, watches.set_patterns)


def _after_fork() -> None:
    for observer in list(_observers):
        observer.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
