"""Keeps what a call was given, although the call donates it.

To copy hundreds of small arrays costs a CPU as much as the step. But there a step always gives the
same bits, so a copy is made only now and then, and the steps since are made again at a fault.
"""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from graphdbg.backends.jax import arrays, private
from graphdbg.model.errors import GraphdbgError

_REPEATS_ITS_BITS = ("cpu",)
MOST_STEPS = 32
"""From one copy to the next."""
_MOST_BYTES = 1 << 26
"""Of the batches of those steps."""


@jax.jit  # type: ignore[untyped-decorator]
def _copies(*values: Any) -> list[Any]:
    return [each.copy() for each in values]


def with_copies(given: Sequence[Any], places: Sequence[int]) -> list[Any]:
    """A loader may refill a NumPy array, so those are copied too."""
    kept = list(given)
    if not {private.Array}.issuperset(map(type, given)):
        kept = [each.copy() if isinstance(each, np.ndarray) else each for each in given]
    if not places:
        return kept
    places = [k for k in places if isinstance(kept[k], jax.Array)]
    for k, copy in zip(places, _copies(*(kept[k] for k in places)) if places else (), strict=True):
        kept[k] = copy
    return kept


class Kept:
    """The arguments of one call."""

    def __init__(self, keeper: "Keeper", own: list[Any]) -> None:
        self._keeper, self.own = keeper, own
        self.earlier: Kept | None = None
        self.links: list[int | None] = []
        """For each argument, the result of the earlier call that it is. `own` has the others."""
        self.steps = self.bytes = 0

    def values(self) -> list[Any]:
        """The steps since the last copy are made again only once, and then this is the copy."""
        chain = [self]
        while chain[-1].earlier:
            chain.append(chain[-1].earlier)
        if any(arrays.any_gone(each.own) for each in chain):
            raise GraphdbgError("the program has deleted or donated an argument since the call")
        values = chain.pop().own
        if chain:
            values = with_copies(values, self._keeper.donated)
            for each in reversed(chain):
                results, own = self._call(values), iter(each.own)
                values = [next(own) if k is None else results[k] for k in each.links]
            self.own, self.earlier = values, None
        return values

    def results(self) -> list[Any]:
        return self._call(with_copies(self.values(), self._keeper.donated))

    def _call(self, values: list[Any]) -> list[Any]:
        """It waits, since each step that is under way holds memory."""
        return list(jax.block_until_ready(private.call_compiled(self._keeper.traced, values)))


class _Links:
    """Which arguments are results of the call before. That seldom changes from call to call."""

    def __init__(self, given: Sequence[Any], results: Sequence[Any]) -> None:
        places = {id(each): k for k, each in enumerate(results)}
        self.sources = [places.get(id(each)) for each in given]
        self._pairs = {k: source for k, source in enumerate(self.sources) if source is not None}
        self.taken = set(self._pairs)
        self.others = [k for k in range(len(given)) if k not in self.taken]

    def fit(self, given: Sequence[Any], results: Sequence[Any]) -> bool:
        taken = map(given.__getitem__, self._pairs)
        sources = map(results.__getitem__, self._pairs.values())
        return bool(self._pairs and results) and all(map(operator.is_, taken, sources))


class Keeper:
    def __init__(
        self,
        traced: private.Traced,
        donated: Sequence[int],
        references: Sequence[int],
        can_rerun: bool,
    ) -> None:
        self.traced, self.donated, self._references = traced, donated, references
        self._links = _Links((), ())
        self.can_rerun = can_rerun and bool(donated) and jax.default_backend() in _REPEATS_ITS_BITS

    def keep(self, given: list[Any], earlier: Kept | None, results: Sequence[Any]) -> Kept:
        """`results` are those of the call before, whose arguments are `earlier`."""
        if self.can_rerun and earlier and (following := self._following(given, earlier, results)):
            return following
        own = with_copies(given, self.donated)
        for k in self._references:
            own[k] = given[k][...]
        return Kept(self, own)

    def _following(self, given: list[Any], earlier: Kept, results: Sequence[Any]) -> Kept | None:
        if earlier.steps + 1 >= MOST_STEPS or earlier.bytes > _MOST_BYTES:
            return None
        if earlier.earlier and arrays.any_gone(earlier.own):
            self.can_rerun = False
            return None
        if not (links := self._links).fit(given, results):
            links = self._links = _Links(given, results)
        if not links.taken.issuperset(self.donated):
            return None
        own = [given[k] for k in links.others]
        kept = Kept(self, with_copies(own, ()))
        # What each step is given anew, such as frozen weights, takes no more memory.
        held = set(map(id, earlier.own))
        size = sum(getattr(each, "nbytes", 0) for each in own if id(each) not in held)
        kept.earlier, kept.links = earlier, links.sources
        kept.steps, kept.bytes = earlier.steps + 1, earlier.bytes + size
        return kept
