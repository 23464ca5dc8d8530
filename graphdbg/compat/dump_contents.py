"""Loads what a `DebugDumpDir` shows, from either dump format."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from graphdbg.analysis.dumps import open_dump
from graphdbg.compat.dump_data import DebugTensorDatum, RecordDatum
from graphdbg.compat.dump_graph import Partition, wiring_of_graph_def, wiring_of_nodes
from graphdbg.formats.tfdbg import events, files
from graphdbg.formats.tfdbg.events import CoreMetadata
from graphdbg.model.errors import DumpError
from graphdbg.model.graph import Graph
from graphdbg.model.run import Missing
from graphdbg.store import layout

Content = TypeVar("Content")

_UNPLACED = "/job:localhost/replica:0/task:0/device:CPU:0"
_LISTED = (None, Missing.HANDLE, Missing.UNINITIALIZED)


@dataclass
class Contents:
    devices: list[str]
    data: list[DebugTensorDatum]
    partitions: dict[str, Partition]
    metadata: list[CoreMetadata]
    fetches: list[str]
    feed_keys: list[str]
    graph: Graph | None = None
    """Only graphdbg's own format stores the stacks that built the nodes."""


def load(dump_root: str, graph_defs: Sequence[Any]) -> Contents:
    folder = Path(dump_root)
    if files.is_run(folder):
        return _of_tfdbg(dump_root, graph_defs)
    if (folder / layout.MARKER).exists() or (folder / layout.INDEX).exists():
        return _of_graphdbg(folder)
    if files.is_root(folder):
        dump_root = os.path.join(dump_root, files.run_folders(folder)[-1][1].name)
    return _of_tfdbg(dump_root, graph_defs)


def _of_tfdbg(dump_root: str, graph_defs: Sequence[Any]) -> Contents:
    folder = Path(dump_root)
    found = files.scan(folder)

    def read(reader: Callable[[Path, Path], Content], paths: Iterable[Path]) -> Iterator[Content]:
        for path in paths:
            try:
                yield reader(folder, path)
            except DumpError as error:
                found.problems.append(str(error))

    partitions = {}
    for device in found.devices:
        newest_first = (path for owner, path in reversed(found.graphs) if owner == device)
        given = (each for each in graph_defs if any(node.device == device for node in each.node))
        graph_def = next(read(events.read_graph_def, newest_first), None) or next(given, None)
        if graph_def is not None:
            wiring = wiring_of_graph_def(graph_def)
            partitions[device] = Partition(device, wiring.nodes, wiring, graph_def)
    contents = Contents(
        found.devices,
        [DebugTensorDatum(dump_root, each.path.relative_to(folder)) for each in found.tensors],
        partitions,
        list(read(events.read_metadata, found.metadata)),
        list(read(events.read_message, found.fetches)),
        list(read(events.read_message, found.feed_keys)),
    )
    for problem in found.problems:
        warnings.warn(problem, stacklevel=4)
    return contents


def _of_graphdbg(folder: Path) -> Contents:
    dump = open_dump(folder)
    run = dump.latest
    path = (dump.chosen or dump.entries[-1]).path
    nodes = run.graph.nodes
    wiring = wiring_of_nodes(nodes.values())
    placed: dict[str, dict[str, None]] = {}
    for node in nodes.values():
        placed.setdefault(node.device or _UNPLACED, {})[node.name] = None
    outputs = [name for name in run.fetches if name not in nodes]
    targets = [name for name in run.fetches if name in nodes]
    return Contents(
        list(placed),
        [
            RecordDatum(run, record, path, nodes[record.node_name].device or _UNPLACED)
            for record in run.records
            if record.missing in _LISTED
        ],
        {device: Partition(device, names, wiring) for device, names in placed.items()},
        [CoreMetadata(-1, run.number, run.number - 1, list(run.feeds), outputs, targets)],
        [repr(list(run.fetches))],
        [repr(list(run.feeds) or None)],
        run.graph,
    )
