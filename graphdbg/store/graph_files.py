"""Which files a graph needs. Graphs that differ only in attributes share them."""

import weakref
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from graphdbg.model.graph import Frame, Graph
from graphdbg.store import layout
from graphdbg.store.graphs import encode_graph

_MOST_STRUCTURES = 32


class StoredGraph(NamedTuple):
    digest: str
    files: Mapping[str, bytes]
    """The graph's file and its sources, by path in the root. Kept, since a file may be removed."""
    attrs: bytes = b"{}"
    """JSON: the attributes of each node for which the file has others."""


class GraphFiles:
    def __init__(self, max_source_bytes: int) -> None:
        self._max_source_bytes = max_source_bytes
        self._known: weakref.WeakKeyDictionary[Graph, StoredGraph] = weakref.WeakKeyDictionary()
        self._structures: dict[str, tuple[StoredGraph, list[str]]] = {}

    def of(self, graph: Graph) -> StoredGraph:
        if graph not in self._known:
            self._known[graph] = self._encoded(graph)
        return self._known[graph]

    def _encoded(self, graph: Graph) -> StoredGraph:
        sources = self._fitted_sources(graph)
        content = encode_graph(graph, {file: digest for file, (digest, _) in sources.items()})
        attrs = content["nodes"]["attrs"]
        texts = list(map(repr, attrs))  # equality would take 1 for True, and 0.0 for -0.0
        bare = {**content, "nodes": {**content["nodes"], "attrs": None}}
        structure = layout.digest_of(layout.encode_json(bare))
        if known := self._structures.pop(structure, None):
            stored, before = self._structures[structure] = known
            rows = zip(graph.nodes, attrs, texts, before, strict=True)
            changed = {name: each for name, each, new, old in rows if new != old}
            return stored._replace(attrs=layout.encode_json(changed))
        data = layout.encode_json(content)
        digest = layout.digest_of(data)
        files = {layout.content_name(layout.SOURCES, key): text for key, text in sources.values()}
        stored = StoredGraph(digest, {**files, layout.content_name(layout.GRAPHS, digest): data})
        self._structures[structure] = (stored, texts)
        if len(self._structures) > _MOST_STRUCTURES:
            del self._structures[next(iter(self._structures))]
        return stored

    def _fitted_sources(self, graph: Graph) -> dict[str, tuple[str, bytes]]:
        """If they are too large, only the lines that stacks name: first of frameworks' files."""
        sources = {file: _encoded_source(tuple(lines)) for file, lines in graph.sources.items()}
        excess = sum(len(data) for _, data in sources.values()) - self._max_source_bytes
        if excess <= 0:
            return sources
        frames = _frames_by_file(graph)
        owners = {file: max((x.owner for x in frames[file]), default=0) for file in sources}
        for file in sorted(sources, key=lambda x: (owners[x], len(sources[x][1])), reverse=True):
            if excess <= 0:
                break
            data = layout.encode_json({x.line: graph.source_line(x) for x in sorted(frames[file])})
            excess -= len(sources[file][1]) - len(data)
            sources[file] = (layout.digest_of(data), data)
        return sources


@lru_cache(256)
def _encoded_source(lines: tuple[str, ...]) -> tuple[str, bytes]:
    """Its digest and its file. Each graph of a program has much the same sources."""
    data = layout.encode_json(lines)
    return layout.digest_of(data), data


def _frames_by_file(graph: Graph) -> defaultdict[str, list[Frame]]:
    stacks = {node.stack for node in graph.nodes.values()}
    stacks |= {node.forward.stack for node in graph.nodes.values() if node.forward}
    frames = defaultdict(list)
    for frame in set().union(*stacks):
        frames[frame.file].append(frame)
    return frames
