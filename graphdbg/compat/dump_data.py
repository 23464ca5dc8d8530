"""One dumped tensor, as tfdbg's scripts see it."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from graphdbg.analysis.filters import Datum
from graphdbg.formats import careful, protos
from graphdbg.formats.tfdbg import events, files, summaries
from graphdbg.model.run import Missing, Run, TensorRecord
from graphdbg.model.values import Array, is_numeric

DERIVED: dict[str, Callable[[Array], Array]] = {
    files.NAN_COUNT: summaries.nan_count,
    files.NUMERIC_SUMMARY: summaries.numeric_summary,
}


class InconvertibleTensorProto:
    """Stands for a tensor that no array can hold: a handle, or an uninitialized variable."""

    def __init__(self, tensor_proto: object, initialized: bool = True) -> None:
        self._description = tensor_proto
        self.initialized = initialized

    def __str__(self) -> str:
        return (
            f"{Missing.HANDLE if self.initialized else Missing.UNINITIALIZED}\n{self._description}"
        )


def load_tensor_from_event(event: Any) -> Array | InconvertibleTensorProto:
    """The tensor in one of tfdbg's `Event` messages."""
    tensor = event.summary.value[0].tensor
    missing = events.why_missing(tensor, bool(tensor.tensor_content or tensor.string_val))
    if missing:
        return InconvertibleTensorProto(tensor, missing != Missing.UNINITIALIZED)
    return protos.to_array(tensor).copy()


def load_tensor_from_event_file(
    event_file_path: str | os.PathLike[str],
) -> Array | InconvertibleTensorProto:
    """The tensor in one of tfdbg's files."""
    path = Path(event_file_path).resolve()
    return _load(path.parent, path)


def _load(root: Path, path: Path) -> Array | InconvertibleTensorProto:
    with careful.reading(path):
        return load_tensor_from_event(events.read_event(root, path))


class DebugTensorDatum:
    """One execution of one debug op on one tensor.

    `timestamp` is in microseconds since the epoch, and `extended_timestamp` adds a suffix where two
    executions share it.
    """

    def __init__(
        self, dump_root: str | os.PathLike[str], debug_dump_rel_path: str | os.PathLike[str]
    ) -> None:
        self._root = Path(dump_root)
        self._describe(files.tensor_file(self._root, Path(os.path.normpath(debug_dump_rel_path))))
        self.file_path = os.path.join(dump_root, debug_dump_rel_path)

    def _describe(self, file: files.TensorFile) -> None:
        self.node_name, self.output_slot, self.debug_op = file.node, file.slot, file.debug_op
        self.tensor_name = f"{file.node}:{file.slot}"
        self.watch_key = f"{self.tensor_name}:{file.debug_op}"
        self.timestamp, self.extended_timestamp = file.timestamp, file.extended_timestamp
        self.device_name, self._path = file.device, file.path

    def __repr__(self) -> str:
        return f"<DebugTensorDatum {self.watch_key} on {self.device_name} at {self.timestamp}>"

    def get_tensor(self) -> Array | InconvertibleTensorProto:
        return _load(self._root, self._path)

    @property
    def dump_size_bytes(self) -> int | None:
        """None if the file is not there."""
        return self._path.stat().st_size if self._path.exists() else None


class RecordDatum(DebugTensorDatum):
    """A tensor of graphdbg's own format. It has no file of its own: `file_path` is its run's."""

    def __init__(
        self, run: Run, record: TensorRecord, folder: Path, device: str, debug_op: str = files.VALUE
    ) -> None:
        self._run, self._record, self.file_path = run, record, str(folder)
        time, node, slot = Datum(run, record).timestamp, record.node_name, record.output_slot
        self._describe(files.TensorFile(time, 0, node, slot, debug_op, device, str(time), folder))

    def get_tensor(self) -> Array | InconvertibleTensorProto:
        record = self._record
        if record.missing:
            return InconvertibleTensorProto(record.dtype, record.missing != Missing.UNINITIALIZED)
        value = self._run.value(record)
        return DERIVED[self.debug_op](value) if self.debug_op in DERIVED else value.copy()

    @property
    def dump_size_bytes(self) -> int:
        return self._record.size_bytes

    def derived(self, debug_op: str) -> "RecordDatum | None":
        """What that debug op would have written; None if the tensor has no numbers."""
        if self._record.missing or not is_numeric(self._run.value(self._record).dtype):
            return None
        return RecordDatum(self._run, self._record, self._path, self.device_name, debug_op)
