"""Finds the names of the arguments that Equinox and `pmap` flatten before they call `jit`."""

import inspect
import re
from collections.abc import Sequence
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

from graphdbg.backends.jax import private
from graphdbg.backends.jax.graph import paths
from graphdbg.model.ordering import grouped

_EQUINOX_RESULT = re.compile(r"result/1(?=/|$)")


class WrappedCall(NamedTuple):
    function: Any
    """The program's own. None for a module, whose first weights must not be kept alive."""
    names: dict[int, str]
    """By the places of the jitted function's leaves."""
    is_of_equinox: bool

    def result_name(self, name: str) -> str:
        """`filter_jit` returns a marker before the program's own result."""
        if not self.is_of_equinox:
            return name
        return "marker" if name == "result/0" else _EQUINOX_RESULT.sub("result", name, 1)


def call_in(frames: Sequence[FrameType], leaves: Sequence[Any]) -> WrappedCall | None:
    """The outermost wrapper still has the same arrays, in the program's own structures."""
    for frame in reversed(frames):
        with suppress(AttributeError, LookupError, TypeError, ValueError):  # an unknown version
            if (call := private.wrapped_call(frame)) is None:
                continue
            function, args, kwargs = call
            bound = inspect.signature(function).bind(*args, **kwargs)
            trees = [*bound.arguments.items(), (getattr(function, "__name__", "model"), function)]
            known = grouped((id(leaf), name) for name, leaf in paths.named_leaves(trees))
            names = {k: known[id(x)].pop(0) for k, x in enumerate(leaves) if known.get(id(x))}
            function = function if inspect.isfunction(function) else None
            return WrappedCall(function, names, frame.f_globals["__name__"] == "equinox._jit")
    return None
