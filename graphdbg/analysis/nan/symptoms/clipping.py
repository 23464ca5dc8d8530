"""Finds an infinite gradient norm, by which clipping scales the gradients to zero."""

import math
from collections.abc import Iterator

from graphdbg.analysis.elements import Operation, holds_floats, value_of
from graphdbg.analysis.nan.symptoms.symptom import Harm, Symptom
from graphdbg.model.ops import DIVISORS
from graphdbg.model.ordering import reachable
from graphdbg.model.run import Run, TensorRecord

_FOLDS = ("norm", "sum", "mean")
_MOST_OPS_FROM_A_GRADIENT = 6


def infinite_norms(run: Run) -> Iterator[Symptom]:
    for order, counts in run.non_finite.items():
        norm = run.records[order]
        if counts.nan or math.prod(norm.shape or ()) != 1:
            continue
        for operation in _divisions_by(run, norm):
            made = value_of(run, operation.record)
            if made is not None and not made.any() and _is_a_gradient_norm(run, norm):
                yield Symptom(norm, Harm.NO_UPDATE, through=operation.record)
                break


def _divisions_by(run: Run, record: TensorRecord) -> Iterator[Operation]:
    for name in run.graph.recipients(record.node_name):
        role = DIVISORS.get(run.graph.meaning(name).op.name)
        is_forward = run.graph.nodes[name].forward is None
        for made in run.by_name.get(f"{name}:0", ()) if role and is_forward else ():
            if (operation := Operation(run, made)).operand(role or "") is record:
                yield operation


def _is_a_gradient_norm(run: Run, norm: TensorRecord) -> bool:
    def bad_inputs(record: TensorRecord) -> list[TensorRecord]:
        return [each for _, each in Operation(run, record).read() if each.order in run.non_finite]

    level = [x for x in reachable([norm], bad_inputs) if Operation(run, x).op in _FOLDS]
    for _ in range(_MOST_OPS_FROM_A_GRADIENT):
        read = (each for record in level for _, each in Operation(run, record).read())
        level = list(dict.fromkeys(filter(holds_floats, read)))
        if any(run.graph.nodes[each.node_name].forward for each in level):
            return True
    return False
