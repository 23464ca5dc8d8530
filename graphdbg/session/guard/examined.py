"""A run that the guard has replayed and diagnosed."""

from collections.abc import Callable
from pathlib import Path

from graphdbg.analysis.nan.caught import caught_fault
from graphdbg.analysis.nan.diagnosis import diagnose
from graphdbg.analysis.nan.report import Report
from graphdbg.backends.outcome import Recipe
from graphdbg.model.history import History
from graphdbg.model.run import Run
from graphdbg.session.guard import NumericsError
from graphdbg.text.page import Page
from graphdbg.text.report import full_report


class Examined:
    def __init__(
        self,
        run: Run,
        recipe: Recipe,
        ignored: Callable[[str], bool],
        history: History,
        lost_its_update: bool,
    ) -> None:
        """The report is worded here, so that a failure to word it cannot reach the program."""
        self.run, self.recipe = run, recipe
        diagnosis = diagnose(run, ignored=ignored)
        if lost_its_update and not diagnosis.origins and (caught := caught_fault(run, ignored)):
            diagnosis = caught.diagnosis
        self.report = Report(diagnosis, history)
        self._text = Page(full_report(self.report)).text()
        self._details = self.report.as_json()

    def as_error(self, dump_path: Path | None) -> NumericsError:
        return NumericsError(self._text, dump_path, self._details)
