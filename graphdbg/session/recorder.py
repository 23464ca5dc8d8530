"""Writes runs to a dump, and never stops."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import partial

from graphdbg.backends.needs import Needs
from graphdbg.backends.outcome import Outcome
from graphdbg.backends.protocol import Call
from graphdbg.model.errors import describe
from graphdbg.model.run import Selection
from graphdbg.session.base import BaseObserver
from graphdbg.session.options import Options
from graphdbg.session.turns import Turn

Chooser = Callable[[int, Call], Selection | None]
"""Given a run's number and its call: what to keep of it, or None for nothing."""


@dataclass
class Sampling:
    """Chooses the first of `runs`, and then one in `every`."""

    selection: Selection
    every: int
    runs: Container[int] | None
    seen: int = -1

    def __call__(self, number: int, call: Call) -> Selection | None:
        if self.runs is not None and number not in self.runs:
            return None
        self.seen += 1
        return None if self.seen % self.every else self.selection


class Recorder(BaseObserver):
    def __init__(self, options: Options, choose: Chooser) -> None:
        super().__init__(options)
        self._choose = choose

    def for_a_child(self) -> Callable[[], BaseObserver]:
        return partial(Recorder, self.options.for_a_child(), self._choose)

    def _before(self, turn: Turn) -> Needs:
        try:
            selection = self._choose(turn.number, turn.call)
        except Exception as error:
            self._complain("choose", f"Run #{turn.number} is not recorded: {describe(error)}.")
            selection = None
        if selection is None:
            return Needs(gradient_norms=True)
        return Needs(keep=True, selection=selection, waits=True, gradient_norms=True)

    def _after(self, turn: Turn, outcome: Outcome) -> None:
        if (outcome.trouble or not turn.needs.keep) and outcome.error is None:
            return
        if run := self._collect(turn, outcome, thorough=False):
            self._write(run)
