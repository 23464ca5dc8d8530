"""Names from the libraries on top of JAX. Flax's linen and Keras make named scopes themselves."""

import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import jax

from graphdbg.backends.shared import keras
from graphdbg.backends.shared.patches import Installation, patch
from graphdbg.model.ordering import reachable

_KERAS_STATE = {
    2: ("trainable_variables", "non_trainable_variables"),
    3: ("trainable_variables", "non_trainable_variables", "metrics_variables"),
    4: ("trainable_variables", "non_trainable_variables", "optimizer", "metrics_variables"),
}
"""The lists in the `state` of predict, evaluate and fit, by their number."""


def running_keras_model() -> Any:
    models = (known.get("self") for _, known in keras.keras_frames(sys._getframe()))
    return next((each for each in models if hasattr(each, "metrics_variables")), None)


def keras_variable_names(model: Any, names: Sequence[str], in_tree: Any) -> dict[int, str]:
    """The path of the variable at each place in the arguments of one of Keras's own steps."""
    places = [k for k, name in enumerate(names) if name.startswith("state/")]
    parts = (
        _KERAS_STATE.get(len(in_tree.children()[0].children()[0].children()), ()) if places else ()
    )
    lists = (getattr(model, part, ()) for part in parts)
    variables = [x for each in lists for x in getattr(each, "variables", each) or ()]
    if len(variables) != len(places):
        return {}
    return {k: each.path for k, each in zip(places, variables, strict=True)}


def keras_layers(candidates: Iterable[Any]) -> dict[str, keras.Layer]:
    """Of those that are models, each layer by its path."""
    classes = keras.layer_classes("jax")
    models = (each for each in candidates if issubclass(type(each), classes))
    return {path: layer for each in models for path, layer in keras.layers_by_path(each)}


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
                return original(module, *args, **kwargs)
        finally:
            _thread.paths, _thread.current = paths, outer

    return __call__


def _patch_modules(undoing: ExitStack) -> None:
    for each in reachable([sys.modules["flax.nnx"].Module], type.__subclasses__):
        if type(vars(each).get("__call__")) is type(_in_a_scope):
            patch(undoing, each, "__call__", _in_a_scope(each.__call__))


_module_patches = Installation(_patch_modules)


@contextmanager
def module_scopes() -> Iterator[None]:
    """While a function is traced: a named scope for each of nnx's modules, which have none."""
    with ExitStack() as undoing:
        if hasattr(sys.modules.get("flax.nnx"), "Module"):
            undoing.callback(_module_patches.acquire())
        yield
