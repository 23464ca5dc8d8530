"""The arguments and results of one call, saved for as long as a replay may need them.

What a call donates is copied first. On a CPU that costs a small step as much as the step itself.
But there a step always gives the same bits, so the copy is made only now and then, and at a fault
the steps since are repeated. What they give is used only if it ends in the call's real results.
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from graphdbg.backends.jax import arrays, private, processes
from graphdbg.backends.jax.graph.instructions import Instruction
from graphdbg.backends.jax.graph.outline import Outline
from graphdbg.backends.jax.intercept.callbacks import Answer
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.graph import Kind

LARGE_BYTES = 1 << 25
"""Calls that hold more stay unread during the next one only on a device that has room."""
MOST_REPEATS = 64
_FILLED = (
    "The other processes did not give their rows, so the replay has copies of this process's "
    "rows there. Start graphdbg in every process."
)


class SavingPlan:
    """Which of a program's arguments may not last, and so must be copied."""

    def __init__(
        self, outline: Outline, traced: private.TracedFunction, donated: list[int], sizes: list[int]
    ) -> None:
        """`sizes` are the arguments' bytes on each device."""
        self.traced, self.donated, self.sizes = traced, donated, sizes
        written, arguments = set(outline.writes.values()), list(enumerate(outline.arguments))
        old = {*self.donated, *(k for k, x in arguments if x in written)}
        batch = [k for k, x in arguments if k not in old and _may_be_a_batch(x)]
        made = (each.avals[0] for each in outline.results if each not in outline.writes)
        self.held_bytes = sum(sizes[k] for k in (*old, *batch)) + sum(map(_bytes_of, made))
        """What an unread call keeps alive that the program has no more use for."""
        inner = (aval for each in outline.inner for aval in each.avals)
        self.is_light = self.held_bytes + sum(map(_bytes_of, inner)) <= LARGE_BYTES
        """A call needs next to no memory, as one that adds up metrics."""
        self.borrowed = batch if jax.default_backend() == "cpu" else []
        """On a CPU, `device_put` may share the memory of a buffer that a loader then refills."""
        self.borrows_much = sum(sizes[k] for k in self.borrowed) > LARGE_BYTES
        self.scalars = [k for k, x in enumerate(outline.results) if private.is_one_number(*x.avals)]
        is_alone_on_a_cpu = jax.default_backend() == "cpu" and jax.process_count() == 1
        is_pure = not (private.has_effects(traced.jaxpr) or outline.left_behind)
        is_small = self.held_bytes <= LARGE_BYTES
        self.can_repeat = bool(self.donated) and is_alone_on_a_cpu and is_pure and is_small


def _may_be_a_batch(argument: Instruction) -> bool:
    """An array on its own may be one even if it is called `state`, as in reinforcement learning."""
    is_a_weight = argument.kind is Kind.VARIABLE and "/" in argument.name
    return not is_a_weight and isinstance(argument.avals[0].dtype, np.dtype)


def _bytes_of(aval: Any) -> int:
    return int(aval.size * aval.dtype.itemsize) if hasattr(aval, "dtype") else 0


class _Links:
    """Which arguments are results of the call before. That seldom changes from call to call."""

    def __init__(self, plan: SavingPlan, given: Sequence[Any], results: Sequence[Any]) -> None:
        places = {id(each): k for k, each in enumerate(results)}
        self.plan = plan
        self.sources = {k: places[id(x)] for k, x in enumerate(given) if id(x) in places}
        self.others = [k for k in range(len(given)) if k not in self.sources]
        self.donated = [k for k in plan.donated if k not in self.sources]
        self.bytes = sum(plan.sizes[k] for k in self.others)

    def fit(self, plan: SavingPlan, given: Sequence[Any], results: Sequence[Any]) -> bool:
        taken = map(given.__getitem__, self.sources)
        made = map(results.__getitem__, self.sources.values())
        return plan is self.plan and bool(self.sources) and all(map(operator.is_, taken, made))


