"""Decides which records of a walk are to blame. docs/why.md states the rule."""

from collections.abc import Callable, Mapping

import numpy as np

from graphdbg.analysis.elements import value_of
from graphdbg.analysis.nan.blame.walk import Elements, Walk
from graphdbg.model.graph import MAKES_A_MASK, Kind
from graphdbg.model.ops import Flow, Trait
from graphdbg.model.run import TensorRecord


class Judgement:
    """Goes through the records of a walk in the order of execution."""

    def __init__(
        self,
        walk: Walk,
        ignored: Callable[[str], bool],
        blame_literals: bool,
        earlier: "Judgement | None",
        writes: Mapping[int, int],
    ) -> None:
        """`writes` maps variables here to their writes in the run that `earlier` has judged."""
        self.origins: dict[int, Elements] = {}
        self.harmful: set[int] = set()
        """The records between an origin and a root."""
        self.intended: dict[int, int] = {}
        """The records whose infinities all come from a literal, each with that literal."""
        self._walk, self._run, self._ignored = walk, walk.run, ignored
        self._spoilt: set[int] = set()
        """The records of `intended` in which the infinity has stopped being a mask, as in a sum."""
        for here, there in writes.items():
            if earlier and there in earlier.harmful:
                self.harmful.add(here)
            elif earlier and there in earlier.intended:
                self.intended[here] = here
        for order in sorted(walk.parents.keys() - writes.keys()):
            self._judge(self._run.records[order])
        for root in walk.roots:
            if root in self._spoilt or (blame_literals and root in self.intended):
                literal = self.intended[root]
                self.origins.setdefault(literal, walk.reaching[literal])
                self.harmful.update(record.order for _, record in walk.path_from(literal))
        self.harmful &= self._run.non_finite.keys()

    def _judge(self, record: TensorRecord) -> None:
        walk, order = self._walk, record.order
        parents = walk.parents[order]
        inherits = not self.harmful.isdisjoint(parents)
        if self._ignored(record.node_name):
            return
        makes_a_mask = MAKES_A_MASK in self._run.graph.nodes[record.node_name].attrs
        if inherits and (order not in walk.unexplained or makes_a_mask):
            self.harmful.add(order)
            return
        if self._ignored(record.tensor_name):
            return
        literals = [self.intended[each] for each in parents if each in self.intended]
        if self._is_literal(record):
            self.intended[order] = order
        elif weights := self._infinite_weights(record, literals):
            self.origins.update((each, walk.reaching[each]) for each in weights)
            self.harmful.update([order, *weights])
        elif self._starts_here(record, inherits, bool(literals)):
            self.origins[order] = walk.unexplained.get(order, walk.reaching[order])
            self.harmful.add(order)
        elif inherits:
            self.harmful.add(order)
        elif literals and not self._was_given_nan(order):
            self.intended[order] = literals[0]
            if self._is_no_mask(record) or not self._spoilt.isdisjoint(parents):
                self._spoilt.add(order)

    def _is_no_mask(self, record: TensorRecord) -> bool:
        """Whether an infinite literal has become a spoilt number here.

        It has in a sum, a gradient or a computed update, as with an infinite learning rate. An op
        that only copies it, such as padding into a result, leaves it what the user wrote.
        """
        graph, name = self._run.graph, record.node_name
        op = graph.meaning(name).op
        if op.absorbs or graph.nodes[name].forward:
            return True
        if not op.makes_faults or op.has(Trait.COPIES) or record.source:
            return False
        return bool(record.variable) or (name in graph.backward and op.flow is Flow.ELEMENTWISE)

    def _is_literal(self, record: TensorRecord) -> bool:
        """An infinite constant, or a variable that holds one and that no arithmetic updates."""
        graph = self._run.graph
        node = graph.nodes[record.node_name]
        is_given = node.kind not in (Kind.OP, Kind.FEED) or MAKES_A_MASK in node.attrs
        if record.order not in self._run.non_finite or not is_given:
            return False
        updates = graph.writers.get(node.name, ())
        is_computed = any(graph.meaning(each.name).op.makes_faults for each in updates)
        return not is_computed and not self._has_nan(record)

    def _infinite_weights(self, record: TensorRecord, literals: list[int]) -> list[int]:
        """The infinite variables that a layer takes as weights. These cannot be masks."""
        graph, records = self._run.graph, self._run.records
        if not literals or not graph.meaning(record.node_name).op.takes_weights:
            return []
        return [k for k in literals if graph.nodes[records[k].node_name].kind is Kind.VARIABLE]

    def _starts_here(self, record: TensorRecord, inherits: bool, has_literal: bool) -> bool:
        walk, order, faults = self._walk, record.order, self._run.non_finite
        if order not in faults:
            return False
        if walk.ends_at(record):
            return True
        if inherits or has_literal:
            through_hidden = any(each not in faults for each in walk.parents[order])
            if order in walk.unexplained and not through_hidden:
                return True
            return not inherits and self._has_nan(record) and not self._was_given_nan(order)
        return order in walk.unexplained

    def _was_given_nan(self, order: int) -> bool:
        """Whether an input holds a NaN. If so, it was not an intended infinity that made one."""
        faults, records = self._run.non_finite, self._run.records
        parents = (each for each in self._walk.parents[order] if each in faults)
        return any(self._has_nan(records[each]) for each in parents)

    def _has_nan(self, record: TensorRecord) -> bool:
        mask, counts = self._walk.reaching[record.order], self._run.non_finite[record.order]
        if mask is None or not counts.nan or (value := value_of(self._run, record)) is None:
            return bool(counts.nan)
        return bool(np.isnan(value[mask]).any())
