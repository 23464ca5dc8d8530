"""Stops at a prompt around runs."""

import atexit
import threading
from collections.abc import Mapping

from graphdbg.analysis.filters import FilterError, FilterKind, matches
from graphdbg.backends.modes import (
    SKIP,
    Capture,
    Mode,
    Profile,
    Screen,
    ScreenResults,
    ScreenSymptoms,
)
from graphdbg.backends.protocol import Call, Outcome
from graphdbg.commands.state.resume import Advance
from graphdbg.commands.state.stop import Reason, Stop, Upcoming
from graphdbg.model.errors import GraphdbgError, UnknownNameError
from graphdbg.model.history import LOSS
from graphdbg.model.run import Run
from graphdbg.session.base import BaseObserver
from graphdbg.session.conditions import Search
from graphdbg.session.interrupts import Interrupts
from graphdbg.session.means import name_the_loss
from graphdbg.session.options import Options
from graphdbg.session.prompting import Prompt
from graphdbg.session.spikes import NOTHING_TO_FOLLOW, Spikes, without_a_leap
from graphdbg.session.turns import Turn
from graphdbg.text.spike import leap_text
from graphdbg.text.words import counted
from graphdbg.ui.terminal import Progress, notify


class Debugger(BaseObserver):
    def __init__(self, options: Options, prompt: Prompt) -> None:
        super().__init__(options)
        self._prompt = prompt
        self._creator = threading.current_thread()
        self._owner: threading.Thread | None = None
        self._advance: Advance | None = None
        """None stops before the next run."""
        self._runs_made = self._runs_missed = 0
        self._spikes = Spikes()
        self._search: Search | None = None
        self._doubted = ""
        """The last condition that stopped for a name that no run had."""
        self._interrupts = Interrupts()
        self._progress = Progress()
        self.guide: Mapping[Reason, str] = {}
        """Advice to show at each kind of stop."""

    def _observes(self, thread: threading.Thread) -> bool:
        """One thread is debugged: the one that wrapped the session, or else the first to run."""
        if self._prompt.is_over or self._turns.any_open or not super()._observes(thread):
            return False
        if thread is self._creator or self._owner is None or not self._owner.is_alive():
            self._owner = thread
        return thread is self._owner

    def _before(self, turn: Turn, call: Call) -> Mode | None:
        if self._advance is None:
            upcoming = Upcoming(
                turn.number, call.fetch_names(), self._attempt(turn, call.feeds) or {}
            )
            remarks = self._guidance(Reason.START)
            self._stop(Stop(Reason.START, upcoming=upcoming, remarks=remarks, filters=self.filters))
        advance = self._advance
        if advance is None:
            return None
        if advance.times != 1:
            goal = f"until {advance.goal}" if advance.goal else "on the way"
            self._progress.update(f"run #{turn.number}, {goal} (Ctrl-C stops)")
        is_last = self._runs_made + 1 == advance.times
        if self._search or self._seeks_a_spike(advance):
            if (
                is_last
                or self._interrupts.requested
                or (self._search and self._search.needs_tensors)
            ):
                return Capture(advance.selection)
            return ScreenResults(advance.selection)
        if advance.filter_name:
            kind = self.filters.kind(advance.filter_name)
            # A run that is sure to be looked at is captured, since a screen may keep too little.
            if is_last or self._interrupts.requested or not kind.needs_non_finite:
                return Capture(advance.selection)
            screen = ScreenSymptoms if kind is FilterKind.HARMFUL else Screen
            return screen(advance.selection)
        if is_last and advance.profile:
            return Profile()
        if self._interrupts.requested or (is_last and advance.capture):
            return Capture(advance.selection, thorough=True)
        return SKIP

    def _after(self, turn: Turn, outcome: Outcome) -> None:
        advance = self._advance
        assert advance is not None
        self._runs_made += 1
        is_last = self._runs_made == advance.times
        if outcome.error is None and (turn.mode is SKIP or outcome.trouble):
            self._runs_missed += bool(outcome.trouble)
            if is_last and advance.goal:
                notify(self._no_hit(advance))
            if is_last:
                self._settle(None)
            return
        reason, remarks = Reason.PROFILE if is_last and advance.profile else Reason.END, []
        if outcome.error is not None:
            reason = Reason.ERROR
        elif advance.goal:
            try:
                if (words := self._hit(turn, outcome, advance)) is not None:
                    reason, remarks = Reason.HIT, words
                elif is_last:
                    remarks.append(self._no_hit(advance))
                elif not (self._interrupts.requested and isinstance(turn.mode, Capture)):
                    return
            except FilterError as error:
                remarks.append(str(error))
            except GraphdbgError as error:
                self._doubted = advance.goal if isinstance(error, UnknownNameError) else ""
                remarks.append(f"The condition {advance.goal} could not be tried. {error}")
        if self._interrupts.requested and reason is Reason.END:
            remarks.append("Stopped by Ctrl-C.")
        self._settle(None)
        self._take_unfinished(threading.get_ident())
        if run := self._collect(turn, outcome, thorough=True):
            if turn.averaging and LOSS in turn.values:
                self._attempt(turn, lambda: name_the_loss(run, turn.values[LOSS].item()))
            self._write(run, fault=reason is Reason.HIT)
            self._stop(
                Stop(
                    reason,
                    run,
                    advance=None if advance.condition else advance,
                    remarks=[*self._guidance(reason), *remarks],
                    replay=outcome.recipe.replay,
                    filters=self.filters,
                )
            )

    def _seeks_a_spike(self, advance: Advance) -> bool:
        name = advance.filter_name
        return name is not None and self.filters.kind(name) is FilterKind.SPIKE

    def _hit(self, turn: Turn, outcome: Outcome, advance: Advance) -> list[str] | None:
        """What to say of the hit, or None if this run is none."""
        if advance.filter_name and not self._seeks_a_spike(advance):
            return [] if self._passes(turn, outcome, advance, advance.filter_name) else None
        self._take_unfinished(threading.get_ident())
        if self._search:
            found = self._search.hit(
                turn.number, turn.values, lambda: self._collect(turn, outcome, thorough=False)
            )
            if found and turn.spike is None:
                turn.spike = self._attempt(turn, lambda: without_a_leap(outcome, turn.values))
            return [found] if found else None
        leaps = turn.spike.leaps if turn.spike else ()
        leaps = tuple(x for x in leaps if not (advance.exclude and advance.exclude.match(x.name)))
        words = [f"{leap_text(each, f'run #{turn.number}')}." for each in leaps]
        return [*words, "`why` says which samples and layers are behind it."] if words else None

    def _passes(self, turn: Turn, outcome: Outcome, advance: Advance, filter_name: str) -> bool:
        tensor_filter, kind = self.filters[filter_name], self.filters.kind(filter_name)
        if kind is FilterKind.HARMFUL and not self._attempt(turn, outcome.check.suspects):
            return False
        if kind.needs_non_finite and self._attempt(turn, outcome.check.all_finite):
            return False
        run: Run | None = self._collect(turn, outcome, thorough=False)
        if run is None:
            raise FilterError("The filter could not be applied.")
        return next(matches(run, tensor_filter, advance.exclude), None) is not None

    def _no_hit(self, advance: Advance) -> str:
        if self._runs_missed:
            missed = f"{self._runs_missed} of {counted(self._runs_made, 'run')}"
            return f"{missed} could not be captured, and went unchecked for {advance.goal}."
        runs = counted(self._runs_made, "run")
        if self._search:
            return f"{advance.goal} did not hold in {runs}. {self._search.complaint}".strip()
        if self._seeks_a_spike(advance):
            is_blind = self._spikes and self._spikes.is_blind
            return NOTHING_TO_FOLLOW if is_blind else f"There was no spike in {runs}."
        return f"No tensor passed {advance.filter_name} in {runs}."

    def _guidance(self, reason: Reason) -> list[str]:
        return [self.guide[reason]] if reason in self.guide else []

    def _stop(self, stop: Stop) -> None:
        self._settle(self._prompt.serve(stop, self._source()))

    def _settle(self, advance: Advance | None) -> None:
        """Sets how to go on."""
        self._advance, self._runs_made, self._runs_missed = advance, 0, 0
        self._search = None
        if advance and (condition := advance.condition):
            self._search = Search(
                condition, self._watches.history.tags, condition.text == self._doubted
            )
        self._progress.hide()
        self._interrupts.stop()
        self._interrupts.requested = False
        atexit.unregister(self.close)
        if advance is not None and advance.times != 1:
            self._progress = Progress()
            self._interrupts.listen()
            atexit.register(self.close)

    def close(self) -> None:
        super().close()
        advance = self._advance
        if advance is None or advance.times == 1:
            return
        self._progress.hide()
        if advance.goal:
            notify(f"{self._no_hit(advance)} The session has ended.")
        else:
            notify(f"The session ended after {self._runs_made} of {advance.times} runs.")
        self._settle(None)
