"""Which shared files a run uses, read from the first line of its index."""

import json
import re
from collections.abc import Collection, Iterable
from functools import cache, lru_cache
from pathlib import Path

from graphdbg.formats import careful
from graphdbg.model.errors import DumpError
from graphdbg.store import format1, layout

_START = b'{"uses":'
_HEAD_BYTES = 1024
_DIGEST = re.compile(rb'"([0-9a-f]{32})"')
_GONE = (DumpError, FileNotFoundError, NotADirectoryError)


def head_line(files: Iterable[str]) -> bytes:
    return b"%s%s,\n" % (_START, layout.encode_json(list(files)))


class Uses:
    """A run with no index uses nothing. Any other trouble is an OSError, as it may pass."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._of_graph = cache(self._graph_and_sources)

    def __call__(self, run: str) -> Collection[str]:
        try:
            with careful.open_inside(self._root, self._root / run / layout.INDEX) as file:
                head = file.read(_HEAD_BYTES)
                if head.startswith(_START):
                    rest = b"" if b"\n" in head else file.readline(layout.MAX_JSON_BYTES)
                    if files := _listed((head + rest).partition(b"\n")[0]):
                        return files
                    head += rest
                elif graph := format1.graph_of_index(head):
                    return self._of_graph(graph)
                return self._searched(head + file.read(layout.MAX_JSON_BYTES))
        except _GONE:
            return ()

    def _searched(self, text: bytes) -> set[str]:
        """For an index that was edited or damaged: whatever it may refer to."""
        files: set[str] = set()
        for digest in set(map(bytes.decode, _DIGEST.findall(text))):
            files.update(self._of_graph(digest), [layout.content_name(layout.VALUES, digest)])
        return files

    def _graph_and_sources(self, digest: str) -> list[str]:
        graph = layout.content_name(layout.GRAPHS, digest)
        try:
            with careful.open_inside(self._root, self._root / graph) as file:
                text = file.read(layout.MAX_JSON_BYTES)
        except _GONE:
            return [graph]
        digests = map(bytes.decode, _DIGEST.findall(text))
        return [graph, *{layout.content_name(layout.SOURCES, each) for each in digests}]


@lru_cache(16)  # most runs have the line of the one before, and can share one list
def _listed(line: bytes) -> frozenset[str]:
    try:
        return frozenset(careful.checked(str, json.loads(line[len(_START) : -1])))
    except (ValueError, TypeError, RecursionError):
        return frozenset()
