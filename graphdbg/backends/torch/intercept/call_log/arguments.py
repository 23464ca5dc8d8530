"""A call's arguments, kept so that it can be made again after the program has changed them."""

import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from graphdbg.backends.torch import private
from graphdbg.backends.torch.containers import ATOMS, slot_values
from graphdbg.backends.torch.integrations import layers

_DEEPEST = 6
_MOST_OBJECTS = 1000
_LARGEST_COPIED_ARRAY = 1 << 16
_CACHE_BYTES_HELD = 1 << 23
_PLAIN_MAKERS = (object.__new__, dict.__new__, OrderedDict.__new__, SimpleNamespace.__new__)


class Unrepeatable(Exception):
    """A replay cannot go on. The message says why."""


class _Copy(NamedTuple):
    """An object or a container of a class of its own, such as a cache that the call will change."""

    kind: Any
    items: Any
    attributes: dict[str, Any]
    slots: dict[Any, Any]


class _Collection(NamedTuple):
    make: Callable[[Any], Any]
    items: Any


class _GeneratorState(NamedTuple):
    device: Any
    state: Any


class _Outgrown(NamedTuple):
    """A tensor of a large cache, which holding would double. A growing one keeps it as a prefix."""

    tensor: weakref.ref[Any]
    shape: Any
    owner: Any
    name: str

    def restore(self) -> Any:
        now: Any = self.tensor()
        now = getattr(self.owner, self.name, None) if now is None else now
        fits = isinstance(now, torch.Tensor) and now.ndim == len(self.shape)
        if not fits or (now.shape == self.shape and now is not self.tensor()):
            raise Unrepeatable("the step replaced a cache that was too large to keep")
        return now[tuple(slice(size) for size in self.shape)]


class Freezer:
    """Copies the structure of one call's arguments, with `keep(tensor)` in place of each tensor."""

    def __init__(self, keep: Callable[[Any], Any]) -> None:
        self._keep = keep
        self._objects = self._cache_bytes = 0

    def freeze(self, item: Any, depth: int = 0) -> Any:
        kind = type(item)
        if kind in ATOMS:
            return item
        if isinstance(item, torch.Tensor):
            return self._keep(item)
        if depth > _DEEPEST:
            return item
        if kind is tuple or kind is list:
            return kind([x if type(x) in ATOMS else self.freeze(x, depth + 1) for x in item])
        if kind is dict:
            return {key: self.freeze(each, depth + 1) for key, each in item.items()} if item else {}
        if kind is set or kind is frozenset:
            return _Collection(kind, self.freeze(tuple(item), depth))
        if kind is deque:
            return _Collection(partial(deque, maxlen=item.maxlen), self.freeze(tuple(item), depth))
        if kind is defaultdict:
            make: Any = partial(defaultdict, item.default_factory)
            return _Collection(make, self.freeze(dict(item), depth))
        if (tensor := layers.tensor_behind(item)) is not None:
            return self.freeze(tensor, depth)
        if kind is torch.Generator:
            return _GeneratorState(item.device, item.get_state())
        if kind is np.ndarray:
            return frozen_array(item)
        return self._copy(item, depth) if self._can_copy(item) else item

    def _can_copy(self, item: Any) -> bool:
        kind = type(item)
        self._objects += 1
        if self._objects > _MOST_OBJECTS or callable(item) or hasattr(kind, "__del__"):
            return False
        if isinstance(item, tuple):
            return hasattr(kind, "_fields")
        is_plain = kind.__new__ in _PLAIN_MAKERS
        is_special = hasattr(item, "default_factory") or isinstance(item, torch.optim.Optimizer)
        return (
            is_plain and not is_special and (hasattr(item, "__dict__") or bool(slot_values(item)))
        )

    def _copy(self, item: Any, depth: int) -> _Copy:
        plain: Any = None
        if isinstance(item, tuple | dict):
            plain = tuple(item) if isinstance(item, tuple) else dict(item)
        attributes = dict(getattr(item, "__dict__", {}))
        for name, each in attributes.items():
            if type(each) in ATOMS:
                continue
            if depth > 2 and type(each) is torch.Tensor and not each.requires_grad:
                self._cache_bytes += each.numel() * each.element_size()
                if self._cache_bytes > _CACHE_BYTES_HELD:
                    attributes[name] = _Outgrown(weakref.ref(each), each.shape, item, name)
                    continue
            attributes[name] = self.freeze(each, depth + 1)
        slots = self.freeze(slot_values(item), depth)
        return _Copy(type(item), self.freeze(plain, depth), attributes, slots)


def frozen_array(array: Any) -> Any:
    return array.copy() if array.nbytes <= _LARGEST_COPIED_ARRAY else array


def remaking(tensor: Any) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
    """A function that makes a tensor of a subclass again, and the plain tensors that it takes."""
    kind = type(tensor)
    if hasattr(tensor, "__tensor_flatten__"):
        names, context = tensor.__tensor_flatten__()
        shape, strides = tensor.shape, tensor.stride()

        def wrap(*parts: Any) -> Any:
            named = dict(zip(names, parts, strict=True))
            return kind.__tensor_unflatten__(named, context, shape, strides)

        return wrap, tuple(getattr(tensor, name) for name in names)
    base = private.base_of(tensor)
    if base is None or type(base) is not torch.Tensor or base.dtype is not tensor.dtype:
        return None
    geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
    attributes = dict(vars(tensor))

    def view(base: Any) -> Any:
        made = base.as_strided(*geometry).as_subclass(kind)
        vars(made).update(attributes)
        return made

    return view, (base,)


def thaw(item: Any, resolve: Callable[[Any], Any]) -> Any:
    """New arguments. `resolve` is given whatever is no container, and gives back tensors."""
    kind = type(item)
    if kind is tuple or kind is list:
        return kind([thaw(each, resolve) for each in item])
    if kind is dict:
        return {key: thaw(each, resolve) for key, each in item.items()}
    if kind is _GeneratorState:
        return torch.Generator(item.device).set_state(item.state)
    if kind is _Collection:
        return item.make(thaw(item.items, resolve))
    if kind is _Outgrown:
        return item.restore()
    if kind is not _Copy:
        return resolve(item)
    items = thaw(item.items, resolve)
    made = tuple.__new__(item.kind, items) if type(items) is tuple else item.kind.__new__(item.kind)
    if type(items) is dict:
        for key, each in items.items():
            (OrderedDict if isinstance(made, OrderedDict) else dict).__setitem__(made, key, each)
    if item.attributes:
        vars(made).update(thaw(item.attributes, resolve))
    for slot, each in thaw(item.slots, resolve).items():
        slot.__set__(made, each)  # a frozen dataclass refuses setattr
    return made
