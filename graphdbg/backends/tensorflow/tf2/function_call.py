"""One call of a traced function, from eager code."""

import math
import sys
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import tensorflow as tf

from graphdbg.backends.modes import Mode, Strategies
from graphdbg.backends.protocol import UNCERTAIN, Faults, Outcome, Trouble
from graphdbg.backends.tensorflow.kernels import is_readable, to_array
from graphdbg.backends.tensorflow.lookouts import sightings
from graphdbg.backends.tensorflow.replay import Evidence
from graphdbg.backends.tensorflow.tf2 import layers, pipelines
from graphdbg.backends.tensorflow.tf2.plan import FunctionPlan, Variant
from graphdbg.backends.tensorflow.tf2.recipe import EagerRecipe
from graphdbg.backends.tensorflow.tf2.state import items_of, value_of
from graphdbg.model.run import Selection, Skipped
from graphdbg.model.values import Array, all_finite, faults_in

Proceed = Callable[[str | None], Any]
"""Makes the call, with the function of that name in place of the program's own."""


@dataclass(frozen=True)
class _Strategy:
    screens: bool = False
    is_exact: bool = False
    is_timed: bool = False


class _Strategies(Strategies[_Strategy]):
    """Every run comes from a replay, so the modes differ only in what is checked on the way."""

    def skip(self) -> _Strategy:
        return _Strategy()

    def capture(self, selection: Selection, thorough: bool) -> _Strategy:
        return _Strategy()

    def profile(self) -> _Strategy:
        return _Strategy(is_timed=True)

    def screen(self, selection: Selection) -> _Strategy:
        return _Strategy(screens=True)

    def screen_symptoms(self, selection: Selection) -> _Strategy:
        return _Strategy()

    def guard(self) -> _Strategy:
        return _Strategy(is_exact=True)

    def capture_exactly(self) -> _Strategy:
        return _Strategy(is_exact=True)


class FunctionCall:
    def __init__(self, plan: FunctionPlan, given: Sequence[Any], proceed: Proceed) -> None:
        self.plan, self.given, self._proceed = plan, given, proceed
        self.arguments = (plan.fetch_names, given)

    def fetch_names(self) -> Sequence[str]:
        return self.plan.fetch_names

    def inputs(self) -> dict[str, Any]:
        pairs = zip(self.plan.inputs, self.given, strict=True)
        return {formal.name: each for formal, each in pairs if each.dtype != tf.resource}

    def feeds(self) -> Mapping[str, Array]:
        constants = self.plan.constants
        fed = (pair for pair in self.inputs().items() if pair[0][:-2] not in constants)
        return {name: to_array(each) for name, each in fed if is_readable(each)}

    def handles(self, names: Sequence[str]) -> list[Any]:
        return [self.given[self.plan.places[name]] for name in names]

    def run_bare(self) -> Any:
        variant = (
            getattr(self.plan.last_used, "variant", None) if self.plan.has_seeded_draws else None
        )
        if variant is None or variant.tapped is None:
            return self._proceed(None)
        variant.before(self.handles(self.plan.used))
        return self._proceed(variant.tapped.name)

    def execute(self, mode: Mode) -> Outcome:
        plan, strategy, trouble = self.plan, mode.choose(_Strategies()), Trouble()
        made = _MadeCall(self, mode)
        with trouble:
            is_shared = plan.has_seeded_draws and not strategy.is_exact
            made.prepare(plan.variant(strategy.screens or is_shared))
        tapped = made.variant and made.variant.tapped
        try:
            made.outputs = self._proceed(tapped.name if tapped else None)
        except tf.errors.OpError as error:
            made.error = error
        with trouble:
            made.finish()
        recipe = made.recipe = EagerRecipe(made, strategy.is_timed)
        is_routine = isinstance(made.error, tf.errors.OutOfRangeError)
        return Outcome(made.outputs, made, recipe, made.error, is_routine, trouble.error)


