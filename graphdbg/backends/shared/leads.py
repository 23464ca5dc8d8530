"""Remembers the lines that made a NaN or an infinity outside the graph, for when one is fed.

NumPy warns of each such op. Before Python applies a warning filter, it calls `match` on the
filter's pattern. So a stand-in for the first filter's pattern hears even the warnings that the
program ignores, and NumPy's settings, the filters' effect and what is printed all stay the same.
"""

import atexit
import hashlib
import json
import multiprocessing
import os
import re
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Literal

from graphdbg.backends.shared.names import UniqueNames
from graphdbg.backends.shared.patches import Installation, patch
from graphdbg.backends.shared.stacks import (
    NotedStack,
    graph_with_sources,
    stack_of,
    users_namespaces,
)
from graphdbg.model.graph import LEAD, Graph, Node, Stack

_MOST_LEADS = 32
_NUMPY_WARNING = re.compile(
    r"(?:(invalid value)(?!.* cast)|divide by zero|overflow) encountered in (?:scalar )?(\w+)"
)
_leads: dict[object, tuple[float, Node]] = {}
"""By op and line, with the time at which it was last heard of. The latest comes last."""


def note(op: str, made: Literal["nan", "inf"]) -> None:
    """The program's current line has made such a value, with an op such as `torch.log`.

    Call it only if the op's own inputs were free of that value.
    """
    _remember(op, made, NotedStack(sys._getframe(1)).stack())


def note_earlier_warnings() -> None:
    """Python keeps each warning that it has shown in the globals of the module that caused it."""
    for names in users_namespaces():
        for key in list(names.get("__warningregistry__", ())):
            lead = _lead_in(key[0]) if isinstance(key, tuple) and names.get("__file__") else None
            if lead:
                _remember(*lead, stack_of([(names["__file__"], key[2], "<module>")]))


def _lead_in(warning: str) -> tuple[str, str] | None:
    found = _NUMPY_WARNING.fullmatch(warning)
    return found and (f"numpy.{found[2]}", "nan" if found[1] else "inf")


def _remember(op: str, made: str, stack: Stack) -> None:
    node = _node(op, made, stack)
    key = (op, made, node.location, node.library_location)
    if _leads.pop(key, None) is None and multiprocessing.parent_process():
        with suppress(OSError), open(_shared_file(), "a", opener=_private) as file:
            print(json.dumps([time.time(), op, made, [x[:3] for x in stack]]), file=file)
    _leads[key] = (time.time(), node)
    if len(_leads) > _MOST_LEADS:
        _leads.pop(next(iter(_leads.copy())), None)


def _node(op: str, made: str, stack: Stack) -> Node:
    return Node(op, op.rpartition(".")[2], attrs={LEAD: made}, stack=stack)


def heard_since(start: float) -> list[Node]:
    """The leads of this process and its children, the latest first."""
    heard = list(_leads.values())
    with suppress(OSError, ValueError):
        for when, op, made, stack in map(json.loads, _shared_file().read_text().splitlines()):
            heard.append((when, _node(op, made, stack_of(stack))))
    recent = [node for when, node in sorted(heard, key=lambda x: -x[0]) if when >= start]
    distinct = {(x.name, x.attrs[LEAD], x.location): x for x in recent if x.location}
    return list(distinct.values())[:_MOST_LEADS]


def added_to(graph: Graph, leads: list[Node]) -> Graph:
    """As nodes with no tensors, they go into a dump with their run."""
    names = UniqueNames(graph.nodes)
    nodes = [node._replace(name=names.take(node.name)) for node in leads]
    sources = {**graph_with_sources(nodes, graph.translation).sources, **graph.sources}
    return Graph([*graph.nodes.values(), *nodes], sources, graph.translation)


def _shared_file() -> Path:
    """Where child processes, such as data loaders, leave their leads. They inherit the key."""
    job = hashlib.sha256(multiprocessing.current_process().authkey).hexdigest()[:16]
    return Path(tempfile.gettempdir(), f"graphdbg-leads-{job}")


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0), 0o600)


@atexit.register
def _remove_shared_file() -> None:
    if not multiprocessing.parent_process():
        with suppress(OSError):
            _shared_file().unlink()


class _Listener:
    """Passes for a warning filter's pattern of messages, which may be None for any message."""

    def __init__(self, original: re.Pattern[str] | None) -> None:
        self.original, self.pattern = original, original.pattern if original else ""

    def match(self, message: str) -> object:
        lead, frame = _lead_in(message), sys._getframe().f_back
        if lead and frame and not str(frame.f_globals.get("__name__")).startswith("graphdbg."):
            with suppress(Exception):
                _remember(*lead, NotedStack(frame).stack())
        return self.original is None or self.original.match(message)

    def __eq__(self, other: object) -> bool:
        return self.original == getattr(other, "original", other)

    def __hash__(self) -> int:
        return hash(self.original)

    def __repr__(self) -> str:
        return repr(self.original)

    def __reduce__(self) -> Any:
        """scikit-learn sends the filters to its workers."""
        return (re.compile, (self.pattern, self.original.flags if self.original else 0))


def _listen(undoing: ExitStack) -> None:
    def take_first_place() -> None:
        filters: Any = warnings.filters
        if filters and isinstance(filters[0][1], re.Pattern | None):
            filters[0] = (filters[0][0], _Listener(filters[0][1]), *filters[0][2:])

    def leave() -> None:
        filters: Any = warnings.filters
        filters[:] = [(x[0], getattr(x[1], "original", x[1]), *x[2:]) for x in filters]

    # Python calls this private function after each change of the filters. It was renamed in 3.14.
    name = "_filters_mutated" if sys.version_info < (3, 14) else "_filters_mutated_lock_held"
    mutated = getattr(warnings, name)

    def on_change() -> None:
        mutated()
        take_first_place()

    undoing.callback(leave)
    patch(undoing, warnings, name, on_change)
    take_first_place()


NUMPY_WARNINGS = Installation(_listen)
