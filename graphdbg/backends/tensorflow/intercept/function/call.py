"""Makes and checks one call of a traced function, and keeps what a replay needs."""

import math
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import tensorflow as tf

from graphdbg.backends.needs import Level
from graphdbg.backends.outcome import Reading
from graphdbg.backends.rules.disk_copy import DiskCopy
from graphdbg.backends.shared import keras
from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.graph.instructions import OpRole
from graphdbg.backends.tensorflow.integrations import tf_data
from graphdbg.backends.tensorflow.intercept.function import long_loops, state
from graphdbg.backends.tensorflow.intercept.function.instrumented import (
    ALL,
    STATE,
    Instrumented,
    copy_for,
)
from graphdbg.backends.tensorflow.intercept.function.plan import FunctionPlan
from graphdbg.backends.tensorflow.intercept.graph_call import GraphCall, SayOnce
from graphdbg.backends.tensorflow.replay.kept import READ_AFTER_A_FAILURE, KeptValues
from graphdbg.backends.tensorflow.tensors import (
    are_finite,
    faults_among,
    is_readable,
    scalars_among,
    to_array,
    value_of,
)
from graphdbg.model.values import Array

_CUT_SHORT = (
    "A loop in {} takes more batches or random numbers than the {} MiB that are kept. A fault "
    "past those is noticed, but cannot be traced to its line. Make fewer steps in a call."
)
_RESTARTED = "Iterations of {} count from its iteration {:,}, since those before were not kept."
_ALREADY_RUNNING = (
    "{} has seeded random ops, and may have run before graphdbg began to watch. Looking inside it "
    "would restart their sequence, so a replay must do without the random numbers and batches that "
    "it draws. To avoid that, start graphdbg before the function's first call."
)


