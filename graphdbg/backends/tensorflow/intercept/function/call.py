"""One call of a traced function, from eager code."""

import math
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import tensorflow as tf

from graphdbg.backends.modes import Mode, Strategies
from graphdbg.backends.protocol import UNCERTAIN, Faults, Outcome, Trouble
from graphdbg.backends.shared import keras
from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.check.hidden_nans import sightings
from graphdbg.backends.tensorflow.check.scaling import Scaler, worst
from graphdbg.backends.tensorflow.integrations import tf_data
from graphdbg.backends.tensorflow.intercept.function.instrumented import Extras, Instrumented
from graphdbg.backends.tensorflow.intercept.function.plan import FunctionPlan
from graphdbg.backends.tensorflow.replay.kept import KeptValues
from graphdbg.backends.tensorflow.replay.kernels import is_readable, to_array, value_of
from graphdbg.backends.tensorflow.replay.recipe import EagerRecipe
from graphdbg.model.run import Selection, Skipped
from graphdbg.model.values import Array, all_finite, faults_in

Proceed = Callable[[Any], Any]
"""Makes the call: of the program's own function, or else of the copy that it is given."""


@dataclass(frozen=True)
class _Strategy:
    screens: bool = False
    collects: bool = False
    is_exact: bool = False
    is_lean: bool = False
    is_timed: bool = False


class _Strategies(Strategies[_Strategy]):
    """A run comes from a replay, which computes what the call has not kept."""

    def skip(self) -> _Strategy:
        return _Strategy(is_lean=True)

    def capture(self, selection: Selection, thorough: bool) -> _Strategy:
        return _Strategy(collects=not thorough)

    def profile(self) -> _Strategy:
        return _Strategy(is_timed=True)

    def screen(self, selection: Selection) -> _Strategy:
        return _Strategy(screens=True)

    def screen_symptoms(self, selection: Selection) -> _Strategy:
        return _Strategy()

    def guard(self) -> _Strategy:
        return _Strategy(is_exact=True, is_lean=True)

    def capture_exactly(self) -> _Strategy:
        return _Strategy(is_exact=True)


_STRATEGIES = _Strategies()


class FunctionCall:
    def __init__(
        self, plan: FunctionPlan, function: Any, given: Sequence[Any], proceed: Proceed
    ) -> None:
        self.plan, self.given = plan, given
        self._function, self._proceed = function, proceed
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

    def _make(self, variant: Instrumented | None) -> tuple[Any, Sequence[Any]]:
        """The function's own results, and the variant's further ones."""
        if variant is None or variant.name is None:
            return self._proceed(None), ()
        count = variant.extra_count
        variant.copy = variant.copy or private.renamed(self._function, variant.name, count)
        outputs = self._proceed(variant.copy)
        return outputs[:-count] or None, outputs[-count:]

    def run_bare(self) -> Any:
        variant = getattr(self.plan.last_used, "variant", None)
        return self._make(variant if self.plan.has_seeded_draws else None)[0]

    def execute(self, mode: Mode) -> Outcome:
        strategy, trouble = mode.choose(_STRATEGIES), Trouble()
        made, extras = _MadeCall(self, mode), list[Any]()
        with trouble:
            made.prepare(strategy)
        try:
            made.outputs, extras[:] = self._make(made.variant)
        except tf.errors.OpError as error:
            made.error = error
        with trouble:
            made.finish(extras)
        recipe = EagerRecipe(made, strategy.is_timed)
        made.recipe = weakref.proxy(recipe)
        is_routine = isinstance(made.error, tf.errors.OutOfRangeError)
        return Outcome(
            made.outputs, made, recipe, made.error, is_routine, trouble.error, program=self.plan
        )


