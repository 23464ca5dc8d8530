"""Finds the tensors in arguments and results, whatever holds them."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from types import MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch

ATOMS = frozenset(
    [int, float, bool, str, complex, type(None), type(...), torch.dtype, torch.device, torch.Size]
)
_FLAT = ATOMS | {torch.Tensor, torch.nn.Parameter}
_LEAVES = (torch.Tensor, float, complex, np.ndarray, np.inexact)
_DEEPEST = 6


@lru_cache(256)
def _slots_of(kind: type) -> list[Any]:
    own = (vars(each) for each in kind.__mro__ if "__slots__" in vars(each))
    return [x for each in own for x in each.values() if type(x) is MemberDescriptorType]


def slot_values(item: Any) -> dict[Any, Any]:
    """By descriptor, those that are set."""
    kind: type = type(item)
    found = {}
    for slot in _slots_of(kind):
        with suppress(AttributeError):
            found[slot] = slot.__get__(item)
    return found


def attributes_of(item: Any) -> dict[str, Any]:
    """Of an object that only holds data: not of a function, a module or an optimizer."""
    if callable(item) or isinstance(item, ModuleType | torch.optim.Optimizer):
        return {}
    if fields := getattr(type(item), "__dataclass_fields__", ()):
        return {name: getattr(item, name, None) for name in fields}
    in_slots = {slot.__name__: each for slot, each in slot_values(item).items()}
    return {**in_slots, **getattr(item, "__dict__", {})}


def leaves(name: str, item: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Tensors, arrays and floats: `batch.image` for `batch["image"]`, `batch.0` for `batch[0]`.

    Of an object that is no container or dataclass, only the direct attributes count: deeper down
    lie such things as caches.
    """
    if isinstance(item, _LEAVES):
        yield name, item
    elif type(item) in ATOMS or depth > _DEEPEST:
        return
    elif isinstance(item, Mapping):
        for key, each in item.items():
            yield from leaves(f"{name}.{key}", each, depth + 1)
    elif isinstance(item, list | tuple):
        for key, each in zip(getattr(item, "_fields", range(len(item))), item, strict=True):
            yield from leaves(f"{name}.{key}", each, depth + 1)
    elif isinstance(item, deque | set | frozenset):
        for key, each in enumerate(tuple(item)):  # another thread may be adding to it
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
    if type(item) is tuple and _FLAT.issuperset(map(type, item)):  # as most arguments are
        return [each for each in item if type(each) not in ATOMS]
    return [] if type(item) in ATOMS else [tensor for _, tensor in named_tensors("", item)]


def has_bad_number(item: Any) -> bool:
    """Among the floats and arrays, which are already on the host."""
    numbers = (each for _, each in leaves("", item) if not isinstance(each, torch.Tensor))
    floats = (np.asarray(each) for each in numbers)
    return any(each.dtype.kind in "fc" and not np.isfinite(each).all() for each in floats)
