"""Splits a capture into portions that fit the free memory.

A session gives all its outputs at once. So where the values do not fit, the model is run several
times, each time for the values of some of its nodes.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from graphdbg.backends.onnx.graph.outline import Block
from graphdbg.backends.onnx.replay.exposed import ExposedSession
from graphdbg.backends.onnx.replay.rewrite import Exposure
from graphdbg.backends.onnx.values import arrays_in, readable
from graphdbg.backends.rules import budget

_BYTES_PER_ELEMENT = 4


class Portions:
    def __init__(self, top: Block) -> None:
        self._instructions = top.instructions
        self._safe_feed_size = -1.0
        """Feeds of up to so many elements are known to give values that fit."""

    def of(
        self, feeds: Mapping[str, Any], options: Any, build: Callable[[Exposure], ExposedSession]
    ) -> dict[int, frozenset[str]]:
        """The nodes of each portion, by the place of its first node. Empty if all fit."""
        fed = sum(array.size for each in feeds.values() for array in arrays_in(readable(each)))
        if fed <= self._safe_feed_size:
            return {}
        tensors = frozenset(tensor for each in self._instructions for tensor, _ in each.outputs)
        try:
            sizes = build(Exposure(with_bodies=False, sized=tensors)).run(feeds, options)
        except Exception:  # a sequence has no size, and a capture will tell of any other failure
            sizes = {}
        limit = budget.room(keeps_all=True) / 2  # the run keeps values too
        portions: dict[int, set[str]] = {}
        total, room = 0, -math.inf
        for place, each in enumerate(self._instructions):
            size = _BYTES_PER_ELEMENT * sum(int(sizes.get(x, [0])[0]) for x, _ in each.outputs)
            if size > room:
                portion = portions[place] = set()
                room = limit
            portion.update(each.nodes())
            total, room = total + size, room - size
        if len(portions) > 1:
            return {place: frozenset(each) for place, each in portions.items()}
        # The values of an attention layer grow with the square of the feeds.
        self._safe_feed_size = max(fed, 1) * math.sqrt(limit / max(total, 1))
        return {}
