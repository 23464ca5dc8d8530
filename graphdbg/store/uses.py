"""Which shared files a run uses, read from the start of its index."""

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
_SESSION = re.compile(rb'"session":\s*"([^"]*)"')
_GONE = (DumpError, FileNotFoundError, NotADirectoryError)


def head_line(files: Iterable[str]) -> bytes:
    return b"%s%s,\n" % (_START, layout.encode_json(list(files)))


def _head_of(root: Path, run: str) -> bytes:
    """Enough of its index to tell what it uses, and its session. Empty if it has no index."""
    try:
        with careful.open_inside(root, root / run / layout.INDEX) as file:
            head = file.read(_HEAD_BYTES)
            if head.startswith(_START):
                file.seek(0)
                head = file.readline(layout.MAX_JSON_BYTES) + file.read(_HEAD_BYTES)
            is_enough = _listed(head.partition(b"\n")[0]) or format1.graph_of_index(head)
            return head if is_enough else head + file.read(layout.MAX_JSON_BYTES)
    except _GONE:
        return b""


def _session_in(head: bytes) -> str | None:
    found = _SESSION.search(head)
    return found[1].decode(errors="replace") if found else None


def session_of(folder: Path) -> str | None:
    """Which program wrote a run, without reading the run. None if that cannot be told."""
    try:
        return _session_in(_head_of(folder.parent, folder.name))
    except OSError:
        return None


class Uses:
    """A run with no index uses nothing. Any other trouble is an OSError, as it may pass."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._of_graph = cache(self._graph_and_sources)

    def __call__(self, run: str) -> Collection[str]:
        head = _head_of(self._root, run)
        files = _listed(head.partition(b"\n")[0])
        if not files:
            graph = format1.graph_of_index(head)
            files = frozenset(self._of_graph(graph) if graph else self._searched(head))
        session = _session_in(head)
        return files if session is None else with_history(files, session)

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


# Most runs use what the one before did. The caches below let them share one set.
@lru_cache(16)
def with_history(files: frozenset[str], session: str) -> frozenset[str]:
    return files | {layout.history_name(session)}


def _listed(line: bytes) -> frozenset[str]:
    return _parsed(line[len(_START) : -1]) if line.startswith(_START) else frozenset()


@lru_cache(16)
def _parsed(text: bytes) -> frozenset[str]:
    try:
        return frozenset(careful.checked(str, json.loads(text)))
    except (ValueError, TypeError, RecursionError):
        return frozenset()
