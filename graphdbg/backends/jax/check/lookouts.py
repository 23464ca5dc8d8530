"""Looks at the values in a step's hiding places, by computing them a second time."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from jax import numpy as jnp

from graphdbg.backends.jax import arrays
from graphdbg.backends.jax.check import evaluation
from graphdbg.backends.jax.check.hiding_places import Handling, HidingPlace, hiding_places
from graphdbg.backends.jax.check.witnesses import Witnesses
from graphdbg.backends.jax.graph.outline import Outline
from graphdbg.backends.rules.hidden_nans import Hidden


class Sighting(NamedTuple):
    """How often a place held a fault. In a loop it has many executions."""

    in_some: float
    """Of its elements."""
    in_all: float
    executions: float

    @property
    def is_known(self) -> bool:
        """False if the place lies behind a callback, so that only a replay can tell."""
        return not math.isnan(self.executions)


Sightings = dict[HidingPlace, Sighting]
_WIDTH = len(Sighting._fields)


class Lookouts:
    """Of one program. A place for which there are witnesses is looked at only if they fail."""

    def __init__(self, outline: Outline) -> None:
        self.places = hiding_places(outline)
        signs = dict.fromkeys(each.sign for each in self.places if each.sign)
        self.witnesses = Witnesses(outline, signs)
        witnessed = self.witnesses.signs
        self.always = _Look(outline, [x for x in self.places if x.sign not in witnessed])
        self.in_doubt = _Look(outline, [x for x in self.places if x.sign in witnessed])
        self.has_purposes = any(each.purpose is not Handling.NONE for each in self.places)

    def are_of_use(self, wants_suspects: bool) -> bool:
        """Lost updates are wanted in any case."""
        return bool(self.places) if wants_suspects else self.has_purposes


class Lookout:
    """The lookouts' work for one call. Nothing waits for the device until it is read."""

    def __init__(self, lookouts: Lookouts, given: Sequence[Any]) -> None:
        """Before the call, which may donate its arguments."""
        self._lookouts = lookouts
        self._counts = lookouts.always.start(given)
        self._predicted = lookouts.witnesses.predict(given) if lookouts.in_doubt.places else None
        self._is_ruled_out: Any = None

    def note_results(self, results: Sequence[Any]) -> None:
        if self._predicted is not None:
            self._is_ruled_out = self._lookouts.witnesses.rule_out(self._predicted, results)

    def read(self, arguments: Callable[[], Sequence[Any]]) -> Sightings:
        always, in_doubt = self._lookouts.always, self._lookouts.in_doubt
        found = always.read(self._counts)
        if self._is_ruled_out is not None and not arrays.own_part(self._is_ruled_out):
            found |= in_doubt.read(in_doubt.start(arguments()))
        return found


class _Look:
    def __init__(self, outline: Outline, places: Sequence[HidingPlace]) -> None:
        self._outline, self.places = outline, places

    @cached_property
    def _compute(self) -> Callable[..., Any]:
        count = len(self.places)
        probes = {x.value: partial(_count, x.hidden, k, count) for k, x in enumerate(self.places)}
        return evaluation.inside(
            self._outline, probes, width=count * _WIDTH, probes_each_condition=False
        )

    def start(self, given: Sequence[Any]) -> Any:
        return self._compute(given, ())[0] if self.places else None

    def read(self, counts: Any) -> Sightings:
        if counts is None:
            return {}
        rows = arrays.own_part(counts).reshape(-1, _WIDTH)
        return {x: Sighting(*y) for x, y in zip(self.places, rows.tolist(), strict=True) if y[0]}


def _count(hidden: Hidden, place: int, count: int, values: Sequence[Any]) -> Any:
    (value,) = values
    tests = {Hidden.NAN: jnp.isnan, Hidden.INFINITY: jnp.isinf}
    is_bad = tests[hidden](value) if hidden in tests else ~jnp.isfinite(value)
    row = jnp.stack([is_bad.any(), is_bad.all(), jnp.array(True)]).astype(jnp.float32)
    return jnp.pad(row, (place * _WIDTH, (count - place - 1) * _WIDTH))
