"""What graphdbg remembers of a traced function, for just as long as the function lives.

A seeded random op keeps its place in its stream inside the runtime's instance of the function, and
a copy of the function would start that stream anew. So such a function is copied only if it has
never run, and from then on the copy makes all its calls, even after the watching has ended.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from graphdbg.backends.tensorflow import private

_ATTRIBUTE = "_graphdbg_functions"


@dataclass
class FunctionState:
    has_never_run: bool = False
    is_planned: bool = False
    plan: Any = None
    """None for a function that goes unchecked."""
    copy: Any = None
    """The instrumented copy, if that has to make the unwatched calls too."""


def state_of(function: Any) -> FunctionState:
    # By name, since under a gradient tape one graph has several functions.
    if not hasattr(function.graph, _ATTRIBUTE):
        setattr(function.graph, _ATTRIBUTE, {})
    states: dict[bytes, FunctionState] = getattr(function.graph, _ATTRIBUTE)
    if function.name not in states:
        states[function.name] = FunctionState()
    return states[function.name]


def note_made(function: Any) -> None:
    graph = private.traced_graph(function)
    if graph is not None and function.name not in getattr(graph, _ATTRIBUTE, ()):
        state_of(function).has_never_run = True


def call_unwatched(function: Any, call: Callable[[Any], Sequence[Any]]) -> Any:
    """Makes an eager call that is no run. `call` is given the function, or else its copy."""
    if private.traced_graph(function) is None:
        return call(function)
    state = state_of(function)
    if state.copy:
        return state.copy.call(function, call)[0]
    state.has_never_run = False
    return call(function)
