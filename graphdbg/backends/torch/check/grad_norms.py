"""The norms of a step's gradients, and of those in the steps before."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

from graphdbg.model.spike import Leap

_RECENT_UPDATES = 20
_EARLIER_SPIKE = 5.0
"""A step whose norm was this many times the median does not count as usual."""

Norms = dict[int, float]
"""By the id of the weight."""


class RecentNorms:
    def __init__(self) -> None:
        self.steps: deque[Norms] = deque(maxlen=_RECENT_UPDATES)

    def usual(self, now: Norms) -> list[Norms]:
        earlier = [(each, math.hypot(*each.values())) for each in self.steps if each is not now]
        finite = [pair for pair in earlier if math.isfinite(pair[1])]
        limit = _EARLIER_SPIKE * median(total for _, total in finite) if finite else 0
        return [each for each, total in finite if total <= limit]


class GradientNorms:
    """Of one step."""

    def __init__(self, recent: RecentNorms, is_detailed: bool) -> None:
        self.is_detailed = is_detailed
        """Each weight's own norm is wanted too."""
        self.total: float | None = None
        self._recent = recent
        self._norms: Norms = {}
        self._weights: dict[int, Any] = {}

    def note(self, gradients: Sequence[tuple[Any, float]], taken: list[float]) -> None:
        """Takes each weight with its gradient's sum of squares, before an update.

        If the program has clipped the gradients, their norm before that is among the `taken`.
        """
        squares = sum(each for _, each in gradients)
        known = [*taken, math.sqrt(squares)] if gradients and squares >= 0 else taken
        if known:
            self.total = math.hypot(self.total or 0, max(known))
        if not (self.is_detailed and 0 < squares < math.inf):
            return
        if not self._norms:
            self._recent.steps.append(self._norms)
        clipped_by = max(known) / math.sqrt(squares)
        for weight, own in gradients:
            self._weights[id(weight)] = weight
            self._norms[id(weight)] = math.sqrt(own) * clipped_by

    def leaps(self, name_of: Callable[[Any], str]) -> list[Leap]:
        usual, found = self._recent.usual(self._norms), []
        for key, weight in self._weights.items():
            sizes = [each[key] for each in usual if key in each] or [math.nan]
            found.append(Leap(name_of(weight), self._norms[key], min(sizes), max(sizes)))
        return found
