"""The ways in which a non-finite tensor does harm. A new way is one more finder in a list here."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from graphdbg.analysis.elements import Operation, holds_floats, is_a_literal
from graphdbg.analysis.nan.symptoms.answers import wrong_answers
from graphdbg.analysis.nan.symptoms.clipping import infinite_norms
from graphdbg.analysis.nan.symptoms.symptom import Harm, Ignored, Symptom, counts
from graphdbg.model.ops import Trait
from graphdbg.model.ordering import reachable
from graphdbg.model.run import Run, TensorRecord

Finder = Callable[[Run, Sequence[TensorRecord]], Iterable[Symptom]]
"""Takes a run and its results, among which are the variables' last values."""


def refused_values(run: Run, results: Sequence[TensorRecord]) -> Iterable[Symptom]:
    """The bad inputs of the node that raised. An assertion is given only a verdict on them."""

    def judged(record: TensorRecord) -> list[TensorRecord]:
        if record.order in run.non_finite:
            return []
        operation = Operation(run, record)
        is_a_verdict = not holds_floats(record) or operation.has(Trait.COPIES | Trait.FOLDS)
        return operation.given if is_a_verdict else []

    def is_part_of_the_test(record: TensorRecord) -> bool:
        """`isfinite` compares `abs(x)` with an infinity of its own."""
        operation = Operation(run, record)
        return is_a_literal(run, record) or (operation.op == "abs" and operation.given[0] in bad)

    given = list(filter(None, run.failed_inputs()))
    behind = sorted(reachable(given, judged), reverse=True)
    bad = [each for each in dict.fromkeys([*given, *behind]) if each.order in run.non_finite]
    tested = [each for each in bad if not is_part_of_the_test(each)]
    return [Symptom(each, Harm.ERROR) for each in tested or (x for x in bad if x in given)]


def bad_results(run: Run, results: Sequence[TensorRecord]) -> Iterable[Symptom]:
    return [Symptom(each) for each in results if each.order in run.non_finite]


IN_PLAIN_SIGHT: Sequence[Finder] = (refused_values, bad_results)
HIDDEN: Sequence[Finder] = (infinite_norms, wrong_answers)
"""These look for a fault that has left the results finite."""


def symptoms(run: Run, ignored: Ignored) -> list[Symptom]:
    """All of the run's symptoms, the most telling first."""
    if not run.non_finite:
        return []
    names = [run.graph.aliases.get(name, name) for name in run.fetches]
    results = [run.by_name[name][-1] for name in names if name in run.by_name]
    results += [writes[-1] for writes in run.writes.values()]
    results = [each for each in results if counts(each, ignored)]
    found = [x for find in IN_PLAIN_SIGHT for x in find(run, results) if x.counts(ignored)]
    # Once a NaN is in plain sight, whatever else it has spoilt adds nothing.
    if not any(run.non_finite[each.record.order].nan for each in found):
        found[:0] = [x for find in HIDDEN for x in _up_to_a_fault(run, find(run, results), ignored)]
    return found


def _up_to_a_fault(run: Run, found: Iterable[Symptom], ignored: Ignored) -> Iterator[Symptom]:
    """In a loop, each hidden NaN follows from the one before, so the first says it all.

    The search goes on where that one may yet be excused, as intended or as ignored.
    """
    may_be_ignored = not all(counts(run.records[order], ignored) for order in run.non_finite)
    for each in found:
        if each.counts(ignored):
            yield each
            if each.is_certain and run.non_finite[each.record.order].nan and not may_be_ignored:
                return
