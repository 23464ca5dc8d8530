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

LAUNCHERS = frozenset(["_pytest", "pytest", "pluggy", "IPython", "ipykernel", "absl"])
"""They run the program, and their lines and loops are not its own."""
_PACKAGE = Path(__file__).parents[2]
_DEMO = str(_PACKAGE / "cli" / "gan_demo.py")
_FRAMEWORKS = frozenset(["numpy"]).union(*(adapter.packages for adapter in adapters()))
_INSTALL_FOLDERS = frozenset(["site-packages", "dist-packages"])
_MOST_KEPT_FRAMES = 4096


@cache
def owner_of(file: str) -> Owner:
    if file == _DEMO:
        return Owner.USER
    parts = Path(file).parts
    for position, part in enumerate(parts[:-1]):
        if part in _INSTALL_FOLDERS:
            package = parts[position + 1]
            known = package in _FRAMEWORKS or package in LAUNCHERS or package == _PACKAGE.name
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


def frame(file: str, line: int, function: str) -> Frame:
    return _frame((_is_cell(file) and _cell_name(file)) or file, line, function)


@cache
def _frame(file: str, line: int, function: str) -> Frame:
    return Frame(file, line, function, owner_of(file))


def _cell_label(file: str) -> str | None:
    """`In[3]`, if IPython made up this file name for a cell."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    name_of = getattr(getattr(shell, "compile", None), "format_code_name", None)
    label = name_of and name_of(file)
    return str(label[1]) if label else None


@cache
def _is_cell(file: str) -> bool:
    return _cell_label(file) is not None


_cell_files: dict[str, str] = {}


def _cell_name(file: str) -> str | None:
    """Asked anew each time, since a cell that is run again keeps its file and gets a new number."""
    name = _cell_label(file)
    # A cell that is kept out of the history, as by %%capture, shares its number with another.
    if name is None or _cell_files.setdefault(name, file) != file:
        return None
    _sources[name] = source_of(file)
    return name


def stack_of(entries: Iterable[tuple[str, int, str]]) -> Stack:
    return tuple(frame(file, line or 0, function) for file, line, function in entries)


def users_line() -> Frame | None:
    """Where the user's own code is now."""
    for each, line in traceback.walk_stack(None):
        if owner_of(each.f_code.co_filename) is Owner.USER:
            return frame(each.f_code.co_filename, line, each.f_code.co_name)
    return None


def stack_at(error: BaseException) -> Stack:
    frames = traceback.walk_tb(error.__traceback__)
    return stack_of((f.f_code.co_filename, line, f.f_code.co_name) for f, line in frames)


def drop_own_frames(error: BaseException) -> None:
    """Cuts graphdbg's own frames off the end of an error's traceback."""
    last = entry = error.__traceback__
    while last and entry and (entry := entry.tb_next):
        if not Path(entry.tb_frame.f_code.co_filename).is_relative_to(_PACKAGE):
            last = entry
    if last:
        last.tb_next = None


_frames_at: dict[tuple[int, int], tuple[Frame, CodeType]] = {}
"""By the code's identity: dynamo's cannot be hashed, and that of two files can be equal."""


def frame_at(code: CodeType, offset: int) -> Frame:
    """Finds an instruction's line, with a cache, since `f_lineno` is too slow for each op."""
    if known := _frames_at.get((id(code), offset)):
        return known[0]
    line = next((line or 0 for start, end, line in code.co_lines() if start <= offset < end), 0)
    found = frame(code.co_filename, line, code.co_name)
    if len(_frames_at) >= _MOST_KEPT_FRAMES:
        _frames_at.clear()
    _frames_at[id(code), offset] = found, code  # while the code is held, no other has its id
    return found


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


def users_namespaces() -> list[dict[str, Any]]:
    """The globals of the user's own modules, and of the user's code that is running."""
    modules = map(sys.modules.get, _users_modules(len(sys.modules)))
    frames = (each for each, _ in traceback.walk_stack(sys._getframe()))
    running = [each.f_globals for each in frames if _is_users_file(each.f_code.co_filename)]
    return [*(vars(each) for each in modules if each), *running]


@lru_cache(1)
def _users_modules(modules_loaded: int) -> list[str]:
    """There may be thousands to go through."""
    names = ((name, getattr(each, "__dict__", {})) for name, each in list(sys.modules.items()))
    return [name for name, known in names if _is_users_file(known.get("__file__"))]


def _is_users_file(file: object) -> bool:
    if not (isinstance(file, str) and file.endswith(".py")):
        return False
    # The first test is only quicker than the second.
    return _INSTALL_FOLDERS.isdisjoint(file.split(os.sep)) and owner_of(file) is Owner.USER


def remember_sources() -> None:
    """Reads the user's files now, since the first capture may be days and many edits away."""
    for names in users_namespaces():
        if _is_users_file(names.get("__file__")):
            source_of(names["__file__"])


def graph_with_sources(nodes: Sequence[Node], translation: Translation) -> Graph:
    stacks = {id(node.stack): node.stack for node in nodes}
    stacks |= {id(node.forward.stack): node.forward.stack for node in nodes if node.forward}
    files = sorted({frame.file for stack in stacks.values() for frame in stack})
    sources = {file: lines for file in files if (lines := source_of(file))}
    return Graph(nodes, sources, translation)
