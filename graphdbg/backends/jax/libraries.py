"""Names from the libraries on top of JAX. Flax's linen and Keras make named scopes themselves."""

import inspect
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from types import FrameType
from typing import Any

import jax

from graphdbg.backends.jax import private
from graphdbg.backends.shared import keras
from graphdbg.backends.shared.patches import Installation, patch
from graphdbg.model.ordering import reachable

_KERAS_STATE = {
    2: ("trainable_variables", "non_trainable_variables"),
    3: ("trainable_variables", "non_trainable_variables", "metrics_variables"),
    4: ("trainable_variables", "non_trainable_variables", "optimizer", "metrics_variables"),
}
"""The lists in the `state` of predict, evaluate and fit, by their number."""
_ON_THE_WAY = ("graphdbg.backends.", "jax.", "flax.nnx.", "equinox.")
"""The modules between a program's call and the jitted function."""


def calling_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_ON_THE_WAY):
        frame = frame.f_back
    return frame


def running_keras_model() -> Any:
    models = (known.get("self") for _, known in keras.keras_frames(sys._getframe()))
    return next((each for each in models if hasattr(each, "metrics_variables")), None)


def keras_variables(model: Any, names: Sequence[str], in_tree: Any) -> dict[int, Any]:
    """The variable at each place in the arguments of one of Keras's own steps."""
    places = [k for k, name in enumerate(names) if name.startswith("state/")]
    parts = (
        _KERAS_STATE.get(len(in_tree.children()[0].children()[0].children()), ()) if places else ()
    )
    lists = (getattr(model, part, ()) for part in parts)
    variables = [x for each in lists for x in getattr(each, "variables", each) or ()]
    if len(variables) != len(places):
        return {}
    return dict(zip(places, variables, strict=True))


def keras_models(candidates: Iterable[Any]) -> list[Any]:
    classes = keras.layer_classes("jax")
    return [each for each in candidates if issubclass(type(each), classes)]


def keras_layers(models: Iterable[Any]) -> dict[str, keras.Layer]:
    """Each by its path."""
    return {path: layer for each in models for path, layer in keras.layers_by_path(each)}


class _Thread(threading.local):
    paths: dict[int, tuple[Any, ...]] | None = None
    """Of each module below the outermost one that is running."""
    current: tuple[Any, ...] = ()


_thread = _Thread()


def _in_a_scope(original: Any) -> Any:
    """The modules of nnx open no named scope themselves."""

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
                return original(module, *args, **kwargs)
        finally:
            _thread.paths, _thread.current = paths, outer

    return __call__


def _patch(undoing: ExitStack) -> None:
    private.keep_lines_of_backward_rules(undoing)
    base = getattr(sys.modules.get("flax.nnx"), "Module", None)
    for each in reachable([base] if base else [], type.__subclasses__):
        if inspect.isfunction(vars(each).get("__call__")):
            patch(undoing, each, "__call__", _in_a_scope(each.__call__))


_patches = Installation(_patch)


@contextmanager
def naming() -> Iterator[None]:
    """Around the tracing of a function. It changes only the names and lines of the equations."""
    release = _patches.acquire()
    try:
        yield
    finally:
        release()
