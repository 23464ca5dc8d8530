"""A call of a jitted function that has raised while JAX traced it, so that there is no jaxpr."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax

from graphdbg.backends.execution import Execution, execute
from graphdbg.backends.jax.intercept.call_order import CallOrder
from graphdbg.backends.jax.intercept.eager_call import EagerCall, is_only_guarded
from graphdbg.backends.needs import Needs
from graphdbg.backends.outcome import Outcome, Reading, Recipe, Replaced
from graphdbg.model.graph import Graph
from graphdbg.model.run import Failure, Run, RunBuilder


class UntraceableCall(EagerCall):
    def __init__(
        self, function: Any, args: Any, kwargs: Any, order: CallOrder, error: Exception
    ) -> None:
        super().__init__(function, args, kwargs, order)
        self._errors = [error]

    def run_bare(self) -> Any:
        # Its traceback will hold this object, which must not hold it in turn.
        raise self._errors.pop()

    def execution(self, needs: Needs) -> Execution:
        unjitted = EagerCall(self.function, self._args, self._kwargs, CallOrder())
        unjitted.is_dry = True
        return _FailedTracing(
            self.run_bare, partial(execute, unjitted, needs), not is_only_guarded(needs)
        )


class _FailedTracing(Execution):
    def __init__(
        self, fail: Callable[[], Any], run_unjitted: Callable[[], Outcome], shows_errors: bool
    ) -> None:
        self._fail, self._run_unjitted, self._shows_errors = fail, run_unjitted, shows_errors

    def run(self) -> Any:
        return self._fail()

    def read(self, is_last: bool) -> Reading:
        return Reading()

    def recipe(self, error: Exception | None) -> Recipe:
        failure = Failure(type(error).__name__, str(error), None)
        return _UnjittedRecipe(self._run_unjitted if self._shows_errors else None, failure)


class _UnjittedRecipe:
    """Only a run without `jit` shows what the op that raised was given."""

    def __init__(self, run_unjitted: Callable[[], Outcome] | None, failure: Failure) -> None:
        """A guard needs no such run, since no value can be the cause."""
        self._run_unjitted, self._failure = run_unjitted, failure

    @cached_property
    def _recipe(self) -> Any:
        with jax.disable_jit():
            return self._run_unjitted and self._run_unjitted().recipe

    def run(self, thorough: bool) -> Run:
        run = self._recipe.run(thorough) if self._recipe else RunBuilder().build(Graph(()), (), {})
        return replace(run, error=self._failure._replace(node=run.error and run.error.node))

    def replay(self, replaced: Replaced) -> Run:
        return self._recipe.replay(replaced)  # type: ignore[no-any-return]
