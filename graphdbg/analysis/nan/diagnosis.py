"""The origins of a run's symptoms."""

import math
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from weakref import WeakKeyDictionary

from graphdbg.analysis.elements import Operation, is_a_literal
from graphdbg.analysis.nan.blame.judgement import Judgement
from graphdbg.analysis.nan.blame.leaks import leak_of
from graphdbg.analysis.nan.blame.walk import Earlier, Walk
from graphdbg.analysis.nan.causes.cause import Code
from graphdbg.analysis.nan.causes.facts import facts_of, original_of
from graphdbg.analysis.nan.causes.rules import cause_of
from graphdbg.analysis.nan.origin import Origin
from graphdbg.analysis.nan.symptoms.finders import symptoms
from graphdbg.analysis.nan.symptoms.symptom import Harm, Ignored, Symptom, counts
from graphdbg.model.bulk import collector_paused
from graphdbg.model.graph import Kind
from graphdbg.model.notes import Note
from graphdbg.model.ops import Trait
from graphdbg.model.ordering import grouped, reachable
from graphdbg.model.run import Run, Skipped, TensorRecord

_harmful: WeakKeyDictionary[Run, set[int]] = WeakKeyDictionary()
_ABOUT_INFINITY = re.compile(r"\binf|finite", re.IGNORECASE)
_MOST_COMPARED = 50
_MOST_SKIPS = 64  # for a scaler that never goes below 1
_HOPELESS_SCALE = 2.0**-14
"""Below it, an ordinary gradient is lost in float16, so scaling cannot be the cure."""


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
        """The bad records that have no part in a fault: no guilty op took or has spoilt them.

        A literal is left out, since most are no tensor of the user's, but part of a function.
        """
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
            given = run.inputs_of(record) if spoilt else []
            if is_guilty or any(x and x.order in spoilt for x in given):
                spoilt.add(record.order)
            elif record.order in run.non_finite and record not in taken:
                found.append(record)
        return [each for each in found if not is_a_literal(run, each)]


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
    doubted = next((each.record for each in found if not each.is_certain), None)
    if doubted and not diagnosis.origins:
        text = (
            f"It is not known whether the non-finite values of {doubted.tensor_name} spoil a "
            "result, or are masked out: a tensor on the way was too large to follow, or was not "
            "kept."
        )
        diagnosis.doubts = [Note("unknown", text)]
    return diagnosis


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
    ranked = [first for first, *_ in grouped((x.record.node_name, x) for x in origins).values()]
    ranked = [origin for origin in ranked if not _is_a_bystander(origin)] or ranked
    if run.skipped and not is_asked:
        ranked = [origin for origin in ranked if not _is_cured_by_scaling(origin, run.skipped)]
    ranked.sort(key=lambda origin: (origin.is_unreproduced, _looks_like_a_mask(origin)))
    harmful = judgement.harmful if judgement and ranked else set()
    merged = _merged(ranked)
    merged[1:] = [x for x in merged[1:] if x.run is not run or not _is_an_aftermath(x, harmful)]
    return Diagnosis(run, merged, harmful, by_place)


def harmful_places(run: Run) -> set[int]:
    """`Diagnosis.harmful` of this run alone, worked out once."""
    if run not in _harmful:
        _harmful[run] = diagnose(run).harmful if run.non_finite else set()
    return _harmful[run]


def _is_a_bystander(origin: Origin) -> bool:
    """Whether an infinity meets another origin's NaN, before an op such as exp could tame it."""
    for met, (run, record) in enumerate(origin.path):
        if (counts := run.non_finite.get(record.order)) and counts.nan:
            given = (run.non_finite.get(each.order) for each in Operation(run, record).given)
            if not (met and any(each and each.nan for each in given)):
                return False
            later = (Operation(*each).row for each in origin.path[met:])
            return any(op.has(Trait.TAMES) for op in later)
    return False


def _is_an_aftermath(origin: Origin, harmful: set[int]) -> bool:
    """Whether it comes of a loop's state that another fault had spoilt, if only through a test."""
    run, first = origin.run, min(harmful, default=0)
    before = reachable(
        [origin.record], lambda each: [x for x in run.inputs_of(each) if x and x.order >= first]
    )
    return any(each.source and each.order in harmful for each in before)


def _looks_like_a_mask(origin: Origin) -> bool:
    faults = origin.run.non_finite.get(origin.record.order)
    return bool(origin.is_input and faults and faults.total == faults.negative_inf)


def _merged(origins: Sequence[Origin]) -> list[Origin]:
    """Tells each fault once: the first of each group stays, and has the others as its `alike`."""
    if len(origins) < 2:
        return list(origins)
    forward: dict[Hashable, Origin] = {}
    for origin in origins:
        if origin.node.forward is None and origin.node.kind is Kind.OP:
            forward.setdefault(origin.node.name, origin)
            forward.setdefault(origin.node.location or object(), origin)
    keys: dict[Origin, Hashable] = {}
    codes: dict[Hashable, Code | None] = {}
    by_input: dict[Hashable, Hashable] = {}
    for origin in sorted(origins, key=lambda each: each.node.forward is not None):
        node, place = origin.node, origin.place
        # Thousands of causes would be slow to work out, so later origins reuse their line's.
        if len(keys) < _MOST_COMPARED and node.kind is Kind.OP:
            cause = cause_of(facts := facts_of(origin))
            if not node.forward:
                codes[place] = cause.code
            elif cause.suspect and (given := facts.operation.operand(cause.suspect[0])):
                # A second derivative breaks in other ops than the first, but on the same value.
                place = by_input.setdefault((node.location, original_of(origin.run, given)), place)
        own = node.forward and (forward.get(node.forward.name) or forward.get(node.location))
        keys[origin] = keys[own] if own else (place, codes.get(place))
    groups = grouped((key, origin) for origin, key in keys.items())
    for first, *others in groups.values():
        first.alike = others
    firsts = {group[0] for group in groups.values()}
    return [origin for origin in origins if origin in firsts]


def _is_cured_by_scaling(origin: Origin, skipped: Skipped) -> bool:
    """Tells the overflow that a loss scaler expects from a fault that no scale cures."""
    is_stuck = skipped.scale <= 1 and skipped.in_a_row >= _MOST_SKIPS
    if skipped.scale < _HOPELESS_SCALE or is_stuck or origin.leaked:
        return False
    facts = facts_of(origin)
    is_the_scale = any(each.value == skipped.scale for each in facts.operands)
    if not (origin.node.name in origin.run.graph.backward or is_the_scale):
        return origin.is_unreproduced  # another draw of a compiled dropout may not overflow
    # A kernel that is not elementwise may go from an overflow inside it to a NaN.
    cause = cause_of(facts)
    is_unknown = facts.operation.op == "unknown" and not facts.faults_given
    return (
        cause.overflows or is_unknown or (math.isnan(facts.result) and cause.code is Code.UNKNOWN)
    )
