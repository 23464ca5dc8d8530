"""From the tracebacks of equations to Python stacks."""

import os
from collections.abc import Hashable
from types import CodeType, FrameType
from typing import Any, NamedTuple

import jax

from graphdbg.backends.jax import private
from graphdbg.backends.jax.graph.instructions import Provenance
from graphdbg.backends.shared.callers import DISGUISED
from graphdbg.backends.shared.stacks import frame_at
from graphdbg.model.graph import Stack

_JAX = os.path.join(jax.__path__[0], "")
_LINALG = os.path.join(_JAX, "_src", "lax", "linalg.py")
_PATCHES = os.path.join(os.path.dirname(private.__file__), "intercept", "patches.py")
_ENTRIES = ("bind", "cache_miss", "__call__")
"""Below JAX's functions of these names, an op and its derivative take different ways."""
_ON_THE_WAY = ("graphdbg.backends.", "jax.", "flax.nnx.", "equinox.", "functools")
"""The modules between a program's call and the jitted function."""


class _Place(NamedTuple):
    stack: Stack
    key: Hashable
    """The same for an op and for the ops of its derivative."""
    in_a_rule: bool
    """Whether it lies in a derivative rule that someone has written."""
    in_any_rule: bool
    """Or in one that JAX has for a function of its own."""
    factorization: str
    """The primitive of linear algebra that is bound here, if any."""


class Tracebacks:
    """Many equations share a traceback, so each is read once."""

    def __init__(self, caller: Stack) -> None:
        self._caller = caller
        self._places: dict[int, _Place] = {}

    def _of(self, context: Provenance) -> list[_Place]:
        tracebacks = [each for each in context.tracebacks if each is not None]
        for each in tracebacks:
            if id(each) not in self._places:
                self._places[id(each)] = _read(each)
        return [self._places[id(each)] for each in tracebacks]

    def stack(self, context: Provenance) -> Stack:
        return (*self._caller, *(frame for each in self._of(context) for frame in each.stack))

    def keys(self, context: Provenance) -> list[Hashable]:
        """That of the op itself, and then those of the calls that it lies in."""
        keys = tuple(each.key for each in self._of(context))
        return [keys[:count] for count in range(len(keys), 0, -1)]

    def is_in_a_rule(self, context: Provenance) -> bool:
        return any(each.in_a_rule for each in self._of(context))

    def is_in_any_rule(self, context: Provenance) -> bool:
        return any(each.in_any_rule for each in self._of(context))

    def factorization(self, context: Provenance) -> str:
        return "".join(each.factorization for each in self._of(context)[-1:])

    def function_of_jax(self, context: Provenance) -> str:
        """The one that the program has called, if the op lies inside its jaxpr."""
        places = self._of(context)
        is_inside = len(places) > 1 and all(x.file.startswith(_JAX) for x in places[-1].stack)
        return places[-1].stack[0].function.lstrip("_") if is_inside and places[-1].stack else ""


def _is_of_jax(code: CodeType) -> bool:
    return code.co_filename.startswith(_JAX)


def _read(traceback: Any) -> _Place:
    every = private.places_in(traceback)
    places = [x for x in every if x[0].co_name != DISGUISED and x[0].co_filename != _PATCHES]
    inside = [_is_of_jax(code) for code, _ in places]
    # Of JAX's own frames, only the first that the program has called tells anything.
    kept = [x for k, x in enumerate(places) if not (inside[k] and k and inside[k - 1])]
    own = [k for k, is_of_jax in enumerate(inside) if not is_of_jax]
    last = own[-1] if own else -1
    rules = (k for k, (code, _) in enumerate(places) if k < last and _runs_a_rule(code))
    rule = next(rules, None)
    if rule is not None:
        last = max((k for k in own if k < rule), default=-1)
    entries = (k for k in range(last + 1, len(places)) if places[k][0].co_name in _ENTRIES)
    outer = places[: next(entries, len(places))]
    key = tuple((id(code), offset) for code, offset in outer)
    binder = next((code.co_name for code, _ in outer[-1:] if code.co_filename == _LINALG), "")
    in_any_rule = any(_runs_a_rule(code) for code, _ in places)
    stack = tuple(frame_at(*each) for each in kept)
    return _Place(stack, key, rule is not None, in_any_rule, binder)


def _runs_a_rule(code: CodeType) -> bool:
    return code.co_name in ("_flatten_jvp", "_flatten_bwd") and _is_of_jax(code)


def frames_on_the_way(frame: FrameType) -> list[FrameType]:
    """From this one out to the program's call, which is the last."""
    frames = [frame]
    while (outer := frames[-1].f_back) and _is_on_the_way(frames[-1]):
        frames.append(outer)
    return frames


def _is_on_the_way(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return module.startswith(_ON_THE_WAY) or frame.f_code.co_name == DISGUISED
