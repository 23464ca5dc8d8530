"""Where to cut a capture, so that its values fit the free memory.

A session gives all its outputs at once. So where the values do not fit, the model is run as several
segments, and each value is let go after the last that reads it.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from graphdbg.backends.onnx.graph.model import Model
from graphdbg.backends.onnx.replay.interpreter import Interpreter, Visitor
from graphdbg.backends.onnx.replay.segment import Query
from graphdbg.backends.onnx.values import arrays_in, readable
from graphdbg.backends.rules import budget

_BYTES_PER_ELEMENT = 4


class _Sizes(Visitor):
    def add(self, tensor: str, value: Any, sources: Sequence[Any] = ()) -> None:
        self.latest[tensor] = value


class Portions:
    def __init__(self, original: Any, model: Model) -> None:
        self._original, self._model = original, model
        self._safe_feed_size = -1.0
        """Feeds of up to so many elements are known to give values that fit."""

    def cuts(self, feeds: Mapping[str, Any], options: Any) -> frozenset[str]:
        """The last node of each portion that another follows."""
        fed = sum(array.size for each in feeds.values() for array in arrays_in(readable(each)))
        if fed <= self._safe_feed_size:
            return frozenset()
        top, sizes = self._model.outline.top.instructions, _Sizes()
        plain = (x for x in top if not x.bodies and "Sequence" not in x.proto.op_type)
        tensors = frozenset(tensor for each in plain for tensor in each.outputs)
        query = Query(wanted=tensors, sized=tensors)
        with suppress(Exception):  # the capture will tell of it
            Interpreter(self._original, self._model, query).run(feeds, options, sizes)
        limit = budget.room(keeps_all=True) / 2  # the run keeps values too
        cuts, filled = set(), 0
        for each in top:
            made = (int(sizes.latest.get(tensor, 0)) for tensor in each.outputs)
            filled += _BYTES_PER_ELEMENT * sum(made)
            if filled >= limit:
                cuts.add(each.name)
                filled = 0
        if not cuts:  # the values of an attention layer grow with the square of the feeds
            self._safe_feed_size = max(fed, 1) * math.sqrt(limit / max(filled, 1))
        return frozenset(cuts)
