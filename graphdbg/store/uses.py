"""Which shared files a run uses, read from the start of its index."""

import json
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from graphdbg.formats import careful
from graphdbg.model.errors import DumpError
from graphdbg.store import layout

_START = b'{"uses":'
_HEAD_BYTES = 1024
_DIGEST = re.compile(rb'"([0-9a-f]{32})"')
_SESSION = re.compile(rb'"session":\s*"([^"]*)"')
_GONE = (DumpError, FileNotFoundError, NotADirectoryError)


def head_line(files: Iterable[str]) -> bytes:
    return b"%s%s,\n" % (_START, layout.encode_json(list(files)))


def session_of(folder: Path) -> str | None:
    """Which program wrote a run, without reading the run. None if that cannot be told."""
    with suppress(OSError):
        return _session_in(_head_of(folder.parent, folder.name)[1])
    return None


class Uses:
    """A run with no index uses nothing. Any other trouble is an OSError, as it may pass."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._of_graph = cache(self._graph_and_sources)

    def __call__(self, run: str) -> Collection[str]:
        files, text = _head_of(self._root, run)
        files, session = files or self._searched(text), _session_in(text)
        return files if session is None else with_history(files, session)

    def _searched(self, text: bytes) -> frozenset[str]:
        """For an index of format 1, or one that was edited or damaged: all that it may refer to."""
        files: set[str] = set()
        for digest in set(map(bytes.decode, _DIGEST.findall(text))):
            files.update(self._of_graph(digest), [layout.content_name(layout.VALUES, digest)])
        return frozenset(files)

    def _graph_and_sources(self, digest: str) -> list[str]:
        graph, text = layout.content_name(layout.GRAPHS, digest), b""
        with suppress(*_GONE), careful.open_inside(self._root, self._root / graph) as file:
            text = file.read(layout.MAX_JSON_BYTES)
        digests = map(bytes.decode, _DIGEST.findall(text))
        return [graph, *{layout.content_name(layout.SOURCES, each) for each in digests}]


def _head_of(root: Path, run: str) -> tuple[frozenset[str], bytes]:
    """The files that its first line lists, and the start of its index: all of it, if none."""
    with suppress(*_GONE), careful.open_inside(root, root / run / layout.INDEX) as file:
        line = file.readline(layout.MAX_JSON_BYTES)
        files = _listed(line) if line.startswith(_START) and line.endswith(b",\n") else frozenset()
        return files, line + file.read(_HEAD_BYTES if files else layout.MAX_JSON_BYTES)
    return frozenset(), b""


def _session_in(text: bytes) -> str | None:
    found = _SESSION.search(text)
    return found[1].decode(errors="replace") if found else None


# Most runs use what the one before did. The caches below let them share one set.
@lru_cache(16)
def with_history(files: frozenset[str], session: str) -> frozenset[str]:
    return files | {layout.history_name(session)}


@lru_cache(16)
def _listed(line: bytes) -> frozenset[str]:
    with suppress(DumpError), careful.reading(Path(layout.INDEX)):
        return careful.checked(frozenset[str], json.loads(line[len(_START) : -2]))
    return frozenset()