class _Step(NamedTuple):
    """As much of an earlier call as it takes to repeat it."""

    links: _Links
    kept: Mapping[int, Any]
    results: Mapping[int, Any]
    """Some of the real ones."""

    def repeat(self, earlier_results: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Its arguments and its results."""
        plan, linked = self.links.plan, self.links.sources.items()
        found = {**self.kept, **{k: earlier_results[source] for k, source in linked}}
        given = _not_gone([found[k] for k in range(len(found))])
        made = private.call_again(plan.traced, arrays.with_copies(given, plan.donated))
        real = ((made[k], x) for k, x in self.results.items() if not arrays.is_gone(x))
        if not all(arrays.have_the_same_bits(x, y) for x, y in real):
            raise GraphdbgError(
                "it donated its arguments, and earlier steps did not repeat exactly"
            )
        return given, made


class SavedCall:
    position = ""
    spread: processes.SpreadCall | None = None

    def __init__(
        self,
        outline: Callable[[], Outline],
        given: list[Any],
        answers: Sequence[Answer] = (),
        notes: Sequence[str] = (),
    ) -> None:
        self._outline, self.answers, self.notes = outline, list(answers), list(notes)
        self.given = given
        """The program's own arrays, some of which the call may have donated."""
        self.results: list[Any] = []
        self._kept = list(given)
        self._copies: dict[int, Any] = {}
        """By identity, the later calls' copies of what they have donated."""
        self._links: _Links | None = None
        self._earlier: list[_Step] = []
        """The calls since the last one that copied all that it donated."""

    @cached_property
    def outline(self) -> Outline:
        return self._outline()

    @property
    def devices(self) -> list[Any]:
        """This process's, on which the call ran."""
        placed = (x for x in (*self.results, *self.given) if isinstance(x, jax.Array))
        own = next((each.sharding.addressable_devices for each in placed), None)
        return sorted(own or jax.local_devices()[:1], key=lambda each: each.id)

    def copy_donated(self, donated: Sequence[int], references: Sequence[int]) -> None:
        """Before the call. It does not wait for the device."""
        self._kept = arrays.with_copies(self.given, donated)
        for k in references:
            self._kept[k] = self.given[k][...]

    def borrow_copies(self, following: "SavedCall") -> None:
        self._copies.update(zip(map(id, following.given), following._kept, strict=True))

    def _lasting(self, values: Sequence[Any]) -> list[Any]:
        return [self._copies.get(id(x), x) if arrays.is_gone(x) else x for x in values]

    def link_to(self, plan: SavingPlan, last: "SavedCall | None") -> None:
        """In place of `copy_donated`. The function's `last` call has been read."""
        self._earlier = last._as_steps() if last else []
        results, links = (last.results, last._links) if last and self._earlier else ([], None)
        if not (links and links.fit(plan, self.given, results)):
            links = _Links(plan, self.given, results)
        doomed = {id(self.given[k]) for k in links.donated}
        if doomed and any(id(x) in doomed for each in self._earlier for x in each.kept.values()):
            self._earlier, links = [], _Links(plan, self.given, [])
        self._links, self._kept = links, arrays.with_copies(self.given, links.donated)

    def _as_steps(self) -> list[_Step]:
        """Empty if it is time for a new copy."""
        if self._links is None or len(self._earlier) + 1 >= MOST_REPEATS:
            return []
        steps = [*self._earlier, self._as_a_step(self._links, self._links.plan.scalars)]
        is_too_much = sum(each.links.bytes for each in steps[1:]) > LARGE_BYTES
        return [] if is_too_much or arrays.any_gone([*steps[-1].kept.values()]) else steps

    def _as_a_step(self, links: _Links, results: Iterable[int]) -> _Step:
        kept = {k: self._kept[k] for k in links.others}
        return _Step(links, kept, {k: self.results[k] for k in results})

    def copy_refillable(self, plan: SavingPlan) -> None:
        """Before the program goes on, and may refill the memory behind a batch."""
        kept = self._kept
        for k in self._links.others if self._links else range(len(kept)):
            if type(kept[k]) is not private.Array and isinstance(kept[k], np.ndarray):
                kept[k] = kept[k].copy()
        for k in plan.borrowed:
            if _may_share(self.given[k]):
                kept[k] = np.array(self.given[k])

    def arguments(self) -> Sequence[Any]:
        """As they were before the call."""
        if self._links and self._earlier:
            results: list[Any] = []
            for step in (*self._earlier, self._as_a_step(self._links, range(len(self.results)))):
                given, results = step.repeat(results)
            self._kept, self._earlier = given, []
        self._links = None  # the next call may well be asked too, so it makes a copy
        return self._whole_arguments if self.spread else _not_gone(self._lasting(self._kept))

    @cached_property
    def _whole_arguments(self) -> Sequence[Any]:
        assert self.spread is not None
        kept = _not_gone(self._lasting(self._kept))
        given, arguments = self.spread.whole("arguments", kept), enumerate(self.outline.arguments)
        fed = [(k, x.name) for k, x in arguments if x.kind is Kind.FEED]
        for k, name in [each for each in fed if not arrays.is_whole(kept[each[0]])][::-1]:
            self.notes = [f"Of {name}, {processes.who_holds(kept[k])}."]
            if not arrays.is_whole(given[k]):
                given[k] = processes.filled_with_own_part(given[k])
                self.notes.append(_FILLED)
        return given

    def own_results(self) -> Sequence[Any]:
        """With None for those that the program has deleted or donated since."""
        return [None if arrays.is_gone(each) else each for each in self._lasting(self.results)]

    def real_results(self) -> Sequence[Any]:
        """With the parts that other processes hold."""
        return self._whole_results if self.spread else self.own_results()

    @cached_property
    def _whole_results(self) -> Sequence[Any]:
        assert self.spread is not None
        return self.spread.whole("results", self.own_results())


def _not_gone(arguments: list[Any]) -> list[Any]:
    if arrays.any_gone(arguments):
        raise GraphdbgError("the program has deleted or donated an argument since the call")
    return arguments


def _may_share(value: Any) -> bool:
    """An array that is not ready is being computed, into memory of JAX's own."""
    if type(value) is not private.Array or value.is_deleted():  # `is_ready` would then crash
        return False
    return bool(value.is_fully_addressable and value.is_ready())
