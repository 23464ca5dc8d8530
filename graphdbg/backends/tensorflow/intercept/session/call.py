"""Makes one call on a TensorFlow session."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from graphdbg.backends.modes import Mode
from graphdbg.backends.protocol import Outcome, Trouble
from graphdbg.backends.tensorflow.check.session import SessionCheck
from graphdbg.backends.tensorflow.intercept.session.captured import Captured
from graphdbg.backends.tensorflow.intercept.session.runner import FlatCall, Runner
from graphdbg.backends.tensorflow.replay.session_recipe import SessionRecipe
from graphdbg.model.values import Array


class SessionCall:
    def __init__(
        self,
        runner: Runner,
        flat: FlatCall,
        arguments: tuple[Any, Any],
        run_bare: Callable[[], list[Any]],
    ) -> None:
        self._runner = runner
        self._flat = flat
        self.arguments = arguments
        self.run_bare = run_bare

    def fetch_names(self) -> Sequence[str]:
        return [each.name for each in (*self._flat.fetches, *self._flat.targets)]

    def feeds(self) -> Mapping[str, Array]:
        return self._flat.feeds()

    def execute(self, mode: Mode) -> Outcome:
        captured, trouble = Captured(self._runner, self._flat), Trouble()
        run = self.run_bare
        with trouble:
            run = captured.prepare(mode, run) or run
        if tell := self._runner.awaiting.pop(threading.get_ident(), None):
            tell(captured)
        captured.make(run)
        recipe = SessionRecipe(captured)
        check = SessionCheck(captured, recipe, mode)
        return Outcome(
            captured.results,
            check,
            recipe,
            captured.error,
            is_routine=isinstance(captured.error, tf.errors.OutOfRangeError),
            trouble=trouble.error,
            late_check=check.late_check(),
        )
