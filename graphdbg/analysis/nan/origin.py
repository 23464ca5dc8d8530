"""Walks back from a run's non-finite results and state to the nodes that made them so.

docs/why.md states the rule. The walk visits each bad record once, latest first, and then judges
them in the order of execution.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from graphdbg.analysis.nan import elements
from graphdbg.analysis.op_names import common_name
from graphdbg.model.bulk import collector_paused
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.graph import Kind, Node
from graphdbg.model.run import Missing, Run, TensorRecord
from graphdbg.model.values import Array, widened

Earlier = Callable[[Run, str], Run | None]
"""Finds the last run before this one that wrote the variable."""

_MOST_FOLLOWED_ELEMENTS = 1 << 25
_harmful: WeakKeyDictionary[Run, set[int]] = WeakKeyDictionary()
_OVERWRITES = frozenset(["assign"])
_KEEPS_A_VALUE = _OVERWRITES | {"scatterupdate", "scatterndupdate", "scattermin", "scattermax"}
_PRODUCTS = ("matmul", "addmm", "linear", "gemm", "conv")
_ABSORBS = (*_PRODUCTS, "sum", "mean", "apply", "softmaxcross", "nllloss")
"""After one of these, an infinite literal is no longer a mask but a spoilt number."""


@dataclass
class Origin:
    run: Run
    record: TensorRecord
    elements: Array | None
    """Those that went bad here and reach a symptom; None stands for all that are bad."""
    path: list[tuple[Run, TensorRecord]]
    """From here to the symptom."""

    @property
    def node(self) -> Node:
        return self.run.graph.nodes[self.record.node_name]

    @property
    def is_input(self) -> bool:
        return self.node.kind is Kind.FEED or self.record.tensor_name in self.run.feeds

    @property
    def is_unexplained(self) -> bool:
        return self.record.tensor_name in self.run.unreproduced


@dataclass
class Diagnosis:
    run: Run
    origins: list[Origin] = field(default_factory=list)
    """The likeliest first."""
    harmful: set[int] = field(default_factory=set)
    """The places of the run's bad records that lie between an origin and a symptom."""

    @property
    def symptom(self) -> TensorRecord | None:
        return self.origins[0].path[-1][1] if self.origins else None

    @property
    def harmless(self) -> list[TensorRecord]:
        return [self.run.records[k] for k in self.run.non_finite if k not in self.harmful]


def symptoms(run: Run) -> list[TensorRecord]:
    """The non-finite results, then the state that the run left non-finite."""
    if not run.non_finite:
        return []
    names = [run.graph.aliases.get(name, name) for name in run.fetches]
    results = [run.by_name[name][-1] for name in names if name in run.by_name]
    state = [writes[-1] for writes in run.writes.values()]
    failed = run.graph.nodes.get(run.error.node or "") if run.error else None
    # A check that raised, such as check_numerics, leaves no result but its bad input.
    checked = [run.seen_by(len(run.records), name) for name in failed.inputs] if failed else []
    found = dict.fromkeys(each for each in [*results, *state, *checked] if each)
    return [record for record in found if record.order in run.non_finite]


@collector_paused()
def diagnose(
    run: Run,
    start: TensorRecord | None = None,
    earlier: Earlier | None = None,
    ignored: Callable[[str], bool] = lambda name: False,
) -> Diagnosis:
    """From the run's symptoms, or from one tensor."""
    roots = [start] if start else symptoms(run)
    roots = [
        record
        for record in roots
        if record.order in run.non_finite
        and not (ignored(record.tensor_name) or ignored(record.variable or ""))
    ]
    walks = [_Walk(run, dict.fromkeys(record.order for record in roots), ignored)]
    while earlier and (handed := walks[-1].hand_over(earlier)):
        walks.append(handed)
    origins: list[Origin] = []
    for walk in reversed(walks):
        origins = walk.judge(origins, blame_literals=start is not None)
    first_of_each = {origin.record.node_name: origin for origin in reversed(origins)}
    ranked = [origin for origin in origins if first_of_each[origin.record.node_name] is origin]
    ranked.sort(key=lambda origin: (origin.is_unexplained, _looks_like_a_mask(origin)))
    return Diagnosis(run, ranked, walks[0].harmful)


def harmful_places(run: Run) -> set[int]:
    """`Diagnosis.harmful` of this run alone, worked out once."""
    if run not in _harmful:
        _harmful[run] = diagnose(run).harmful
    return _harmful[run]


def _looks_like_a_mask(origin: Origin) -> bool:
    counts = origin.run.non_finite.get(origin.record.order)
    return bool(origin.is_input and counts and counts.total == counts.negative_inf)


