"""Holds a replay against the real run, so that a report never blames what did not happen."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from enum import Enum, auto

from graphdbg.model.run import Run
from graphdbg.model.values import Array, NonFinite, count_non_finite, dtype_name

_MOST_NAMES = 3


class Agreement(Enum):
    AGREES = auto()
    ONLY_REAL = auto()
    """The replay does not show the real run's fault, so it cannot explain it."""
    ONLY_REPLAYED = auto()
    """The replay has a fault that the real run did not have."""


def verdict(real: NonFinite | None, replayed: NonFinite | None) -> Agreement:
    """Compares one tensor. A replayed infinity may be a mask, so it explains no real NaN."""
    if real is None:
        return Agreement.AGREES if replayed is None else Agreement.ONLY_REPLAYED
    if replayed is None or (real.nan and not replayed.nan):
        return Agreement.ONLY_REAL
    return Agreement.AGREES


def reconcile(run: Run, real: Mapping[str, Array], why: str) -> Run:
    """The replay's run, with the `real` values of the call's results and written state.

    Each is put in place of its tensor's last execution. Where both are spoilt alike the replay's
    stays, so that its bad elements are those that the rest of the run explains. `why` is a sentence
    on what makes a replay differ on this framework.
    """
    records, counted = list(run.records), dict(run.non_finite)
    values: dict[int, Array] = {}
    verdicts: dict[str, Agreement] = {}
    for name, value in real.items():
        record, counts = run.by_name[name][-1], count_non_finite(value)
        verdicts[name] = verdict(counts, counted.get(record.order))
        if counts and verdicts[name] is Agreement.AGREES and not record.missing:
            continue
        values[record.order] = value
        records[record.order] = record._replace(
            dtype=dtype_name(value.dtype), shape=value.shape, missing=None
        )
        counted.pop(record.order, None)
        if counts:
            counted[record.order] = counts
    load = run.load
    reconciled = replace(
        run,
        records=records,
        load=lambda order: values[order] if order in values else load(order),
        counted=dict(sorted(counted.items())),
        summaries={order: each for order, each in run.summaries.items() if order not in values},
    )
    return with_verdicts(reconciled, verdicts, why)


def with_verdicts(run: Run, verdicts: Mapping[str, Agreement], why: str) -> Run:
    """For an adapter that has itself put the real values into the run, under these names."""
    only_real = [name for name, each in verdicts.items() if each is Agreement.ONLY_REAL]
    only_replayed = [name for name, each in verdicts.items() if each is Agreement.ONLY_REPLAYED]
    notes = []
    if only_real:
        notes.append(f"The replay does not show the real run's fault in {_some(only_real)}.")
    if only_replayed:
        notes.append(f"The replay has a fault in {_some(only_replayed)}; the real run had none.")
    if not notes:
        return run
    notes += ["The real values are shown there, and the replay's elsewhere.", why]
    return replace(
        run,
        unreproduced=tuple(dict.fromkeys([*run.unreproduced, *only_real])),
        notes=(*run.notes, " ".join(notes).strip()),
    )


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    shown = ", ".join(listed[:_MOST_NAMES])
    return f"{shown} and {len(listed) - _MOST_NAMES} more" if len(listed) > _MOST_NAMES else shown
