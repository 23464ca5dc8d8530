"""One call of a jitted function, made by the program's own executable."""

import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from graphdbg.backends.jax import arrays, private
from graphdbg.backends.jax.check import probes
from graphdbg.backends.jax.check.inspection import Inspection
from graphdbg.backends.jax.graph.instructions import Value
from graphdbg.backends.jax.intercept import callbacks
from graphdbg.backends.jax.program import Program
from graphdbg.backends.jax.replay.recipe import JaxRecipe
from graphdbg.backends.jax.replay.saved_call import SavedCall
from graphdbg.backends.jax.strategies import strategy_for
from graphdbg.backends.modes import Mode
from graphdbg.backends.protocol import Faults, Outcome, Trouble
from graphdbg.backends.shared import keras
from graphdbg.model.graph import Kind
from graphdbg.model.values import Array


class JittedCall:
    def __init__(
        self,
        program: Program,
        leaves: list[Any],
        proceed: Callable[[], Any],
    ) -> None:
        self._program, self._given, self.run_bare = program, program.given(leaves), proceed
        self.saved = SavedCall(program, self._given)

    @property
    def arguments(self) -> tuple[Any, Any]:
        return self.fetch_names(), self._given

    def fetch_names(self) -> Sequence[str]:
        return self._program.fetch_names

    def feeds(self) -> Mapping[str, Array]:
        pairs = zip(self._program.outline.arguments, self._given, strict=True)
        fed = ((x, y) for x, y in pairs if x.kind is Kind.FEED and not arrays.is_gone(y))
        shown = ((x, arrays.shown(arrays.on_host(y))) for x, y in fed if arrays.is_whole(y))
        return {Value(x).name: value for x, value in shown if value is not None}

    def execute(self, mode: Mode) -> Outcome:
        made, trouble = _MadeCall(self._program, mode, self.saved), Trouble()
        result, error = None, None
        with trouble:
            made.prepare(self._given)
        try:
            result = self._run(made.answers)
        except Exception as raised:
            error = raised
        else:
            with trouble:
                made.finish(result, self._given)
        is_late = made.saved.is_late
        return Outcome(
            result,
            made,
            made.recipe(error),
            error,
            trouble=trouble.error,
            late_check=made.late_check if is_late else None,
            program=self._program,
            is_unfinished=is_late or not made.strategy.keeps,
        )

    def _run(self, answers: list[callbacks.Answer]) -> Any:
        if not self._program.has_callbacks:
            return self.run_bare()
        with callbacks.noted(answers):
            return jax.block_until_ready(self.run_bare())


class _MadeCall:
    """What the mode wants done before and after the call, and what can be asked of it then."""

    def __init__(self, program: Program, mode: Mode, saved: SavedCall) -> None:
        self._program, self._mode, self.strategy = program, mode, strategy_for(mode)
        self.answers: list[callbacks.Answer] = []
        self.saved = saved
        self._inspection = Inspection(program, saved)
        self._watched: dict[str, Any] = {}
        self._watches_by_replay = False

    def prepare(self, given: list[Any]) -> None:
        program, saved = self._program, self.saved
        if self.strategy.keeps or self._mode.watch:
            saved.keep()
        else:
            program.previous = None
        given = saved.arguments() if program.references else given
        if self._mode.watch:
            self._tap(given)
        if self.strategy.guards:
            self._inspection.start_before(given)

    def _tap(self, given: list[Any]) -> None:
        if taps := self._program.taps(self._mode):
            names, compute = taps
            pairs = zip(names, compute(given, ())[1], strict=True)
            self._watched = {name: each for name, each in pairs if not arrays.is_key(each)}
        else:
            self._watches_by_replay = True

    def finish(self, result: Any, given: list[Any]) -> None:
        program, saved = self._program, self.saved
        if not saved.results:
            saved.note_results(result, given)
        if self.strategy.guards:
            saved.offer_to_next_call()
            may_wait = self._inspection.start_after() and program.may_wait
            saved.is_late = may_wait and program.patience <= 0 and not self._watches_by_replay
            if not saved.is_late:
                program.patience -= self._inspection.wait()
        for name, k in program.scalars.items():
            self._watched.setdefault(name, saved.results[k])
        if not self.strategy.keeps and not self._watches_by_replay:
            saved.let_go()

    def recipe(self, error: Exception | None) -> JaxRecipe:
        program = self._program
        position = keras.position_at(sys._getframe()).text if program.is_of_keras else ""
        recipe = JaxRecipe(
            lambda: program.outline,
            self.saved.arguments,
            None if error else self.saved.real_results,
            program.has_x64,
            self.answers,
            error,
            self.strategy.is_timed,
            position,
            self._inspection.mark_skipped,
        )
        self._recipe = weakref.ref(recipe)
        return recipe

    def suspects(self) -> Faults:
        if not self.strategy.guards:
            self._inspection.start_after()
        return {} if self.saved.is_late else self._inspection.suspects

    def late_check(self, at_the_end: bool) -> Faults:
        was_late, self.saved.is_late = self.saved.is_late, False
        return self._inspection.suspects if was_late else {}

    def all_finite(self) -> bool:
        program, saved = self._program, self.saved
        if not self.strategy.screens or program.has_callbacks or not saved.results:
            return False
        if not private.is_on_own_devices(saved.results[0]):
            return not self._inspection.faults_in_results()
        return probes.is_clear(program.screen(saved.arguments(), saved.results)[0])

    def watched(self) -> Mapping[str, Array]:
        found = {x: arrays.own_part(y) for x, y in self._watched.items() if not arrays.is_gone(y)}
        if self._watches_by_replay and (recipe := self._recipe()):
            found |= self._mode.watched_in(recipe.run(thorough=False))
        return found
