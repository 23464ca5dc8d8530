"""One call of a jitted function, made by the program's own executable."""

import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax

from graphdbg.backends.execution import Trouble
from graphdbg.backends.jax import arrays, private, processes
from graphdbg.backends.jax.check.lookouts import Sighting
from graphdbg.backends.jax.check.results import are_finite
from graphdbg.backends.jax.graph.instructions import Value
from graphdbg.backends.jax.integrations import keras
from graphdbg.backends.jax.intercept import callbacks
from graphdbg.backends.jax.intercept.call import JaxCall
from graphdbg.backends.jax.program import Program
from graphdbg.backends.jax.replay import saved_call
from graphdbg.backends.jax.replay.saved_call import SavedCall
from graphdbg.backends.needs import Level
from graphdbg.backends.outcome import Reading, Role, Suspect
from graphdbg.backends.protocol import Observer
from graphdbg.backends.shared.keras import position_at
from graphdbg.backends.shared.result_use import result_use
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.graph import Kind
from graphdbg.model.values import Array

_ALONE = (
    "Not every process of this job is guarded, so this one checks only its own part of the "
    "results, and on the host. Start graphdbg in every process."
)
_NO_ROOM = (
    "The device has no room for another copy of a step's weights, so each call is checked before "
    "the next is dispatched, and the device idles during that dispatch."
)
_CALLS_ON_TRIAL = 2
"""In which it shows whether an unwatched function donates what this one takes or gives."""


