"""One run's folder: its index and its shards."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from graphdbg.formats import careful
from graphdbg.formats.careful import checked
from graphdbg.model.bulk import collector_paused, from_rows
from graphdbg.model.errors import DumpError
from graphdbg.model.graph import Graph, Node
from graphdbg.model.notes import Note, code_of, note_of_old_dump
from graphdbg.model.run import Failure, Run, Skipped, TensorRecord, Timing
from graphdbg.model.spike import Leap, Spike
from graphdbg.model.values import Array, NonFinite, Summary, dtype_name, stored_bytes
from graphdbg.store import layout
from graphdbg.store.graph_files import StoredGraph
from graphdbg.store.graphs import Table, with_attrs
from graphdbg.store.shards import ShardReader, write_values
from graphdbg.store.uses import head_line
from graphdbg.store.weights import Weight

_Field = TypeVar("_Field")
_MAX_RANK = 64
_SPARSE_COLUMNS = ("missing", "source", "variable")


class RunEncoder:
    """Writes runs. A loop's runs often share one list of records, which is then encoded once."""

    def __init__(self) -> None:
        self._records: Sequence[TensorRecord] | None = None
        self._encoded_records = b""
        self._stored: list[int] = []
        self._measured: Sequence[TensorRecord] | None = None
        self._left_out: set[int] = set()
        self._size = 0

    def size_of(self, run: Run, weights: Mapping[int, Weight]) -> int:
        """Of the values in its own folder, at most."""
        if run.records is not self._measured or weights.keys() != self._left_out:
            self._left_out = set(weights)
            records = [record for record in run.with_values() if record.order not in weights]
            arrays = [run.load(record.order) for record in records]
            self._size = sum(map(stored_bytes, {id(array): array for array in arrays}.values()))
            is_fixed = all(record.dtype != "string" for record in records)
            self._measured = run.records if is_fixed else None
        return self._size + sum(map(stored_bytes, run.feeds.values()))

    def write(
        self,
        folder: Path,
        run: Run,
        graph: StoredGraph,
        weights: Mapping[int, Weight],
        uses: Collection[str],
    ) -> None:
        if run.records is not self._records:
            self._encoded_records = layout.encode_json(_columns(run.records))
            self._stored = [record.order for record in run.with_values()]
            self._records = run.records
        own = [k for k in self._stored if k not in weights] if weights else self._stored
        values = list(map(run.load, own))
        feeds = dict(run.feeds)
        places = write_values(folder, [*values, *feeds.values()])
        fed = zip(feeds.items(), places[len(values) :], strict=True)
        stored: Sequence[object] = places[: len(values)]
        if weights:
            rest = iter(stored)
            stored = [weights[k].place if k in weights else next(rest) for k in self._stored]
        index = {
            "number": run.number,
            "started": run.started,
            "session": run.session,
            "step": run.step,
            "micro_batch": run.micro_batch,
            "position": run.position,
            "skipped": run.skipped,
            "graph": graph.digest,
            "fetches": run.fetches,
            "feeds": {name: [dtype_name(v.dtype), v.shape, place] for (name, v), place in fed},
            "error": run.error,
            "notes": run.notes,
            "note_codes": list(map(code_of, run.notes)),
            "loss": run.loss,
            "batch": dict(run.batch),
            "loss_scale": layout.json_number(run.loss_scale),
            "unreproduced": run.unreproduced,
            "timings": run.timings,
            "places": stored,
            "non_finite": dict(run.non_finite),
            "summaries": dict(run.summaries),
        }
        if run.spike:
            index["spike"] = _spike_json(run.spike)
        fields = layout.encode_json(index)[1:-1]
        text = b'%s,"attrs":%s,"tensors":%s}' % (fields, graph.attrs, self._encoded_records)
        layout.write_private(folder / layout.INDEX, head_line(uses), text)


def _optional(convert: Callable[[Any], _Field], stored: Any) -> _Field | None:
    return None if stored is None else convert(stored)


def _notes(index: Any) -> list[str]:
    texts = checked(str, index["notes"])
    if "note_codes" not in index:
        return list(map(note_of_old_dump, texts))
    pairs = zip(checked(str, index["note_codes"]), texts, strict=True)
    return [Note(code, text) if code else text for code, text in pairs]


def _spike_json(spike: Spike) -> dict[str, Any]:
    def rows(leaps: Sequence[Leap]) -> list[Any]:
        return [[each.name, *map(layout.json_number, each[1:])] for each in leaps]

    return {
        "leaps": rows(spike.leaps),
        "loss": layout.json_number(spike.loss),
        "gradients": rows(spike.gradients),
    }


def _spike(stored: Any) -> Spike:
    def leaps(rows: Any) -> tuple[Leap, ...]:
        return tuple(Leap._make([str(each[0]), *map(float, each[1:])]) for each in rows)

    loss = _optional(float, stored["loss"])
    return Spike(leaps(stored["leaps"]), loss, leaps(stored["gradients"]))


