"""Keras on JAX: finds the model that is running, and the names of its variables and layers."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from graphdbg.backends.shared import keras

_KERAS_STATE = {
    2: ("trainable_variables", "non_trainable_variables"),
    3: ("trainable_variables", "non_trainable_variables", "metrics_variables"),
    4: ("trainable_variables", "non_trainable_variables", "optimizer", "metrics_variables"),
}
"""The lists in the `state` of predict, evaluate and fit, by their number."""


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
