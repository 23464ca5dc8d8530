"""The origins of a run's symptoms."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from weakref import WeakKeyDictionary

from graphdbg.analysis.nan.blame.judgement import Judgement
from graphdbg.analysis.nan.blame.leaks import leak_of
from graphdbg.analysis.nan.blame.merging import merged
from graphdbg.analysis.nan.blame.scaling import is_cured_by_scaling
from graphdbg.analysis.nan.blame.walk import Earlier, Walk
from graphdbg.analysis.nan.origin import Origin
from graphdbg.analysis.nan.symptoms.finders import symptoms
from graphdbg.analysis.nan.symptoms.symptom import Harm, Ignored, Symptom, counts
from graphdbg.model.bulk import collector_paused
from graphdbg.model.notes import Note
from graphdbg.model.ordering import reachable
from graphdbg.model.run import Run, TensorRecord

_harmful: WeakKeyDictionary[Run, set[int]] = WeakKeyDictionary()
_ABOUT_INFINITY = re.compile(r"\binf|finite", re.IGNORECASE)


@dataclass
class Diagnosis:
    run: Run
    origins: list[Origin] = field(default_factory=list)
    """One for each fault, the likeliest first."""
    harmful: set[int] = field(default_factory=set)
    """The places of the run's bad records that lie between an origin and a symptom."""
    symptoms: dict[int, Symptom] = field(default_factory=dict)
    """By the place of their record."""
    doubts: list[Note] = field(default_factory=list)
    """What could not be decided. With any, a run without origins is not known to be healthy."""

    @property
    def symptom(self) -> Symptom | None:
        return self.symptoms[self.origins[0].path[-1][1].order] if self.origins else None

    @cached_property
    @collector_paused()
    def harmless(self) -> list[TensorRecord]:
        """The bad records that have no part in a fault: no guilty op took or has spoilt them."""
        run = self.run
        origins = [x for each in self.origins for x in (each, *each.alike) if x.run is run]
        nodes = [each.node for each in origins]
        taken = reachable(
            (each.record for each in origins),
            lambda record: [x for x in run.inputs_of(record) if x and x.order in run.non_finite],
        )
        guilty = {node.forward.name if node.forward else node.name for node in nodes}
        spoilt, found = set(self.harmful), []
        # A write may have its real, finite value, though the replay went on with a bad one.
        writes = {each[-1].order for each in run.writes.values()} if spoilt else set()
        for record in (run.records[k] for k in sorted({*run.non_finite, *writes} - self.harmful)):
            node = run.graph.nodes[record.node_name]
            is_guilty = (node.forward.name if node.forward else node.name) in guilty
            if is_guilty or (
                spoilt and any(x and x.order in spoilt for x in run.inputs_of(record))
            ):
                spoilt.add(record.order)
            elif record.order in run.non_finite and record not in taken:
                found.append(record)
        return found


@collector_paused()
def diagnose(
    run: Run,
    start: TensorRecord | None = None,
    earlier: Earlier | None = None,
    ignored: Ignored = lambda name: False,
) -> Diagnosis:
    """Finds the origins of the run's symptoms, or of the faults in the tensor `start`."""
    if start is not None:
        is_bad = start.order in run.non_finite and counts(start, ignored)
        return traced_back(run, [Symptom(start)] if is_bad else [], earlier, ignored, is_asked=True)
    found = symptoms(run, ignored)
    diagnosis = traced_back(run, [each for each in found if each.is_certain], earlier, ignored)
    if not diagnosis.origins:
        diagnosis.doubts = [_doubt_about(each) for each in found if not each.is_certain][:1]
    return diagnosis


def _doubt_about(symptom: Symptom) -> Note:
    return Note(
        "unknown",
        f"It is not known whether the non-finite values of {symptom.record.tensor_name} spoil a "
        "result, or are masked out: a tensor on the way was too large to follow, or was not kept.",
    )


def traced_back(
    run: Run,
    found: Sequence[Symptom],
    earlier: Earlier | None,
    ignored: Ignored,
    is_asked: bool = False,
) -> Diagnosis:
    """The origins of these symptoms. Of a tensor that `is_asked` about, nothing is excused."""
    by_place: dict[int, Symptom] = {}
    for each in found:
        by_place.setdefault(each.record.order, each)
    roots = {order: each.elements for order, each in by_place.items()}
    walks, writes = [Walk(run, roots)], []
    while earlier and (handed := walks[-1].handed_over(earlier)):
        walks.append(handed[0])
        writes.append(handed[1])
    # An infinity is no longer intended once an op has refused it.
    was_refused = any(each.harm is Harm.ERROR for each in found)
    was_refused = was_refused and bool(run.error and _ABOUT_INFINITY.search(run.error.message))
    origins: list[Origin] = []
    judgement = None
    for walk, written in reversed(list(zip(walks, [*writes, {}], strict=True))):
        judgement = Judgement(walk, ignored, is_asked or was_refused, judgement, written)
        entries = {there: here for here, there in written.items()}
        for origin in origins:  # of earlier runs, whose paths go on through this one
            origin.path += walk.path_from(entries[origin.path[-1][1].order])
        for order, elements in judgement.origins.items():
            origin = Origin(walk.run, walk.run.records[order], elements, walk.path_from(order))
            origins.append(origin if is_asked else leak_of(origin, walk) or origin)
    first_of_each = {origin.record.node_name: origin for origin in reversed(origins)}
    ranked = [origin for origin in origins if first_of_each[origin.record.node_name] is origin]
    if run.skipped and not is_asked:
        ranked = [origin for origin in ranked if not is_cured_by_scaling(origin, run.skipped)]
    ranked.sort(key=lambda origin: (origin.is_unreproduced, _looks_like_a_mask(origin)))
    harmful = judgement.harmful if judgement and ranked else set()
    return Diagnosis(run, merged(ranked), harmful, by_place)


def harmful_places(run: Run) -> set[int]:
    """`Diagnosis.harmful` of this run alone, worked out once."""
    if run not in _harmful:
        _harmful[run] = diagnose(run).harmful if run.non_finite else set()
    return _harmful[run]


def _looks_like_a_mask(origin: Origin) -> bool:
    faults = origin.run.non_finite.get(origin.record.order)
    return bool(origin.is_input and faults and faults.total == faults.negative_inf)
