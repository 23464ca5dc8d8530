"""Finds the tensors in arguments and results, whatever holds them."""

import math
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

ATOMS = frozenset(
    [int, float, bool, str, complex, slice, type(None), type(...), torch.dtype, torch.device,
     torch.Size, torch.layout, torch.memory_format]
)  # fmt: skip
_WITHOUT_TENSORS = ATOMS | {torch.Generator, torch.ScriptObject}
_Tensor = torch.Tensor
_FEW = 32
"""Python tests so many numbers sooner than NumPy starts."""
_LEAVES = (_Tensor, float, complex, np.ndarray, np.inexact)
_DATA_SOURCES = (torch.utils.data.Dataset, torch.utils.data.DataLoader)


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


@lru_cache(256)
def _may_hold_results(kind: type) -> bool:
    """A cache of keys and values grows with each token, and a logger leads to the whole process."""
    is_pythons = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    is_a_store = "Cache" in kind.__name__ or issubclass(kind, _DATA_SOURCES)
    return kind is SimpleNamespace or not (is_pythons or is_a_store)


def _parts_of(item: Any, is_a_result: bool) -> Iterable[tuple[Any, Any]]:
    kind: type = type(item)
    if isinstance(item, (list, tuple)):
        return zip(getattr(item, "_fields", range(len(item))), item, strict=True)
    if isinstance(item, Mapping):
        return item.items()
    if isinstance(item, deque | set | frozenset):
        return enumerate(tuple(item))  # a copy, since another thread may be adding to it
    if callable(item) or isinstance(item, ModuleType | torch.optim.Optimizer):
        return ()
    if fields := getattr(kind, "__dataclass_fields__", ()):
        return ((name, getattr(item, name, None)) for name in fields)
    in_slots = {slot.__name__: each for slot, each in slot_values(item).items()}
    attributes = {**in_slots, **getattr(item, "__dict__", {})}.items()
    if is_a_result and _may_hold_results(kind):
        return attributes
    return (pair for pair in attributes if isinstance(pair[1], _LEAVES))


def leaves(name: str, item: Any, is_a_result: bool = False) -> Iterator[tuple[str, Any]]:
    """Tensors, arrays and floats: `batch.image` for `batch["image"]`, `batch.0` for `batch[0]`.

    A result is searched to any depth. Of an argument that is a plain object only the direct
    attributes count, since `self` may lead to all that the program has.
    """
    pending = [(name, item)]
    seen: dict[int, Any] = {}
    while pending:
        name, item = pending.pop()
        if isinstance(item, _LEAVES):
            yield name, item
        elif type(item) not in _WITHOUT_TENSORS and id(item) not in seen:
            seen[id(item)] = item
            pending += reversed([(f"{name}.{k}", x) for k, x in _parts_of(item, is_a_result)])


def named_tensors(name: str, item: Any, is_a_result: bool = False) -> list[tuple[str, Any]]:
    if type(item) is _Tensor:
        return [(name, item)]
    return [pair for pair in leaves(name, item, is_a_result) if isinstance(pair[1], _Tensor)]


def tensors_in(item: Any, is_a_result: bool = False) -> list[Any]:
    """Those of `leaves`. It runs for each op, so plain lists and tuples take a short cut."""
    if isinstance(item, _Tensor):
        return [item]
    if type(item) is not tuple and type(item) is not list:
        if type(item) in _WITHOUT_TENSORS:
            return []
        return [tensor for _, tensor in named_tensors("", item, is_a_result)]
    found = []
    for each in item:
        if type(each) is _Tensor:
            found.append(each)
        elif type(each) not in _WITHOUT_TENSORS:
            found += tensors_in(each, is_a_result)
    return found


def is_bad(numbers: Any) -> bool:
    """Of what `item`, `numpy`, `tolist` or `format` has given."""
    if type(numbers) is str:
        return numbers.strip().lstrip("+-") in ("nan", "inf")
    if type(numbers) is float or type(numbers) is int:
        return not math.isfinite(numbers)
    array = np.asarray(numbers)
    if array.dtype.kind == "f" and array.size <= _FEW:
        return not all(map(math.isfinite, array.ravel().tolist()))
    return array.dtype.kind in "fc" and not np.isfinite(array).all()


def has_bad_number(result: Any) -> bool:
    """Among the floats and arrays, which are already on the host."""
    found = () if result is None else leaves("", result, is_a_result=True)
    return any(is_bad(each) for _, each in found if not isinstance(each, _Tensor))
