"""The norms of a step's gradients, and of those in the steps before."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

import torch

from graphdbg.backends.torch import tensors
from graphdbg.model.spike import Leap

_RECENT_UPDATES = 20
_EARLIER_SPIKE = 5.0

Norms = dict[int, float]
"""By the id of the weight."""


def squares_of(gradients: Sequence[Any]) -> list[float]:
    """The sum of the squares of each, whatever its dtype and layout."""
    squares = tensors.measure(gradients).squares
    for k in (k for k, each in enumerate(squares) if math.isnan(each)):
        parts = (
            x.float() if x.element_size() < 4 else x for x in tensors.float_parts(gradients[k])
        )
        norms = (torch.linalg.vector_norm(each).item() for each in parts)
        squares[k] = sum(each * each for each in norms)
    return squares


class RecentNorms:
    def __init__(self) -> None:
        self._updates: deque[Norms] = deque(maxlen=_RECENT_UPDATES)

    def add(self, norms: Norms) -> None:
        self._updates.append(norms)

    def compare(self, now: Norms, names: dict[int, str]) -> Iterator[Leap]:
        earlier = [(x, math.hypot(*x.values())) for x in self._updates if x is not now]
        earlier = [pair for pair in earlier if math.isfinite(pair[1])]
        limit = _EARLIER_SPIKE * median(total for _, total in earlier) if earlier else 0
        for key, name in names.items():
            usual = [x[key] for x, total in earlier if key in x and total <= limit] or [math.nan]
            yield Leap(name, now[key], min(usual), max(usual))
