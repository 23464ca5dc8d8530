"""Writes runs to a dump, and never stops."""

from collections.abc import Callable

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


class Recorder(BaseObserver):
    def __init__(self, options: Options, choose: Chooser) -> None:
        super().__init__(options)
        self._choose = choose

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