class _MadeCall:
    """What is kept of the call, and what that tells without a replay."""

    recipe: EagerRecipe

    def __init__(self, call: FunctionCall, mode: Mode) -> None:
        self._call, self._mode, self.plan = call, mode, call.plan
        self.variant: Variant | None = None
        self.outputs: Any = None
        self.error: Any = None
        self.skipped: Skipped | None = None
        self._before: dict[str, Any] = {}
        self._state_size = self._inner_size = math.nan
        self._lists: list[Any] = []

    def prepare(self, variant: Variant) -> None:
        plan = self.plan
        try:
            values = variant.before(self._call.handles(plan.used))
        except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
            self._before = self._read(plan.used)  # the call itself may initialize some
            return
        self._before = dict(zip(plan.used, values, strict=True))
        self.variant = plan.last_used.variant = variant

    def finish(self) -> None:
        plan = self.plan
        if self.variant:
            found = self.variant.after(self._call.handles(plan.checked))
            self._state_size, self._inner_size, self._lists = found
        if (scaler := plan.scaler) and scaler.scale in self._before and self.error is None:
            scale = float(self._before[scaler.scale])
            if scaler.verdict in plan.kept and self.variant:
                verdicts = list(map(bool, self._values_of(scaler.verdict)))
            else:  # under XLA, only the scale itself tells
                verdicts = [bool(self._read([scaler.scale])[scaler.scale] >= scale)]
            self.skipped = scaler.skipped(scale, verdicts)

    def _values_of(self, name: str) -> list[Any]:
        assert self.variant and self.variant.tapped
        place = self.plan.kept.index(name)
        return items_of(self._lists[place], self.variant.tapped.dtypes[place])

    def _read(self, names: Sequence[str]) -> dict[str, Array]:
        handles, dtypes = self._call.handles(names), map(self.plan.dtypes.get, names)
        values = zip(names, map(value_of, handles, dtypes), strict=True)
        return {name: value for name, value in values if value is not None}

    @cached_property
    def _results(self) -> dict[str, Array]:
        pairs = zip(self.plan.result_names, self.outputs or (), strict=False)
        return {name: to_array(each) for name, each in pairs if is_readable(each)}

    def _kept(self, names: Container[str]) -> dict[str, list[Any]]:
        kept = self.plan.kept if self._lists else ()
        return {name: self._values_of(name) for name in kept if name in names}

    def suspects(self) -> Faults:
        plan, found = self.plan, dict(faults_in(self._results))
        if not math.isfinite(self._state_size):
            found |= faults_in(self._read(plan.checked))
        if plan.lookouts and self.variant:
            known = {name: [each] for name, each in self._call.inputs().items()}
            known |= self._kept({each.tensor or "" for each in plan.lookouts})
            found = {**sightings(plan.lookouts, known, plan.kernels), **found}
        if self.skipped and self.skipped.needs_a_look:
            found["LossScaleOptimizer"] = UNCERTAIN
        return found

    def all_finite(self) -> bool:
        if not (self.variant and self.variant.screens) or self.error is not None:
            return False
        given = (to_array(each) for each in self._call.inputs().values() if is_readable(each))
        return math.isfinite(self._state_size + self._inner_size) and all_finite(given)

    def watched(self) -> Mapping[str, Array]:
        found = {name: each for name, each in self._results.items() if each.size == 1}
        if self._mode.watch:
            found |= self._mode.watched_in(self.recipe.run(thorough=False))
        return found

    def feeds(self) -> Mapping[str, Array]:
        return self._call.feeds()

    def position(self) -> layers.Position:
        return layers.position_at(sys._getframe(), is_finished=True)

    def sources(self) -> Mapping[str, pipelines.Source]:
        pairs = zip(self.plan.inputs, self._call.given, strict=True)
        return pipelines.sources_of({x.op.name: each for x, each in pairs}, sys._getframe())

    def evidence(self) -> Evidence:
        plan = self.plan
        outputs = dict(zip(plan.call.outputs, self.outputs or (), strict=False))
        return Evidence(
            known=self._call.inputs() | outputs,
            before={name: to_array(each) for name, each in self._before.items()},
            after={} if self.error else self._read(plan.written),
            uninitialized=set(plan.used) - self._before.keys(),
            tape=self._kept(plan.external),
            failed=self.error is not None,
            may_redraw=True,
        )
