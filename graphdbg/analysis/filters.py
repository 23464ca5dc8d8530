"""Tensor filters: functions `f(datum, tensor) -> bool`, as in tfdbg."""

import re
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from typing import Any, NoReturn

import numpy as np

from graphdbg.analysis.nan.diagnosis import harmful_places
from graphdbg.analysis.spikes.explanation import SpikeReport
from graphdbg.model.errors import GraphdbgError, describe, unknown_name
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import Array, chunks, is_finite, is_inexact

_ROUNDS_TO_HALF_INFINITY = 65520


class Datum:
    """What a filter is told about a tensor."""

    debug_op = "DebugIdentity"

    def __init__(self, run: Run, record: TensorRecord) -> None:
        self._run, self._record = run, record
        self.node_name, self.output_slot = record.node_name, record.output_slot
        self.tensor_name, self.iteration = record.tensor_name, record.iteration
        self.watch_key = f"{self.tensor_name}:{self.debug_op}"
        node = run.graph.nodes[record.node_name]
        self.op_type, self.device_name = node.op_type, node.device
        offset = record.order if record.microseconds is None else record.microseconds
        self.timestamp = int(run.started * 1e6) + offset
        """Microseconds since the epoch. Where ops are not timed it only gives their order."""
        self.extended_timestamp = str(self.timestamp)
        self.dump_size_bytes = record.size_bytes

    def __repr__(self) -> str:
        return f"<Datum {self.tensor_name} of run #{self._run.number}>"

    def get_tensor(self) -> Array:
        return self._run.value(self._record)


TensorFilter = Callable[[Datum, Array], Any]


def has_inf_or_nan(datum: object, tensor: object) -> bool:
    """Whether the tensor holds a NaN or an infinity. False for what has no numbers."""
    return tensor is not None and not is_finite(np.asarray(tensor))


def harmful_inf_or_nan(datum: object, tensor: object) -> bool:
    """Whether the tensor holds a NaN or an infinity that reaches a result or a variable."""
    if not isinstance(datum, Datum):  # with no graph to follow, any might
        return has_inf_or_nan(datum, tensor)
    return datum._record.order in harmful_places(datum._run)


def overflows_float16(datum: object, tensor: object) -> bool:
    """Whether the tensor holds a finite value that float16 would turn into an infinity."""
    array = np.asarray(tensor)
    if not is_inexact(array.dtype):
        return False
    sizes = (np.abs(piece) for _, piece in chunks(array))
    return any(((size >= _ROUNDS_TO_HALF_INFINITY) & (size < np.inf)).any() for size in sizes)


def spike(datum: object, tensor: object) -> bool:
    """Whether the tensor is the loss, or its terms, in a run where the loss or a norm leapt."""
    return isinstance(datum, Datum) and datum._record in _spiking(datum._run)


def _spiking(run: Run) -> list[TensorRecord]:
    if run.spike is None or not run.spike.leaps:
        return []
    report = SpikeReport(run, run.spike)
    return sorted(filter(None, {report.loss, *(each.record for each in report.samples)}))


class FilterError(GraphdbgError):
    """A user's filter raised."""


class Filters(dict[str, TensorFilter]):
    """The filters that `run -f` and `lt -f` know, by name."""

    def __init__(self) -> None:
        super().__init__(
            has_inf_or_nan=has_inf_or_nan,
            has_nan_or_inf=has_inf_or_nan,
            harmful_inf_or_nan=harmful_inf_or_nan,
            overflows_float16=overflows_float16,
            spike=spike,
        )

    def add(self, name: str, tensor_filter: TensorFilter) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"A filter's name must be a non-empty string, not {name!r}.")
        if not callable(tensor_filter):
            raise TypeError(f"The filter {name!r} must be a function f(datum, tensor) -> bool.")
        self[name] = tensor_filter

    def check_name(self, name: str) -> None:
        if name not in self:
            self.__missing__(name)

    def __missing__(self, name: str) -> NoReturn:
        hint = f"There are {', '.join(self)}; add your own with add_tensor_filter."
        raise unknown_name("filter", name, self, hint)

    def kind(self, name: str) -> "FilterKind":
        return kind_of(self[name])


class FilterKind(Enum):
    """What a run must hold for a filter to pass anything, and so how closely it is looked at."""

    ANY_TENSOR = auto()
    """Only a look at every value can tell."""
    NON_FINITE = auto()
    """A NaN or an infinity, anywhere."""
    HARMFUL = auto()
    """A NaN or an infinity that does harm."""
    SPIKE = auto()
    """A leap of the loss or of the gradient norm, against the runs before."""

    @property
    def needs_non_finite(self) -> bool:
        return self in (FilterKind.NON_FINITE, FilterKind.HARMFUL)


def kind_of(tensor_filter: TensorFilter) -> FilterKind:
    """A built-in filter keeps its kind when the user adds it under another name."""
    if tensor_filter is has_inf_or_nan:
        return FilterKind.NON_FINITE
    if tensor_filter is harmful_inf_or_nan:
        return FilterKind.HARMFUL
    return FilterKind.SPIKE if tensor_filter is spike else FilterKind.ANY_TENSOR


def matches(
    run: Run, tensor_filter: TensorFilter, exclude: re.Pattern[str] | None = None
) -> Iterator[TensorRecord]:
    """The records that pass. A filter is never handed a handle or a missing value."""
    kind = kind_of(tensor_filter)
    if kind.needs_non_finite:
        places = harmful_places(run) if kind is FilterKind.HARMFUL else run.non_finite
        candidates: Iterable[TensorRecord] = [run.records[order] for order in sorted(places)]
    else:
        candidates = _spiking(run) if kind is FilterKind.SPIKE else run.with_values()
    for record in candidates:
        if exclude and exclude.match(record.node_name):
            continue
        if kind is not FilterKind.ANY_TENSOR or _passes(tensor_filter, run, record):
            yield record


def _passes(tensor_filter: TensorFilter, run: Run, record: TensorRecord) -> bool:
    value = run.value(record)
    try:
        return bool(tensor_filter(Datum(run, record), value))
    except Exception as error:
        message = f"The filter raised on {record.tensor_name}: {describe(error)}"
        raise FilterError(message) from error
