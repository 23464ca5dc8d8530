"""One call of a jitted function, made by the program's own executable."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax

from graphdbg.backends.jax import arrays, private
from graphdbg.backends.jax.check import probes
from graphdbg.backends.jax.check.inspection import Inspection
from graphdbg.backends.jax.check.lookouts import Lookout
from graphdbg.backends.jax.graph.instructions import Value
from graphdbg.backends.jax.integrations import keras
from graphdbg.backends.jax.intercept import callbacks
from graphdbg.backends.jax.intercept.call import CallOrder, JaxCall
from graphdbg.backends.jax.program import Program
from graphdbg.backends.jax.replay.saved_call import SavedCall
from graphdbg.backends.needs import Level
from graphdbg.backends.outcome import Reading, Role, Suspect
from graphdbg.backends.shared.keras import position_at
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.graph import Kind
from graphdbg.model.values import Array, NonFinite

PATIENCE_SECONDS = 0.1
_CALLS_ON_TRIAL = 2
"""In which it shows whether an unwatched function donates what this one takes or gives."""


class Pace:
    """Whether the calls of one function are checked at once, or each after the next."""

    def __init__(self) -> None:
        self.calls = 0
        self.patience = PATIENCE_SECONDS
        """How much longer the host may wait in all, to check calls at once."""
        self.loses_arrays = False

    def note_losses(self, values: Sequence[Any]) -> None:
        """Takes the arrays of a call, when the next watched one begins."""
        self.loses_arrays |= arrays.any_gone(values)


class JittedCall(JaxCall):
    program: Program
    _lookout: Lookout | None = None
    _are_finite: Any = None
    """On the device. None if the host must look at the results itself."""
    _faults: Mapping[int, NonFinite] | None = None

    def __init__(
        self,
        program: Program,
        leaves: list[Any],
        proceed: Callable[[], Any],
        pace: Pace,
        order: CallOrder,
    ) -> None:
        super().__init__(order, pace)
        self.program, self._proceed, self._pace = program, proceed, pace
        self.saved = SavedCall(program, program.given(leaves))
        self._watched: dict[str, Any] | None = {}
        """None if only a replay gives the watched tensors."""

    def fetch_names(self) -> Sequence[str]:
        return self.program.fetch_names

    def feeds(self) -> Mapping[str, Array]:
        pairs = zip(self.program.outline.arguments, self.saved.given, strict=True)
        fed = ((x, y) for x, y in pairs if x.kind is Kind.FEED and not arrays.is_gone(y))
        shown = ((x, arrays.shown(arrays.on_host(y))) for x, y in fed if arrays.is_whole(y))
        return {Value(x).name: value for x, value in shown if value is not None}

    def run_bare(self) -> Any:
        return self._proceed()

    def prepare(self) -> None:
        super().prepare()
        program, needs, saved = self.program, self.needs, self.saved
        if program.keras_model is not None:
            saved.position = position_at(sys._getframe()).text
        if not (needs.may_ask_for_the_run or needs.watch):
            self.ready = needs.waits
            return
        self.may_recover = bool(needs.check) and not needs.waits and program.may_recover
        taps = program.taps(needs) if needs.watch else None
        if needs.watch and taps is None:
            self._watched = None
        is_late = self._may_be_read_late()
        with private.apart_from_options(program.has_x64):
            saved.copy(program.saving, is_late)
            given = saved.arguments() if program.references else saved.given
            if taps:
                pairs = zip(taps[0], taps[1](given, ())[1], strict=True)
                self._watched = {name: each for name, each in pairs if not arrays.is_key(each)}
            if needs.may_ask_for_the_run and program.lookouts.are_of_use(bool(needs.check)):
                self._lookout = Lookout(program.lookouts, given)
        self.ready, self.must_be_read_first = not is_late, is_late and program.saving.is_large

    def _may_be_read_late(self) -> bool:
        program, pace = self.program, self._pace
        if self.needs.waits or self._watched is None or self.may_recover:
            return False
        is_safe = not (program.has_effects or pace.loses_arrays or program.saving.borrows_much)
        return is_safe and pace.patience <= 0 and bool(program.results_to_check)

    def run(self) -> Any:
        if not self.program.has_callbacks:
            return self._proceed()
        with callbacks.noted(self.saved.answers):
            return jax.block_until_ready(self._proceed())

    def finish(self, result: Any) -> None:
        program, saved, pace = self.program, self.saved, self._pace
        saved.results = jax.tree.leaves(result) + [saved.given[k][...] for k in program.references]
        with private.apart_from_options(program.has_x64):
            checked = [saved.results[k] for k in program.results_to_check]
            # A check of arrays that other processes share would wait for those processes.
            if self.needs.check and checked and private.is_on_own_devices(checked[0]):
                self._are_finite = probes.are_finite(*checked)
            if self._lookout:
                self._lookout.note_results(saved.results)
        if self.ready and pace.patience > 0:
            started = time.perf_counter()
            jax.block_until_ready(self._are_finite)
            pace.patience -= time.perf_counter() - started
        self._wait_for_recovery()
        pace.calls += 1
        if self.needs.check and pace.calls <= _CALLS_ON_TRIAL:
            lasting = [x for k, x in enumerate(saved.given) if k not in program.donated]
            self.order.on_trial = partial(pace.note_losses, [*lasting, *saved.results])

    def faults(self) -> Mapping[int, NonFinite]:
        if self._faults is None:
            is_clear = not self.needs.check or self._verdict()
            self._faults = {} if is_clear else arrays.faults_by_place(self.saved.real_results())
        return self._faults

    def _verdict(self) -> bool | None:
        return None if self._are_finite is None else bool(arrays.own_part(self._are_finite))

    def read(self, is_last: bool) -> Reading:
        program, saved = self.program, self.saved
        if program.keras_model is not None and self.needs.may_ask_for_the_run:
            model, variables = program.keras_model, program.keras_variables
            self.order.give_back = partial(
                keras.give_back_weights, model, variables, saved.arguments
            )
        values = {name: saved.result(k) for name, k in program.scalars.items()}
        values |= self._watched or {}
        with private.apart_from_options(program.has_x64):
            all_finite = self.needs.check is Level.ALL and self._is_all_finite()
            found = Inspection() if all_finite else self._look_closer()
        return self._reading(
            found,
            can_lose_an_update=self.may_recover
            or bool(self._lookout and program.lookouts.has_purposes),
            all_finite=all_finite,
            values={name: arrays.own_part(x) for name, x in values.items() if x is not None},
            lacks_watched=self._watched is None,
        )

    def _is_all_finite(self) -> bool:
        program, saved = self.program, self.saved
        if program.has_callbacks or not saved.results:
            return False
        if not private.is_on_own_devices(saved.results[0]):
            return not self.faults()
        return arrays.is_finite(program.screen(saved.arguments(), saved.results)[0])

    def _look_closer(self) -> Inspection:
        if not self.faults() and self._verdict() is False:
            pairs = zip(self.fetch_names(), self.saved.real_results(), strict=False)
            return Inspection([Suspect(name, Role.RESULT) for name, x in pairs if x is None])
        try:
            sightings = self._lookout.read(self.saved.arguments) if self._lookout else {}
        except GraphdbgError:  # an argument is gone, which must not hide the results' faults
            if not self.faults():
                raise
            sightings = {}
        return self._inspect(sightings)
