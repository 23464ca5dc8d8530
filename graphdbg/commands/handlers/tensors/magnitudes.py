"""The largest absolute value in each of a run's tensors."""

import math
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakKeyDictionary

import numpy as np

from graphdbg.commands.state.display import Progress
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import chunks, is_numeric

_MOST_THREADS = 8
_BATCH = 16
_known: WeakKeyDictionary[Run, dict[int, float | None]] = WeakKeyDictionary()


def magnitudes(
    run: Run, records: Sequence[TensorRecord], progress: Progress
) -> Mapping[int, float | None]:
    """By place, of the finite elements. A run can hold gigabytes, so each is read only once."""
    known = _known.setdefault(run, {})
    unread = [record for record in records if record.order not in known]

    def read(start: int) -> None:
        for record in unread[start : start + _BATCH]:
            known[record.order] = _magnitude(run, record)

    starts = range(0, len(unread), _BATCH)
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS), "graphdbg-magnitudes")
    try:
        for start, _ in zip(starts, pool.map(read, starts), strict=True):
            progress(f"Reading tensor {start + 1:,} of {len(unread):,}")
    finally:
        pool.shutdown(cancel_futures=True)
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