def _columns(records: Sequence[TensorRecord]) -> dict[str, Any]:
    type_number: Table[tuple[str, tuple[int, ...] | None]] = Table()
    return {
        "node": [record.node_name for record in records],
        "slot": [record.output_slot for record in records],
        "iteration": [record.iteration for record in records],
        "type": [type_number((record.dtype, record.shape)) for record in records],
        "types": list(type_number.items),
        "microseconds": [record.microseconds for record in records],
        "missing": {record.order: record.missing for record in records if record.missing},
        "source": {record.order: record.source for record in records if record.source},
        "variable": {record.order: record.variable for record in records if record.variable},
    }


@collector_paused()
def read_run(root: Path, folder: Path, graph_for: Callable[[str], Graph]) -> Run:
    path = folder / layout.INDEX
    index = layout.read_json(root, path)
    shards = ShardReader(root, folder)
    with careful.reading(path):
        columns = index["tensors"]
        records = _records(columns, columns["types"])
        notes = _notes(index)
        try:
            graph = with_attrs(graph_for(index["graph"]), index.get("attrs", {}))
        except DumpError as damage:
            graph = Graph(Node(name, "?") for name in columns["node"])
            notes.append(f"{damage} The run's values are here, but not its graph.")
        if not graph.nodes.keys() >= set(columns["node"]):
            raise ValueError("it names a node that its graph lacks")
        stored = (record.order for record in records if not record.missing)
        places = dict(zip(stored, index["places"], strict=True))

        def load(order: int) -> Array:
            record = records[order]
            return shards.read(record.tensor_name, places[order], record.dtype, record.shape or ())

        error, micro_batch, skipped = index["error"], index.get("micro_batch"), index.get("skipped")
        return Run(
            graph,
            records,
            load,
            fetches=tuple(checked(str, index["fetches"])),
            feeds=_StoredFeeds(shards, index["feeds"]),
            error=error and Failure(str(error[0]), str(error[1]), error[2] and str(error[2])),
            notes=tuple(notes),
            number=int(index["number"]),
            started=float(index["started"]),
            session=str(index["session"]),
            step=_optional(int, index.get("step")),
            loss=_optional(str, index.get("loss")),
            batch={name: _optional(int, axis) for name, axis in index.get("batch", {}).items()},
            loss_scale=_optional(float, index.get("loss_scale")),
            micro_batch=None if micro_batch is None else (int(micro_batch[0]), int(micro_batch[1])),
            position=str(index.get("position", "")),
            skipped=None if skipped is None else Skipped(float(skipped[0]), int(skipped[1])),
            spike=_spike(index["spike"]) if index.get("spike") else None,
            unreproduced=tuple(checked(str, index["unreproduced"])),
            timings=[
                Timing._make([*map(str, each[:3]), *map(float, each[3:])])
                for each in index["timings"]
            ],
            counted=_counts(index["non_finite"], records),
            summaries={int(order): _summary(each) for order, each in index["summaries"].items()},
        )


def _counts(entries: Any, records: Sequence[TensorRecord]) -> dict[int, NonFinite]:
    places = list(map(int, entries))
    checked(int, list(chain.from_iterable(entries.values())))
    found = dict(zip(places, map(NonFinite._make, entries.values()), strict=True))
    kinds = {(records[k].dtype, records[k].shape, counts.first) for k, counts in found.items()}
    for dtype, shape, first in kinds:
        is_inside = shape is None or -1 <= first < math.prod(shape)
        if not is_inside or not dtype.startswith(("float", "bfloat", "complex")):
            raise ValueError(f"it counts faults that {dtype} {shape} cannot have")
    if min(places, default=0) < 0:
        raise ValueError("it counts the faults of a record that it lacks")
    return found


def _summary(fields: list[Any]) -> Summary:
    moments = (None if field is None else float(field) for field in fields[3:])
    return Summary._make([*map(int, fields[:3]), *moments])


def _shape(shape: Any) -> tuple[int, ...]:
    if len(checked(int, shape)) > _MAX_RANK or not all(0 <= size < 1 << 62 for size in shape):
        raise ValueError(f"a shape has a bad size or over {_MAX_RANK} dimensions")
    return tuple(shape)


def _records(columns: Any, types: Any) -> list[TensorRecord]:
    dtypes = [str(dtype) for dtype, _ in types]
    shapes = [None if shape is None else _shape(shape) for _, shape in types]
    size = len(columns["node"])
    sparse: dict[str, list[Any]] = {name: [None] * size for name in _SPARSE_COLUMNS}
    for name, column in sparse.items():
        for order, item in columns[name].items():
            column[int(order)] = (str(item[0]), int(item[1])) if name == "source" else str(item)
    rows = zip(
        range(size),
        checked(str, columns["node"]),
        checked(int, columns["slot"]),
        checked(int, columns["iteration"]),
        map(dtypes.__getitem__, columns["type"]),
        map(shapes.__getitem__, columns["type"]),
        *sparse.values(),
        checked(int, columns["microseconds"], optional=True),
        strict=True,
    )
    return from_rows(TensorRecord, rows)


class _StoredFeeds(Mapping[str, Array]):
    def __init__(self, shards: ShardReader, entries: Any) -> None:
        self._shards = shards
        self._entries = {
            name: (place, str(dtype), _shape(shape))
            for name, (dtype, shape, place) in entries.items()
        }

    def __getitem__(self, name: str) -> Array:
        return self._shards.read(name, *self._entries[name])

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