class _MadeCall:
    """What is kept of the call, and what that tells without a replay."""

    recipe: EagerRecipe
    """A weak reference: in a cycle, many calls' copies of the weights would await collection."""

    def __init__(self, call: FunctionCall, mode: Mode) -> None:
        self._call, self._mode, self.plan = call, mode, call.plan
        self.variant: Instrumented | None = None
        self.outputs: Any = None
        self.error: Any = None
        self.skipped: Skipped | None = None
        self.complete: object = None
        self._is_screened = False
        self._before: dict[str, Any] = {}
        self._extras = Extras({}, math.nan, math.nan)

    def prepare(self, strategy: _Strategy) -> None:
        plan = self.plan
        is_shared = plan.has_seeded_draws and not strategy.is_exact
        screens, collects = strategy.screens or is_shared, strategy.collects and not is_shared
        variant = plan.variant(
            screens, collects, strategy.is_lean and not is_shared, self._call.given
        )
        if len(variant.written) < len(plan.written):
            self._before = self._read(
                [name for name in plan.written if name not in variant.written]
            )
        variables = plan.variables
        writes_once = not (variables.any_written_twice or variables.any_written_in_a_loop)
        self.complete = variant if collects and plan.can_be_collected and writes_once else None
        self._is_screened = screens and plan.can_be_screened
        self.variant = plan.last_used.variant = variant

    def finish(self, extras: Sequence[Any]) -> None:
        if self.variant is None or self.error is not None:
            return
        self._extras = self.variant.extras(extras)
        self._before |= self._extras.before
        if len(self.variant.written) < len(self.plan.written):
            self._extras = self._extras._replace(state_size=math.nan)
        if self.plan.scalers:
            self.skipped = worst(self._follow(each, self.variant) for each in self.plan.scalers)

    def _follow(self, scaler: Scaler, variant: Instrumented) -> Skipped | None:
        if scaler.verdict is None:
            scale = float(self._read([scaler.scale])[scaler.scale])
            are_finite = math.isfinite(self._extras.state_size) and all_finite(
                self._results.values()
            )
            return scaler.skipped(scale, [are_finite])
        if scaler.scale not in self._before:
            return None
        scale = float(self._before[scaler.scale])
        if scaler.verdict in variant.kept:
            verdicts = list(map(bool, variant.taps.arrays(scaler.verdict)))
            if len(verdicts) > 1 and not verdicts[-1]:
                # The scale that counts is the last step's, which halved it, though not below 1.
                after = float(self._read([scaler.scale])[scaler.scale])
                scale = min(scale, 2) if after == 1 else 2 * after
        else:  # under XLA, only the scale itself tells
            verdicts = [bool(self._read([scaler.scale])[scaler.scale] >= scale)]
        return scaler.skipped(scale, verdicts)

    def _read(self, names: Sequence[str]) -> dict[str, Array]:
        handles, dtypes = self._call.handles(names), map(self.plan.dtypes.get, names)
        values = zip(names, map(value_of, handles, dtypes), strict=True)
        return {name: value for name, value in values if value is not None}

    @cached_property
    def _results(self) -> dict[str, Array]:
        pairs = zip(self.plan.result_names, self.outputs or (), strict=False)
        return {name: to_array(each) for name, each in pairs if is_readable(each)}

    def _kept(self, names: Iterable[str]) -> dict[str, list[Any]]:
        if self.variant is None:
            return {}
        taps, opaque = self.variant.taps, self.plan.program.opaque
        kept = filter(set(names).__contains__, self.variant.kept)
        return {name: (taps.tensors if name in opaque else taps.arrays)(name) for name in kept}

    def suspects(self) -> Faults:
        plan, found = self.plan, dict(faults_in(self._results))
        if not math.isfinite(self._extras.state_size):
            found |= faults_in(self._read(plan.written))
        if plan.lookouts and self.variant:
            known = {name: [each] for name, each in self._call.inputs().items()}
            known |= self._kept({each.tensor or "" for each in plan.lookouts})
            found = {**sightings(plan.lookouts, known, plan.kernels), **found}
        if self.skipped and self.skipped.needs_a_look:
            found["LossScaleOptimizer"] = UNCERTAIN
        return found

    def all_finite(self) -> bool:
        if not self._is_screened or self.error is not None:
            return False
        given = (to_array(each) for each in self._call.inputs().values() if is_readable(each))
        return math.isfinite(self._extras.state_size + self._extras.inner_size) and all_finite(
            given
        )

    def watched(self) -> Mapping[str, Array]:
        found = {name: each for name, each in self._results.items() if each.size == 1}
        if self._mode.watch:
            found |= self._mode.watched_in(self.recipe.run(thorough=False))
        return found

    def feeds(self) -> Mapping[str, Array]:
        return self._call.feeds()

    def position(self) -> keras.Position:
        return keras.position_at(sys._getframe(), is_finished=True)

    def notes(self) -> tuple[str, ...]:
        return ()

    def sources(self) -> Mapping[str, tf_data.Source]:
        pairs = zip(self.plan.inputs, self._call.given, strict=True)
        given = {x.op.name: each for x, each in pairs}
        return tf_data.sources_of(given, sys._getframe(), tf_data.latest_batch())

    def evidence(self) -> KeptValues:
        plan = self.plan
        outputs = dict(zip(plan.call.outputs, self.outputs or (), strict=False))
        # After a failure the earlier values are lost, but most errors come before any write.
        unchanged = (x for x in plan.used if self.error or x not in plan.written)
        before = self._read([name for name in unchanged if name not in self._before])
        before |= {name: to_array(each) for name, each in self._before.items()}
        known = self._call.inputs() | outputs
        left_out = plan.variables.large_optimizer_state - before.keys()
        return KeptValues(
            known={name: to_array(x) if is_readable(x) else x for name, x in known.items()},
            before=before,
            after={} if self.error else self._read(plan.written),
            uninitialized=set(plan.used) - before.keys() - left_out,
            only_after=left_out,
            tape=self._kept(self.variant.kept if self.variant else ()),
            failed=self.error is not None,
            may_redraw=True,
        )