class FunctionCall(GraphCall):
    _copy: Instrumented | None = None
    _outputs: Any = None
    _snapshot: Sequence[Any] = ()

    def __init__(
        self,
        plan: FunctionPlan,
        function: Any,
        given: Sequence[Any],
        call: Callable[..., Any],
        say_once: SayOnce,
    ) -> None:
        """`call` takes the function or a copy of it, and the arguments."""
        self._plan = self.program = plan
        self._function, self._given, self._say_once = function, given, say_once
        self._make: Callable[[Any], Any] = lambda each: call(each, *given)
        self._read_before: dict[str, Array] = {}
        self._sums: dict[str, float] = {}

    def fetch_names(self) -> Sequence[str]:
        return self._plan.fetch_names

    def _inputs(self) -> dict[str, Any]:
        pairs = zip(self._plan.inputs, self._given, strict=True)
        return {formal.name: each for formal, each in pairs if each.dtype != tf.resource}

    def feeds(self) -> Mapping[str, Array]:
        constants = self._plan.outline.constants
        fed = (pair for pair in self._inputs().items() if pair[0][:-2] not in constants)
        return {name: to_array(each) for name, each in fed if is_readable(each)}

    def _values(self, names: Sequence[str]) -> Iterator[tuple[str, Any]]:
        places, dtype_of = self._plan.places, self._plan.variables.dtype_of
        return ((name, value_of(self._given[places[name]], dtype_of(name))) for name in names)

    def variables(self, names: Sequence[str]) -> dict[str, Array]:
        return {name: to_array(value) for name, value in self._values(names) if value is not None}

    def earlier(self) -> dict[str, Any]:
        names = self._copy.snapshot if self._copy else ()
        return self._aside | self._read_before | dict(zip(names, self._snapshot, strict=False))

    def values_of(self, name: str) -> Sequence[Any]:
        copy, good = self._copy, self._plan.checklist.verdicts.get(name)
        if name in self._plan.program.fed or copy is None:
            return [self._inputs()[name]]
        if good is None:
            return [np.array(self._sums[name])] if name in self._sums else copy.taps.arrays(name)
        if not self._sums[name]:  # the count of the elements that are not as in a healthy step
            return [good]
        return copy.taps.arrays(name) if name in copy.kept else [not good]

    def run_bare(self) -> Any:
        return state.call_unwatched(self._function, self._make)

    def prepare(self) -> None:
        plan, needs = self._plan, self.needs
        copy = copy_for(plan, needs, self._given)
        if len(copy.written) < len(plan.written):
            read = {*copy.written, *copy.on_disk}
            self._read_before = self.variables([x for x in plan.written if x not in read])
        if copy.on_disk:
            key = (threading.get_ident(), DiskCopy)
            disk = plan.copies.setdefault(key, DiskCopy(self._say_once))
            self._set_aside(disk, self._values(copy.on_disk))
        if needs.exact and needs.check:
            for kind, message in plan.checklist.limits.items():
                self._say_once(kind, message)
        if not plan.can_be_copied and needs.may_ask_for_the_run:
            self._say_once("seeded", _ALREADY_RUNNING.format(self._function.graph.name))
        self._copy = copy

    def run(self) -> Any:
        assert self._copy is not None
        outputs, self._snapshot, self._sums = self._copy.call(self._function, self._make)
        return outputs

    def finish(self, result: Any) -> None:
        self._outputs = result

    @property
    def _cut_short(self) -> str | None:
        if not (self._copy and self._copy.taps.is_cut_short(self._sums)):
            return None
        return _CUT_SHORT.format(self._function.graph.name, long_loops.MOST_KEPT_BYTES >> 20)

    def read(self, is_last: bool) -> Reading:
        plan, needs, findings = self._plan, self.needs, self.findings
        results = list(zip(plan.result_names, self._outputs or (), strict=False))
        if needs.check:
            findings.results = faults_among(results)
            if not self._is_state_finite:
                findings.state = faults_among(self._values(plan.written))
            if self._copy:
                findings.sighted = plan.checklist.places.sighted(self.values_of, self.variables)
        if self._copy and needs.may_ask_for_the_run:
            findings.add_updates(plan.checklist, self)
            if findings.is_clean and (message := self._cut_short):
                self._say_once("cut short", message)
        weight = self._given[plan.places[plan.written[0]]] if plan.written else None
        return Reading(
            suspects=findings.suspects(),
            all_finite=needs.check is Level.ALL and self._is_all_finite(),
            values=scalars_among(results),
            lacks_watched=bool(needs.watch),
            updates=findings.updates,
            model=None if weight is None else private.serial_of(weight),
        )

    @cached_property
    def results(self) -> dict[str, Array]:
        pairs = zip(self._plan.result_names, self._outputs or (), strict=False)
        return {name: to_array(each) for name, each in pairs if is_readable(each)}

    @property
    def _is_state_finite(self) -> bool:
        """True is certain, but False may be a false alarm."""
        has_probed_all = self._copy and len(self._copy.written) == len(self._plan.written)
        return bool(has_probed_all) and math.isfinite(self._sums[STATE])

    def _is_all_finite(self) -> bool:
        if not (self._is_state_finite and math.isfinite(self._sums.get(ALL, math.nan))):
            return False
        return are_finite(self._inputs().values())

    def gather(self, has_failed: bool) -> KeptValues:
        plan, copy = self._plan, self._copy
        before = {name: to_array(each) for name, each in self.earlier().items()}
        if copy:
            before |= {x: value for x in copy.spared for value in copy.taps.arrays(f"{x}:0")}
        # After a failure the earlier values are lost, but most errors come before any write.
        unchanged = (x for x in plan.used if has_failed or x not in plan.written)
        before |= self.variables([name for name in unchanged if name not in before])
        known = self._inputs() | dict(zip(plan.call.outputs, self._outputs or (), strict=False))
        known = {name: to_array(x) if is_readable(x) else x for name, x in known.items()}
        kept = KeptValues(plan, self.feeds(), known, before, failed=has_failed, may_redraw=True)
        kept.after = {} if has_failed else self.variables(plan.written)
        kept.only_after = plan.variables.large_optimizer_state - before.keys()
        kept.dead_ends = self.findings.dead_ends()
        position = keras.position_at(sys._getframe(), is_finished=True)
        kept.facts["step"], kept.facts["position"] = position
        given = {x.op.name: each for x, each in zip(plan.inputs, self._given, strict=True)}
        kept.pipelines = partial(tf_data.sources_of, given, tf_data.latest_batch())
        if has_failed and plan.written:
            kept.notes.append(READ_AFTER_A_FAILURE)
        if copy:
            self._add_the_taps(kept, copy)
        kept.uninitialized = set(plan.used) - kept.before.keys() - kept.only_after
        return kept

    def _add_the_taps(self, kept: KeptValues, copy: Instrumented) -> None:
        variables = self._plan.variables
        kept.executions = {name: copy.taps.arrays(name) for name in copy.kept}
        kept.start_from_updated(name for name in copy.spared if name not in kept.before)
        for loop, (iteration, values) in copy.taps.starts().items():
            kept.starts[loop] = values
            if any(each.role is OpRole.PURE for each in loop.inside()):
                kept.notes.append(_RESTARTED.format(loop.name, iteration))
        kept.notes_on_a_fault += filter(None, [self._cut_short])
        writes_once = not (variables.any_written_twice or variables.any_written_in_a_loop)
        kept.layout = copy if copy.variant.collects and writes_once else None
