"""Gives each module of Flax's nnx a named scope. Linen and Keras open their own."""

import inspect
import sys
import threading
from contextlib import ExitStack
from functools import wraps
from typing import Any

import jax

from graphdbg.backends.shared.callers import call_from
from graphdbg.backends.shared.patches import patch
from graphdbg.model.ordering import reachable


class _Thread(threading.local):
    paths: dict[int, tuple[Any, ...]] | None = None
    """Of each module below the outermost one that is running."""
    current: tuple[Any, ...] = ()


_thread = _Thread()


def _in_a_scope(original: Any) -> Any:
    @wraps(original)
    def __call__(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        paths, outer = _thread.paths, _thread.current
        if paths is None or id(module) not in paths:  # under nnx.scan it is a copy of a known one
            found = sys.modules["flax.nnx"].iter_graph(module)
            root = (*outer, type(module).__name__)
            _thread.paths = {id(each): (*root, *path) for path, each in found}
        path = (_thread.paths or {})[id(module)]
        below = path[len(outer) :] if path[: len(outer)] == outer else path[-1:]
        _thread.current = path
        try:
            with ExitStack() as scopes:
                for part in below:
                    scopes.enter_context(jax.named_scope(str(part)))
                return call_from(sys._getframe(), original, module, *args, **kwargs)
        finally:
            _thread.paths, _thread.current = paths, outer

    return __call__


def scope_modules(undoing: ExitStack) -> None:
    base = getattr(sys.modules.get("flax.nnx"), "Module", None)
    if base is None:
        return
    for each in reachable([base], type.__subclasses__):
        if inspect.isfunction(vars(each).get("__call__")):
            patch(undoing, each, "__call__", _in_a_scope(each.__call__))
