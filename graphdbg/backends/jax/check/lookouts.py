"""Looks at the values in a step's hiding places, by computing them a second time."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import numpy as jnp

from graphdbg.backends.jax import arrays
from graphdbg.backends.jax.check.hiding_places import Handling, HidingPlace, hiding_places
from graphdbg.backends.jax.check.slices import Slice, Tallier, compiled
from graphdbg.backends.jax.check.witnesses import Witnesses
from graphdbg.backends.jax.graph.instructions import Instruction, Value, While, all_in
from graphdbg.backends.jax.graph.outline import Outline
from graphdbg.backends.rules.hidden_nans import Hidden
from graphdbg.model.values import Array

NOTICEABLE_WORK = 10**9
"""In elements computed, which is about a second of a CPU."""
_LEAST_WORK = 100
"""Of an op, however small."""
_NOTICEABLE_SHARE = 0.2
_FIRST_TALLY = np.array([[0], [1], [0]], np.int32)
"""Its rows say whether a place was ever bad, whether it always was, and how often of late."""
_TWICE = (
    "About {share:.0%} of a compiled function is computed twice, which makes it slower. Only that "
    "shows whether a NaN vanishes in {name}, since the function does not return that op's input."
)
Say = Callable[[str, str], None]


class Sighting(NamedTuple):
    """A place that has held a fault. The arrays have an element for each chain of a sampler."""

    place: HidingPlace
    in_a_row: Array
    """How many of its last executions did."""
    is_unbroken: Array
    """Whether all of them did."""


class Lookouts:
    """Of one program. A place for which there are witnesses is looked at only if they fail."""

    def __init__(self, outline: Outline) -> None:
        self.places = hiding_places(outline)
        self.has_purposes = any(each.purpose is not Handling.NONE for each in self.places)
        self._witnesses = Witnesses(outline, dict.fromkeys(x.sign for x in self.places if x.sign))
        witnessed = self._witnesses.signs
        self._always = _Look(outline, [x for x in self.places if x.sign not in witnessed])
        self._in_doubt = _Look(outline, [x for x in self.places if x.sign in witnessed])

    def are_of_use(self, wants_suspects: bool) -> bool:
        """Lost updates are wanted in any case."""
        return bool(self.places) if wants_suspects else self.has_purposes

    # Three stages serve one call, each with what the one before gave. Only the last one waits.

    def before(self, given: Sequence[Any], say: Say) -> Any:
        """The call may donate its arguments."""
        predicted = self._witnesses.predict(given) if self._in_doubt.places else None
        return self._always.start(given, say), predicted

    def after(self, started: Any, results: Sequence[Any]) -> Any:
        tallies, predicted = started
        return tallies, None if predicted is None else self._witnesses.rule_out(predicted, results)

    def read(self, pending: Any, given: Callable[[], Sequence[Any]], say: Say) -> list[Sighting]:
        tallies, is_ruled_out = pending
        found = list(self._always.read(tallies))
        if is_ruled_out is not None and not arrays.own_part(is_ruled_out):
            found += self._in_doubt.read(self._in_doubt.start(given(), say))
        return found


class _Look:
    def __init__(self, outline: Outline, places: Sequence[HidingPlace]) -> None:
        self._outline, self.places = outline, {each.value: each for each in places}
        self._slice = Slice(outline, self.places)
        self._compute = compiled(self._tallies)
        self._work, self._work_done = _work(self._slice.body), 0
        self._share = self._work / _work(outline.body) if self._work else 0

    def start(self, given: Sequence[Any], say: Say) -> Any:
        if not self.places:
            return None
        self._work_done += self._work
        if self._work_done > NOTICEABLE_WORK and self._share > _NOTICEABLE_SHARE:
            self._outline.name_instructions()
            name = next(iter(self.places.values())).op.name
            say("twice", _TWICE.format(share=self._share, name=name))
        return self._compute(self._slice.arguments_among(given))

    def _tallies(self, arguments: Sequence[Any]) -> Any:
        """They are joined, since each result of a compiled function costs time."""
        first = [_FIRST_TALLY.repeat(_chains(each), 1) for each in self.places.values()]
        tallier = Tallier(self.places, first, self._add, sees_each_condition=False)
        seen = self._slice.evaluate(arguments, tallier).seen
        return jnp.where(seen.is_blind, -1, jnp.concatenate(seen.tally, 1))

    def _add(self, tallies: Sequence[Any], values: Mapping[Value, Any]) -> list[Any]:
        pairs = zip(tallies, self.places.values(), strict=True)
        return [_added(x, y, values[y.value]) if y.value in values else x for x, y in pairs]

    def read(self, tallies: Any) -> Iterator[Sighting]:
        if tallies is None or not (tallies := arrays.own_part(tallies))[0].any():
            return
        self._outline.name_instructions()
        ends = np.cumsum(list(map(_chains, self.places.values())))
        for place, tally in zip(self.places.values(), np.split(tallies, ends, 1), strict=False):
            ever, always, in_a_row = tally
            if (ever < 0).any():  # only a replay can tell
                yield Sighting(place._replace(purpose=Handling.NONE), in_a_row, always)
            elif ever.any():
                yield Sighting(place, _tries_lost(place.op, in_a_row, always), always > 0)


def _chains(place: HidingPlace) -> int:
    """Under `vmap` they lie along the first axis."""
    shape = place.value.aval.shape
    return int(shape[0]) if shape and place.purpose is Handling.TRIAL else 1


def _added(tally: Any, place: HidingPlace, value: Any) -> Any:
    tests = {Hidden.NAN: jnp.isnan, Hidden.INFINITY: jnp.isinf}
    is_bad = tests[place.hidden](value) if place.hidden in tests else ~jnp.isfinite(value)
    bad = is_bad.reshape(_chains(place), -1).any(1).astype(jnp.int32)
    return jnp.stack([tally[0] | bad, tally[1] & bad, (tally[2] + 1) * bad])


def _tries_lost(op: Instruction, in_a_row: Array, always: Array) -> Array:
    """A `while` goes on with the chains that are done, so its iterations are no tries of theirs."""
    if always.all() or not any(isinstance(each, While) for each in op.owners):
        return in_a_row
    return always * _repeats(op)


def _repeats(instruction: Instruction) -> int:
    return math.prod(each.attrs.get("length", 1) for each in instruction.owners)


def _work(body: Iterable[Instruction]) -> int:
    sizes = ((x, getattr(y, "size", 0)) for x in all_in(body) for y in x.avals)
    return sum(max(size, _LEAST_WORK) * _repeats(each) for each, size in sizes)
