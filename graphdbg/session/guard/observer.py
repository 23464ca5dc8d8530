"""Decides which runs are replayed, and hands each fault to the response that the user chose."""

import math
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

from graphdbg.analysis.checks.run_probe import probe_of
from graphdbg.backends.needs import Level, Needs
from graphdbg.backends.outcome import Outcome, Reading, Role, Suspect
from graphdbg.commands.state.stop import Reason, Stop
from graphdbg.model.history import GRADIENT_NORM
from graphdbg.session.base import BaseObserver
from graphdbg.session.guard import NumericsError
from graphdbg.session.guard.acceptance import Accepted
from graphdbg.session.guard.announcements import Announcements
from graphdbg.session.guard.responses import (
    Examined,
    OpenPdb,
    OpenPrompt,
    Raise,
    Warn,
    ways_to_a_fix,
)
from graphdbg.session.options import Options
from graphdbg.session.process.exits import close_at_exit
from graphdbg.session.prompting import Prompt, replay_to
from graphdbg.session.spikes import NOTHING_TO_FOLLOW, Spikes
from graphdbg.session.streaks import Streak
from graphdbg.session.turns import Turn
from graphdbg.text.spike import leap_text

_FEW_REPLAYS = 3
_MOST_NAMES = 3
_LONGEST_MESSAGE = 200
_MOST_KINDS_OF_ERROR = 1000


class _Deferred(NamedTuple):
    fault: Examined
    is_presumed: bool
    """Its NaN went to a loop of the program's, which may drop it or may yet use it."""


