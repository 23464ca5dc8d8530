"""Finds an infinite gradient norm, by which clipping scales the gradients to zero."""

from collections.abc import Iterator, Sequence

from graphdbg.analysis.elements import Operation, holds_floats, takers
from graphdbg.analysis.nan.symptoms.symptom import Harm, Symptom
from graphdbg.model.graph import GIVEN_GRADIENT, GRADIENT_SUFFIX
from graphdbg.model.ops import Trait
from graphdbg.model.ordering import reachable
from graphdbg.model.run import Run, TensorRecord


def infinite_norms(run: Run, results: Sequence[TensorRecord]) -> Iterator[Symptom]:
    """A norm may be of all gradients, or one of many, as when each row is clipped by itself."""
    for order, counts in run.non_finite.items():
        norm = run.records[order]
        division = None if counts.nan else next(_finite_divisions_by(run, norm), None)
        if division and _is_a_gradient_norm(run, norm):
            yield Symptom(norm, Harm.NO_UPDATE, through=division)


def _finite_divisions_by(run: Run, record: TensorRecord) -> Iterator[TensorRecord]:
    for each in takers(run, record.node_name):
        divides = each.row.divisor and each.operand(each.row.divisor) is record
        if divides and not each.node.forward and each.record.order not in run.non_finite:
            yield each.record


def _is_a_gradient_norm(run: Run, norm: TensorRecord) -> bool:
    def bad_inputs(record: TensorRecord) -> list[TensorRecord]:
        return [each for each in Operation(run, record).given if each.order in run.non_finite]

    def is_a_gradient(record: TensorRecord) -> bool:
        name = record.variable or record.node_name
        node = run.graph.nodes[record.node_name]
        return bool(node.forward) or GIVEN_GRADIENT in node.attrs or name.endswith(GRADIENT_SUFFIX)

    def made_from(record: TensorRecord) -> list[TensorRecord]:
        """An updated weight comes from gradients too, but what is computed with it is none."""
        operation = Operation(run, record)
        is_a_weight = record.variable is not None and record.variable in run.gradients
        if is_a_gradient(record) or operation.has(Trait.UPDATES) or is_a_weight:
            return []
        return [each for each in operation.given if holds_floats(each)]

    folds = [x for x in reachable([norm], bad_inputs) if Operation(run, x).has(Trait.FOLDS)]
    terms = (each for fold in folds for each in Operation(run, fold).given)
    return any(map(is_a_gradient, reachable(terms, made_from)))
