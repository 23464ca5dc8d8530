"""One origin, with all that can be said of it."""

import math
from collections.abc import Hashable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from graphdbg.analysis.elements import can_be_followed
from graphdbg.analysis.nan.because.links import BecauseLink, Defect, Mechanism
from graphdbg.analysis.nan.because.regions import Region
from graphdbg.analysis.nan.because.story import MOST_LINKS, because
from graphdbg.analysis.nan.causes import remedies
from graphdbg.analysis.nan.causes.cause import Cause, Code
from graphdbg.analysis.nan.causes.facts import Facts, facts_of
from graphdbg.analysis.nan.causes.rules import cause_of
from graphdbg.analysis.nan.origin import Origin
from graphdbg.analysis.nan.symptoms.symptom import Harm
from graphdbg.analysis.samples.batch import sample_text
from graphdbg.model.graph import LEAD, Kind
from graphdbg.model.history import GRADIENT_NORM, LOSS, History, Point
from graphdbg.model.ordering import grouped
from graphdbg.model.run import Run, TensorRecord

RECENT_RUNS = 24
_MOST_TRENDS = 2
_DIVERGENCE = 10.0
_OF_TRAINING = (LOSS, GRADIENT_NORM)
_WIDER_NORM = (
    "compute the norm in float64, or clip by value first; and find out why the gradient is so large"
)


class Trend(NamedTuple):
    tag: str
    points: list[Point]

    @property
    def has_diverged(self) -> bool:
        sizes = [abs(each.value) for each in self.points]
        return max(sizes[-2:]) > _DIVERGENCE * min(sizes) > 0


def trends_before(run: Run, history: History) -> list[Trend]:
    """The recent history of a few scalars: those that diverged, then the gradient norm."""
    recent = ((tag, history.finite_points(tag, run.number)[-RECENT_RUNS:]) for tag in history.tags)
    found = [Trend(tag, points) for tag, points in recent if points[1:] and not points[-1].spread]
    found.sort(key=lambda each: (not each.has_diverged, each.tag != GRADIENT_NORM))
    return found[:_MOST_TRENDS]


class Finding:
    def __init__(self, origin: Origin, harm: Harm, history: History) -> None:
        self.origin = origin
        self.facts: Facts = facts_of(origin)
        cause, run = cause_of(self.facts), origin.run
        self.links = _links(self.facts, cause)
        # A replay may end at a bad loss, before any gradient. Then only the history shows training.
        has_trained = not history.tags.keys().isdisjoint(_OF_TRAINING)
        is_updated = has_trained or (remedies.is_training(run) and run.number > 1)
        trends = trends_before(run, history) if is_updated else []
        is_of_a_weight = any(each.mechanism is Mechanism.WEIGHT for each in self.links)
        has_diverged = any(each.has_diverged for each in trends)
        self.trends = trends if has_diverged and (is_of_a_weight or cause.overflows) else []
        if has_diverged:
            self.links = [_blown_up(each, trends[0]) for each in self.links]
        self.cause: Cause = remedies.fitted(cause, self.links, self.facts, is_updated)
        if harm is Harm.NO_UPDATE:
            text = f"the gradient norm is infinite, by {cause.text}"
            self.cause = cause._replace(text=text, remedy=_WIDER_NORM)

    @cached_property
    def extent(self) -> str:
        """How many elements went bad, and where."""
        origin, facts = self.origin, self.facts
        if not origin.record.shape:
            return ""
        words = [f"{facts.count:,} of {math.prod(origin.record.shape):,} elements"]
        if facts.index:
            words.append(f"first at [{', '.join(map(str, facts.index))}]")
            sample = "" if origin.is_input else sample_text(origin.run, origin.record, facts.index)
            if sample:
                words.append(f"in {sample}")
        others = origin.run.non_finite[origin.record.order].total - facts.count
        text = ", ".join(words)
        return f"{text} (not counting {others:,} that are not at fault)" if others else text

    @property
    def key(self) -> Hashable:
        """The same for the same fault in another run. One line may go wrong in two ways."""
        place = self.origin.place
        return (place, self.cause.code) if self.origin.node.kind is Kind.OP else place

    @property
    def title(self) -> str:
        node = self.origin.node
        where = f" at {Path(node.location.file).name}:{node.location.line}" if node.location else ""
        return f"{node.name}{where}, {self.cause.text}"

    @property
    def sentence(self) -> str:
        return ": ".join(filter(None, [self.cause.text, self.extent]))


def _blown_up(link: BecauseLink, trend: Trend) -> BecauseLink:
    if link.mechanism is not Mechanism.WEIGHT:
        return link
    least, last = min(trend.points, key=lambda each: abs(each.value)), trend.points[-1]
    since = f"{trend.tag} went from {least.value:.3g} to {last.value:.3g} since run #{least.step}"
    return link._replace(what=f"{link.what}: recent updates blew it up, as {since}")


def _leads(run: Run, given: TensorRecord) -> list[BecauseLink]:
    """Nothing shows that a lead's value is the one that came in, so it is worded as a guess."""
    nodes = (each for each in run.graph.nodes.values() if LEAD in each.attrs)
    by_kind = grouped((each.attrs[LEAD], each.name) for each in nodes)
    nans, infinities = by_kind.get("nan", []), by_kind.get("inf", [])
    there = f"the one in {given.node_name}"
    if run.non_finite[given.order].nan:
        found = [(name, f"a NaN outside the graph, which may be {there}") for name in nans]
        # An infinity can lead to a NaN only by way of an op that makes one.
        behind = "an infinity outside the graph, which may have led to the NaN"
        found += [(name, behind) for name in infinities if nans]
    else:
        found = [
            (name, f"an infinity outside the graph, which may be {there}") for name in infinities
        ]
    return [
        BecauseLink(TensorRecord(-1, name, 0, 0, "", None), Mechanism.LEAD, f"made {what}")
        for name, what in found[:MOST_LINKS]
    ]


def _links(facts: Facts, cause: Cause) -> list[BecauseLink]:
    run, record = facts.origin.run, facts.origin.record
    if cause.code in (Code.GIVEN, Code.LEAK) and not facts.origin.is_received:
        return _leads(run, facts.origin.leaked or record)
    if facts.index is None or not can_be_followed(record):
        return []
    origin = Region.at(run, record, facts.index)
    if cause.overflows:
        return because(origin, Defect.HUGE)
    if cause.suspect is None:
        return []
    role, defect = cause.suspect
    if defect is Defect.EMPTY and (empty := facts.operation.operand(role)):
        return because(Region(run, empty, np.zeros(empty.shape or (), bool)), defect)
    return [link for each in origin.sources(role)[:1] for link in because(each, defect)]
