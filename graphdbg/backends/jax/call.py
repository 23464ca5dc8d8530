"""One call of a jitted function, made by the program's own executable."""

import sys
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import jax

from graphdbg.backends.jax import arrays, callbacks, private, probes
from graphdbg.backends.jax.instructions import Value, holds_floats
from graphdbg.backends.jax.keeping import Kept
from graphdbg.backends.jax.program import Program
from graphdbg.backends.jax.recipe import JaxRecipe
from graphdbg.backends.jax.strategies import strategy_for
from graphdbg.backends.modes import Mode
from graphdbg.backends.protocol import UNCERTAIN, Faults, Outcome, Trouble
from graphdbg.backends.shared import keras
from graphdbg.model.graph import Kind
from graphdbg.model.values import Array, faults_in

_CALLS_ON_TRIAL = 3
"""In which it shows whether other functions donate what this one takes or gives."""


class JittedCall:
    def __init__(self, program: Program, leaves: list[Any], proceed: Callable[[], Any]) -> None:
        self._program, self._given, self.run_bare = program, program.given(leaves), proceed

    @property
    def arguments(self) -> tuple[Any, Any]:
        return self.fetch_names(), self._given

    def fetch_names(self) -> Sequence[str]:
        return [f"{name}:0" for name in self._program.result_names]

    def feeds(self) -> Mapping[str, Array]:
        pairs = zip(self._program.outline.arguments, self._given, strict=True)
        fed = ((x, y) for x, y in pairs if x.kind is Kind.FEED and not arrays.is_gone(y))
        shown = ((x, arrays.shown(arrays.on_host(y))) for x, y in fed if arrays.is_whole(y))
        return {Value(x).name: value for x, value in shown if value is not None}

    def execute(self, mode: Mode) -> Outcome:
        made, trouble = _MadeCall(self._program, mode), Trouble()
        result, error = None, None
        with trouble:
            made.prepare(self._given)
        try:
            with callbacks.noted(made.answers) if self._program.has_callbacks else nullcontext():
                result = self.run_bare()
                if self._program.has_callbacks:
                    jax.block_until_ready(result)
        except Exception as raised:
            error = raised
        if error is None:
            with trouble:
                made.finish(result, self._given)
        late_check = made.late_check if made.is_late else None
        return Outcome(
            result,
            made,
            made.recipe(error),
            error,
            trouble=trouble.error,
            late_check=late_check,
            program=self._program,
            is_unfinished=made.is_late or not made.strategy.keeps,
        )


