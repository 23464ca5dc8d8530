"""A graph and its source files, to and from JSON."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from types import GenericAlias
from typing import Any, Generic, TypeVar, get_type_hints

from graphdbg.backends.registry import translation_for
from graphdbg.formats import careful
from graphdbg.formats.careful import LazyMapping, checked
from graphdbg.model.bulk import from_rows
from graphdbg.model.errors import DumpError
from graphdbg.model.graph import Forward, Frame, Graph, Node, Schema
from graphdbg.store import format1, layout

_Item = TypeVar("_Item", bound=Hashable)
_COLUMNS: dict[str, Any] = {
    name: GenericAlias(list, kind) for name, kind in get_type_hints(Node).items()
}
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
    columns = {name: list(map(attrgetter(name), nodes)) for name in Node._fields}
    columns["attrs"] = [dict(node.attrs) for node in nodes]
    columns["stack"] = [stack_number(node.stack) for node in nodes]
    columns["forward"] = [x and [*x[:2], stack_number(x.stack)] for x in columns["forward"]]
    columns["schema"] = [schema_number(node.schema) for node in nodes]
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
    path = root / layout.content_name(layout.GRAPHS, digest)
    content = layout.read_json(root, path)
    with careful.reading(path):
        content = format1.upgraded_graph(content)
        frames = checked(list[Frame], content["frames"])
        stacks = [tuple(map(frames.__getitem__, stack)) for stack in content["stacks"]]
        schemas = checked(list[Schema], content["schemas"])
        columns = content["nodes"]
        forwards = checked(list[tuple[str, str, int] | None], columns["forward"])
        own = {
            "stack": map(stacks.__getitem__, columns["stack"]),
            "forward": (each and Forward(*each[:2], stacks[each[2]]) for each in forwards),
            "schema": map(schemas.__getitem__, columns["schema"]),
        }
        fields = (own.get(name) or checked(kind, columns[name]) for name, kind in _COLUMNS.items())
        nodes = from_rows(Node, zip(*fields, strict=True))
        if any(len(x.schema.positions) not in (0, len(x.inputs)) for x in nodes):
            raise ValueError("a node's schema does not fit its inputs")
        read = cache(partial(_read_source, root))
        digests = checked(dict[str, str], content["sources"])
        sources = LazyMapping({file: partial(read, each) for file, each in digests.items()})
        return Graph(nodes, sources, translation_for(str(content["framework"])))


def with_attrs(graph: Graph, attrs: Mapping[str, Any]) -> Graph:
    """The graph, with other attributes for some of its nodes."""
    attrs = checked(dict[str, dict[str, Any]], attrs)
    changed = [graph.nodes[name]._replace(attrs=each) for name, each in attrs.items()]
    return graph.with_nodes(changed) if changed else graph


def _read_source(root: Path, digest: str) -> Sequence[str]:
    try:
        with careful.reading(root / layout.SOURCES):
            stored = layout.read_json(root, root / layout.content_name(layout.SOURCES, digest))
            if isinstance(stored, dict):  # an excerpt
                last = min(max(map(int, stored), default=0), _MOST_LINES)
                stored = [stored.get(str(number), _LEFT_OUT) for number in range(1, last + 1)]
            return checked(list[str], stored)
    except DumpError as error:
        return UnreadableSource(str(error))


class UnreadableSource(tuple[str, ...]):
    """No lines, and the reason. Views that only quote a line go on without it."""

    reason: str

    def __new__(cls, reason: str) -> "UnreadableSource":
        self = super().__new__(cls)
        self.reason = reason
        return self
