"""The origins of a run's non-finite results and state."""

from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from graphdbg.analysis.nan.judgement import Judgement
from graphdbg.analysis.nan.symptoms import symptoms
from graphdbg.analysis.nan.walk import Earlier, Walk
from graphdbg.model.bulk import collector_paused
from graphdbg.model.graph import Kind, Node
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import Array

_harmful: WeakKeyDictionary[Run, set[int]] = WeakKeyDictionary()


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
    def is_received(self) -> bool:
        """Whether it came from another process."""
        return self.run.graph.meaning(self.record.node_name).op.name == "collective"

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
    walks, writes = [Walk(run, dict.fromkeys(record.order for record in roots))], []
    while earlier and (handed := walks[-1].handed_over(earlier)):
        walks.append(handed[0])
        writes.append(handed[1])
    origins: list[Origin] = []
    judgement = None
    for walk, written in reversed(list(zip(walks, [*writes, {}], strict=True))):
        judgement = Judgement(walk, ignored, start is not None, judgement, written)
        entries = {there: here for here, there in written.items()}
        for origin in origins:  # of earlier runs, whose paths go on through this one
            origin.path += walk.path_from(entries[origin.path[-1][1].order])
        origins += [
            Origin(walk.run, walk.run.records[order], elements, walk.path_from(order))
            for order, elements in judgement.origins.items()
        ]
    first_of_each = {origin.record.node_name: origin for origin in reversed(origins)}
    ranked = [origin for origin in origins if first_of_each[origin.record.node_name] is origin]
    ranked.sort(key=lambda origin: (origin.is_unexplained, _looks_like_a_mask(origin)))
    return Diagnosis(run, ranked, judgement.harmful if judgement else set())


def harmful_places(run: Run) -> set[int]:
    """`Diagnosis.harmful` of this run alone, worked out once."""
    if run not in _harmful:
        _harmful[run] = diagnose(run).harmful
    return _harmful[run]


def _looks_like_a_mask(origin: Origin) -> bool:
    counts = origin.run.non_finite.get(origin.record.order)
    return bool(origin.is_input and counts and counts.total == counts.negative_inf)
