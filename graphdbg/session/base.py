"""What every way of observing a program has in common."""

import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from graphdbg.analysis.filters import Filters, TensorFilter
from graphdbg.backends.modes import Mode
from graphdbg.backends.protocol import Call, Outcome
from graphdbg.backends.registry import current_rank, is_background
from graphdbg.backends.shared import keras
from graphdbg.backends.shared.stacks import remember_sources
from graphdbg.commands.state.run_source import LiveSession
from graphdbg.model.errors import describe
from graphdbg.model.history import LOSS
from graphdbg.model.run import Run
from graphdbg.session.backlogs import Backlogs
from graphdbg.session.dumping import Dumper
from graphdbg.session.means import RunningMeans
from graphdbg.session.options import Options
from graphdbg.session.spikes import Spikes
from graphdbg.session.turns import Turn, Turns
from graphdbg.session.watches import Watches
from graphdbg.temporary import temporary_folder
from graphdbg.ui.terminal import notify, ticking
from graphdbg.ui.termination import finishing_first

_Result = TypeVar("_Result")


class BaseObserver(ABC):
    """Takes each call through its turn, and keeps the debugger's own failures from the program."""

    def __init__(
        self, options: Options, default_root: Callable[[object], Path] = temporary_folder
    ) -> None:
        remember_sources()
        self.filters = Filters()
        self._thread_names = options.thread_names
        self._turns = Turns()
        self._backlogs = Backlogs()
        self._watches = Watches(options.watch)
        self._dumper = Dumper(options, self._watches, default_root)
        self._means = RunningMeans()
        self._spikes: Spikes | None = None
        self._said: set[str] = set()
        self._unfinished: dict[int, tuple[Turn, Outcome]] = {}
        """By thread, the last run if its values are not yet in the history."""

    @abstractmethod
    def _before(self, turn: Turn, call: Call) -> Mode | None: ...

    @abstractmethod
    def _after(self, turn: Turn, outcome: Outcome) -> None: ...

    @property
    def run_count(self) -> int:
        self._backlogs.catch_up()
        return self._turns.count

    @run_count.setter
    def run_count(self, count: int) -> None:
        self._turns.count = count

    def add_tensor_filter(self, filter_name: str, tensor_filter: TensorFilter) -> None:
        self.filters.add(filter_name, tensor_filter)

    def begin(self, call: Call) -> Mode | None:
        self._backlogs.catch_up()
        turn, mode = self._turns.open(call, self._observes), None
        if turn is None:
            return None
        try:
            mode = self._before(turn, call)
        finally:
            if mode is None:
                self._turns.close()
        if mode is None:
            return None
        turn.mode = mode
        if keras.is_imported():
            turn.averaging = self._attempt(turn, partial(keras.averaging_at, sys._getframe()))
        return replace(mode, watch=self._watches.patterns) if self._watches.patterns else mode

    def interim(self, outcome: Outcome) -> None:  # noqa: B027
        """Most observers wait for the end."""

    def end(self, outcome: Outcome | None) -> None:
        turn = self._turns.current
        try:
            if outcome is not None and outcome.trouble is not None:
                self._complain(
                    "capture", f"A run could not be captured ({describe(outcome.trouble)})."
                )
            if outcome is None or outcome.is_routine:
                return
            self._take_unfinished(threading.get_ident())
            if outcome.error is None and not outcome.trouble:
                self._unfinished[threading.get_ident()] = (turn, outcome)
                if not outcome.is_unfinished:
                    self._take_unfinished(threading.get_ident())
            with self._finishing_first():
                self._after(turn, outcome)
            self._save_history(only_if_due=True)
        finally:
            self._turns.close()

    def _take_unfinished(self, *threads: int) -> None:
        for turn, outcome in filter(None, (self._unfinished.pop(x, None) for x in threads)):
            self._attempt(turn, partial(self._take_watched, turn, outcome))

    def _take_watched(self, turn: Turn, outcome: Outcome) -> None:
        own = turn.values = outcome.check.watched()
        if turn.averaging and LOSS not in own:
            own = self._means.undo(turn.averaging, own)
            turn.values = {**turn.values, LOSS: own[LOSS]} if LOSS in own else turn.values
        self._watches.take(turn.number, turn.values)
        if self._spikes:
            turn.spike = self._spikes.judge(turn, outcome, own, is_final=True)

    def fail(self, error: Exception) -> None:
        """The program has raised, perhaps in the midst of a step."""
        self._turns.settle(error)

    def settle(self) -> None:
        self._take_unfinished(*self._unfinished)

    def close(self) -> None:
        """The program is done with the target."""
        self._turns.settle()
        self._take_unfinished(*self._unfinished)
        self._save_history(only_if_due=False)

    def say_once(self, kind: str, message: str) -> None:
        """Once for each kind, since what limits one run is likely to limit every run."""
        if kind not in self._said:
            self._said.add(kind)
            notify(message)

    def _complain(self, kind: str, message: str) -> None:
        self.say_once(kind, f"{message} The program goes on.")

    def _finishing_first(self) -> AbstractContextManager[None]:
        return nullcontext() if self._is_alone else finishing_first()

    @cached_property
    def _is_alone(self) -> bool:
        return current_rank() is None

    def _observes(self, thread: threading.Thread) -> bool:
        if self._thread_names:
            return bool(self._thread_names.match(thread.name))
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
        # Only on the way to a stop does the cost of a thread not matter.
        with ticking(f"Examining run #{turn.number}") if thorough else nullcontext():
            run = self._attempt(turn, lambda: outcome.recipe.run(thorough))
        if run is None:
            return None
        run.number, run.started, run.session = turn.number, turn.started, self._dumper.session
        run.spike = turn.spike
        return run if run.error else run.selected(turn.mode.selection)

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
        self._take_unfinished(*self._unfinished)
        watches, root = self._watches, self._dumper.root_with_runs
        return LiveSession(watches.history, root, lambda: watches.patterns, watches.set_patterns)
