"""Makes one call on a TensorFlow session."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graphdbg.backends.needs import Needs
from graphdbg.backends.outcome import Reading
from graphdbg.backends.tensorflow.check.findings import SayOnce
from graphdbg.backends.tensorflow.check.session import SessionCheck
from graphdbg.backends.tensorflow.intercept.errors import GraphExecution
from graphdbg.backends.tensorflow.intercept.session.captured import Captured
from graphdbg.backends.tensorflow.intercept.session.runner import FlatCall, Runner
from graphdbg.backends.tensorflow.replay.session import SessionRecipe
from graphdbg.model.values import Array


class SessionCall:
    def __init__(
        self,
        runner: Runner,
        flat: FlatCall,
        arguments: tuple[Any, Any],
        run_bare: Callable[[], list[Any]],
        say_once: SayOnce,
    ) -> None:
        self.runner, self.flat = runner, flat
        self.arguments = arguments
        """The fetches and the feeds as the program passed them, for tfdbg's `watch_fn`."""
        self.run_bare, self.say_once = run_bare, say_once

    def fetch_names(self) -> Sequence[str]:
        return [each.name for each in (*self.flat.fetches, *self.flat.targets)]

    def feeds(self) -> Mapping[str, Array]:
        return self.flat.feeds()

    def execution(self, needs: Needs) -> "_SessionExecution":
        return _SessionExecution(self, needs)


class _SessionExecution(GraphExecution):
    def __init__(self, call: SessionCall, needs: Needs) -> None:
        self._call = call
        self._captured = Captured(call.runner, call.flat, needs)
        self._check = SessionCheck(self._captured)

    def prepare(self) -> None:
        captured = self._captured
        captured.prepare()
        if tell := captured.runner.awaiting.pop(threading.get_ident(), None):
            tell(captured)
        if captured.needs.exact and captured.needs.check:
            captured.plan.checklist.say_limits(self._call.say_once)

    def run(self) -> Any:
        return self._captured.run(self._call.run_bare)

    def finish(self, result: Any) -> None:
        captured = self._captured
        captured.results = result
        if captured.fetching and captured.plan.variables.are_reset:
            captured.runner.model = object()
        self.ready = not self._check.defer()

    def read(self, is_last: bool) -> Reading:
        return self._check.read(is_last)

    def recipe(self, error: Exception | None) -> SessionRecipe:
        return SessionRecipe(self._captured, self._check, error)
