"""Keras on JAX: finds the model that is running, and the names of its variables and layers."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import wraps
from pathlib import Path
from typing import Any

import jax

from graphdbg.backends.execution import Trouble
from graphdbg.backends.jax import private
from graphdbg.backends.shared import keras
from graphdbg.backends.shared.callers import call_from
from graphdbg.backends.shared.patches import patch
from graphdbg.model.graph import Frame

_KERAS_STATE = {
    2: ("trainable_variables", "non_trainable_variables"),
    3: ("trainable_variables", "non_trainable_variables", "metrics_variables"),
    4: ("trainable_variables", "non_trainable_variables", "optimizer", "metrics_variables"),
}
"""The lists in the `state` of predict, evaluate and fit, by their number."""
_applications: dict[str, Frame] = {}
"""By the name of its scope, each line at which a layer is applied again."""


def running_model() -> Any:
    models = (known.get("self") for _, known in keras.keras_frames(sys._getframe()))
    return next((each for each in models if hasattr(each, "metrics_variables")), None)


def variables_by_place(model: Any, names: Sequence[str], in_tree: Any) -> dict[int, Any]:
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


def models_among(candidates: Iterable[Any]) -> list[Any]:
    classes = keras.layer_classes("jax")
    return [each for each in candidates if issubclass(type(each), classes)]


def layers_by_path(models: Iterable[Any]) -> dict[str, keras.Layer]:
    """Each by its path."""
    return {path: layer for each in models for path, layer in keras.layers_by_path(each)}


def layer_of(scopes: Sequence[str], layers: Mapping[str, keras.Layer]) -> keras.Layer | None:
    """The innermost layer among an op's named scopes, with the line of this application of it."""
    path, applied_at = "", None
    for scope in scopes:
        applied_at = _applications.get(scope, applied_at)
        if (longer := f"{path}/{scope}".lstrip("/")) in layers:
            path = longer
    layer = layers.get(path)
    if layer and layer.applied_at and applied_at:
        return layer._replace(applied_at=applied_at)
    return layer


def scope_shared_layers(undoing: ExitStack) -> None:
    """A layer that a model applies again gets one more named scope there, which tells the line."""
    for each in keras.layer_classes("jax"):
        patch(undoing, each, "__call__", _in_a_scope(each.__call__))


def _in_a_scope(original: Any) -> Any:
    @wraps(original)
    def __call__(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        frame = keras.applied_again_at(layer)
        if frame is None:
            return call_from(sys._getframe(), original, layer, *args, **kwargs)
        scope = f"{Path(frame.file).stem}_line_{frame.line}"
        _applications[scope] = frame
        with jax.named_scope(scope):
            return original(layer, *args, **kwargs)

    return __call__


def give_back_weights(
    model: Any, variables: Mapping[int, Any], arguments: Callable[[], Sequence[Any]]
) -> None:
    """After a report. Keras has donated the model's own, and would be left with none."""
    with Trouble(), private.on_our_own(private.has_x64()):
        for place, variable in variables.items():
            variable.assign(arguments()[place])
            private.forget_keras_state(model)
