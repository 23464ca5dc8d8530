"""Finds the tensors in arguments and results, whatever holds them."""

from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch

ATOMS = frozenset(
    [int, float, bool, str, complex, type(None), type(...), torch.dtype, torch.device, torch.Size]
)
_DEEPEST = 6


def attributes_of(item: Any) -> dict[str, Any]:
    """Of an object that only holds data: not of a function, a module or an optimizer."""
    if callable(item) or isinstance(item, ModuleType | torch.optim.Optimizer):
        return {}
    slots = getattr(type(item), "__dataclass_fields__", ())
    found = {name: getattr(item, name, None) for name in slots}
    return found or getattr(item, "__dict__", {})


def leaves(name: str, item: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Tensors, arrays and floats, as `batch.image` for `batch["image"]` and `batch.0` for `batch[0]`.

    Of an object that is no container or dataclass, only the direct attributes count: deeper down
    lie such things as caches.
    """
    if isinstance(item, torch.Tensor | float | np.ndarray | np.floating):
        yield name, item
    elif type(item) in ATOMS or depth > _DEEPEST:
        return
    elif isinstance(item, Mapping):
        for key, each in item.items():
            yield from leaves(f"{name}.{key}", each, depth + 1)
    elif isinstance(item, list | tuple):
        for key, each in zip(getattr(item, "_fields", range(len(item))), item, strict=True):
            yield from leaves(f"{name}.{key}", each, depth + 1)
    else:
        inner = depth + 1 if hasattr(type(item), "__dataclass_fields__") else _DEEPEST + 1
        for key, each in attributes_of(item).items():
            yield from leaves(f"{name}.{key}", each, inner)


def named_tensors(name: str, item: Any) -> list[tuple[str, Any]]:
    return [pair for pair in leaves(name, item) if isinstance(pair[1], torch.Tensor)]


def tensors_of(item: Any) -> list[Any]:
    if isinstance(item, torch.Tensor):
        return [item]
    return [] if type(item) in ATOMS else [tensor for _, tensor in named_tensors("", item)]


def has_bad_number(item: Any) -> bool:
    """Among the floats and arrays, which are already on the host."""
    numbers = (each for _, each in leaves("", item) if not isinstance(each, torch.Tensor))
    floats = (np.asarray(each) for each in numbers)
    return any(each.dtype.kind in "fc" and not np.isfinite(each).all() for each in floats)
