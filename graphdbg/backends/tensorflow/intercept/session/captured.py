"""What is kept of one call on a TensorFlow session."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from graphdbg.backends.modes import SKIP, Mode
from graphdbg.backends.protocol import Faults
from graphdbg.backends.tensorflow.check.hidden_nans import sightings
from graphdbg.backends.tensorflow.check.scaling import Scaler, worst
from graphdbg.backends.tensorflow.check.shadow import Shadow, shadow_of
from graphdbg.backends.tensorflow.check.snapshot import Snapshot
from graphdbg.backends.tensorflow.graph.plan import Plan
from graphdbg.backends.tensorflow.intercept.session import profile
from graphdbg.backends.tensorflow.intercept.session.debug_watches import DebugWatches
from graphdbg.backends.tensorflow.intercept.session.fetch_plan import FetchPlan
from graphdbg.backends.tensorflow.intercept.session.runner import FlatCall, Prepared, Runner
from graphdbg.backends.tensorflow.replay.kernels import to_array
from graphdbg.model.run import Skipped
from graphdbg.model.values import Array, all_finite, faults_in

_Result = TypeVar("_Result")
_Make = Callable[[], list[Any]]


class Captured:
    def __init__(self, runner: Runner, flat: FlatCall) -> None:
        self.runner = runner
        self.flat = flat
        self.strategy: FetchPlan | None = None
        """None if the call is made bare."""
        self.results: list[Any] = []
        self.error: Any = None
        self.names: Sequence[str] = ()
        self.values: Sequence[Any] = ()
        """Of all that was fetched."""
        self.read_before: dict[str, Array] = {}
        self.uninitialized: set[str] = set()
        self.snapshot: Snapshot | None = None
        self.tape: DebugWatches | None = None
        self.trace: Any = None
        self.state_after: dict[str, Array] = {}
        """The variables as the call left them, where the next call had to tell."""

    @cached_property
    def plan(self) -> Plan:
        return self.runner.plan(self.flat)

    def prepare(self, mode: Mode, run_bare: _Make) -> _Make | None:
        """Does all that comes before the call, and gives the function that makes it."""
        if mode == SKIP:  # not even a plan is needed
            return None
        runner, flat, plan = self.runner, self.flat, self.plan
        strategy = plan.strategy(mode)
        if strategy.is_timed:
            prepared = Prepared(runner.session, flat, (), profile.tracing(flat.options))
            self.trace = (
                tf.compat.v1.RunMetadata() if flat.run_metadata is None else flat.run_metadata
            )
        else:
            self.tape = runner.tape(plan, flat, strategy.fetched, strategy.taped)
            prepared = runner.prepared(plan, flat, strategy.fetched, self.tape)
        self.read_before, self.uninitialized = runner.read(plan, strategy.read_before)
        if strategy.snapshot:
            self.snapshot = Snapshot(runner.read(plan, strategy.snapshot, lasting=False)[0])
            # The program may refill its arrays before this call is checked.
            flat.values = [np.array(value) for value in flat.values]
        if self.tape:
            self.tape.folder.clear()
        self.strategy = strategy
        # Ref variables race with their readers, and another executor would shift the odds.
        needs_nothing = not (strategy.fetched or strategy.is_timed or self.tape)
        if needs_nothing and plan.variables.has_references:
            return partial(self._as_the_program_would, run_bare)

        def make() -> list[Any]:
            values = prepared.call(
                flat.values, self.trace if strategy.is_timed else flat.run_metadata
            )
            self.names, self.values = prepared.names, values
            return prepared.own_results(values)

        return make

    def _as_the_program_would(self, run_bare: _Make) -> list[Any]:
        results = run_bare()
        self.names = [tensor.name for tensor in self.flat.fetches]
        self.values = [np.array(each) if isinstance(each, np.ndarray) else each for each in results]
        return results

    def make(self, run: _Make) -> None:
        try:
            self.results = run()
        except tf.errors.OpError as error:
            self.error = error

    @property
    def state_check_waits(self) -> bool:
        """Whether the next call's snapshot is to be checked. A tape would not last so long."""
        return self.snapshot is not None and self.tape is None

    @cached_property
    def state_before(self) -> dict[str, Any]:
        """The variables as the call found them, as far as it read them."""
        state = self.read_before | (self.snapshot.unpacked() if self.snapshot else {})
        if self.strategy and self.values:
            values = {**dict(zip(self.names, self.values, strict=True)), **self.flat.feeds()}
            reads = self.strategy.fetched_reads.items()
            state |= {name: to_array(values[read]) for name, read in reads}
        return state

    @cached_property
    def result_faults(self) -> Faults:
        pairs = zip(self.flat.fetches, self.results, strict=False)
        return faults_in({tensor.name: to_array(value) for tensor, value in pairs})

    @cached_property
    def state_faults(self) -> Faults:
        """Of the variables that are due for a check now."""
        schedule = self.plan.variables.schedule
        if schedule.count_run():
            return self.faults_of(schedule.written)
        return {} if self.state_check_waits else self.faults_of(schedule.each_run)

    @cached_property
    def row_faults(self) -> Faults:
        """Of the rows that the call updated in large tables."""
        lookups = self.plan.variables.schedule.lookups
        if not (lookups and self.strategy and self.strategy.checks_rows):
            return {}
        known = {**dict(zip(self.names, self.values, strict=True)), **self.flat.feeds()}
        rows = [(each, self.runner.look_up(each, known[each.inputs[1]])) for each in lookups]
        found = (faults_in({each.variables[0]: to_array(value)}) for each, value in rows)
        return {name: counts for faults in found for name, counts in faults.items()}

    @cached_property
    def sightings(self) -> Faults:
        if not (self.strategy and self.strategy.lookouts):
            return {}
        known = {**dict(zip(self.names, self.values, strict=True)), **self.flat.feeds()}
        values = {name: [each] for name, each in known.items()}
        return sightings(self.strategy.lookouts, values, self.plan.kernels)

    @cached_property
    def skipped(self) -> Skipped | None:
        return worst(map(self._follow, self.plan.scalers)) if self.strategy else None

    def _follow(self, scaler: Scaler) -> Skipped | None:
        if (
            scaler.verdict is None
            or scaler.verdict not in self.names
            or scaler.scale not in self.state_before
        ):
            return None
        are_finite = bool(self.values[self.names.index(scaler.verdict)])
        return scaler.skipped(float(self.state_before[scaler.scale]), [are_finite])

    def faults_of(self, variables: tuple[str, ...]) -> Faults:
        return faults_in(self.runner.read(self.plan, variables, lasting=False)[0])

    @cached_property
    def is_all_finite(self) -> bool:
        look = self.strategy and self.strategy.quick_look
        if not look or self.error is not None or not self.plan.constants_are_finite:
            return False
        given = [*self.flat.feeds().values(), *self.read_before.values()]
        if not look.all_finite(self.values, given) or self.state_faults:
            return False
        if self.strategy and self.strategy.has_bodies and self.strategy.screens:
            return bool(self._in_shadow(Shadow.all_finite))
        if self.strategy and self.strategy.has_bodies:
            inner = self.inner_values
            return inner is not None and all_finite(x for each in inner.values() for x in each)
        return True

    @cached_property
    def taped(self) -> dict[str, list[Array]]:
        return self.tape.read() if self.tape else {}

    @cached_property
    def inner_values(self) -> dict[str, list[Array]] | None:
        """Each execution of the ops in bodies, if they can be had without a replay."""
        found = None if self.strategy and self.strategy.screens else self._in_shadow(Shadow.values)
        return None if found is None else self.taped | found

    def _in_shadow(self, work: Callable[..., _Result]) -> _Result | None:
        strategy, plan = self.strategy, self.plan
        if strategy is None or not strategy.is_shadowed:
            return None
        known = {
            **dict(zip(self.names, map(to_array, self.values), strict=True)),
            **self.flat.feeds(),
        }
        try:
            if strategy not in plan.shadows:
                plan.shadows[strategy] = None
                plan.shadows[strategy] = shadow_of(plan.program, known.keys(), not strategy.screens)
            shadow = plan.shadows[strategy]
            return work(shadow, known, self.state_before, self.taped) if shadow else None
        except (tf.errors.OpError, LookupError):  # the replay can do without
            plan.shadows[strategy] = None
            return None
