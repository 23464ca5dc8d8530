"""A graph and its source files, to and from JSON."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Generic, TypeVar

from graphdbg.backends.registry import translation_for
from graphdbg.formats import careful
from graphdbg.formats.careful import checked
from graphdbg.model.bulk import from_rows
from graphdbg.model.errors import DumpError
from graphdbg.model.graph import Forward, Frame, Graph, Kind, Node, Owner, Schema
from graphdbg.store import format1, layout

_Item = TypeVar("_Item", bound=Hashable)
_LEFT_OUT = "# (left out, to keep the dump under its cap)"
_MOST_LINES = 10**6


class Table(Generic[_Item]):
    """Numbers distinct items in the order in which they are first seen."""

    def __init__(self) -> None:
        self.items: dict[_Item, int] = {}

    def __call__(self, item: _Item) -> int:
        return self.items.setdefault(item, len(self.items))


def encode_graph(graph: Graph, source_digests: Mapping[str, str]) -> dict[str, Any]:
    frame_number: Table[Frame] = Table()
    stack_number: Table[tuple[Frame, ...]] = Table()
    schema_number: Table[Schema] = Table()
    nodes = list(graph.nodes.values())
    columns = {
        "name": [node.name for node in nodes],
        "op_type": [node.op_type for node in nodes],
        "inputs": [node.inputs for node in nodes],
        "control_inputs": [node.control_inputs for node in nodes],
        "kind": [node.kind for node in nodes],
        "device": [node.device for node in nodes],
        "attrs": [dict(node.attrs) for node in nodes],
        "stack": [stack_number(node.stack) for node in nodes],
        "forward": [
            node.forward and [*node.forward[:2], stack_number(node.forward.stack)] for node in nodes
        ],
        "aliases": [node.aliases for node in nodes],
        "writes": [node.writes for node in nodes],
        "schema": [schema_number(node.schema) for node in nodes],
    }
    stacks = [list(map(frame_number, stack)) for stack in stack_number.items]
    return {
        "framework": graph.translation.framework,
        "nodes": columns,
        "schemas": list(schema_number.items),
        "stacks": stacks,
        "frames": list(frame_number.items),
        "sources": source_digests,
    }


def read_graph(root: Path, digest: str) -> Graph:
    path = layout.content_path(root, layout.GRAPHS, digest)
    content = layout.read_json(root, path, named_by_content=True)
    with careful.reading(path):
        content = format1.upgraded_graph(content)
        frames = [
            Frame(str(file), int(line), str(function), Owner(owner))
            for file, line, function, owner in content["frames"]
        ]
        stacks = [tuple(map(frames.__getitem__, stack)) for stack in content["stacks"]]
        columns = content["nodes"]
        kinds = {kind.value: kind for kind in Kind}
        rows = zip(
            checked(str, columns["name"]),
            checked(str, columns["op_type"]),
            _name_lists(columns["inputs"]),
            _name_lists(columns["control_inputs"]),
            map(kinds.__getitem__, columns["kind"]),
            checked(str, columns["device"]),
            checked(dict, columns["attrs"]),
            map(stacks.__getitem__, columns["stack"]),
            (
                Forward(str(each[0]), str(each[1]), stacks[each[2]]) if each else None
                for each in columns["forward"]
            ),
            _name_lists(columns["aliases"]),
            _name_lists(columns["writes"]),
            _schemas(content),
            strict=True,
        )
        paths = {
            file: layout.content_path(root, layout.SOURCES, digest)
            for file, digest in content["sources"].items()
        }
        translation = translation_for(str(content["framework"]))
        return Graph(from_rows(Node, rows), _StoredSources(root, paths), translation)


def _schemas(content: Any) -> list[Schema]:
    columns = content["nodes"]
    distinct = [
        Schema(
            str(namespace), int(version), tuple(checked(int, positions)), tuple(checked(str, tags))
        )
        for namespace, version, positions, tags in content["schemas"]
    ]
    schemas = list(map(distinct.__getitem__, columns["schema"]))
    pairs = zip(schemas, columns["inputs"], strict=True)
    if any(each.positions and len(each.positions) != len(inputs) for each, inputs in pairs):
        raise ValueError("a node's schema does not fit its inputs")
    return schemas


def with_attrs(graph: Graph, attrs: Mapping[str, Any]) -> Graph:
    """The graph, with other attributes for some of its nodes."""
    checked(dict, list(attrs.values()))
    changed = [graph.nodes[name]._replace(attrs=each) for name, each in attrs.items()]
    return graph.with_nodes(changed) if changed else graph


def excerpt(lines: Sequence[str], numbers: Iterable[int]) -> dict[int, str]:
    """Some lines of a source file, by their numbers."""
    return {number: lines[number - 1] for number in numbers if 0 < number <= len(lines)}


def _source_lines(stored: Any) -> list[str]:
    if isinstance(stored, dict):
        last = min(max(map(int, stored), default=0), _MOST_LINES)
        stored = [stored.get(str(number), _LEFT_OUT) for number in range(1, last + 1)]
    return list(checked(str, stored))


def _name_lists(column: Any) -> Iterator[tuple[str, ...]]:
    checked(str, list(chain.from_iterable(checked(list, column))))
    return map(tuple, column)


class _StoredSources(Mapping[str, Sequence[str]]):
    """Source files, read from the dump when first asked for."""

    def __init__(self, root: Path, paths: Mapping[str, Path]) -> None:
        self._root = root
        self._paths = paths
        self._loaded: dict[str, Sequence[str]] = {}

    def __getitem__(self, file: str) -> Sequence[str]:
        if file not in self._loaded:
            path = self._paths[file]
            try:
                with careful.reading(path):
                    self._loaded[file] = _source_lines(
                        layout.read_json(self._root, path, named_by_content=True)
                    )
            except DumpError as error:
                return UnreadableSource(str(error))
        return self._loaded[file]

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)


class UnreadableSource(tuple[str, ...]):
    """No lines, and the reason. Views that only quote a line go on without it."""

    reason: str

    def __new__(cls, reason: str) -> "UnreadableSource":
        self = super().__new__(cls)
        self.reason = reason
        return self
