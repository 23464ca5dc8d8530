"""Chooses the steps that are examined, and lets all others run as under a guard."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial

from graphdbg.analysis.checks.inspection import Ignore, Inspection, Result
from graphdbg.analysis.checks.run_probe import RunProbe
from graphdbg.analysis.checks.step import Step
from graphdbg.analysis.checks.verdicts import Finding
from graphdbg.backends import trainers
from graphdbg.backends.needs import Needs
from graphdbg.backends.outcome import Outcome, Recipe
from graphdbg.backends.registry import current_rank
from graphdbg.backends.shared.stacks import source_of
from graphdbg.model.probe import HasProbe, Probe
from graphdbg.model.run import Run
from graphdbg.session.base import BaseObserver
from graphdbg.session.check.exchange import Exchange
from graphdbg.session.check.shapes import Shapes
from graphdbg.session.guard.observer import Guard
from graphdbg.session.options import Options
from graphdbg.session.turns import Turn
from graphdbg.system.notices import notify, ticking
from graphdbg.text.findings import finding_lines
from graphdbg.text.page import plain

_FULL = "This program has many shapes of step. Those that are still to come are only guarded."


class EnoughSteps(SystemExit):
    """Ends the script once it has made the updates that were asked for."""


def source_line(file: str, line: int) -> str:
    return "".join(source_of(file)[line - 1 : line]).strip() if line > 0 else ""


def _run_of(recipe: Recipe) -> Run:
    return trainers.with_declarations(recipe.run(thorough=True))


class CheckingGuard(Guard):
    follows_weights = True

    def __init__(
        self, options: Options, ignores: Sequence[Ignore] = (), most_updates: int | None = None
    ) -> None:
        super().__init__(options)
        self._ignores, self._most_updates = ignores, most_updates
        self._stop_following = weakref.finalize(self, trainers.follow_training())
        self._begin()

    def _begin(self) -> None:
        self._inspection = Inspection(self._ignores, source_line, self._tell)
        self._exchange = Exchange(self.options.job, self.options.is_child)
        self._shapes = Shapes()
        self._with_probes: set[Hashable] = set()
        """The functions whose calls can be examined with no preparation."""

    @property
    def result(self) -> Result:
        return self._inspection.result

    @property
    def sums_up(self) -> bool:
        """Of the ranks that a launcher has started, only one does."""
        return self._exchange.sums_up

    def for_a_child(self) -> Callable[[], BaseObserver]:
        self._exchange.expect_children()
        return partial(CheckingGuard, self.options.for_a_child(), self._ignores, self._most_updates)

    def after_fork(self) -> None:
        super().after_fork()
        self._begin()

    def minds_only_faults(self) -> bool:
        return self._shapes.only_evaluates and super().minds_only_faults()

    def _before(self, turn: Turn) -> Needs:
        needs, function = super()._before(turn), tuple(turn.call.fetch_names())
        if function in self._with_probes or not self._due(self._shapes.of_a_function(function)):
            return needs
        return replace(needs, replayable=True, waits=True)

    def _due(self, shape: Hashable) -> int | None:
        """The number of the next step of that shape, if that is to be examined."""
        number = self._shapes.next_number(shape)
        if number is None:
            self.say_once("shapes", _FULL)
        return number if number and self._inspection.is_due(shape, number) else None

    def _after(self, turn: Turn, outcome: Outcome) -> None:
        super()._after(turn, outcome)
        if outcome.error is None and not (outcome.trouble or turn.has_stopped):
            self._attempt(turn, lambda: self._look(turn, outcome.recipe))
        if self._most_updates is not None and self._shapes.updates >= self._most_updates:
            self._most_updates = None
            raise EnoughSteps

    def _look(self, turn: Turn, recipe: Recipe) -> None:
        function = tuple(turn.call.fetch_names())
        probe: Probe
        if isinstance(recipe, HasProbe):
            self._with_probes.add(function)
            probe = recipe.probe()
            shape, has_updated = probe.shape(), probe.has_updated()
        else:
            probe = RunProbe(partial(_run_of, recipe), recipe, function, trainers.modules_in)
            shape, has_updated = self._shapes.of_a_function(function), None
        can_be_examined = has_updated is not None or turn.needs.replayable
        number = self._due(shape) if can_be_examined else None
        try:
            if number:
                self._examine_step(turn, Step(probe, shape, number))
        finally:
            self._shapes.count(shape, bool(number), has_updated)

    def _examine_step(self, turn: Turn, step: Step) -> None:
        inspection, message = self._inspection, f"Checking run #{turn.number}"
        inspection.ranks.is_in_a_job = current_rank() is not None
        with ticking(message) as say:
            inspection.look(step, lambda kind: say(f"{message} for {kind}"))
        self._shapes.describe(step.shape, step.probe.is_training(), step.has_a_model)
        self._exchange.share(inspection)

    def _tell(self, found: Finding) -> None:
        if self._exchange.is_first_to_tell(found):
            lines = finding_lines(found, source_line(found.file, found.line))
            notify("\n".join(map(plain, lines)))

    def close(self) -> None:
        try:
            super().close()
        except EnoughSteps:
            pass
        finally:
            self._most_updates = None
            self._stop_following()
            self._inspection.finish()
            self._exchange.finish(self._inspection)
