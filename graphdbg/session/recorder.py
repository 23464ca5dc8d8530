"""Writes runs to a dump, and never stops."""

from collections.abc import Callable

from graphdbg.backends.protocol import SKIP, Call, Mode, Outcome, Request
from graphdbg.model.errors import describe
from graphdbg.model.run import Selection
from graphdbg.session.base import BaseObserver, Folder, Turn

Chooser = Callable[[int, Call], Selection | None]
"""Given a run's number and its call: what to keep of it, or None for nothing."""


class Recorder(BaseObserver):
    def __init__(self, dump_root: Folder, choose: Chooser, thread_name_filter: str | None) -> None:
        super().__init__(dump_root, thread_name_filter)
        self._choose = choose

    def _before(self, turn: Turn, call: Call) -> Request:
        try:
            selection = self._choose(turn.number, call)
        except Exception as error:
            self.report("choose", f"Run #{turn.number} is not recorded: {describe(error)}.")
            return SKIP
        return SKIP if selection is None else Request(Mode.CAPTURE, selection)

    def _after(self, turn: Turn, outcome: Outcome) -> None:
        if (turn.request is SKIP or outcome.trouble) and outcome.error is None:
            return
        if run := self._collect(turn, outcome, with_state=False):
            self._write(run)
