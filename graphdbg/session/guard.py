"""Lets the program run at full speed until a NaN or infinity matters."""

import math
import os
import re
import tempfile
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from graphdbg.analysis.nan.diagnosis import diagnose
from graphdbg.analysis.nan.report import Report
from graphdbg.backends import modes
from graphdbg.backends.protocol import UNCERTAIN, Call, Faults, Outcome
from graphdbg.backends.registry import current_rank
from graphdbg.commands.shell import syntax
from graphdbg.commands.state.stop import Reason, Stop
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.history import GRADIENT_NORM
from graphdbg.model.run import Run, names_a_fault
from graphdbg.model.values import Array
from graphdbg.session.acceptance import Accepted
from graphdbg.session.base import BaseObserver
from graphdbg.session.options import Options
from graphdbg.session.prompting import Prompt
from graphdbg.session.spikes import NOTHING_TO_FOLLOW, Spikes
from graphdbg.session.turns import Turn
from graphdbg.session.warning import Tally
from graphdbg.text.page import Page
from graphdbg.text.report import full_report
from graphdbg.text.source import without_highlighting
from graphdbg.text.spike import leap_text
from graphdbg.ui.terminal import notify

ON_FAULT = ("raise", "warn")
_FEW_REPLAYS = 3
_MOST_NAMES = 3
_LONGEST_KEY = 200
_MOST_OTHER_ERRORS = 1000
_NOT_ABOUT_VALUES = re.compile(
    r"^\w*(Memory|Exhausted|Cancelled|Deadline|Unavailable|Aborted|Timeout|Dist)|out of memory"
    r"|allocate memory"
)
"""After these a replay could not succeed, and might make matters worse."""


