"""One call of a jitted function, made by the program's own executable."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import jax

from graphdbg.backends.execution import Trouble
from graphdbg.backends.jax import arrays, private
from graphdbg.backends.jax.check import probes, recovery
from graphdbg.backends.jax.check.inspection import Inspection, inspection_of, spoils_state
from graphdbg.backends.jax.check.lookouts import Lookout
from graphdbg.backends.jax.graph.instructions import Value
from graphdbg.backends.jax.integrations import keras
from graphdbg.backends.jax.intercept import callbacks
from graphdbg.backends.jax.intercept.call_order import CallOrder, LinkedExecution
from graphdbg.backends.jax.program import Program
from graphdbg.backends.jax.replay.recipe import JaxRecipe, can_replay
from graphdbg.backends.jax.replay.saved_call import SavedCall
from graphdbg.backends.needs import Level, Needs
from graphdbg.backends.outcome import Reading, Role, Suspect, Update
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


class JittedCall:
    def __init__(
        self,
        program: Program,
        leaves: list[Any],
        proceed: Callable[[], Any],
        pace: Pace,
        order: CallOrder,
    ) -> None:
        self.program, self.run_bare, self.pace, self.order = program, proceed, pace, order
        self.saved = SavedCall(program.given(leaves))

    def fetch_names(self) -> Sequence[str]:
        return self.program.fetch_names

    def feeds(self) -> Mapping[str, Array]:
        pairs = zip(self.program.outline.arguments, self.saved.given, strict=False)
        fed = ((x, y) for x, y in pairs if x.kind is Kind.FEED and not arrays.is_gone(y))
        shown = ((x, arrays.shown(arrays.on_host(y))) for x, y in fed if arrays.is_whole(y))
        return {Value(x).name: value for x, value in shown if value is not None}

    def execution(self, needs: Needs) -> "_Execution":
        return _Execution(self, needs)


class _Execution(LinkedExecution):
    program: Program

    def __init__(self, call: JittedCall, needs: Needs) -> None:
        super().__init__(call.order)
        self._needs, self._pace, self._proceed = needs, call.pace, call.run_bare
        self.program, self.saved = call.program, call.saved
        self._answers: list[callbacks.Answer] = []
        self._watched: dict[str, Any] = {}
        self._lacks_watched = False
        self._lookout: Lookout | None = None
        self._are_finite: Any = None
        """On the device. None if the host must look at the results itself."""
        self._model: object = None
        self._tested: list[Value] = []

    def prepare(self) -> None:
        program, needs, saved = self.program, self._needs, self.saved
        self.follow_the_previous()
        if not (needs.may_ask_for_the_run or needs.watch):
            self.ready = needs.waits
            return
        taps = program.taps(needs) if needs.watch else None
        self._lacks_watched = bool(needs.watch) and taps is None
        is_read_late = self._may_be_read_late()
        with private.apart_from_options(program.has_x64):
            saved.copy(program.saving, is_read_late)
            given = saved.arguments() if program.references else saved.given
            if taps:
                pairs = zip(taps[0], taps[1](given, ())[1], strict=True)
                self._watched = {name: each for name, each in pairs if not arrays.is_key(each)}
            if needs.may_ask_for_the_run and program.lookouts.are_of_use(bool(needs.check)):
                self._lookout = Lookout(program.lookouts, given)
        self.ready = not is_read_late

    def _may_be_read_late(self) -> bool:
        program, pace = self.program, self._pace
        if self._needs.waits or self._lacks_watched or program.references:
            return False
        if self._may_recover_later:
            return False
        is_safe = not (program.has_effects or pace.loses_arrays or program.saving.borrows_much)
        return is_safe and pace.patience <= 0 and bool(program.results_to_check)

    @property
    def _may_recover_later(self) -> bool:
        """Whether the loop around the call may deal with a NaN in its results."""
        program = self.program
        if self._needs.waits or not (self._needs.check and program.is_tested_by_caller):
            return False
        return self.has_gradients and not program.lookouts.has_purposes

    def run(self) -> Any:
        if not self.program.has_callbacks:
            return self._proceed()
        with callbacks.noted(self._answers):
            return jax.block_until_ready(self._proceed())

    def finish(self, result: Any) -> None:
        program, saved, pace = self.program, self.saved, self._pace
        saved.results = jax.tree.leaves(result) + [saved.given[k][...] for k in program.references]
        with private.apart_from_options(program.has_x64):
            checked = [saved.results[k] for k in program.results_to_check]
            # A check of arrays that other processes share would wait for those processes.
            if self._needs.check and checked and private.is_on_own_devices(checked[0]):
                self._are_finite = probes.are_finite(*checked)
            if self._lookout:
                self._lookout.note_results(saved.results)
        if self.ready and pace.patience > 0:
            started = time.perf_counter()
            jax.block_until_ready(self._are_finite)
            pace.patience -= time.perf_counter() - started
        if self._may_recover_later and self._faults:
            self.ready = False
            saved.move_to_the_host()
        if self._needs.gradient_norms:
            self._model = self.model_of(pace, saved.results)
        pace.calls += 1
        if self._needs.check and pace.calls <= _CALLS_ON_TRIAL:
            lasting = [x for k, x in enumerate(saved.given) if k not in program.donated]
            self._order.on_trial = partial(pace.note_losses, [*lasting, *saved.results])

    def hand_over_to(self, following: LinkedExecution) -> None:
        super().hand_over_to(following)
        if not self.ready and isinstance(following, _Execution):
            self.saved.following = following.saved

    def must_be_read_first(self) -> bool:
        return not (self.ready or self._may_recover_later) and self.program.saving.is_large

    def read(self, is_last: bool) -> Reading:
        program, needs, saved = self.program, self._needs, self.saved
        if program.keras_model is not None and needs.may_ask_for_the_run:
            self._order.give_back = partial(_give_back_weights, program, saved)
        values = {name: saved.result(k) for name, k in program.scalars.items()} | self._watched
        values = {name: arrays.own_part(x) for name, x in values.items() if x is not None}
        with private.apart_from_options(program.has_x64):
            all_finite = needs.check is Level.ALL and self._is_all_finite()
            found = Inspection([], [], []) if all_finite else self._inspect()
        self._tested += found.tested
        updates = found.updates
        if not updates and (self._lookout or self._may_recover_later):
            updates = [Update(False)]
        if self.is_accounted_for:
            found, updates = Inspection([], [], []), []
        return Reading(
            found.suspects, all_finite, values, self._lacks_watched, updates, model=self._model
        )

    def _is_all_finite(self) -> bool:
        program, saved = self.program, self.saved
        if program.has_callbacks or not saved.results:
            return False
        if not private.is_on_own_devices(saved.results[0]):
            return not self._faults
        return arrays.is_finite(program.screen(saved.arguments(), saved.results)[0])

    @cached_property
    def _faults(self) -> dict[int, NonFinite]:
        """Of the results, by their places."""
        is_clear = self._are_finite is not None and arrays.own_part(self._are_finite)
        if is_clear or not self._needs.check:
            return {}
        return arrays.faults_by_place(self.saved.real_results())

    def _inspect(self) -> Inspection:
        program, saved, faults = self.program, self.saved, self._faults
        if self._are_finite is not None and not faults and not arrays.own_part(self._are_finite):
            gone = [k for k, each in enumerate(saved.real_results()) if each is None]
            return Inspection([Suspect(program.fetch_names[k], Role.RESULT) for k in gone], [], [])
        sightings = {}
        try:
            sightings = self._lookout.read(saved.arguments) if self._lookout else {}
        except GraphdbgError:  # an argument is gone, which must not hide the results' faults
            if not faults:
                raise
        if not faults and not sightings:
            return Inspection([], [], [])
        found = inspection_of(program.outline, faults, sightings, saved.arguments)
        if self._may_recover_later and not found.updates and not self.was_given_a_nan():
            return self.with_recovery(found, saved.results, faults)
        return found

    @property
    def has_gradients(self) -> bool:
        return self.program.outline.has_gradients

    def arrays_given(self) -> Sequence[Any]:
        return self.saved.given

    def was_given_a_nan(self) -> bool:
        return recovery.holds_a_nan(self.program.outline.weights_among(self.saved.arguments()))

    def spoilt_its_state(self) -> bool:
        return spoils_state(self.program.outline, self._faults)

    def recipe(self, error: Exception | None) -> JaxRecipe:
        program = self.program
        return JaxRecipe(
            lambda: program.outline,
            self.saved.arguments,
            self.saved.real_results,
            lambda: program.has_x64,
            self._needs,
            self._answers,
            error,
            "" if program.keras_model is None else position_at(sys._getframe()).text,
            self._tested,
        )

    def can_replay(self, error: Exception) -> bool:
        return super().can_replay(error) and can_replay(error)


def _give_back_weights(program: Program, saved: SavedCall) -> None:
    with Trouble(), private.on_our_own(program.has_x64):
        keras.give_back_weights(program.keras_model, program.keras_variables, saved.arguments())
