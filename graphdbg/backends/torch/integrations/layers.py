"""Modules and optimizers that keep their tensors in a way of their own, as Keras's do.

The rest of the adapter asks here, and names no such library.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from graphdbg.backends.shared.imports import when_imported
from graphdbg.backends.shared.keras import Layer, described, placed
from graphdbg.backends.torch.integrations.keras import private as keras
from graphdbg.backends.torch.integrations.keras.optimizers import KerasOptimizer
from graphdbg.backends.torch.integrations.keras.variables import LayerVariables, paths_in

__all__ = ["placed"]

are_in_use = keras.is_in_use
"""Then seeds, counters and metrics are parameters too, and not every parameter is a weight."""
is_layer = keras.is_layer


def patch_when_imported(undoing: ExitStack) -> None:
    # Not when `keras` itself is, which is only half imported when it imports PyTorch.
    undoing.callback(when_imported(keras.TRAINER, partial(_patch, undoing)))


def _patch(undoing: ExitStack) -> None:
    from graphdbg.backends.torch.integrations.keras.patches import patch_all

    patch_all(undoing)


def stand_in_class() -> Any:
    from graphdbg.backends.torch.integrations.keras.stand_in import KerasLayer

    return KerasLayer


def forward_of(module: Any) -> Any:
    """The method whose signature names the module's arguments."""
    return module.call if keras.is_layer(module) else module.forward


def hidden_parts_of(module: Any) -> Sequence[Any]:
    """The submodules that PyTorch may not know of."""
    return keras.sublayers_of(module) if keras.is_layer(module) else ()


def tensor_behind(item: Any) -> Any:
    """None unless it is a layer's variable."""
    return keras.tensor_of(item) if keras.is_variable(item) else None


def variables_of(modules: Iterable[Any], hold: Callable[[Any], Any]) -> LayerVariables | None:
    found = list(filter(keras.is_layer, modules)) if keras.is_in_use() else None
    return LayerVariables(found, hold) if found else None


def named_variables(owners: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Of the layers and optimizers among them."""
    for each in owners:
        if isinstance(each, KerasOptimizer):
            yield from each.paths()
        elif keras.is_layer(each):
            yield from paths_in(each)


def innermost_layer(modules: Sequence[Any]) -> Layer | None:
    """If the innermost of a chain of calls is a layer."""
    if not (modules and keras.is_layer(modules[-1])):
        return None
    return described(modules[-1], list(filter(keras.is_layer, modules[:-1])))


def optimizer_name(optimizer: Any) -> str:
    return optimizer.name if isinstance(optimizer, KerasOptimizer) else type(optimizer).__name__


def forward_of_class(kind: Any) -> Any:
    is_a_layer = keras.is_layer_class(kind)
    return getattr(kind, "call", None) if is_a_layer else inspect.getattr_static(kind, "forward")


def is_built_in_module(kind: Any) -> bool:
    """Whether calling one runs only its library's code."""
    return str(getattr(forward_of_class(kind), "__module__", "")).startswith(("torch.", "keras."))


def is_built_in(optimizer: Any) -> bool:
    """Whether its step runs only its library's code."""
    if isinstance(optimizer, KerasOptimizer):
        return optimizer.is_plain
    return bool(type(optimizer).step.__module__.startswith("torch."))
