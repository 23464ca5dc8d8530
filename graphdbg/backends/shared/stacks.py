"""Python stacks and their source files."""

import inspect
import linecache
import os
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from graphdbg.backends.registry import adapters
from graphdbg.model.graph import Frame, Graph, Node, Owner, Stack, Translation

_PACKAGE = Path(__file__).parents[2]
_DEMO = str(_PACKAGE / "cli" / "gan_demo.py")
_FRAMEWORKS = frozenset(["numpy"]).union(*(adapter.packages for adapter in adapters()))
_LAUNCHERS = frozenset(["_pytest", "pytest", "pluggy", "IPython", "ipykernel", "absl"])
_INSTALL_FOLDERS = frozenset(["site-packages", "dist-packages"])


@cache
def owner_of(file: str) -> Owner:
    if file == _DEMO:
        return Owner.USER
    parts = Path(file).parts
    for position, part in enumerate(parts[:-1]):
        if part in _INSTALL_FOLDERS:
            package = parts[position + 1]
            known = package in _FRAMEWORKS or package in _LAUNCHERS or package == _PACKAGE.name
            return Owner.FRAMEWORK if known else Owner.LIBRARY
    if file.startswith(("<frozen ", *_framework_folders(len(_FRAMEWORKS & sys.modules.keys())))):
        return Owner.FRAMEWORK
    return Owner.LIBRARY if file.startswith(tuple(site.getsitepackages())) else Owner.USER


@cache
def _framework_folders(frameworks_loaded: int) -> list[str]:
    folders = [str(_PACKAGE), sysconfig.get_path("stdlib"), sysconfig.get_path("scripts")]
    for name in _FRAMEWORKS:  # a framework that runs from its own checkout
        folders += getattr(sys.modules.get(name), "__path__", [])[:1]
    return [os.path.join(folder, "") for folder in folders]


@cache
def frame(file: str, line: int, function: str) -> Frame:
    return Frame(file, line, function, owner_of(file))


def stack_of(entries: Iterable[tuple[str, int, str]]) -> Stack:
    return tuple(frame(file, line or 0, function) for file, line, function in entries)


def stack_at(error: BaseException) -> Stack:
    frames = traceback.walk_tb(error.__traceback__)
    return stack_of((f.f_code.co_filename, line, f.f_code.co_name) for f, line in frames)


@lru_cache(4096)
def frame_at(code: CodeType, offset: int) -> Frame:
    """A frame's own f_lineno searches this table anew each time, which is too slow for each op."""
    line = next((line or 0 for start, end, line in code.co_lines() if start <= offset < end), 0)
    return frame(code.co_filename, line, code.co_name)


class NotedStack:
    """A stack, noted at the least cost. It holds no frame, since frames hold their tensors."""

    __slots__ = ("_places",)

    def __init__(self, innermost: FrameType | None) -> None:
        places: list[Any] = []
        while innermost is not None:
            places += (innermost.f_code, innermost.f_lasti)
            innermost = innermost.f_back
        self._places = places

    def stack(self) -> Stack:
        return tuple(map(frame_at, self._places[::2], self._places[1::2]))[::-1]


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13 the frame keeps a snapshot, which would keep its tensors alive."""
    snapshot = frame.f_locals
    found = dict(snapshot)
    is_ours_alone = sys.getrefcount(snapshot) <= 3 and frame.f_trace is None
    if type(snapshot) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and is_ours_alone:
        snapshot.clear()
    return found


_sources: dict[str, Sequence[str]] = {}


def source_of(file: str) -> Sequence[str]:
    """A file's lines as first seen, so that an edit during a long job does not shift them."""
    if file not in _sources:
        # linecache honours coding lines and BOMs, and knows notebook cells.
        _sources[file] = [line.rstrip("\r\n") for line in linecache.getlines(file)]
    return _sources[file]


def remember_sources() -> None:
    """Reads the user's files now, since the first capture may be days and many edits away."""
    files = {
        getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())
    }
    files |= {each.f_code.co_filename for each, _ in traceback.walk_stack(sys._getframe())}
    for file in files:
        if not isinstance(file, str) or not file.endswith(".py"):
            continue
        # The first test is only quicker than the second, for thousands of installed modules.
        if _INSTALL_FOLDERS.isdisjoint(file.split(os.sep)) and owner_of(file) == Owner.USER:
            source_of(file)


def graph_with_sources(nodes: Sequence[Node], translation: Translation) -> Graph:
    stacks = {id(node.stack): node.stack for node in nodes}
    stacks |= {id(node.forward.stack): node.forward.stack for node in nodes if node.forward}
    files = sorted({frame.file for stack in stacks.values() for frame in stack})
    sources = {file: lines for file in files if (lines := source_of(file))}
    return Graph(nodes, sources, translation)
