"""The largest absolute value in each of a run's tensors."""

import math
from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from graphdbg.commands.state.display import Progress
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import chunks, is_numeric

_known: WeakKeyDictionary[Run, dict[int, float | None]] = WeakKeyDictionary()


def magnitudes(
    run: Run, records: Sequence[TensorRecord], progress: Progress
) -> Mapping[int, float | None]:
    """By place, of the finite elements. A run can hold gigabytes, so each is read only once."""
    known = _known.setdefault(run, {})
    for position, record in enumerate(records, 1):
        if record.order not in known:
            progress(f"Reading tensor {position:,} of {len(records):,}")
            known[record.order] = _magnitude(run, record)
    return known


def _magnitude(run: Run, record: TensorRecord) -> float | None:
    if record.missing:
        summary = run.summaries.get(record.order)
        if summary is None or summary.min is None or summary.max is None:
            return None
        return max(abs(summary.min), abs(summary.max))
    array = run.value(record)
    if not is_numeric(array.dtype):
        return None
    # In the order of memory, a transposed array needs no copy.
    array = array.transpose(np.argsort(array.strides)[::-1])
    extremes = []
    for _, piece in chunks(array):
        numbers = np.abs(piece) if piece.dtype.kind == "c" else piece
        ends = [float(numbers.min()), float(numbers.max())]
        if not all(map(math.isfinite, ends)):
            numbers = numbers[np.isfinite(numbers)]
            ends = [float(numbers.min()), float(numbers.max())] if numbers.size else []
        extremes += ends
    return max(map(abs, extremes), default=None)
