"""Finds the symptoms of a run."""

from collections.abc import Callable, Iterator

from graphdbg.analysis.elements import Operation, holds_floats
from graphdbg.analysis.nan.symptoms.answers import wrong_answers
from graphdbg.analysis.nan.symptoms.clipping import infinite_norms
from graphdbg.analysis.nan.symptoms.symptom import Harm, Symptom
from graphdbg.model.run import Run, TensorRecord

_MOST_CHECK_OPS = 200
_COUNTING = ("cast", "sum", "mean", "extreme", "identity", "reshape")


def symptoms(run: Run, ignored: Callable[[str], bool]) -> list[Symptom]:
    """Those that say the most come first."""
    if not run.non_finite:
        return []
    names = [run.graph.aliases.get(name, name) for name in run.fetches]
    results = [run.by_name[name][-1] for name in names if name in run.by_name]
    results += [writes[-1] for writes in run.writes.values()]

    def counts(record: TensorRecord) -> bool:
        return not (ignored(record.tensor_name) or ignored(record.variable or ""))

    results = list(filter(counts, results))
    found = [Symptom(each, Harm.ERROR) for each in _checked(run) if counts(each)]
    found += [Symptom(each) for each in results if each.order in run.non_finite]
    # Once a NaN is in plain sight, whatever else it has spoilt adds nothing.
    if not any(run.non_finite[each.record.order].nan for each in found):
        hidden = [*infinite_norms(run), *wrong_answers(run, results)]
        found[:0] = [x for x in hidden if counts(x.record) and counts(x.through or x.record)]
    return list({each.record.order: each for each in reversed(found)}.values())[::-1]


def _checked(run: Run) -> Iterator[TensorRecord]:
    """The bad inputs of the node that raised. An assertion is given only a verdict on them."""
    pending = list(filter(None, run.failed_inputs()))
    seen: set[int] = set()
    while pending and len(seen) < _MOST_CHECK_OPS:
        record = pending.pop(0)
        if record.order in seen:
            continue
        seen.add(record.order)
        if record.order in run.non_finite:
            yield record
            continue
        operation = Operation(run, record)
        if not holds_floats(record) or operation.op in _COUNTING:
            pending += [each for _, each in operation.read()]
