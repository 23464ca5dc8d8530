"""One call of a traced function, from eager code."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import tensorflow as tf

from graphdbg.backends.needs import Level, Needs
from graphdbg.backends.outcome import Reading
from graphdbg.backends.rules.hidden_nans import Hidden
from graphdbg.backends.shared import keras
from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.check.findings import Findings, SayOnce
from graphdbg.backends.tensorflow.check.hidden_nans import Lookout
from graphdbg.backends.tensorflow.check.lost_updates import UpdateTest
from graphdbg.backends.tensorflow.graph.plan import Plan
from graphdbg.backends.tensorflow.integrations import tf_data
from graphdbg.backends.tensorflow.intercept.errors import GraphExecution
from graphdbg.backends.tensorflow.intercept.function import state, taps
from graphdbg.backends.tensorflow.intercept.function.instrumented import Extras, Instrumented
from graphdbg.backends.tensorflow.intercept.function.plan import FunctionPlan
from graphdbg.backends.tensorflow.replay.kernels import is_readable, to_array, value_of
from graphdbg.backends.tensorflow.replay.ledger import KeptValues
from graphdbg.backends.tensorflow.replay.recipe import EagerRecipe
from graphdbg.model.values import Array, all_finite, faults_in

_CUT_SHORT = (
    "A loop in {} takes over {} MiB of batches or random numbers in one call, and only those are "
    "kept. A later fault is noticed, but cannot be traced to its line. Make fewer steps in a call."
)
_ALREADY_RUNNING = (
    "{} has seeded random ops, and may have run before graphdbg began to watch. Looking inside it "
    "would restart their sequence, so a replay must do without the random numbers and batches that "
    "it draws. To avoid that, start graphdbg before the function's first call."
)


class FunctionCall:
    def __init__(
        self,
        plan: FunctionPlan,
        function: Any,
        given: Sequence[Any],
        call: Callable[..., Any],
        say_once: SayOnce,
    ) -> None:
        """`call` takes the function or a copy of it, and the arguments."""
        self.plan, self.function, self.given = plan, function, given
        self._call, self.say_once = call, say_once

    def fetch_names(self) -> Sequence[str]:
        return self.plan.fetch_names

    def inputs(self) -> dict[str, Any]:
        pairs = zip(self.plan.inputs, self.given, strict=True)
        return {formal.name: each for formal, each in pairs if each.dtype != tf.resource}

    def feeds(self) -> Mapping[str, Array]:
        constants = self.plan.constants
        fed = (pair for pair in self.inputs().items() if pair[0][:-2] not in constants)
        return {name: to_array(each) for name, each in fed if is_readable(each)}

    def variables(self, names: Sequence[str]) -> dict[str, Array]:
        """Their present values."""
        plan = self.plan
        values = ((x, value_of(self.given[plan.places[x]], plan.dtypes[x])) for x in names)
        return {name: value for name, value in values if value is not None}

    def make(self, function: Any) -> Any:
        return self._call(function, *self.given)

    def run_bare(self) -> Any:
        return state.call_unwatched(self.function, self.make)

    def execution(self, needs: Needs) -> "_FunctionExecution":
        return _FunctionExecution(self, needs)


class _FunctionExecution(GraphExecution):
    def __init__(self, call: FunctionCall, needs: Needs) -> None:
        self.call, self.needs = call, needs
        self.program = call.plan
        self.copy: Instrumented | None = None
        self.outputs: Any = None
        self.before: dict[str, Any] = {}
        self.extras = Extras({}, math.nan)
        self.findings = Findings()

    def prepare(self) -> None:
        call, plan = self.call, self.call.plan
        copy = plan.instrumented(self.needs, call.given)
        if len(copy.written) < len(plan.written):
            self.before = call.variables([x for x in plan.written if x not in copy.written])
        if self.needs.exact and self.needs.check:
            plan.checklist.say_limits(call.say_once)
        if not plan.can_be_copied and self.needs.may_ask_for_the_run:
            call.say_once("seeded", _ALREADY_RUNNING.format(call.function.graph.name))
        self.copy = copy

    def run(self) -> Any:
        assert self.copy is not None
        outputs, self.extras = self.copy.call(self.call.function, self.call.make)
        return outputs

    def finish(self, result: Any) -> None:
        self.outputs = result
        self.before |= self.extras.before
        if self.extras.is_cut_short and self.needs.may_ask_for_the_run:
            self.call.say_once("cut short", self.cut_short_note())

    def cut_short_note(self) -> str:
        return _CUT_SHORT.format(self.call.function.graph.name, taps.MOST_KEPT_BYTES >> 20)

    def read(self, is_last: bool) -> Reading:
        call, plan, needs, findings = self.call, self.call.plan, self.needs, self.findings
        if needs.check:
            findings.results = faults_in(self._results)
            if not self._is_state_finite:
                findings.state = faults_in(call.variables(plan.written))
            if self.copy:
                findings.sighted = plan.checklist.places.sighted(
                    self._finds_a_fault, call.variables
                )
        if self.copy and needs.may_ask_for_the_run:
            for test in plan.checklist.tests:
                updates = test.updates(self._passes(test), self.before, call.variables)
                findings.add_updates(test, list(updates))
        weight = call.given[plan.places[plan.written[0]]] if plan.written else None
        return Reading(
            suspects=findings.suspects(),
            all_finite=needs.check is Level.ALL and self._is_all_finite(),
            values={name: each for name, each in self._results.items() if each.size == 1},
            lacks_watched=bool(needs.watch),
            updates=findings.updates,
            model=None if weight is None else private.serial_of(weight),
        )

    @cached_property
    def _results(self) -> dict[str, Array]:
        pairs = zip(self.call.plan.result_names, self.outputs or (), strict=False)
        return {name: to_array(each) for name, each in pairs if is_readable(each)}

    @property
    def _is_state_finite(self) -> bool:
        """False may be a false alarm."""
        has_probed_all = self.copy and len(self.copy.written) == len(self.call.plan.written)
        return bool(has_probed_all) and math.isfinite(self.extras.state_sum)

    def _is_all_finite(self) -> bool:
        if not (self._is_state_finite and math.isfinite(self.extras.sum_of_all)):
            return False
        return all_finite(to_array(x) for x in self.call.inputs().values() if is_readable(x))

    def _finds_a_fault(self, lookout: Lookout) -> bool:
        assert self.copy is not None and lookout.tensor is not None
        if lookout.tensor in self.call.plan.program.fed:
            return lookout.finds_a_fault_in([self.call.inputs()[lookout.tensor]])
        if lookout.through:
            return lookout.finds_a_fault_in(self.copy.taps.arrays(lookout.tensor))
        total = self.extras.sums[lookout.tensor]
        return math.isnan(total) or (math.isinf(total) and Hidden.INFINITY in lookout.hidden)

    def _passes(self, test: UpdateTest) -> list[bool] | None:
        assert self.copy is not None
        if not test.tested:
            written = () if self._is_state_finite else self.call.plan.written
            return [all_finite([*self._results.values(), *self.call.variables(written).values()])]
        if not test.verdicts:
            return None
        if not any(self.extras.sums[name] for name in test.verdicts):
            return [True]
        (name, good), *others = test.verdicts.items()
        if others or name not in self.copy.kept:
            return [False]
        return [bool(each) == good for each in self.copy.taps.arrays(name)]

    def recipe(self, error: Exception | None) -> "_FunctionRecipe":
        return _FunctionRecipe(self, error)


class _FunctionRecipe(EagerRecipe):
    def __init__(self, made: _FunctionExecution, error: Exception | None) -> None:
        super().__init__(made.needs, error)
        self._made, self._call = made, made.call

    @property
    def _plan(self) -> Plan:
        return self._call.plan

    def _feeds(self) -> Mapping[str, Array]:
        return self._call.feeds()

    def _dead_ends(self) -> Sequence[str]:
        return self._made.findings.dead_ends()

    def _position(self) -> keras.Position:
        return keras.position_at(sys._getframe(), is_finished=True)

    def _notes_on_a_fault(self) -> Sequence[str]:
        return [self._made.cut_short_note()] if self._made.extras.is_cut_short else []

    def _layout_key(self) -> object:
        copy = self._made.copy
        return copy if copy and copy.keeps_all else None

    def _sources(self) -> Mapping[str, tf_data.Source]:
        pairs = zip(self._call.plan.inputs, self._call.given, strict=True)
        given = {x.op.name: each for x, each in pairs}
        return tf_data.sources_of(given, sys._getframe(), tf_data.latest_batch())

    def _gather(self) -> KeptValues:
        made, call, plan = self._made, self._call, self._call.plan
        # After a failure the earlier values are lost, but most errors come before any write.
        unchanged = (x for x in plan.used if self._error or x not in plan.written)
        before = call.variables([name for name in unchanged if name not in made.before])
        before |= {name: to_array(each) for name, each in made.before.items()}
        known = call.inputs() | dict(zip(plan.call.outputs, made.outputs or (), strict=False))
        left_out = plan.variables.large_optimizer_state - before.keys()
        return KeptValues(
            known={name: to_array(x) if is_readable(x) else x for name, x in known.items()},
            before=before,
            after={} if self._error else call.variables(plan.written),
            uninitialized=set(plan.used) - before.keys() - left_out,
            only_after=left_out,
            executions=self._executions(),
            failed=self._error is not None,
            may_redraw=True,
        )

    def _executions(self) -> dict[str, list[Any]]:
        if (copy := self._made.copy) is None:
            return {}
        opaque = self._plan.program.opaque
        return {x: copy.taps.tensors(x) if x in opaque else copy.taps.arrays(x) for x in copy.kept}
