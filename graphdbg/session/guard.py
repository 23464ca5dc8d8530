"""Lets the program run at full speed until a NaN or infinity matters."""

import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from graphdbg.analysis.nan.diagnosis import diagnose
from graphdbg.analysis.nan.report import Report
from graphdbg.backends import modes
from graphdbg.backends.protocol import Call, Faults, Outcome
from graphdbg.backends.registry import current_rank
from graphdbg.commands.shell import syntax
from graphdbg.commands.state.stop import Reason, Stop
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.run import Run
from graphdbg.model.values import NonFinite
from graphdbg.session.base import BaseObserver
from graphdbg.session.options import Options
from graphdbg.session.prompting import Prompt
from graphdbg.session.turns import Turn
from graphdbg.text.page import Page
from graphdbg.text.report import full_report


class NumericsError(GraphdbgError, ArithmeticError):
    """A run's result, or the state that it left, holds a NaN or an unintended infinity."""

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
    ) -> None:
        super().__init__(options, _lasting_root)
        self._ignore = name_matcher(ignore)
        self._prompt = prompt
        self._mode = modes.Guard(traces=bool(trace))
        self._unchecked: dict[int, tuple[Turn, Outcome]] = {}
        """By thread, the last run that left some state to be checked later."""
        self._accepted: dict[str, NonFinite] = {}
        """The most infinities that each name was found to hold on purpose."""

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
            if outcome.late_check:
                self._unchecked[thread] = (turn, outcome)

    def interim(self, outcome: Outcome) -> None:
        with self._finishing_first():
            self._judge(self._turns.current, outcome, outcome.check.suspects)

    def close(self) -> None:
        super().close()
        while self._unchecked:
            self._judge_late(*self._unchecked.popitem()[1], at_the_end=True)

    def _judge_late(self, turn: Turn, outcome: Outcome, at_the_end: bool) -> None:
        if outcome.late_check:
            self._judge(turn, outcome, partial(outcome.late_check, at_the_end))

    def _judge(self, turn: Turn, outcome: Outcome, check: Callable[[], Faults]) -> None:
        suspects = {} if turn.has_stopped else self._attempt(turn, check) or {}
        if not any(map(self._is_news, suspects.keys(), suspects.values())):
            return
        run = self._collect(turn, outcome, thorough=True)
        error = self._attempt(turn, lambda: self._error_for(run)) if run and run.records else None
        if run is None or error is None:
            names = ", ".join(suspects)
            raise NumericsError(f"Not finite in run #{turn.number}, for a cause not found: {names}")
        if not error.details["symptom"]:
            self._accepted |= suspects
            return
        self._unchecked.clear()
        turn.has_stopped = True
        path = self._write(run, fault=True)
        if self._prompt is None:
            raise NumericsError(error.report, path, error.details)
        stop = Stop(
            Reason.FAULT,
            run,
            replay=outcome.recipe.replay,
            ignored=self._is_ignored,
            filters=self.filters,
        )
        self._prompt.serve(stop, self._source())

    def _error_for(self, run: Run) -> NumericsError:
        report = Report(diagnose(run, ignored=self._is_ignored), self._watches.history)
        return NumericsError(Page(full_report(report)).text(), None, report.as_json())

    def _is_news(self, name: str, counts: NonFinite) -> bool:
        """A replay is slow, so a mask that was once found harmless is not looked into again."""
        known = self._accepted.get(name, NonFinite(0, 0, 0, 0))
        more = counts.negative_inf > known.negative_inf or counts.positive_inf > known.positive_inf
        return bool(counts.nan or more) and not self._is_ignored(name)


def _lasting_root(owner: object) -> Path:
    """It must outlive the program, and be the same for the ranks that one launcher started."""
    if current_rank() is not None and os.name == "posix":
        job = f"{os.getppid()}-{os.environ.get('MASTER_PORT', '')}"
        shared = Path(tempfile.gettempdir(), f"graphdbg-guard-{job}")
        shared.mkdir(0o700, exist_ok=True)
        if not shared.is_symlink() and shared.stat().st_uid == os.getuid():
            return shared
    return Path(tempfile.mkdtemp(prefix="graphdbg-guard-"))
