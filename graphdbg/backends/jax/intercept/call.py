"""What jitted and plain calls have in common: their reading, and their link to the next call."""

import re
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax

from graphdbg.backends.execution import Execution
from graphdbg.backends.jax import arrays
from graphdbg.backends.jax.check.inspection import Inspection, inspection_of, spoils_state
from graphdbg.backends.jax.check.lookouts import Sightings
from graphdbg.backends.jax.replay.recipe import JaxRecipe
from graphdbg.backends.jax.replay.saved_call import SavedCall
from graphdbg.backends.needs import NOTHING, Needs
from graphdbg.backends.outcome import Reading, Recipe, Role, Update
from graphdbg.backends.protocol import Observer
from graphdbg.model.values import NonFinite

_NOT_ABOUT_VALUES = re.compile(
    "RESOURCE_EXHAUSTED|CANCELLED|DEADLINE_EXCEEDED|UNAVAILABLE|ABORTED|[Oo]ut of memory"
)


class Lineage:
    """Tells when a step that has been taking its own results is given a new model."""

    def __init__(self) -> None:
        self._model = object()
        self._results: list[weakref.ref[Any]] = []
        self._took_its_own = False

    def model_of(self, call: SavedCall) -> object:
        """Takes each call in turn."""
        takes_its_own = not {id(x()) for x in self._results}.isdisjoint(map(id, call.given))
        if self._took_its_own and not takes_its_own:
            self._model = object()
        self._took_its_own = takes_its_own
        self._results = [
            weakref.ref(x) for x in call.results if isinstance(x, jax.Array) and x.ndim
        ]
        return self._model


class CallOrder(threading.local):
    """Of one observer's calls on one thread."""

    def __init__(self) -> None:
        self.previous: Callable[[], JaxCall | None] = lambda: None
        """It is held weakly, so it is gone once it has been read."""
        self.on_trial: Callable[[], None] | None = None
        """Holds the arrays of one of a function's first calls, to see whether they last."""
        self.lineages: weakref.WeakKeyDictionary[Any, Lineage] = weakref.WeakKeyDictionary()
        self.has_recovered = False
        """Whether the program has been seen to deal with a NaN between two calls."""
        self.give_back: Callable[[], None] | None = None
        """Undoes, for a report, what the call that was read last has done to a Keras model."""


_orders: weakref.WeakKeyDictionary[Observer, CallOrder] = weakref.WeakKeyDictionary()


def order_of(observer: Observer) -> CallOrder:
    return _orders.get(observer) or _orders.setdefault(observer, CallOrder())


class JaxCall(Execution):
    saved: SavedCall
    needs = NOTHING
    must_be_read_first = False
    """It holds too much memory to stay unread during the next call."""
    may_recover = False
    """It trains, in a loop that may deal with a NaN in its results."""
    _following: "JaxCall | None" = None
    _is_accounted_for = False
    """The call before has reported the update that this one loses."""

    def __init__(self, order: CallOrder, function_key: Any) -> None:
        self.order, self._function_key = order, function_key

    def execution(self, needs: Needs) -> Self:
        self.needs = needs
        return self

    @abstractmethod
    def run_bare(self) -> Any: ...

    @abstractmethod
    def faults(self) -> Mapping[int, NonFinite]:
        """Of the results, by their places."""

    def prepare(self) -> None:
        order = self.order
        look, order.on_trial = order.on_trial, None
        if look:
            look()
        previous, order.previous = order.previous(), weakref.ref(self)
        if previous is not None and not previous.ready:
            previous._following, previous.saved.following = self, weakref.ref(self.saved)

    def _wait_for_recovery(self) -> None:
        """Only the next call shows whether the loop has dealt with a fault."""
        if self.may_recover and self.faults():
            self.ready = False
            self.saved.move_to_the_host()

    def _inspect(self, sightings: Sightings) -> Inspection:
        saved, faults = self.saved, self.faults()
        if self._is_accounted_for or not (faults or sightings):
            return Inspection()
        found = inspection_of(saved.outline, faults, sightings, saved.arguments)
        spoils_training = any(x.role in (Role.STATE, Role.GRADIENT) for x in found.suspects)
        if self.may_recover and spoils_training and not found.updates and self._has_recovered():
            self.order.has_recovered = True
            return Inspection(
                [x._replace(role=Role.RESULT) for x in found.suspects], [Update(True)]
            )
        return found

    def _has_recovered(self) -> bool:
        following = self._following
        if self._was_given_a_nan():
            return False
        if following is None:  # the loop has ended, perhaps because of this NaN
            return self.order.has_recovered
        saved, bad = following.saved, {id(self.saved.results[k]) for k in self.faults()}
        if bad.isdisjoint(map(id, saved.given)):
            return not (saved.outline.has_gradients and following._was_given_a_nan())
        if spoils_state(saved.outline, following.faults()):
            return False
        following._is_accounted_for = not saved.outline.has_gradients
        return True

    def _was_given_a_nan(self) -> bool:
        """In a weight or other state."""
        given = self.saved.arguments()
        faults = arrays.faults_by_place([given[k] for k in self.saved.outline.weights])
        return any(counts.nan for counts in faults.values())

    def _reading(self, found: Inspection, can_lose_an_update: bool, **more: Any) -> Reading:
        self.saved.tested = found.tested
        updates = found.updates or ([Update(False)] if can_lose_an_update else [])
        if self.needs.gradient_norms:
            lineage = self.order.lineages.setdefault(self._function_key, Lineage())
            more["model"] = lineage.model_of(self.saved)
        return Reading(found.suspects, updates=updates, **more)

    def recipe(self, error: Exception | None) -> Recipe:
        return JaxRecipe(self.saved, self.needs, error)

    def can_replay(self, error: Exception) -> bool:
        """JAX has one class for all of the runtime's errors, and names the status in the text."""
        if isinstance(error, jax.errors.JaxRuntimeError):
            return not _NOT_ABOUT_VALUES.search(str(error))
        return super().can_replay(error)