class _Walk:
    """The part of the walk that lies in one run."""

    def __init__(
        self, run: Run, roots: Mapping[int, Array | None], ignored: Callable[[str], bool]
    ) -> None:
        self.run = run
        self.harmful: set[int] = set()
        self._ignored = ignored
        names = (*run.feeds, *run.unreproduced)
        self._given = {record.order for name in names for record in run.by_name.get(name, ())}
        self._roots = list(roots)
        self._masks = dict(roots)
        self._parents: dict[int, list[int]] = {}
        self._own: dict[int, Array | None] = {}
        self._towards: dict[int, tuple[tuple[int, int], int | None]] = {
            order: ((rank, 0), None) for rank, order in enumerate(roots)
        }
        """Each record's distance to a symptom, and the next record on the way."""
        self._handed_over: dict[int, tuple[_Walk, int]] = {}
        self._spoilt: dict[int, int] = {}
        self._literal: dict[int, int] = {}
        pending = [-order for order in roots]
        heapq.heapify(pending)
        while pending:
            order = -heapq.heappop(pending)
            (rank, steps), _ = self._towards[order]
            self._parents[order] = []
            for parent, mask in self._look_back(run.records[order]):
                self._parents[order].append(parent)
                if parent not in self._masks:
                    self._masks[parent] = mask
                    heapq.heappush(pending, -parent)
                elif (known := self._masks[parent]) is not None:
                    self._masks[parent] = None if mask is None else known | mask
                if parent not in self._towards or (rank, steps + 1) < self._towards[parent][0]:
                    self._towards[parent] = ((rank, steps + 1), order)

    def _is_source(self, record: TensorRecord) -> bool:
        """Whether the walk ends here."""
        return (
            self.run.graph.nodes[record.node_name].kind is not Kind.OP
            or record.order in self._given
        )

    def _look_back(self, record: TensorRecord) -> list[tuple[int, Array | None]]:
        """The inputs to visit, with their elements. Notes the elements that none explains."""
        run, order = self.run, record.order
        if self._is_source(record):
            return []
        op = common_name(run.graph.nodes[record.node_name].op_type)
        inputs = run.inputs_of(record)
        if op in _OVERWRITES and len(inputs) > 1:
            inputs[0] = None
        counts, mask = run.non_finite.get(order), self._masks[order]
        if len(inputs) == 1 and inputs[0] and self._only_passes_on(op, inputs[0], record):
            return [(inputs[0].order, mask)]
        present = [(k, each) for k, each in enumerate(inputs) if each and each.order < order]
        bad = [(k, each) for k, each in present if each.order in run.non_finite]
        hidden = [(each.order, None) for _, each in present if _hides_values(run, each)]
        if counts is None:  # it is itself hidden, so all that went into it counts
            return [*((each.order, None) for _, each in bad), *hidden]
        if not bad:
            self._own[order] = mask
            return list(hidden)
        if len(bad) == 1 and self._only_passes_on(op, bad[0][1], record):
            return [(bad[0][1].order, mask)]
        return self._follow_elements(record, op, inputs, bad) + hidden * (order in self._own)

    def _only_passes_on(self, op: str, given: TensorRecord, made: TensorRecord) -> bool:
        """Whether the counts alone show that the bad elements are the same, with no value read."""
        faults = self.run.non_finite
        if given.order >= made.order or given.shape != made.shape or given.order not in faults:
            return False
        is_elementwise = op in elements.ELEMENTWISE and faults[given.order] == faults.get(
            made.order
        )
        return is_elementwise or made.source is not None

    def _follow_elements(
        self,
        record: TensorRecord,
        op: str,
        inputs: Sequence[TensorRecord | None],
        bad: Sequence[tuple[int, TensorRecord]],
    ) -> list[tuple[int, Array | None]]:
        run = self.run
        wanted = self._masks[record.order]
        wanted = bad_elements(run, record) if wanted is None else wanted
        if wanted is None:
            return [(each.order, None) for _, each in bad]
        node = run.graph.nodes[record.node_name]
        shapes = [each and each.shape for each in inputs]
        attrs = {**node.attrs, "op_type": node.op_type}
        unexplained = wanted
        parents: list[tuple[int, Array | None]] = []
        for position, each in bad:
            given = bad_elements(run, each)
            if given is None:
                parents.append((each.order, None))
                unexplained = np.zeros_like(wanted)
                continue
            use = elements.Use(
                op, attrs, position, shapes, wanted.shape, lambda k: value_of(run, inputs[k])
            )
            cause, effect = elements.follow(use, given, wanted)
            unexplained = unexplained & ~effect
            if count := np.count_nonzero(cause):
                whole = count == run.non_finite[each.order].total
                parents.append((each.order, None if whole else cause))
        if unexplained.any():
            self._own[record.order] = unexplained
        return parents

    def hand_over(self, earlier: Earlier) -> "_Walk | None":
        """The walk through the latest run that wrote the variables which came in bad."""
        run = self.run
        writers = {
            order: writer
            for order in self._parents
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
        roots = {there: self._masks[here] for here, there in places.items()}
        walk = _Walk(before, roots, self._ignored)
        self._handed_over = {here: (walk, there) for here, there in places.items()}
        return walk

    def judge(self, inherited: list[Origin], blame_literals: bool) -> list[Origin]:
        """`inherited` are the origins in earlier runs, whose paths go on through this one."""
        run = self.run
        origins: dict[int, Array | None] = {}
        harmful: set[int] = set()
        for order in sorted(self._parents):
            record, parents = run.records[order], self._parents[order]
            inherits = not harmful.isdisjoint(parents)
            if inherits and order not in self._own and not self._ignored(record.node_name):
                harmful.add(order)
                continue
            literals = [self._literal[each] for each in parents if each in self._literal]
            if order in self._handed_over:
                walk, there = self._handed_over[order]
                if there in walk.harmful:
                    harmful.add(order)
                elif there in walk._literal:
                    self._literal[order] = order
            elif self._ignored(record.node_name) or self._ignored(record.tensor_name):
                continue
            elif self._is_intended(record):
                self._literal[order] = order
            elif weights := self._infinite_weights(record, literals):
                origins.update((each, self._masks[each]) for each in weights)
                harmful.update([order, *weights])
            elif self._starts_here(record, inherits, bool(literals)):
                origins[order] = self._own.get(order, self._masks[order])
                harmful.add(order)
            elif inherits:
                harmful.add(order)
            elif literals:
                self._literal[order] = literals[0]
                op = common_name(run.graph.nodes[record.node_name].op_type)
                if op.startswith(_ABSORBS) or any(each in self._spoilt for each in parents):
                    self._spoilt[order] = literals[0]
        for root in self._roots:
            if root in self._spoilt or (blame_literals and root in self._literal):
                literal = self._literal[root]
                origins.setdefault(literal, self._masks[literal])
                harmful.update(record.order for _, record in self._path_from(literal))
        self.harmful = harmful & run.non_finite.keys()
        entries = {there: here for here, (_, there) in self._handed_over.items()}
        for origin in inherited:
            origin.path += self._path_from(entries[origin.path[-1][1].order])
        found = [
            Origin(run, run.records[k], mask, self._path_from(k)) for k, mask in origins.items()
        ]
        return inherited + found

    def _is_intended(self, record: TensorRecord) -> bool:
        """An infinite literal, or a variable that holds one and that no arithmetic updates."""
        run = self.run
        node = run.graph.nodes[record.node_name]
        if record.order not in run.non_finite or node.kind not in (Kind.CONSTANT, Kind.VARIABLE):
            return False
        updates = run.graph.writers.get(node.name, ())
        is_computed = any(common_name(each.op_type) not in _KEEPS_A_VALUE for each in updates)
        return not is_computed and not self._has_nan(record)

    def _infinite_weights(self, record: TensorRecord, literals: list[int]) -> list[int]:
        """A variable that goes into a product of matrices is no mask, though nothing updates it."""
        run = self.run
        if not common_name(run.graph.nodes[record.node_name].op_type).startswith(_PRODUCTS):
            return []
        return [
            k for k in literals if run.graph.nodes[run.records[k].node_name].kind is Kind.VARIABLE
        ]

    def _starts_here(self, record: TensorRecord, inherits: bool, has_literal: bool) -> bool:
        order = record.order
        if order not in self.run.non_finite:
            return False
        if self._is_source(record):
            return True
        if inherits or has_literal:
            through_hidden = any(each not in self.run.non_finite for each in self._parents[order])
            if order in self._own and not through_hidden:
                return True
            return not inherits and self._has_nan(record)
        return order in self._own

    def _has_nan(self, record: TensorRecord) -> bool:
        mask, counts = self._masks[record.order], self.run.non_finite[record.order]
        if mask is None or not counts.nan or (value := value_of(self.run, record)) is None:
            return bool(counts.nan)
        return bool(np.isnan(value[mask]).any())

    def _path_from(self, start: int) -> list[tuple[Run, TensorRecord]]:
        return [(self.run, self.run.records[order]) for order in self._way(start)]

    def _way(self, order: int | None) -> Iterable[int]:
        while order is not None:
            yield order
            order = self._towards[order][1]


def _hides_values(run: Run, record: TensorRecord) -> bool:
    """A list, an optional or a tensor that was not kept: bad values may pass through it unseen."""
    return (
        record.shape is None
        and record.missing != Missing.UNTAKEN
        and record.order not in run.non_finite
    )


def value_of(run: Run, record: TensorRecord | None) -> Array | None:
    """None if there is no value, or it is too large to follow element by element."""
    if record is None or record.missing or math.prod(record.shape or ()) > _MOST_FOLLOWED_ELEMENTS:
        return None
    try:
        return widened(run.value(record))
    except GraphdbgError:
        return None


def bad_elements(run: Run, record: TensorRecord) -> Array | None:
    value = value_of(run, record)
    return None if value is None else np.asarray(~np.isfinite(value))
