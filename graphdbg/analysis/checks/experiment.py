"""Changes a part of the batch, repeats the step, and sees which elements move."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from graphdbg.analysis.checks.step import Input, Step
from graphdbg.analysis.checks.verdicts import Unchecked
from graphdbg.analysis.elements import Operation, holds_floats
from graphdbg.model.ops import Flow
from graphdbg.model.ordering import reachable
from graphdbg.model.probe import Values
from graphdbg.model.run import TensorRecord
from graphdbg.model.values import Array, magnitude, resolution

_WINDOW_BYTES = 1 << 27
"""So much of the forward pass is compared at a time, in the search for a line."""
_ROUNDING = 0.7
"""The power of a dtype's resolution below which a change may be only rounding."""
_MASKED = -1e4
NOISY = Unchecked("the step gives other results each time that it is repeated", is_a_doubt=True)


class Moved(NamedTuple):
    """What each of some changes did to one tensor."""

    operation: Operation
    masks: Sequence[Array]


def running_statistics(step: Step) -> list[TensorRecord]:
    """What a batch norm or its like takes from the whole batch, on purpose.

    A fused one has them as results. Otherwise they show by going into a variable.
    """
    run = step.run
    fused = (x for x in step.operations if x.setting("normalizes") and x.record.output_slot)
    found = [each.record for each in fused if each.record.output_slot < 3]

    def earlier(record: TensorRecord) -> list[TensorRecord]:
        operation = step.operation(record)
        is_a_fold = operation.flow is Flow.REDUCE or operation.row.takes_weights
        return (
            [] if is_a_fold else [x for x in operation.given if (x.size or 0) <= (record.size or 0)]
        )

    written = [x for records in run.writes.values() for x in records]
    for record in reachable((x for x in written if x.node_name in step.varying), earlier):
        is_used = record.node_name in step.varying & step.inside
        if is_used and (record.variable or step.operation(record).flow is Flow.REDUCE):
            found.append(record)
    return [each for each in found if len(run.by_name[each.tensor_name]) == 1]


class Experiment:
    """Statistics of the batch are held as they were, so that a batch norm hides nothing."""

    def __init__(self, step: Step, given: Input, held: Iterable[TensorRecord] = ()) -> None:
        self._step, self._given = step, given
        pinned = [*running_statistics(step), *held]
        values = step.values([given.entry, *pinned])
        self._entry = values[given.entry]
        self._held = {x.tensor_name: [values[x]] for x in pinned if x in values}
        self._controls: dict[TensorRecord, Array] = {}
        self._random = np.random.default_rng(0)

    def change(self, where: Array | tuple[slice | int, ...]) -> Values:
        """Puts other elements of the input there, so that all stay within its range."""
        value = self._entry.reshape(self._given.shape).copy()
        value[where] = self._random.choice(self._entry.ravel(), value[where].shape)
        return {**self._held, self._given.entry.tensor_name: [value.reshape(self._entry.shape)]}

    def moved(self, changes: Sequence[Values], records: Sequence[TensorRecord]) -> list[Moved]:
        """Of the tensors that every replay has made, in the same shape."""
        step = self._step
        if self._controls.keys() != set(records):
            self._controls = step.replayed(self._held, records)
        masks: dict[TensorRecord, list[Array]] = {each: [] for each in self._controls}
        for change in changes:
            for record, value in step.replayed(change, records).items():
                control = self._controls.get(record)
                if control is not None and control.shape == value.shape:
                    masks[record].append(_beyond_rounding(control, value, record.dtype))
        complete = (x for x in records if len(masks.get(x, ())) == len(changes))
        return [Moved(step.operation(each), masks[each]) for each in complete]

    def largest_change(self, change: Values, record: TensorRecord, where: Array) -> float | None:
        """Among these elements. None if even repeating the step unchanged moves any."""
        control, step = self._controls[record], self._step
        again = step.replayed(dict(self._held), [record])[record]
        if _beyond_rounding(control, again, record.dtype).any():
            return None
        changed = step.replayed(change, [record])[record]
        return float(np.abs(changed - control).max(where=where, initial=0))

    def all_moved(self, changes: Sequence[Values]) -> Iterator[Moved]:
        """Every tensor from the input on, in order."""
        step, window, size = self._step, list[TensorRecord](), 0
        later = step.after([self._given.entry.node_name])
        for each in step.operations:
            if each.node.name in later and holds_floats(each.record):
                window.append(each.record)
                size += each.record.size_bytes
            if size > _WINDOW_BYTES:
                yield from self.moved(changes, window)
                window, size = [], 0
        if window:
            yield from self.moved(changes, window)

    def first_spread(self, change: Values, share: float, length: int) -> Operation | None:
        """The first op at which more has moved than the `share` of positions that were changed."""
        step = self._step
        for operation, (mask,) in self.all_moved([change]):
            shape = operation.record.shape or ()
            # Attention's scores have a row and a column for each position.
            are_pairs = shape[-2:] == (length, length) and len(shape) > 2
            is_a_part = operation.flow is Flow.INDEX and (
                len(operation.given[0].shape or ()) == len(shape)
                or f"{operation.node.name}:1" in step.run.by_name
            )
            is_skipped = are_pairs or is_a_part or step.is_in_a_loop(operation.record)
            # A maximum over the positions moves only where a changed one wins.
            is_a_pool = operation.flow is Flow.REDUCE and length not in shape
            is_a_pool = is_a_pool and any(length in (x.shape or ()) for x in operation.given)
            if mask.mean() > (0 if is_a_pool else share * 1.001) and not is_skipped:
                return operation
        return None


@np.errstate(all="ignore")
def _beyond_rounding(control: Array, value: Array, dtype: str) -> Array:
    usual = magnitude(control, _MASKED).rms
    least = resolution(dtype) ** _ROUNDING * np.maximum(np.abs(control), usual)
    return np.asarray(np.abs(value - control) > least)