class Guard(BaseObserver):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._needs = Needs(
            Level.SYMPTOMS,
            exact=True,
            trace=bool(options.trace),
            gradient_norms=bool(options.spikes),
        )
        self._spikes = Spikes() if options.spikes else None
        self._prompt = None
        if options.prompts_at_a_fault:
            afterwards = "with a warning at each new fault"
            self._prompt = Prompt(options.ui, options.commands, afterwards=afterwards)
        self._response = self._first_response()
        self._accepted = Accepted()
        self._needless_replays = 0
        self._own_errors: Counter[tuple[type, str]] = Counter()
        """Counts the program's errors that no value explains, which are not worth more replays."""
        self._announcements = Announcements()
        self._deferred: dict[Hashable, _Deferred] = {}
        """For each streak of lost updates, the fault to report if the program does not recover."""
        self._has_dropped_a_nan = False

    def _first_response(self) -> Raise:
        # With no cycle, the guard is freed, and sums up, as soon as the program drops it.
        guard = weakref.proxy(self)

        def write(fault: Examined) -> NumericsError:
            path = guard._write(fault.run, fault=True)
            return NumericsError(
                fault.text, path, fault.details, ways_to_a_fix(fault, path, guard.options)
            )

        if self._prompt:
            return OpenPrompt(write, lambda fault: guard._serve(fault))
        if self.options.pdb:
            return OpenPdb(write)
        return Warn(write) if self.options.on_fault == "warn" else Raise(write)

    def for_a_child(self) -> Callable[[], BaseObserver]:
        return partial(Guard, self.options.for_a_child())

    def after_fork(self) -> None:
        super().after_fork()
        self._deferred.clear()
        self._prompt = None
        self._response = self._first_response()

    def _before(self, turn: Turn) -> Needs:
        return self._needs

    def minds_only_faults(self) -> bool:
        wants_more = self.options.trace or self._watches.patterns or self.reads_at_once
        is_asked = self._handover is None or self._handover.is_asked
        return not (wants_more or is_asked) and self._observes(threading.current_thread())

    def checkpoint(self, outcome: Outcome) -> None:
        turn = self._turns.current
        with self._finishing_first():
            if reading := self._read(turn, outcome):
                self._judge(turn, outcome, reading)
                self._attempt(turn, lambda: self._look_for_a_spike(turn, outcome, reading))
                self._judge_spike(turn, outcome)

    def _on_reading(self, turn: Turn, outcome: Outcome, reading: Reading) -> None:
        self._judge(turn, outcome, reading)
        self._judge_spike(turn, outcome)

    def _after(self, turn: Turn, outcome: Outcome) -> None:
        """Notes the cause on the program's own error, if that lies in the values."""
        error = outcome.error
        if error is None or isinstance(error, NumericsError) or not outcome.can_replay:
            return
        kind = (type(error), str(error)[:_LONGEST_MESSAGE])
        if self._own_errors[kind] >= _FEW_REPLAYS:
            return
        examined = self._examine(turn, outcome)
        if examined and examined.report.is_about_values:
            self._response.to_error(error, examined)
        elif len(self._own_errors) < _MOST_KINDS_OF_ERROR:
            self._own_errors[kind] += 1

    def close(self) -> None:
        try:
            super().close()
            self._judge_the_ending()
        finally:
            self._response.close()
        if self._spikes and self._spikes.is_blind and self.run_count:
            self.say_once("spikes", NOTHING_TO_FOLLOW)

    def _judge(self, turn: Turn, outcome: Outcome, reading: Reading) -> None:
        for recovered in self._deferred.keys() - self._streaks.current.keys():
            dropped, is_presumed = self._deferred.pop(recovered)
            self._has_dropped_a_nan |= is_presumed
            if is_presumed and recovered not in self._streaks.trials:
                self._say_lost(dropped.run.number, None, dropped)
        if turn.has_stopped:
            return
        suspects = [each for each in reading.suspects if not self._is_ignored(each.name)]
        is_contained = all(each.role is not Role.STATE for each in suspects)
        streak = turn.streak if reading.updates and is_contained else None
        if streak and (self._is_presumed(streak) or not streak.latest.is_presumed):
            self._judge_lost_update(turn, outcome, streak, bool(suspects))
        elif not suspects:
            return
        elif (fault := self._presumed()) and not streak and any(map(_has_a_nan, suspects)):
            self._stop_at(turn)  # the program has not dropped its NaN
            self._response.to_fault(fault)
        else:
            self._judge_suspects(turn, outcome, suspects)

    def _presumed(self) -> Examined | None:
        """The latest fault whose NaN the program is only presumed to drop."""
        return next((x.fault for x in reversed(self._deferred.values()) if x.is_presumed), None)

    def _is_presumed(self, streak: Streak) -> bool:
        return streak.key in self._deferred and self._deferred[streak.key].is_presumed

    def _defer(self, streak: Streak, fault: Examined, is_presumed: bool) -> Examined:
        """Returns the streak's fault. A presumed one stays, since later ones may only repeat it."""
        if not self._is_presumed(streak):
            self._deferred[streak.key] = _Deferred(fault, is_presumed)
        close_at_exit(self)
        return self._deferred[streak.key].fault

    def _judge_suspects(self, turn: Turn, outcome: Outcome, suspects: Sequence[Suspect]) -> None:
        key = (turn.call, outcome.program, suspects)
        if self._attempt(turn, lambda: self._accepted.covers(*key)):
            return
        if self._response.counts_unexamined(turn.number):
            turn.has_stopped = True
            return
        with self._announcements.before_a_replay(turn, suspects):
            examined = self._examine(turn, outcome)
        if examined and examined.report.findings:
            if turn.streak and turn.streak.latest.is_presumed and not self._response.goes_on:
                self._defer(turn.streak, examined, is_presumed=True)
            else:
                self._stop_at(turn)
                self._response.to_fault(examined)
        elif examined and (doubts := examined.report.diagnosis.doubts):
            self.say_once(doubts[0].code, f"In run #{turn.number}: {doubts[0]}")
        elif examined:
            run = examined.run
            if not self._attempt(turn, lambda: self._accepted.add(*key, run)):
                self._count_needless_replay(suspects)
        elif any(each.counts for each in suspects):
            names = ", ".join(each.name for each in suspects)
            message = f"Not finite in run #{turn.number}, for a cause not found: {names}"
            self._stop_at(turn)
            self._response.to_unexplained(turn.number, names, message)

    def _judge_lost_update(
        self, turn: Turn, outcome: Outcome, streak: Streak, has_suspects: bool
    ) -> None:
        """The program has dealt with a NaN itself. It is stopped only if it does not recover."""
        update = streak.latest
        # A scaler's overflows are by design, and so are a sampler's rejections. Of presumed
        # losses, the first has been examined already.
        is_expected = update.is_trial or update.is_presumed
        is_unusual = not is_expected and (update.scale is None or has_suspects)
        is_first = is_unusual and (self._response.goes_on or "lost" not in self._said)
        examined = self._examine(turn, outcome) if is_first or streak.needs_a_look else None
        fault = None
        if examined and examined.report.findings:
            fault = self._defer(streak, examined, is_presumed=False)
        if fault and (streak.is_hopeless or (is_unusual and self._response.goes_on)):
            self._stop_at(turn)
            self._response.to_fault(fault)
        elif streak.is_hopeless and streak.needs_a_look and not _shows_any_fault(examined):
            message = f"{streak.length} updates in a row were not finite, for a cause not found."
            self._stop_at(turn)
            self._response.to_unexplained(turn.number, "lost updates", message)
        elif not update.is_trial:
            self._say_lost(turn.number, update.scale, fault)

    def _say_lost(self, number: int, scale: float | None, fault: Examined | None) -> None:
        if "lost" in self._said:
            return
        if presumed := self._presumed():  # it knows the cause of a NaN that was fed
            number, fault = presumed.run.number, presumed
        who = "The program" if scale is None else "The loss scaler"
        why = f": {fault.report.findings[0].title}" if fault else ""
        self.say_once(
            "lost" if fault or scale is None else "scaler",
            f"{who} skipped the update of run #{number}, which was not finite{why}. "
            "It will be stopped only if it does not recover.",
        )

    def _judge_the_ending(self) -> None:
        # No call will show what the program did with its last NaN, so that needs other evidence.
        has_a_record = self._has_dropped_a_nan or "lost" in self._said
        deferred, self._deferred = self._deferred, {}
        for key, (fault, is_presumed) in reversed(deferred.items()):
            streak = self._streaks.current.get(key)
            is_dropped = not is_presumed or has_a_record or (streak and streak.latest.was_dropped())
            if not is_dropped or (streak and streak.is_a_bad_ending):
                self._response.to_fault(fault)
                return
            if is_presumed and key not in self._streaks.trials:
                self._say_lost(fault.run.number, None, fault)

    def _count_needless_replay(self, suspects: Sequence[Suspect]) -> None:
        self._needless_replays += 1
        if self._needless_replays > _FEW_REPLAYS:
            names = [each.name for each in suspects[:_MOST_NAMES]]
            self.say_once(
                "replays",
                f"Runs are being replayed, which is slow, since only that shows whether "
                f"{', '.join(names)} hides a fault. None has so far. To stop looking, pass "
                f"{self.options.spelt('ignore', names)}.",
            )

    def _look_for_a_spike(self, turn: Turn, outcome: Outcome, reading: Reading) -> None:
        """Before the update, while the weights are still those that the spike came from."""
        if self._spikes is None or turn.has_stopped or GRADIENT_NORM not in reading.values:
            return
        turn.spike = self._spikes.judge(turn, outcome, reading.values, is_final=False)
        if turn.spike:
            self._watches.take(turn.number, reading.values)
        if turn.spike and self._response.ends_the_step:
            self._spikes.judge(turn, outcome, reading.values, is_final=True)

    def _judge_spike(self, turn: Turn, outcome: Outcome) -> None:
        if turn.spike is None or turn.has_stopped:
            return
        # A loss that is not finite has been judged as a fault.
        finite = (each for each in turn.spike.leaps if math.isfinite(each.value))
        leap = next((each for each in finite if not self._is_ignored(each.name)), None)
        if leap is None:
            return
        self._stop_at(turn)
        if self._response.counts_unexamined(turn.number, spiking=leap.name):
            return
        if examined := self._examine(turn, outcome):
            self._response.to_fault(examined)
        else:
            message = leap_text(leap, f"run #{turn.number}")
            self._response.to_unexplained(turn.number, leap.name, message)

    def _stop_at(self, turn: Turn) -> None:
        turn.has_stopped = True
        self._deferred.clear()
        if not self._response.goes_on:
            self._unread.clear()  # they would only repeat this fault
            self._announcements = Announcements()
            # A call that stops at a checkpoint has no later reading.
            self._watches.take(turn.number, turn.values)

    def _examine(self, turn: Turn, outcome: Outcome) -> Examined | None:
        run = self._collect(turn, outcome, thorough=True)
        if run is None or not run.records:
            return None
        given = (run, outcome.recipe, self._is_ignored, self._watches.history, bool(turn.streak))
        return self._attempt(turn, lambda: Examined(*given))

    def _complain(self, kind: str, message: str) -> None:
        """A guard that stops at a fault cannot promise that the program goes on."""
        if self._response.goes_on:
            super()._complain(kind, message)
        elif kind == "write":
            self.say_once(kind, message)
        else:
            self.say_once(kind, f"{message} The program goes on, unless the run has a fault.")

    def _is_ignored(self, name: str) -> bool:
        return bool(name and self.options.ignored.fullmatch(name))

    def _serve(self, fault: Examined) -> None:
        assert self._prompt is not None
        stop = Stop(
            Reason.FAULT,
            fault.run,
            replay=fault.recipe.replay,
            replay_to=replay_to(fault.recipe),
            probe=partial(probe_of, fault.recipe, fault.run),
            ignored=self._is_ignored,
            filters=self.filters,
        )
        if self._prompt.serve(stop, self._source()) is None:
            self._response = warning = Warn(self._response.write)
            warning.count(fault)


def _has_a_nan(suspect: Suspect) -> bool:
    return bool(suspect.counts and suspect.counts.nan)


def _shows_any_fault(examined: Examined | None) -> bool:
    """Whether the run has a bad value, even one that is ignored or that rescaling will cure."""
    return examined is not None and bool(examined.run.non_finite)