class NumericsError(GraphdbgError, ArithmeticError):
    """A run's result, or the state that it left, holds a NaN or an unintended infinity.

    If `guard` was asked to look for spikes, it is also raised for one.
    """

    def __init__(
        self, report: str, dump_path: Path | None = None, details: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(report, dump_path, details)
        self.report = report
        """The text of `why`."""
        self.dump_path = dump_path
        """The run's folder, or None if it could not be written."""
        self.details = details or {}
        """What `graphdbg why --json` prints."""

    def __str__(self) -> str:
        if self.dump_path is None:
            return self.report
        opening = syntax.unsplit(["graphdbg", "open", str(self.dump_path)])
        return f"{self.report}\nTo look around: {opening}"


def name_matcher(patterns: Iterable[str] | str) -> re.Pattern[str]:
    """Each stands for a node or variable, or for a scope, as it is or as a regular expression."""
    choices = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        name = getattr(pattern, "name", pattern)
        if not isinstance(name, str):
            raise TypeError(f"ignore must hold names, not {pattern!r}.")
        if name == "Variable:0" and not isinstance(pattern, str) and not hasattr(pattern, "op"):
            raise ValueError("To ignore a variable, give it a name: all unnamed ones share theirs.")
        choices.append(re.escape(name.removesuffix(":0").rstrip("/")))
        try:
            choices.append(re.compile(f"(?:{name})").pattern)
        except re.error:
            continue  # then it is only a name
    return re.compile(f"(?:{'|'.join(choices)})(?:/.*|:\\d+)?" if choices else "(?!)")


class Guard(BaseObserver):
    def __init__(
        self,
        options: Options,
        ignore: Iterable[str] | str = (),
        prompt: Prompt | None = None,
        trace: bool = False,
        on_fault: str = "raise",
        spikes: bool = False,
    ) -> None:
        if on_fault not in ON_FAULT:
            raise ValueError(f'on_fault must be "raise" or "warn", not {on_fault!r}.')
        if on_fault == "warn" and prompt:
            raise ValueError('on_fault="warn" carries on, so leave out `prompt` and `commands`.')
        super().__init__(options, _lasting_root)
        self._ignore = name_matcher(ignore)
        self._prompt = prompt
        self._mode = modes.Guard(traces=bool(trace), warns=on_fault == "warn", spikes=bool(spikes))
        self._spikes = Spikes() if spikes else None
        self._unchecked: dict[int, tuple[Turn, Outcome]] = {}
        """By thread, the last run that left some state to be checked later."""
        self._accepted = Accepted()
        self._needless_replays = 0
        self._other_errors: Counter[tuple[type, str]] = Counter()
        self._tally = Tally() if on_fault == "warn" else None
        if self._tally:
            weakref.finalize(self, self._tally.sum_up)

    def allow_backlog(self, hand_over: Callable[[], None]) -> None:
        self._backlogs.allow(hand_over)

    def count_healthy(self, calls: Sequence[Mapping[str, Array]]) -> None:
        thread = threading.get_ident()
        self._take_unfinished(thread)
        for number, values in zip(self._turns.skip(len(calls)), calls, strict=True):
            self._watches.take(number, values)
        self._save_history(only_if_due=True)
        if earlier := self._unchecked.pop(thread, None):
            with self._finishing_first():
                self._judge_late(*earlier, at_the_end=True)

    def _observes(self, thread: threading.Thread) -> bool:
        """Whichever thread ends the watch is shown what the others have held back."""
        return thread in self._backlogs.catching_up or super()._observes(thread)

    def _is_ignored(self, name: str) -> bool:
        return bool(name and self._ignore.fullmatch(name))

    def _before(self, turn: Turn, call: Call) -> modes.Mode | None:
        return None if self._prompt and self._prompt.is_over else self._mode

    def _after(self, turn: Turn, outcome: Outcome) -> None:
        thread = threading.get_ident()
        if earlier := self._unchecked.get(thread):
            self._judge_late(*earlier, at_the_end=False)
        if outcome.error is None:  # a failure to capture leaves the results to be checked
            self._judge(turn, outcome, outcome.check.suspects)
            if self._spikes and not outcome.late_check:
                self._take_unfinished(thread)
            self._judge_spike(turn, outcome)
            if outcome.late_check:
                self._unchecked[thread] = (turn, outcome)
        elif not isinstance(outcome.error, NumericsError):
            self._explain(turn, outcome, outcome.error)

    def interim(self, outcome: Outcome) -> None:
        with self._finishing_first():
            turn, spikes = self._turns.current, self._spikes
            self._judge(turn, outcome, outcome.check.suspects)
            if spikes and not turn.has_stopped:
                self._attempt(turn, lambda: self._look_for_a_spike(spikes, turn, outcome))
                self._judge_spike(turn, outcome)

    def _look_for_a_spike(self, spikes: Spikes, turn: Turn, outcome: Outcome) -> None:
        """Before an update, while the weights are still those that the spike came from."""
        values = outcome.check.watched()
        if GRADIENT_NORM in values:
            turn.spike = spikes.judge(turn, outcome, values, is_final=False)
        if turn.spike:
            self._watches.take(turn.number, values)
        if turn.spike and self._tally is None and self._prompt is None:  # the step ends here
            spikes.judge(turn, outcome, values, is_final=True)

    def _judge_spike(self, turn: Turn, outcome: Outcome) -> None:
        """A loss that is not finite has been judged as a fault."""
        leaps = turn.spike.leaps if turn.spike and not turn.has_stopped else ()
        leaps = tuple(x for x in leaps if math.isfinite(x.value) and not self._is_ignored(x.name))
        if not leaps:
            return
        if self._tally and not self._tally.add_spike(leaps[0].name, turn.number):
            turn.has_stopped = True
        elif examined := self._examine(turn, outcome):
            self._report(turn, outcome, *examined, is_counted=True)
        elif self._tally:
            notify(leap_text(leaps[0], f"run #{turn.number}"))
        else:
            raise NumericsError(leap_text(leaps[0], f"run #{turn.number}"))

    def settle(self) -> None:
        self._backlogs.catch_up_on_all()
        super().settle()
        while self._unchecked:
            self._judge_late(*self._unchecked.popitem()[1], at_the_end=True)

    def close(self) -> None:
        self._backlogs.catch_up_on_all()
        super().close()
        self.settle()
        if self._spikes and self._spikes.is_blind and self.run_count:
            self.say_once("spikes", NOTHING_TO_FOLLOW)
        if self._tally:
            self._tally.sum_up()

    def _judge_late(self, turn: Turn, outcome: Outcome, at_the_end: bool) -> None:
        if outcome.late_check:
            self._judge(turn, outcome, partial(outcome.late_check, at_the_end))
            self._judge_spike(turn, outcome)

    def _judge(self, turn: Turn, outcome: Outcome, check: Callable[[], Faults]) -> None:
        found = None if turn.has_stopped else self._attempt(turn, check)
        if not found:
            return
        suspects = {name: counts for name, counts in found.items() if not self._is_ignored(name)}
        key = (turn.call, outcome.program, suspects)
        if not suspects or self._attempt(turn, lambda: self._accepted.covers(*key)):
            return
        if self._tally and self._tally.add_unexamined(turn.number):
            turn.has_stopped = True
            return
        examined = self._examine(turn, outcome)
        if examined is None:
            if any(counts != UNCERTAIN for counts in suspects.values()):
                self._report_no_cause(turn, ", ".join(suspects))
        elif examined[0].findings:
            self._report(turn, outcome, *examined)
        else:
            self._accept(turn, outcome, suspects, examined[0].diagnosis.run)

    def _examine(self, turn: Turn, outcome: Outcome) -> tuple[Report, NumericsError] | None:
        @without_highlighting()
        def examine(run: Run) -> tuple[Report, NumericsError]:
            report = Report(diagnose(run, ignored=self._is_ignored), self._watches.history)
            return report, NumericsError(Page(full_report(report)).text(), None, report.as_json())

        run = self._collect(turn, outcome, thorough=True)
        return self._attempt(turn, lambda: examine(run)) if run and run.records else None

    def _accept(self, turn: Turn, outcome: Outcome, suspects: Faults, run: Run) -> None:
        remember = partial(self._accepted.add, turn.call, outcome.program, suspects, run)
        if run.skipped or self._attempt(turn, remember):
            return
        self._needless_replays += 1
        if self._needless_replays > _FEW_REPLAYS:
            names = list(suspects)[:_MOST_NAMES]
            self.say_once(
                "replays",
                f"Runs are being replayed, which is slow, since only that shows whether "
                f"{', '.join(names)} hides a fault. None has so far. To stop looking, pass "
                f"ignore={names}.",
            )

    def _report_no_cause(self, turn: Turn, names: str) -> None:
        message = f"Not finite in run #{turn.number}, for a cause not found: {names}"
        if self._tally is None:
            raise NumericsError(message)
        turn.has_stopped = True
        if self._tally.add_unexplained(names, turn.number):
            notify(message)

    def _report(
        self,
        turn: Turn,
        outcome: Outcome,
        report: Report,
        error: NumericsError,
        is_counted: bool = False,
    ) -> None:
        self._unchecked.clear()
        turn.has_stopped = True
        if self._tally and not is_counted and not self._tally.add(report):
            return
        run = report.diagnosis.run
        error = NumericsError(error.report, self._write(run, fault=True), error.details)
        if self._tally:
            self._tally.root = self._dumper.root_with_runs
            notify(f"{error}\nThe program goes on. Repeats of this origin are only counted.")
        elif self._prompt is None:
            raise error
        else:
            self._open_prompt(self._prompt, run, outcome)

    def _explain(self, turn: Turn, outcome: Outcome, error: BaseException) -> None:
        """Notes the cause on the program's own error, if that lies in the values."""
        key = (type(error), str(error)[:_LONGEST_KEY])
        is_about_values = not _NOT_ABOUT_VALUES.search(f"{key[0].__name__} {key[1]}")
        if not is_about_values or self._other_errors[key] >= _FEW_REPLAYS:
            return
        examined = self._examine(turn, outcome)
        details = examined[1].details if examined else {}
        if examined is None or not (
            details["remedy"] or names_a_fault(details["error"]["message"])
        ):
            if len(self._other_errors) < _MOST_OTHER_ERRORS:
                self._other_errors[key] += 1  # a program may provoke and catch it again and again
            return
        run, report = examined[0].diagnosis.run, examined[1].report
        error.add_note(f"graphdbg: {NumericsError(report, self._write(run, fault=True))}")
        if self._prompt:
            self._open_prompt(self._prompt, run, outcome)

    def _open_prompt(self, prompt: Prompt, run: Run, outcome: Outcome) -> None:
        replay, ignored = outcome.recipe.replay, self._is_ignored
        stop = Stop(Reason.FAULT, run, replay=replay, ignored=ignored, filters=self.filters)
        prompt.serve(stop, self._source())


def _lasting_root(owner: object) -> Path:
    """It must outlive the program, and be the same for the ranks that one launcher started."""
    if current_rank() is not None and os.name == "posix":
        job = f"{os.getppid()}-{os.environ.get('MASTER_PORT', '')}"
        shared = Path(tempfile.gettempdir(), f"graphdbg-guard-{job}")
        shared.mkdir(0o700, exist_ok=True)
        if not shared.is_symlink() and shared.stat().st_uid == os.getuid():
            return shared
    return Path(tempfile.mkdtemp(prefix="graphdbg-guard-"))
