"""Tells whether a jitted call needs a replay, from compiled checks that run beside it."""

import time
from functools import cached_property
from typing import Any

import jax

from graphdbg.backends.jax import arrays, private
from graphdbg.backends.jax.check import probes
from graphdbg.backends.jax.graph.instructions import Value, holds_floats
from graphdbg.backends.jax.program import Program
from graphdbg.backends.jax.replay.saved_call import SavedCall
from graphdbg.backends.protocol import UNCERTAIN, Faults, Trouble
from graphdbg.backends.shared.scaling import count_as_results
from graphdbg.model.run import Run, Skipped
from graphdbg.model.values import NonFinite, count_non_finite


class Inspection:
    def __init__(self, program: Program, saved: SavedCall) -> None:
        self._program, self._saved = program, saved
        self._sighting: Any = None
        """On the places where a NaN could hide."""
        self._scales: list[Any] = []
        """A loss scaler's, before and after the call."""
        self._skipped: Skipped | None = None

    def start_before(self, given: list[Any]) -> None:
        """The checks that need the arguments, which the call may donate."""
        program = self._program
        if not program.has_callbacks and program.lookouts:
            self._sighting = program.lookouts(given, ())[0]
        if program.scaler:
            self._scales = [arrays.copied(given[program.scaler.argument])]

    def start_after(self) -> bool:
        """Returns whether the device has been left with a check of the results."""
        program, results = self._program, self._saved.results
        if self._scales and program.scaler:
            self._scales.append(arrays.copied(results[program.scaler.result]))
        if self._saved.verdict is None:
            self._saved.verdict = program.verdict_on(results)
        return self._saved.verdict is not None

    def wait(self) -> float:
        """Returns the seconds that it took."""
        started = time.perf_counter()
        jax.block_until_ready(self._saved.verdict)
        return time.perf_counter() - started

    @cached_property
    def suspects(self) -> Faults:
        program, verdict = self._program, self._saved.verdict
        is_bad = verdict is not None and not probes.is_clear(verdict)
        if verdict is not None and not (is_bad or self._scales or program.lookouts):
            return {}  # the healthy call, which must be quick
        faults = self.faults_in_results() if is_bad or verdict is None else {}
        if is_bad and not faults:  # the result is gone
            found: Faults = {"result": UNCERTAIN}
        elif self._follow_the_scaler(faults):
            return {}
        else:
            found = {self._name_of(k): counts for k, counts in faults.items()}
        if is_bad:
            program.may_wait = False  # an intended infinity is counted anew after each call
        if not found and self._skipped:
            found = {"gradients": UNCERTAIN}
        if not found and self._may_hide_a_fault():
            found = {each.name: UNCERTAIN for each in program.hiding_places}
        if found and program.is_of_keras:
            program.suspected = self._saved.arguments
        return found

    def _follow_the_scaler(self, faults: dict[int, NonFinite]) -> bool:
        """Returns whether it has skipped this step, and there is no more to it than that."""
        scaler = self._program.scaler if len(self._scales) == 2 else None
        skipped = scaler and scaler.follow(*(float(arrays.own_part(x)) for x in self._scales))
        if not scaler or not skipped or not scaler.of_gradients.issuperset(faults):
            return False
        self._skipped = skipped
        return not skipped.needs_a_look

    def mark_skipped(self, run: Run) -> None:
        if self._skipped and (scaler := self._program.scaler):
            count_as_results(run, self._skipped, (each.name for each in scaler.tested))

    def _may_hide_a_fault(self) -> bool:
        program = self._program
        if program.has_callbacks or not program.lookouts:
            return bool(program.lookouts)
        if self._sighting is None:
            self._sighting = program.lookouts(self._saved.arguments(), ())[0]
        return not probes.is_clear(self._sighting)

    def faults_in_results(self) -> dict[int, NonFinite]:
        """By their places."""
        return {
            k: counts
            for k, each in enumerate(self._saved.real_results())
            if each is not None
            and holds_floats(private.type_of(each))
            and (counts := count_non_finite(arrays.own_part(each)))
        }

    def _name_of(self, place: int) -> str:
        program = self._program
        with Trouble():  # the same failure is reported where a replay needs the outline
            result = program.outline.results[place]
            written = program.outline.writes.get(result)
            return written.name if written else Value(result).name
        return program.result_names[place] if place < len(program.result_names) else "reference"
