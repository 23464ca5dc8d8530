"""Finds a fault that the program has caught itself, and what that cost it.

The program may test a value with `isfinite` or `isnan` and then leave it out, or replace it with
`nan_to_num`. Such a fault has no symptom, and is none for as long as the program recovers.
"""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from graphdbg.analysis.elements import is_a_literal, takers, value_of
from graphdbg.analysis.nan.diagnosis import Diagnosis, traced_back
from graphdbg.analysis.nan.symptoms.symptom import Harm, Ignored, Symptom
from graphdbg.model.bulk import collector_paused
from graphdbg.model.gradients import users_of
from graphdbg.model.modules import forward_pass
from graphdbg.model.ops import Trait
from graphdbg.model.run import Run, TensorRecord


class Cost(Enum):
    NOTHING = auto()
    """As with missing labels that are masked out, or a sampler's rejected proposal."""
    SOME_ELEMENTS = auto()
    """Some elements of a gradient were replaced, and the weights have learnt from the rest."""
    THE_UPDATE = auto()
    """The step was skipped, or the whole of some weight's gradient was replaced."""


class Caught(NamedTuple):
    diagnosis: Diagnosis
    """It has at least one origin. It is the report for a program that does not recover."""
    cost: Cost


@collector_paused()
def caught_fault(run: Run, ignored: Ignored = lambda name: False) -> Caught | None:
    """None if the program caught nothing but intended infinities, or a loss scaler's overflow.

    It does not say whether some of the fault got past the program, which `diagnose` does.
    """
    found = [each for each in _tested(run) if each.counts(ignored)]
    if not found:
        return None
    weights = _weights(run)
    is_idle, shapes = _has_learnt_nothing(run, weights), {each.shape for each in weights}

    def is_of_the_update(tested: TensorRecord) -> bool:
        """Whether it is a weight's gradient or update, or a number that has decided the step."""
        is_after_gradients = tested.node_name in run.graph.backward
        return (is_after_gradients and tested.shape in shapes) or (is_idle and tested.size == 1)

    costly = [each for each in found if is_of_the_update(each.record)]
    diagnosis = traced_back(run, costly, None, ignored)
    if diagnosis.origins:
        is_all_bad = any(run.non_finite[x.record.order].total == x.record.size for x in costly)
        return Caught(diagnosis, Cost.THE_UPDATE if is_idle or is_all_bad else Cost.SOME_ELEMENTS)
    diagnosis = traced_back(run, found, None, ignored)
    return Caught(diagnosis, Cost.NOTHING) if diagnosis.origins else None


def _tested(run: Run) -> Iterator[Symptom]:
    for name in dict.fromkeys(run.records[order].node_name for order in run.non_finite):
        for each in takers(run, name):
            # The derivative of `nan_to_num` repeats its test.
            is_repeated = each.node.forward and not each.has(Trait.MASKS)
            # A NaN also fails a limit on the gradient norm.
            is_a_limit = (
                each.op == "compare" and each.record.size == 1 and name in run.graph.backward
            )
            if not is_repeated and (each.is_a_test or is_a_limit or each.has(Trait.HANDLES_FAULTS)):
                bad = (
                    x for x in each.given if x.order in run.non_finite and not is_a_literal(run, x)
                )
                yield from (Symptom(x, Harm.CAUGHT, through=each.record) for x in bad)


def _weights(run: Run) -> list[TensorRecord]:
    """Not only those with a known gradient, since a skipped update does not show which it is."""
    graph, forward = run.graph, set(forward_pass(run.graph))
    names = (name for name, node in graph.nodes.items() if node.may_learn)
    used = (x for x in names if not users_of(run, x, forward).isdisjoint(graph.gradient_nodes))
    return [record for name in used for record in run.by_name.get(f"{name}:0", ())[:1]]


def _has_learnt_nothing(run: Run, weights: list[TensorRecord]) -> bool:
    """Of a training step: whether it has left every weight as it was, or had only zeros to add."""
    if run.skipped or (run.loss and not run.graph.gradient_nodes):
        return True
    if not weights:
        return False
    gradients = (value_of(run, each) for each in run.gradients.values())
    if run.gradients and all(x is not None and not np.nan_to_num(x).any() for x in gradients):
        return True
    return not any(_has_changed(run, each) for each in weights if each.node_name in run.writes)


def _has_changed(run: Run, weight: TensorRecord) -> bool:
    before, after = value_of(run, weight), value_of(run, run.writes[weight.node_name][-1])
    return before is None or after is None or not np.array_equal(before, after)