class _MadeCall:
    def __init__(self, program: Program, mode: Mode) -> None:
        self._program, self._mode, self.strategy = program, mode, strategy_for(mode)
        self.answers: list[callbacks.Answer] = []
        self.is_late = False
        self.kept: Kept | None = None
        self.results: list[Any] = []
        self._given: list[Any] = []
        self._verdict: Any = None
        self._sighting: Any = None
        self._tapped: dict[str, Any] | None = {}
        self._scalars: dict[str, Any] = {}

    def prepare(self, given: list[Any]) -> None:
        program, mode = self._program, self._mode
        if self.strategy.keeps or mode.watch:
            self._keep(given)
        else:
            self._given, program.previous = given, None
        given = self.kept.own if self.kept and program.references else given
        if mode.watch:
            taps = program.taps(mode)
            self._tapped = taps and dict(zip(taps[0], taps[1](given, ())[1], strict=True))
        if self.strategy.guards and not program.has_callbacks and program.lookouts:
            self._sighting = program.lookouts(given, ())[0]

    def _keep(self, given: list[Any]) -> None:
        program = self._program
        previous = program.previous and program.previous()
        program.calls += 1
        if previous and program.calls <= _CALLS_ON_TRIAL and previous.has_lost_arrays():
            program.may_wait = program.keeper.can_rerun = False
        earlier = previous.kept if previous and self.strategy.guards else None
        self.kept = program.keeper.keep(given, earlier, previous.results if previous else ())
        if previous and previous.is_late and not self.kept.earlier:
            copies = {id(given[k]): self.kept.own[k] for k in program.keeper.donated}
            previous.results = [copies.get(id(each), each) for each in previous.results]

    def has_lost_arrays(self) -> bool:
        return arrays.any_gone([*(self.kept.own if self.kept else ()), *self.results])

    def finish(self, result: Any, given: list[Any]) -> None:
        program = self._program
        self.results = jax.tree.leaves(result) + [given[k][...] for k in program.references]
        if self.strategy.guards:
            is_held = program.calls < _CALLS_ON_TRIAL or program.keeper.can_rerun
            program.previous = (lambda: self) if is_held else weakref.ref(self)
            self._verdict = self._start_check()
            is_quick = program.patience > 0 or self._tapped is None
            self.is_late = program.may_wait and self._verdict is not None and not is_quick
        self._scalars = {name: self.results[k] for name, k in program.scalars.items()}
        if self.strategy.guards and not self.is_late:
            started = time.perf_counter()
            jax.block_until_ready(self._verdict)
            program.patience -= time.perf_counter() - started
        if not self.strategy.keeps and self._tapped is not None:
            self._given, self.results = [], []

    def _start_check(self) -> Any:
        """None leaves it to the host. A check across processes would wait for all of them."""
        values = list(map(self.results.__getitem__, self._program.results_to_check))
        if not values or not private.is_on_own_devices(values[0]):
            return None
        return probes.of_arrays(*values)

    def _kept_values(self) -> Sequence[Any]:
        return self.kept.values() if self.kept else self._given

    def _real_results(self) -> Sequence[Any]:
        if self.kept and self._program.keeper.can_rerun and arrays.any_gone(self.results):
            self.results = self.kept.results()
        return [None if arrays.is_gone(each) else each for each in self.results]

    def recipe(self, error: Exception | None) -> JaxRecipe:
        program = self._program
        position = keras.position_at(sys._getframe()).text if program.is_of_keras else ""
        recipe = JaxRecipe(
            lambda: program.outline,
            self._kept_values,
            None if error else self._real_results,
            program.has_x64,
            self.answers,
            error,
            self.strategy.is_timed,
            position,
        )
        self._recipe = weakref.ref(recipe)
        return recipe

    def suspects(self) -> Faults:
        return {} if self.is_late else self._suspects

    def late_check(self, at_the_end: bool) -> Faults:
        if not self.is_late:
            return {}
        self.is_late = False
        return self._suspects

    @cached_property
    def _suspects(self) -> Faults:
        program = self._program
        verdict = self._verdict if self.strategy.guards else self._start_check()
        is_clear = verdict is not None and probes.is_clear(verdict)
        found = {} if is_clear else self._faults_in_results()
        if verdict is not None and not is_clear:
            found = found or {"result": UNCERTAIN}
            program.may_wait = False  # an intended infinity is counted anew after each call
        if not found and self._may_hide_a_fault():
            found = {each.name: UNCERTAIN for each in program.hiding_places}
        if found and program.is_of_keras:
            program.suspected = self.kept
        return found

    def _may_hide_a_fault(self) -> bool:
        program = self._program
        if program.has_callbacks or not program.lookouts:
            return bool(program.lookouts)
        if self._sighting is None:
            self._sighting = program.lookouts(self._kept_values(), ())[0]
        return not probes.is_clear(self._sighting)

    def _faults_in_results(self) -> Faults:
        names = [*self._program.result_names, *["reference"] * len(self._program.references)]
        with Trouble():
            outline = self._program.outline
            names = [
                x.name if (x := outline.writes.get(y)) else Value(y).name for y in outline.results
            ]
        pairs = zip(names, self._real_results(), strict=True)
        floats = ((x, y) for x, y in pairs if y is not None and holds_floats(private.type_of(y)))
        return {
            x: y
            for name, each in floats
            for x, y in faults_in({name: arrays.own_part(each)}).items()
        }

    def all_finite(self) -> bool:
        program = self._program
        if not self.strategy.screens or program.has_callbacks or not self.results:
            return False
        if not all(map(private.is_on_own_devices, self.results[:1])):
            return not self._faults_in_results()
        return probes.is_clear(program.screen(self._kept_values(), self.results)[0])

    def watched(self) -> Mapping[str, Array]:
        tapped = {**self._scalars, **(self._tapped or {})}
        there = (pair for pair in tapped.items() if not arrays.is_gone(pair[1]))
        found = {name: arrays.own_part(each) for name, each in there if not arrays.is_key(each)}
        if self._tapped is None and (recipe := self._recipe()):
            found |= self._mode.watched_in(recipe.run(thorough=False))
        return found
