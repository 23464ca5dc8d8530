"""Links each call to the one before it, whose check may still be unread."""

import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from graphdbg.backends.execution import Execution
from graphdbg.backends.jax.check.inspection import Inspection
from graphdbg.backends.jax.graph.instructions import holds_floats
from graphdbg.backends.outcome import Role, Update
from graphdbg.backends.protocol import Observer
from graphdbg.model.values import NonFinite


class Lineage:
    """Tells when a step that has been taking its own results is given a new model."""

    def __init__(self) -> None:
        self.model = object()
        self._results: list[weakref.ref[Any]] = []
        self._took_its_own = False

    def follow(self, given: Sequence[Any], results: Sequence[Any]) -> object:
        """Takes each call in turn, and gives what stands for its model."""
        takes_its_own = not {id(x()) for x in self._results}.isdisjoint(map(id, given))
        if self._took_its_own and not takes_its_own:
            self.model = object()
        self._took_its_own = takes_its_own
        floats = (x for x in results if isinstance(x, jax.Array) and x.ndim and holds_floats(x))
        self._results = list(map(weakref.ref, floats))
        return self.model


class CallOrder(threading.local):
    """Of one observer's calls on one thread."""

    def __init__(self) -> None:
        self.previous: Callable[[], LinkedExecution | None] = lambda: None
        self.on_trial: Callable[[], None] | None = None
        """Holds the arrays of one of a function's first calls, to see whether they last."""
        self.lineages: weakref.WeakKeyDictionary[Any, Lineage] = weakref.WeakKeyDictionary()
        """By function."""
        self.has_recovered = False
        """Whether the program has been seen to deal with a NaN between two calls."""
        self.give_back: Callable[[], None] | None = None
        """Undoes, for a report, what the call that was read last has done to a Keras model."""


_orders: weakref.WeakKeyDictionary[Observer, CallOrder] = weakref.WeakKeyDictionary()


def order_of(observer: Observer) -> CallOrder:
    return _orders.get(observer) or _orders.setdefault(observer, CallOrder())


class LinkedExecution(Execution):
    def __init__(self, order: CallOrder) -> None:
        self._order = order
        self.following: LinkedExecution | None = None
        self.is_accounted_for = False
        """The call before has reported the update that this one loses."""

    @property
    @abstractmethod
    def has_gradients(self) -> bool: ...

    @abstractmethod
    def arrays_given(self) -> Sequence[Any]:
        """The program's own objects."""

    @abstractmethod
    def was_given_a_nan(self) -> bool:
        """In a weight or other state."""

    @abstractmethod
    def spoilt_its_state(self) -> bool: ...

    def follow_the_previous(self) -> None:
        look, self._order.on_trial = self._order.on_trial, None
        if look:
            look()
        previous, self._order.previous = self._order.previous(), weakref.ref(self)
        if previous is not None:
            previous.hand_over_to(self)

    def model_of(self, function: Any, results: Sequence[Any]) -> object:
        lineage = self._order.lineages.setdefault(function, Lineage())
        return lineage.follow(self.arrays_given(), results)

    def hand_over_to(self, following: "LinkedExecution") -> None:
        """Just before that call is made."""
        if not self.ready:
            self.following = following

    def must_be_read_first(self) -> bool:
        """Whether it holds too much memory to stay unread during the next call."""
        return False

    def with_recovery(
        self, found: Inspection, results: Sequence[Any], faults: Mapping[int, NonFinite]
    ) -> Inspection:
        """For a training call in a loop that tests for NaNs, whose own weights were finite."""
        if all(each.role in (Role.RESULT, Role.HIDING_PLACE) for each in found.suspects):
            return found
        following, bad = self.following, {id(results[k]) for k in faults}
        if following is None:  # the loop has ended, perhaps because of this NaN
            has_recovered = self._order.has_recovered
        elif not bad.isdisjoint(map(id, following.arrays_given())):
            has_recovered = not following.spoilt_its_state()
            following.is_accounted_for = has_recovered and not following.has_gradients
        else:
            has_recovered = not (following.has_gradients and following.was_given_a_nan())
        if not has_recovered:
            return found
        self._order.has_recovered = True
        dropped = [each._replace(role=Role.RESULT) for each in found.suspects]
        return Inspection(dropped, [Update(True)], found.tested)
