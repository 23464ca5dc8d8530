"""What jitted and plain calls have in common: their order, and their reading."""

import re
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import jax

from graphdbg.backends.execution import DirectCall, Execution, observe
from graphdbg.backends.jax import arrays, private
from graphdbg.backends.jax.check import findings
from graphdbg.backends.jax.check.lookouts import Sighting
from graphdbg.backends.jax.check.recovery import LateLoop, Recovery, is_a_score
from graphdbg.backends.jax.replay.recipe import JaxRecipe
from graphdbg.backends.jax.replay.saved_call import SavedCall
from graphdbg.backends.needs import NOTHING, Needs
from graphdbg.backends.outcome import Reading, Recipe, Suspect, Update
from graphdbg.backends.protocol import Observer
from graphdbg.backends.shared.result_use import ResultUse, result_use
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.graph import Kind
from graphdbg.model.values import NonFinite

PATIENCE_SECONDS = 0.1
MOST_UNREAD = 32
_FOLLOWED_RESULTS = 8
_NOT_ABOUT_VALUES = re.compile(
    "RESOURCE_EXHAUSTED|CANCELLED|DEADLINE_EXCEEDED|UNAVAILABLE|ABORTED|[Oo]ut of memory"
)


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


class CallSeries:
    """What is known of one function from its calls so far."""

    def __init__(self) -> None:
        self.calls, self.is_new = 0, True
        self.patience = PATIENCE_SECONDS
        """How much longer the host may wait in all, to check calls at once."""
        self.loses_arrays = False
        """A function that is not watched donates what this one takes or gives."""
        self.recovery, self.rejections = Recovery(), findings.Rejections()
        self.use = ResultUse()
        """Less the loop's frame, which would keep the program's variables alive."""
        self.takes_its_own = False
        """Its latest call was given the weights that the one before had made."""
        self.model = object()
        """It changes when a step that has been taking its own results is given others."""
        self._results: list[weakref.ref[Any]] = []

    def note_losses(self, values: Sequence[Any]) -> None:
        self.loses_arrays |= arrays.any_gone(values)

    def follow_weights(self, call: SavedCall) -> None:
        """Takes each call in turn. A few of its results stand for all."""
        took_its_own, earlier = self.takes_its_own, {id(each()) for each in self._results}
        self.takes_its_own = not earlier.isdisjoint(map(id, call.given))
        if took_its_own and not self.takes_its_own:
            self.model = object()
        some = call.results[:: len(call.results) // _FOLLOWED_RESULTS + 1]
        made = (x for x in some if type(x) is private.Array and x.aval.shape)
        self._results = [weakref.ref(x) for x in made if x.aval.dtype.kind not in "iu"]


class CallOrder(threading.local):
    """Of one observer's calls on one thread."""

    def __init__(self) -> None:
        self.series: weakref.WeakKeyDictionary[Any, CallSeries] = weakref.WeakKeyDictionary()
        self.late: list[weakref.ref[JaxCall]] = []
        """The calls that were not ready. The observer holds them until it has read them."""
        self.last_donor: dict[CallSeries, SavedCall] = {}
        """The last call that donated, if the next one may build on its copies."""
        self.on_trial: Callable[[], None] | None = None
        """Holds the arrays of one of a function's first calls, to see whether they last."""
        self.give_back: Callable[[], None] | None = None
        """Undoes, for a report, what the call that was read last has done to a Keras model."""

    def unread(self) -> list["JaxCall"]:
        calls = [call for each in self.late if (call := each()) and call.is_unread]
        self.late = list(map(weakref.ref, calls))
        return calls


everywhere: list[Observer] = []
"""The observers of the whole process, as opposed to those of one stand-in."""
_orders: weakref.WeakKeyDictionary[Observer, CallOrder] = weakref.WeakKeyDictionary()
_with_a_fault: weakref.WeakSet[Observer] = weakref.WeakSet()


def has_met_a_fault(observer: Observer) -> bool:
    """In a run so far, or in one of this thread's that is still unread."""
    unread = _orders[observer].unread() if observer in _orders else []
    results = [x for call in unread for x in call.saved.own_results()]
    return observer in _with_a_fault or bool(arrays.faults_by_place(results))


class JaxCall(Execution, DirectCall):
    saved: SavedCall
    needs = NOTHING
    may_donate = False
    is_unread = False
    model: object = None
    held_bytes = 0
    """What it keeps alive on each device while it is unread."""
    faults: Mapping[int, NonFinite] = {}
    """Of the results, by their places."""
    _following: Sequence[Any] | None = None
    """The arguments of the function's next call, if that comes before this one is read."""

    def __init__(self, observer: Observer, function: Any) -> None:
        order = _orders.get(observer) or _orders.setdefault(observer, CallOrder())
        self.series = order.series.get(function) or order.series.setdefault(function, CallSeries())
        self.observer, self.order = observer, order
        self.last_donor: SavedCall | None = None
        self.unread: list[JaxCall] = []
        self.loop = LateLoop()

    def observed(self) -> Any:
        """Makes the call, after reading the earlier ones if they could not wait any longer."""
        order = self.order
        if order.on_trial:
            order.on_trial()
            order.on_trial = None
        if self.may_donate:
            self.last_donor, order.last_donor = order.last_donor.get(self.series), {}
        try:
            self._follow(order.unread())
            return observe(self.observer, self)
        except GraphdbgError:
            if order.give_back:
                order.give_back()
            raise
        finally:
            order.give_back = self.last_donor = None
            self.unread = []

    def _follow(self, unread: list["JaxCall"]) -> None:
        for each in unread:
            if each.series is self.series and each._following is None:
                each._following = self.saved.given
        if not unread or self._can_overlap(sum(each.held_bytes for each in unread)):
            self.unread = unread
        else:
            self.order.late = []
            self.observer.settle()

    def _can_overlap(self, held_bytes: int) -> bool:
        """Whether it can be made while earlier calls that hold so much are unread."""
        return False

    def can_wait(self) -> bool:
        """To wait for a step when only a small call is queued after it would idle the device."""
        return self._following is None and len(self.order.unread()) <= MOST_UNREAD

    def _note_results(self) -> None:
        self.series.follow_weights(self.saved)
        self.model, self.is_unread = self.series.model, not self.ready
        if self.is_unread:
            self.order.late.append(weakref.ref(self))

    def execution(self, needs: Needs) -> Self:
        self.needs = needs
        return self

    @property
    def is_only_guarded(self) -> bool:
        return bool(self.needs.check) and not self.needs.waits

    def _reading(
        self,
        sightings: Sequence[Sighting],
        can_lose_an_update: bool,
        values: Mapping[str, Any],
        **more: Any,
    ) -> Reading:
        series = self.series
        is_first, series.is_new = series.is_new and self.observer in everywhere, False
        if self.faults or sightings or not self.needs.check or (is_first and self._takes_a_nan()):
            _with_a_fault.add(self.observer)
        if self.faults or sightings or series.recovery.arguments or series.rejections.in_a_row:
            suspects, updates = self._judged(sightings, can_lose_an_update)
        else:
            series.recovery.was_ever_finite = True
            suspects, updates = (), [findings.GOOD] if can_lose_an_update else []
        there = {x: arrays.own_part(y) for x, y in values.items() if not arrays.is_gone(y)}
        model = self.model if self.needs.gradient_norms else None
        return Reading(suspects, values=there, updates=updates, model=model, **more)

    def _judged(
        self, sightings: Sequence[Sighting], can_lose_an_update: bool
    ) -> tuple[Sequence[Suspect], list[Update]]:
        saved, series, faults = self.saved, self.series, self.faults
        suspects = findings.suspects_among(saved, faults, sightings)
        use = result_use() if faults and self.ready else self.loop.use
        may_go_on = bool(faults) and (not self.ready or use.loop is not None)
        trials = findings.trials_among(saved, faults, sightings, may_go_on)
        rejections = series.rejections.updates(trials, bool(faults))
        if updates := findings.skipped_updates(saved, sightings) or rejections:
            return suspects, updates
        with suppress(GraphdbgError):  # an argument is gone, which must not hide the suspects
            may_be_dropped = may_go_on and self._may_be_dropped(use)
            if may_be_dropped and self.ready and use.loop:
                series.recovery.find_weights(use, saved)
            suspects, updates = series.recovery.judge(
                saved, suspects, use if may_be_dropped else None
            )
        return suspects, [findings.GOOD, *updates] if can_lose_an_update else updates

    def _takes_a_nan(self) -> bool:
        """As data with missing values does."""
        outline, given = self.saved.outline, self.saved.given
        data = [x for x, y in zip(given, outline.arguments, strict=True) if y.kind is Kind.FEED]
        data += [each.constant for each in outline.constants if each.op_type == "constant"]
        faults = arrays.faults_by_place([x for x in data if not arrays.is_gone(x)])
        return any(each.nan for each in faults.values())

    def _may_be_dropped(self, use: ResultUse) -> bool:
        """Whether it has bad results that a loop of the program's is still free to drop."""
        if not self.is_only_guarded or self.saved.outline.is_of_keras:
            return False
        outline, following = self.saved.outline, set(map(id, self._following or ()))
        pairs = zip(outline.results, self.saved.results, strict=True)
        taken = {x for x, y in pairs if id(y) in following}.union(outline.left_behind)
        is_fed_back = any(outline.results[k] in taken for k in self.faults)
        if is_fed_back or (outline.writes and taken.issuperset(outline.writes)):
            return False
        if not outline.has_gradients:
            is_tested = use.is_tested or (not self.ready and result_use().is_tested)
            return (is_tested or self.series.recovery.has_recovered) and is_a_score(outline)
        # A stand-in has no end at which to raise, so it waits only for a loop that may well act.
        may_act = use.is_tested or not (outline.writes or self.series.calls == 1)
        return may_act or not self.ready or self.observer in everywhere

    def recipe(self, error: Exception | None) -> Recipe:
        if error:
            _with_a_fault.add(self.observer)
        return JaxRecipe(self.saved, self.needs, error)

    def can_replay(self, error: Exception) -> bool:
        """JAX has one class for all of the runtime's errors, and names the status in the text."""
        if isinstance(error, jax.errors.JaxRuntimeError):
            return not _NOT_ABOUT_VALUES.search(str(error))
        return super().can_replay(error)
