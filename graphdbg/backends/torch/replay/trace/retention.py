"""Keeps a trace within a budget: the values that explain a fault, and statistics of the rest."""

from collections.abc import Iterable
from functools import cached_property

from graphdbg.backends.rules import budget
from graphdbg.backends.torch import measuring, tensors
from graphdbg.backends.torch.replay.trace.events import Trace
from graphdbg.backends.torch.replay.trace.versions import FREED, Event, Value, values_in
from graphdbg.model.ordering import reachable
from graphdbg.model.run import Missing

_MOST_STORIES = 2
_LATEST_OPS = 4


def check(values: list[Value]) -> list[Value]:
    """Returns those that are not finite."""
    new = [value for value in dict.fromkeys(values) if value.tensor is not None]
    for value in new:
        if not tensors.has_memory(value.tensor):
            value.drop(FREED)
    new = [value for value in new if value.tensor is not None and not value.is_checked]
    for place in measuring.measure([value.tensor for value in new]).bad:
        new[place].faults = measuring.count_faults(new[place].tensor)
    for value in new:
        value.is_checked = True
    return [value for value in values if value.faults]


def _starts_a_fault(event: Event) -> bool:
    given, made = values_in(event.arguments), values_in(event.outputs)
    return budget.starts_a_fault((x.faults for x in given), (x.faults for x in made))


def _makes_a_nan(event: Event) -> bool:
    return any(each.faults and each.faults.nan for each in values_in(event.outputs))


def _story_of(event: Event, events: list[Event]) -> list[Value]:
    made_from = {x: each.arguments for each in events for x in values_in(each.outputs)}
    return budget.story(values_in(event.arguments), lambda x: values_in(made_from.get(x, [])))


class Retention:
    def __init__(self, trace: Trace, keeps_statistics: bool, keeps_all: bool) -> None:
        self._trace = trace
        self._capacity = budget.room(True, tensors.free_on_device()) if keeps_all else None
        """Room for any value, on top of that for those that explain a fault."""
        self._keeps_statistics = keeps_statistics or keeps_all
        self.most_bytes_held = budget.RECENT_BYTES if self._capacity is None else self._capacity
        self.notes: list[str] = []
        self.keeps_what_fits = False
        """From the start, since no fault will come to need the room."""
        self.spares_weights = False
        self.keeps_on_the_host = False
        self._judged = 0
        self._explaining: set[Value] = set()
        self._has_met_a_nan = False

    @cached_property
    def _room(self) -> float:
        return budget.room(False, tensors.free_on_device())

    def finish(self) -> None:
        """Weights and views take no memory until the run copies them, so they count only now."""
        held = (x.tensor for x in self._trace.memory.held if x.tensor is not None)
        if self._capacity is None or self._judged or sum(x.nbytes for x in held) > self._capacity:
            self.thin(is_final=True)

    def thin(self, is_final: bool = False) -> None:
        """At the end, what fits is kept too, the smallest first."""
        memory, events = self._trace.memory, self._trace.events[self._judged :]
        self._judged = len(self._trace.events)
        check(memory.held)
        if self.spares_weights:
            self.spare(value for value, tensor in memory.outside.items() if tensor.requires_grad)
        if self._capacity is not None:
            self._fill_capacity(self._capacity)
        self._keep_what_explains(list(filter(_starts_a_fault, events)))
        # The next op may be the first to go wrong, and these would then tell why.
        latest = {x for event in events[-_LATEST_OPS:] for x in values_in(event.outputs)}
        held = [value for value in dict.fromkeys(memory.held) if value.tensor is not None]
        others = [value for value in held if value not in self._explaining]
        if is_final or self.keeps_what_fits:
            self._keep(sorted(others, key=lambda value: value.tensor.nbytes))
        for value in others:
            if value not in self._explaining and (is_final or value not in latest):
                self._let_go(value, is_final)
        memory.held = [value for value in held if value.tensor is not None]
        if self.keeps_on_the_host:
            for value in self._explaining.intersection(memory.held):
                value.tensor = value.tensor.detach().cpu()
        memory.held_bytes = 0
        memory.forget_storages()

    def _keep_what_explains(self, starts: list[Event]) -> None:
        """Masks start infinities in every layer, so the first NaN gets the room anew."""
        starts.sort(key=_makes_a_nan, reverse=True)
        if starts and _makes_a_nan(starts[0]) and not self._has_met_a_nan:
            self._has_met_a_nan, self._room = True, budget.room(False, tensors.free_on_device())
        for event in starts:
            self._keep(values_in(event.arguments) + values_in(event.outputs))
        for event in starts[:_MOST_STORIES]:
            self._keep(_story_of(event, self._trace.events))

    def _fill_capacity(self, capacity: float) -> None:
        """In the order of execution, so that the forward pass is the last to go."""
        self.most_bytes_held = budget.RECENT_BYTES
        for value in self._trace.memory.held:
            is_new = value.tensor is not None and value not in self._explaining
            if is_new and value.tensor.nbytes <= capacity:
                capacity -= value.tensor.nbytes
                self._explaining.add(value)
        self._capacity = capacity

    def spare(self, values: Iterable[Value]) -> None:
        """Keeps them outside the budget."""
        self._explaining.update(each for each in values if each.tensor is not None)

    def spare_terms_of(self, losses: Iterable[Value]) -> None:
        """Those are the inputs of the last ops that made a number out of many."""
        makers = {x: event for event in self._trace.events for x in values_in(event.outputs)}

        def sources(value: Value) -> list[Value]:
            is_a_number = value in makers and value.shape is not None and value.shape.numel() == 1
            return values_in(makers[value].arguments) if is_a_number else []

        self.spare(reachable(losses, sources))

    def _keep(self, values: list[Value]) -> None:
        for value in values:
            is_new = value.tensor is not None and value not in self._explaining
            if is_new and value.tensor.nbytes <= self._room:
                self._room -= value.tensor.nbytes
                self._explaining.add(value)

    def _let_go(self, value: Value, is_final: bool) -> None:
        tensor = value.tensor
        if tensor.nbytes <= budget.ALWAYS_KEPT_BYTES:
            if (
                tensor.untyped_storage().nbytes() > budget.ALWAYS_KEPT_BYTES
            ):  # it would pin the rest
                value.tensor = tensor.clone()
            return
        if value.summary is None and (self._keeps_statistics or is_final):
            value.summary = measuring.summarize(tensor, value.faults)
        value.drop(Missing.NOT_KEPT)
        if self._capacity is not None:
            self.notes = [budget.SHORT_OF_MEMORY]
