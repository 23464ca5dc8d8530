"""One run's folder: its index and its shards."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, get_type_hints

from msgspec import Meta

from graphdbg.formats import careful
from graphdbg.formats.careful import LazyMapping, checked
from graphdbg.model.bulk import collector_paused, from_rows
from graphdbg.model.errors import DumpError
from graphdbg.model.graph import Graph, Node
from graphdbg.model.notes import Note, code_of, note_of_old_dump
from graphdbg.model.run import Run, TensorRecord, Timing
from graphdbg.model.spike import Spike
from graphdbg.model.values import Array, NonFinite, Summary, dtype_name, stored_bytes
from graphdbg.store import layout
from graphdbg.store.authorship import note_read, signature
from graphdbg.store.graph_files import StoredGraph
from graphdbg.store.graphs import Table, with_attrs
from graphdbg.store.shards import ShardReader, write_values
from graphdbg.store.weights import StoredWeight

_FACTS = (
    "number", "started", "session", "step", "micro_batch", "position", "skipped", "fetches",
    "error", "loss", "batch", "loss_scale", "unreproduced",
)  # fmt: skip
"""The fields of `Run` that an index has under their own names. Older dumps lack some."""
_TYPES = get_type_hints(Run)
_SPARSE_COLUMNS: dict[str, Any] = {
    "missing": dict[int, str],
    "source": dict[int, tuple[str, int]],
    "variable": dict[int, str],
}
_Shape = Annotated[tuple[Annotated[int, Meta(ge=0, lt=1 << 62)], ...], Meta(max_length=64)]


class RunEncoder:
    """Writes runs. A loop's runs often share one list of records, which is then encoded once."""

    def __init__(self) -> None:
        self._records: Sequence[TensorRecord] | None = None
        self._encoded_records = b""
        self._stored: list[int] = []
        self._measured: Sequence[TensorRecord] | None = None
        self._left_out: set[int] = set()
        self._size = 0

    def size_of(self, run: Run, weights: Mapping[int, StoredWeight]) -> int:
        """An upper bound on the bytes of the values in the run's own folder."""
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
        weights: Mapping[int, StoredWeight],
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
            **layout.with_text_for_nan({name: getattr(run, name) for name in _FACTS}),
            "graph": graph.digest,
            "signature": signature(graph.digest, run.session),
            "feeds": {name: [dtype_name(v.dtype), v.shape, place] for (name, v), place in fed},
            "notes": run.notes,
            "note_codes": list(map(code_of, run.notes)),
            "timings": run.timings,
            "places": stored,
            "non_finite": dict(run.non_finite),
            "summaries": dict(run.summaries),
        }
        if run.spike:
            index["spike"] = layout.with_text_for_nan(run.spike._asdict())
        parts = (layout.encode_json(list(uses)), layout.encode_json(index)[1:-1], graph.attrs)
        text = b'{"uses":%s,\n%s,"attrs":%s,"tensors":%s}' % (*parts, self._encoded_records)
        with layout.create_private(folder / layout.INDEX) as file:
            file.write(layout.sealed(text))


def _notes(index: Any) -> list[str]:
    texts = checked(list[str], index["notes"])
    if "note_codes" not in index:
        return list(map(note_of_old_dump, texts))
    pairs = zip(checked(list[str], index["note_codes"]), texts, strict=True)
    return [Note(code, text) if code else text for code, text in pairs]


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
        records = _records(columns)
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

        note_read(path, index, index.get("session", ""))
        spike = index.get("spike")
        return Run(
            graph,
            records,
            load,
            feeds=_feeds(shards, index["feeds"]),
            notes=tuple(notes),
            spike=checked(Spike, [spike[key] for key in Spike._fields]) if spike else None,
            timings=checked(list[Timing], index["timings"]),
            counted=_counts(index["non_finite"], records),
            summaries=checked(dict[int, Summary], index["summaries"]),
            **{name: checked(_TYPES[name], index[name]) for name in _FACTS if name in index},
        )


def _counts(entries: Any, records: Sequence[TensorRecord]) -> dict[int, NonFinite]:
    found = checked(dict[int, NonFinite], entries)
    kinds = {(records[k].dtype, records[k].shape, counts.first) for k, counts in found.items()}
    for dtype, shape, first in kinds:
        is_inside = shape is None or -1 <= first < math.prod(shape)
        if not is_inside or not dtype.startswith(("float", "bfloat", "complex")):
            raise ValueError(f"it counts faults that {dtype} {shape} cannot have")
    if min(found, default=0) < 0:
        raise ValueError("it counts the faults of a record that it lacks")
    return found


def _records(columns: Any) -> list[TensorRecord]:
    types = checked(list[tuple[str, _Shape | None]], columns["types"])
    dtypes, shapes = [dtype for dtype, _ in types], [shape for _, shape in types]
    orders = range(len(columns["node"]))
    rows = zip(
        orders,
        checked(list[str], columns["node"]),
        checked(list[int], columns["slot"]),
        checked(list[int], columns["iteration"]),
        map(dtypes.__getitem__, columns["type"]),
        map(shapes.__getitem__, columns["type"]),
        *(map(checked(kind, columns[name]).get, orders) for name, kind in _SPARSE_COLUMNS.items()),
        checked(list[int | None], columns["microseconds"]),
        strict=True,
    )
    return from_rows(TensorRecord, rows)


def _feeds(shards: ShardReader, stored: Any) -> Mapping[str, Array]:
    entries = checked(dict[str, tuple[str, _Shape, Any]], stored).items()
    return LazyMapping(
        {name: partial(shards.read, name, at, dtype, shape) for name, (dtype, shape, at) in entries}
    )
