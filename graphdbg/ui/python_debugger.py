"""Opens Python's own debugger, or the one that PYTHONBREAKPOINT names, at an op of a run."""

import bdb
import cmd
import keyword
import linecache
import operator
import os
import re
import signal
import sys
import traceback
from contextlib import ExitStack, suppress
from functools import partial
from itertools import takewhile
from types import FrameType
from typing import Any

import numpy as np

from graphdbg.commands.state.resume import Visit
from graphdbg.model.errors import describe
from graphdbg.model.graph import Frame, Kind, Node
from graphdbg.model.run import Run
from graphdbg.system.notices import notify
from graphdbg.system.terminal import has_input, is_terminal

_NO_STEPPING = "The replay stands at this op, and cannot step. `up` and `down` move; `q` leaves."


def can_open() -> bool:
    """If not, it says why."""
    is_off = os.environ.get("PYTHONBREAKPOINT") == "0"
    if is_off or not has_input():
        reason = "PYTHONBREAKPOINT is 0" if is_off else "There is no terminal and no input"
        notify(f"{reason}, so Python's debugger is not opened.")
        return False
    return True


def open_at(visit: Visit) -> None:
    """Returns when the user leaves it. Nothing that goes wrong in it reaches the program."""
    node = _op_to_stop_at(visit.run, visit.node)
    try:
        if not _open_in_a_replay(visit, node):
            _open_on_the_inputs(visit.run, node)
    except Exception as error:
        notify(f"Python's debugger failed ({describe(error)}).")


def _op_to_stop_at(run: Run, node: Node) -> Node:
    """For a gradient its forward op, and for a feed or a weight the first op that uses it."""
    nodes = run.graph.nodes
    if node.forward and not node.is_hand_written:
        return nodes.get(node.forward.name, node)
    users = run.graph.recipients(node.name)
    is_given = node.kind is not Kind.OP or f"{node.name}:0" in run.feeds
    return nodes[users[0]] if users and is_given else node


def _open_in_a_replay(visit: Visit, node: Node) -> bool:
    here, opened = sys._getframe(), []

    def visitor() -> None:
        stack = (each for each, _ in traceback.walk_stack(sys._getframe()))
        frames = list(takewhile(lambda each: each is not here, stack))
        # The user's line may be outside the replay, as when it calls a library's model.
        for place in filter(None, (node.location, node.library_location)):
            if frame := next((each for each in frames if _stands_at(each, place)), None):
                opened.append(frame)
                notify(f"A replay has stopped just before {node.name}.")
                _break(place, frame.f_globals, dict(frame.f_locals), frame)
                return

    if visit.replay_to and node.location:
        visit.replay_to(node.name, visitor)
    return bool(opened)


def _stands_at(frame: FrameType, place: Frame) -> bool:
    code = frame.f_code
    is_in_the_file = code.co_filename == place.file or place.file.startswith("In[")  # a cell
    return is_in_the_file and (frame.f_lineno, code.co_name) == (place.line, place.function)


def _open_on_the_inputs(run: Run, node: Node) -> None:
    made, variables, meanings = run.by_name.get(f"{node.name}:0", []), dict[str, Any](), []
    # In a loop: the first execution that went wrong.
    record = max(made, key=lambda each: each.order in run.non_finite, default=None)
    inputs = [run.seen_by(record.order if record else len(run.records), x) for x in node.inputs]
    for given in dict.fromkeys(inputs or [record]):
        if given and not given.missing:
            name = _variable_for(given.tensor_name, variables)
            variables[name] = run.value(given)
            meanings.append(f"{name} ({given.tensor_name})")
    notify(
        f"No Python frame is left for {node.name}, so the variables are its inputs, as NumPy "
        f"arrays: {', '.join(meanings) or 'none was kept'}."
    )
    place = node.location or Frame("<graph>", 1, node.name)
    if (lines := run.graph.sources.get(place.file)) and not linecache.getlines(place.file):
        linecache.cache[place.file] = (0, None, [f"{each}\n" for each in lines], place.file)
    # They are globals too, since a comprehension sees no other names.
    _break(place, {"__name__": "__graphdbg__", "np": np, **variables}, variables, None)


def _variable_for(tensor: str, taken: dict[str, Any]) -> str:
    name = re.sub(r"\W+|^(?=\d)", "_", tensor.removesuffix(":0").rpartition("/")[2])
    while name in taken or name in ("", "np") or keyword.iskeyword(name):
        name += "_"
    return name


def _break(
    place: Frame, names: dict[str, Any], variables: dict[str, Any], frame: FrameType | None
) -> None:
    """Calls the breakpoint hook from a made-up frame at that place, with those variables.

    A hook such as pdb's only installs a tracer, which would stop at the next line to run. No line
    is to run, so the tracer is taken off again and is shown the frame. The calls go through `map`,
    since any Python code between them would be traced.
    """
    results: list[Any] = []

    def show_the_frame() -> None:
        _, tracer, _ = results
        debugger: Any = getattr(tracer, "__self__", None)
        while tracer:
            tracer(frame or sys._getframe(1), "line", None)
            if not _asks_for_a_step(debugger):
                break
            notify(_NO_STEPPING)
            debugger.set_step()

    calls: list[Any] = [_hook(), sys.gettrace, partial(sys.settrace, None), show_the_frame]
    start = partial(results.extend, map(operator.call, calls))
    code = compile("__graphdbg__()", place.file, "eval")
    code = code.replace(co_name=place.function, co_firstlineno=max(place.line, 1))
    with ExitStack() as leaving, suppress(bdb.BdbQuit):
        # Debuggers leave their hooks behind, and the program may go on.
        with suppress(ValueError, TypeError):  # off the main thread, or a handler that C installed
            signal.signal(signal.SIGINT, on_ctrl_c := signal.getsignal(signal.SIGINT))
            leaving.callback(signal.signal, signal.SIGINT, on_ctrl_c)
        leaving.callback(setattr, sys, "excepthook", sys.excepthook)
        leaving.callback(sys.settrace, sys.gettrace())
        for each, _ in traceback.walk_stack(sys._getframe()):
            leaving.callback(setattr, each, "f_trace", each.f_trace)
        sys.settrace(None)
        eval(code, {**names, "__graphdbg__": start}, variables)


def _hook() -> object:
    """From Python 3.14 on, pdb's own hook installs no tracer, and leaving it kills the process."""
    import pdb

    is_pdbs = sys.breakpointhook is sys.__breakpointhook__ and pdb.set_trace.__module__ == "pdb"
    is_unnamed = os.environ.get("PYTHONBREAKPOINT", "") in ("", "pdb.set_trace")
    return pdb.Pdb().set_trace if is_pdbs and is_unnamed else sys.breakpointhook


def _asks_for_a_step(debugger: Any) -> bool:
    # pudb returns in the same way when its input has run out. A line debugger quits then.
    can_ask = isinstance(debugger, cmd.Cmd) or is_terminal(sys.stdin)
    if not (can_ask and isinstance(debugger, bdb.Bdb)):
        return False
    return getattr(debugger, "stoplineno", -1) != -1 or debugger.stopframe is not debugger.botframe
