"""Chooses the elements that an excerpt needs, as some places along each axis of each tensor.

Axes that an op lines up must keep the same places. So the guilty element's places spread along
these ties until nothing changes. A cut may lose the fault, which only running it tells.
"""

import math
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from enum import Enum, auto
from functools import reduce
from itertools import pairwise

import numpy as np

from graphdbg.analysis.elements import Operation, holds_floats, value_if_kept
from graphdbg.model.ops import MOVES, OTHER, Flow, Shape
from graphdbg.model.run import TensorRecord
from graphdbg.model.values import Array, widened
from graphdbg.repro.excerpts import Excerpt, operation_of


class Depth(Enum):
    """How far to cut, the boldest first."""

    ELEMENTS = auto()  # of an axis that an op sums or mixes, only the extremes stay
    SAMPLE = auto()  # such axes stay whole; an op of unknown flow is taken to keep samples apart
    CERTAIN = auto()  # only what is known not to reach the guilty element goes
    NOTHING = auto()


class Cut:
    def __init__(self, excerpt: Excerpt, depth: Depth) -> None:
        self._run, self.depth = excerpt.run, depth
        self._kept = {
            record: [np.full(n, n == 1 or depth is Depth.NOTHING) for n in record.shape or ()]
            for record in (*excerpt.inputs, *excerpt.operands)
        }
        self._ties: list[tuple[list[Array], list[Array]]] = []
        """Each side has the kept places of one axis, or of several that a reshape makes one."""
        if excerpt.upstream:
            self._kept[excerpt.upstream] = self._kept[excerpt.result]
        mixed = [x for each in list(excerpt.operands.items())[::-1] for x in self._tie(*each)]
        aside = (each for each in excerpt.links if each.record not in excerpt.behind_result)
        for record, index in [*((x.record, x.element) for x in aside), *excerpt.guilty.items()]:
            for kept, place in zip(self._kept.get(record, ()), index, strict=False):
                kept[place] = True
        self._spread()
        for record, axis in mixed:
            self._widen(record, axis, least=2)  # a single element is a case of its own for many ops
        for record, axes in reversed(self._kept.items()):
            for axis, kept in enumerate(axes):
                if not kept.any():
                    self._widen(record, axis, least=1)

    def places(self, record: TensorRecord) -> list[list[int]]:
        return [np.flatnonzero(each).tolist() for each in self._kept[record]]

    def shape(self, record: TensorRecord) -> Shape:
        return tuple(map(len, self.places(record)))

    def value(self, record: TensorRecord) -> Array:
        return widened(np.asarray(self._run.value(record)[np.ix_(*self.places(record))]))

    def _tie(
        self, made: TensorRecord, operands: Sequence[TensorRecord]
    ) -> list[tuple[TensorRecord, int]]:
        """Gives the axes that the op mixes. One that is neither tied nor mixed stays whole."""
        operation, kept = operation_of(self._run, made), self._kept
        mixed, tied = [], set[int]()
        for k, given in enumerate(operation.inputs):
            if given is None or given not in operands:
                continue
            pairs = list(self._paired(operation, k, given))
            self._keep_whole(given, but={axis for own, _ in pairs for axis in own})
            is_along = operation.flow is Flow.ALONG and given.shape == made.shape
            for own, other in pairs:
                if not other and len(kept[given][own[0]]) > 1:
                    mixed.append((given, own[0]))
                    other = own if is_along else ()
                if other:
                    sides = [kept[given][x] for x in own], [kept[made][x] for x in other]
                    self._ties.append(sides)
                    tied.update(other)
        if operation.flow in (Flow.MATRIX_PRODUCT, Flow.ANY):  # as the inner axes of a product are
            self._ties += pairwise([kept[record][axis]] for record, axis in mixed)
        if operation.flow not in (Flow.ELEMENTWISE, Flow.SELECT):  # these may broadcast
            self._keep_whole(made, but=tied)
        return mixed

    def _paired(
        self, operation: Operation, k: int, given: TensorRecord
    ) -> Iterator[tuple[Sequence[int], Sequence[int]]]:
        """Axes of an input, each with those that they become in the result, or none if mixed."""
        shape, made, flow = given.shape or (), operation.record.shape or (), operation.flow
        nodes = self._run.graph.nodes
        is_a_setting = operation.roles[k : k + 1] == (OTHER,) and not holds_floats(given)
        if flow not in (Flow.ANY, *MOVES):
            kept = None if is_a_setting else operation.kept_axes(k)
            yield from (([a], [] if b is None else [b]) for a, b in enumerate(kept or ()))
        elif flow is Flow.RESHAPE:
            yield from _blocks(() if is_a_setting else shape, made)
        elif flow is Flow.TRANSPOSE:
            order = operation.setting("permutation") or range(len(shape))[::-1]
            yield from (([a % len(shape)], [b]) for b, a in enumerate(order) if shape[a] == made[b])
        elif self.depth is Depth.CERTAIN:
            return
        elif operation.record.shape is None and len(operation.setting("index", ())) == 1:
            # A lookup that failed needs all of its table's rows, and nothing else whole.
            yield from (([axis], []) for axis in range(operation.roles[k] == "x", len(shape)))
        elif flow in MOVES:  # an axis that keeps its size is most likely left alone
            for a, b, count in SequenceMatcher(None, shape, made).get_matching_blocks():
                yield from (([a + n], [b + n]) for n in range(count))
        elif given in (data := [x for x in operation.given if not nodes[x.node_name].may_learn]):
            batch = made or data[0].shape
            if batch and batch[0] in shape:
                yield [shape.index(batch[0])], [0] if made else []

    def _keep_whole(self, record: TensorRecord, but: set[int]) -> None:
        for axis, kept in enumerate(self._kept[record]):
            kept |= axis not in but

    def _widen(self, record: TensorRecord, axis: int, least: int) -> None:
        """Adds the places of the least and the greatest element, or all."""
        kept = self._kept[record]
        value = value_if_kept(self._run, record) if self.depth is Depth.ELEMENTS else None
        if value is None or not value.size:
            kept[axis][: least if self.depth is Depth.ELEMENTS else None] = True
        else:
            box = [np.flatnonzero(x | (k == axis or not x.any())) for k, x in enumerate(kept)]
            part = widened(value[np.ix_(*box)])
            kept[axis][np.unravel_index([part.argmin(), part.argmax()], part.shape)[axis]] = True
            kept[axis][kept[axis].argmin()] |= kept[axis].sum() < least
        self._spread()

    def _spread(self) -> None:
        has_grown = True
        while has_grown:
            has_grown = False
            for tie in self._ties:
                masks = [reduce(np.logical_and.outer, side) for side in tie]
                union = masks[0].ravel() | masks[1].ravel()
                for side, mask in zip(tie, masks, strict=True):
                    if union.sum() > mask.sum():
                        has_grown, grown = True, union.reshape(mask.shape).nonzero()
                        for kept, places in zip(side, grown, strict=True):
                            kept[places] = True


def _blocks(shape: Shape, made: Shape) -> Iterator[tuple[range, range]]:
    """For a reshape: the shortest runs of axes, before and after, that hold the same elements."""
    first = (0, 0)
    for a in range(1, len(shape) + 1):
        count = math.prod(shape[:a])
        ends = [b for b in range(first[1] + 1, len(made) + 1) if math.prod(made[:b]) == count]
        if ends:
            yield range(first[0], a), range(first[1], ends[0])
            first = (a, ends[0])