class JittedCall(JaxCall):
    program: Program
    _lookouts_work: Any = None
    _is_kept_long = False
    _is_alone = False
    """Other processes make the call too, and would not join in a check of it."""
    _are_finite: Any = None
    """On the device. None if the host must look at the results itself."""

    def __init__(
        self,
        observer: Observer,
        function: Any,
        program: Program,
        leaves: list[Any],
        proceed: Callable[[], Any],
    ) -> None:
        super().__init__(observer, function)
        self.program, self._proceed, self.may_donate = program, proceed, bool(program.donated)
        self.saved = SavedCall(lambda: program.outline, program.given(leaves))
        self.saved.spread = processes.spread_call(leaves)
        self._watched: dict[str, Any] | None = {}
        """None if only a replay gives the watched tensors."""

    def observed(self) -> Any:
        try:
            return super().observed()
        except Exception as error:
            if self.program.wrapper and self.program.wrapper.is_of_equinox:  # it raises its own
                for note in getattr(error, "__notes__", ()):
                    if note.startswith("graphdbg: "):
                        self.observer.say_once("error", note.removeprefix("graphdbg: "))
            raise

    def _can_overlap(self, held_bytes: int) -> bool:
        with Trouble():  # the same failure is reported where the plan is needed
            if not (plan := self.program.saving).can_repeat:
                is_small = plan.is_light or held_bytes <= saved_call.LARGE_BYTES
                return is_small or self.program.room.fits(held_bytes, self.saved.spread)
        return False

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
        program, needs, saved = self.program, self.needs, self.saved
        self._calls_back = program.has_callbacks
        if program.keras_model is not None:
            saved.position = position_at(sys._getframe()).text
        if not (needs.may_ask_for_the_run or needs.watch):
            self.ready = needs.waits
            return
        if saved.spread:
            is_in_unison = self.is_only_guarded and processes.are_all_guarded(saved.spread.group)
            self._is_alone = not is_in_unison
            # Each process must read its checks at the same points, so no clock may decide.
            self.series.patience = math.inf if self.series.calls < _CALLS_ON_TRIAL else 0
        if self._is_alone and self.is_only_guarded:
            self.observer.say_once("alone", _ALONE)
        taps = program.taps(needs) if needs.watch and not self._is_alone else None
        if needs.watch and taps is None:
            self._watched = None
        with private.apart_from_options(program.has_x64):
            self._save_arguments()
            given = saved.arguments() if program.references else saved.given
            if taps:
                pairs = zip(taps[0], taps[1](given), strict=True)
                self._watched = {name: each for name, each in pairs if not arrays.is_key(each)}
            may_look = needs.may_ask_for_the_run and not self._is_alone
            if may_look and program.lookouts.are_of_use(bool(needs.check)):
                self._lookouts_work = program.lookouts.before(given, self.observer.say_once)

    def _save_arguments(self) -> None:
        """How depends on whether the call can be read after the next, or repeated later still."""
        program, series, plan = self.program, self.series, self.program.saving
        is_wanted_now = self.needs.waits or self._watched is None
        may_be_lost = program.has_callbacks or series.loses_arrays or plan.borrows_much
        may_wait = not (is_wanted_now or may_be_lost)
        if series.calls.bit_count() == 1 and program.keras_model is None:  # now and then
            series.use = result_use()._replace(loop=None)
        is_impatient = series.patience <= 0 and not series.use.is_awaited
        is_late = may_wait and is_impatient
        is_routine = self.needs.check is Level.SYMPTOMS and series.calls >= _CALLS_ON_TRIAL
        is_linked = may_wait and is_routine and plan.can_repeat
        if is_linked:
            self.saved.link_to(plan, self.last_donor)
            self.order.last_donor = {series: self.saved}
        elif program.donated or program.references:
            self.saved.copy_donated(program.donated, program.references)
            for each in self.unread:
                each.saved.borrow_copies(self.saved)
        self.ready = not is_late
        self._is_kept_long = is_late or is_linked

    def run(self) -> Any:
        if not self._calls_back:
            return self._proceed()
        with callbacks.noted(self.saved.answers):
            return jax.block_until_ready(self._proceed())

    def finish(self, result: Any) -> None:
        program, saved, series = self.program, self.saved, self.series
        results = saved.results = program.traced.out_tree.flatten_up_to(result)
        results += [saved.given[k][...] for k in program.references]
        with private.apart_from_options(program.has_x64):
            checked = list(map(results.__getitem__, program.results_to_check))
            is_in_unison = saved.spread and not self._is_alone
            can_check = checked and (is_in_unison or private.is_on_own_devices(checked[0]))
            if self.needs.check and can_check:
                self._are_finite = are_finite(*checked)
            if self._lookouts_work:
                self._lookouts_work = program.lookouts.after(self._lookouts_work, results)
            if self._is_kept_long:
                saved.copy_refillable(program.saving)
        self._note_results()
        if self.is_unread:
            self.held_bytes = program.saving.held_bytes
            program.room.devices = program.room.devices or saved.devices
            if program.room.is_lacking:
                self.observer.say_once("room", _NO_ROOM)
            if self._are_finite is not None and self._may_be_mended():
                self.loop.keep(series.recovery, saved, self._are_finite)
        if self.ready and series.patience > 0:
            started = time.perf_counter()
            jax.block_until_ready([self._are_finite, *results[:1]])
            series.patience -= time.perf_counter() - started
        series.calls += 1
        if self.needs.check and series.calls <= _CALLS_ON_TRIAL:
            donated = set(program.donated)
            lasting = [x for k, x in enumerate(saved.given) if k not in donated]
            self.order.on_trial = partial(series.note_losses, [*lasting, *results])

    def _may_be_mended(self) -> bool:
        """Whether the program's loop tests the results, or works on them before the next call."""
        series, outline = self.series, self.program.outline
        is_worked_on = outline.has_gradients and not series.takes_its_own
        return not outline.is_of_keras and (series.use.is_tested or is_worked_on)

    def read(self, is_last: bool) -> Reading:
        program, saved, self.is_unread = self.program, self.saved, False
        if program.keras_model is not None and self.needs.may_ask_for_the_run:
            model, variables = program.keras_model, program.keras_variables
            self.order.give_back = partial(
                keras.give_back_weights, model, variables, saved.arguments
            )
        are_finite = None if self._are_finite is None else bool(arrays.own_part(self._are_finite))
        if self.needs.check and not are_finite:
            results = saved.own_results() if are_finite is None else saved.real_results()
            self.faults = arrays.faults_by_place(results)
        if are_finite is False and not self.faults:  # the bad one has been donated since
            pairs = zip(self.fetch_names(), saved.real_results(), strict=False)
            return Reading([Suspect(name, Role.RESULT) for name, x in pairs if x is None])
        with private.apart_from_options(program.has_x64):
            all_finite = self.needs.check is Level.ALL and self._is_all_finite()
            return self._reading(
                [] if all_finite else self._sightings(),
                can_lose_an_update=bool(self._lookouts_work and program.lookouts.has_purposes),
                values={x: saved.results[k] for x, k in program.scalars.items()}
                | (self._watched or {}),
                all_finite=all_finite,
                lacks_watched=self._watched is None,
            )

    def _is_all_finite(self) -> bool:
        program, saved = self.program, self.saved
        if program.has_callbacks or not saved.results or self.faults:
            return False
        if not private.is_on_own_devices(saved.results[0]):
            return True
        return bool(arrays.own_part(program.screen(saved.arguments(), saved.results)))

    def _sightings(self) -> list[Sighting]:
        work, say = self._lookouts_work, self.observer.say_once
        try:
            return self.program.lookouts.read(work, self.saved.arguments, say) if work else []
        except GraphdbgError:  # an argument is gone, which must not hide the results' faults
            if not self.faults:
                raise
            return []
