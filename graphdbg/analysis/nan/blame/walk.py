"""Walks back from a run's symptoms, along non-finite values. It blames nothing."""

import heapq
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from graphdbg.analysis.elements import Operation, bad_elements
from graphdbg.model.graph import Kind
from graphdbg.model.ops import OTHER, Flow
from graphdbg.model.run import Missing, Run, TensorRecord
from graphdbg.model.values import Array

Earlier = Callable[[Run, str], Run | None]
"""Finds the last run before this one that wrote the variable."""
Elements = Array | None
"""A mask of some of a record's bad elements; None stands for all of them."""
_Parents = list[tuple[int, Elements]]


class Walk:
    """The part of the walk that lies in one run. Records go by their place in the run.

    It visits each bad record once, latest first.
    """

    def __init__(self, run: Run, roots: Mapping[int, Elements]) -> None:
        self.run = run
        self.roots = list(roots)
        self.reaching = dict(roots)
        """Of each record visited, the elements that reach a root."""
        self.parents: dict[int, list[int]] = {}
        """Of each record visited, the inputs that those elements come from."""
        self.unexplained: dict[int, Elements] = {}
        """Those of the elements that come from no bad input."""
        names = (*run.feeds, *run.unreproduced)
        self._given = {record.order for name in names for record in run.by_name.get(name, ())}
        self._towards: dict[int, tuple[tuple[int, int], int | None]] = {
            order: ((rank, 0), None) for rank, order in enumerate(roots)
        }
        """Each record's distance to a root, and the next record on the way."""
        pending = [-order for order in roots]
        heapq.heapify(pending)
        while pending:
            order = -heapq.heappop(pending)
            (rank, distance), _ = self._towards[order]
            self.parents[order] = []
            for parent, mask in self._look_back(run.records[order]):
                self.parents[order].append(parent)
                if parent not in self.reaching:
                    self.reaching[parent] = mask
                    heapq.heappush(pending, -parent)
                elif (known := self.reaching[parent]) is not None:
                    self.reaching[parent] = None if mask is None else known | mask
                if parent not in self._towards or (rank, distance + 1) < self._towards[parent][0]:
                    self._towards[parent] = ((rank, distance + 1), order)

    def ends_at(self, record: TensorRecord) -> bool:
        kind = self.run.graph.nodes[record.node_name].kind
        return kind is not Kind.OP or record.order in self._given

    def path_from(self, start: int) -> list[tuple[Run, TensorRecord]]:
        """The shortest way from a record to a root."""
        path = []
        order: int | None = start
        while order is not None:
            path.append((self.run, self.run.records[order]))
            order = self._towards[order][1]
        return path

    def handed_over(self, earlier: Earlier) -> tuple["Walk", dict[int, int]] | None:
        """The walk through the latest run that wrote the variables which came in bad.

        With it come the places of those variables here, each with that of its write there.
        """
        run = self.run
        writers = {
            order: writer
            for order in self.parents
            if run.graph.nodes[(name := run.records[order].node_name)].kind is Kind.VARIABLE
            and order in run.non_finite
            and (writer := earlier(run, name))
            and writer.writes[name][-1].order in writer.non_finite
        }
        if not writers:
            return None
        before = max(writers.values(), key=lambda writer: writer.number)
        places = {
            order: before.writes[run.records[order].node_name][-1].order
            for order, writer in writers.items()
            if writer.number == before.number
        }
        return Walk(before, {there: self.reaching[here] for here, there in places.items()}), places

    def _look_back(self, record: TensorRecord) -> _Parents:
        """The inputs to visit, with their elements. Notes the elements that none explains."""
        run, order = self.run, record.order
        if self.ends_at(record):
            return []
        mask = self.reaching[order]
        operation = Operation(run, record)
        read = [(k, each) for k, each in operation.read() if each.order < order]
        bad = [(k, each) for k, each in read if each.order in run.non_finite]
        if len(bad) == 1 and self._only_passes_on(operation, *bad[0]):
            return [(bad[0][1].order, mask)]
        hidden: _Parents = [(each.order, None) for _, each in read if _hides_values(run, each)]
        if order not in run.non_finite:  # its own values are unseen, so every bad input counts
            return [*((each.order, None) for _, each in bad), *hidden]
        if not bad:
            self.unexplained[order] = mask
            return hidden
        parents = self._follow_elements(operation, bad)
        return parents + hidden if order in self.unexplained else parents

    def _only_passes_on(self, operation: Operation, k: int, given: TensorRecord) -> bool:
        """Whether the counts alone show that the bad elements are the same, with no value read."""
        faults, made = self.run.non_finite, operation.record
        if given.shape != made.shape:
            return False
        is_elementwise = operation.flow is Flow.ELEMENTWISE and operation.roles[k] != OTHER
        return bool(made.source) or (
            is_elementwise and faults[given.order] == faults.get(made.order)
        )

    def _follow_elements(
        self, operation: Operation, bad: Sequence[tuple[int, TensorRecord]]
    ) -> _Parents:
        run, order = self.run, operation.record.order
        if operation.flow is Flow.ANY:  # no value need be read
            return [(each.order, None) for _, each in bad]
        wanted = self.reaching[order]
        wanted = bad_elements(run, operation.record) if wanted is None else wanted
        if wanted is None:
            return [(each.order, None) for _, each in bad]
        unexplained = wanted
        parents: _Parents = []
        for k, each in bad:
            given = bad_elements(run, each)
            if given is None:
                parents.append((each.order, None))
                unexplained = np.zeros_like(wanted)
                continue
            cause, effect = operation.follow(k, given, wanted)
            unexplained = unexplained & ~effect
            if count := np.count_nonzero(cause):
                whole = count == run.non_finite[each.order].total
                parents.append((each.order, None if whole else cause))
        if unexplained.any():
            self.unexplained[order] = unexplained
        return parents


def _hides_values(run: Run, record: TensorRecord) -> bool:
    """A list, an optional or a tensor that was not kept: bad values may pass through it unseen."""
    return (
        record.shape is None
        and record.missing != Missing.UNTAKEN
        and record.order not in run.non_finite
    )
