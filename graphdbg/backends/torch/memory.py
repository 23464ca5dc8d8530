"""Keeps the value that each op saw, although PyTorch changes tensors in place.

A value is a plain reference until something is about to write to its storage; then it is cloned.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import ref

from torch.nn import Parameter

from graphdbg.backends.torch import tensors
from graphdbg.backends.torch.operators import Operator
from graphdbg.backends.torch.sites import Site
from graphdbg.model.run import Missing


class Value:
    """One version of one tensor."""

    __slots__ = ("checked", "dtype", "is_bad", "missing", "shape", "tensor")

    def __init__(self, tensor: Any, missing: str | None = None) -> None:
        self.tensor = None if missing else tensor
        self.missing = missing
        self.dtype = tensor.dtype
        self.shape: Any = None if missing else tensor.shape
        self.checked = self.is_bad = False


class Event:
    """An op that ran; or with no operator, a tensor that came from outside or from writes."""

    __slots__ = ("arguments", "autograd", "operator", "outputs", "site", "times")

    def __init__(
        self, operator: Operator | None, arguments: list[Any], outputs: list[Any], site: Site
    ) -> None:
        self.operator = operator
        self.arguments = arguments
        """With a Value for each tensor."""
        self.outputs = outputs
        """Values, or lists of them."""
        self.site = site
        self.autograd: tuple[bool, int] | None = None
        """Whether it is a backward op, and the sequence number that it shares with its partner."""
        self.times = (0.0, 0.0)


def values_in(items: list[Any]) -> list[Value]:
    nested = (item if type(item) is list else [item] for item in items)
    return [each for group in nested for each in group if type(each) is Value]


class Storage:
    __slots__ = ("current", "earlier", "keeper", "outside", "uninitialized", "writes")

    def __init__(self, keeper: Any, uninitialized: bool = False) -> None:
        self.keeper = keeper
        """The storage itself; after `let_go`, a weak reference that forgets it when it dies."""
        self.current: dict[Any, Value] = {}
        """By shape, strides, offset and dtype."""
        self.earlier: dict[Any, tuple[Value, int]] = {}
        """Outdated values, each with the number of writes that it already held."""
        self.writes: list[Value] = []
        self.outside: Value | None = None
        """Its first value, if it was there before the run."""
        self.uninitialized = uninitialized


def _forget(storages: dict[int, Storage], key: int, reference: object) -> None:
    storages.pop(key, None)


def _geometry(tensor: Any) -> Any:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


class Memory:
    def __init__(self, events: list[Event]) -> None:
        self._storages: dict[int, Storage] = {}
        self.as_it_was: Callable[[Any], Any] = lambda tensor: tensor
        """For going through a step afterwards: stands a copy in for a tensor that was written."""
        self.outside: dict[Value, Any] = {}
        """Each tensor that was there before the run, by its first value."""
        self.held: list[Value] = []
        self.held_bytes = 0
        self._events = events
        self._wanted: set[Value] = set()
        self._unreadable: dict[int, tuple[Any, Value]] = {}

    def storage_of(self, tensor: Any) -> Storage | None:
        tensor = self.as_it_was(tensor)
        return (
            self._storages.get(id(tensor.untyped_storage()))
            if tensors.is_readable(tensor)
            else None
        )

    def read(
        self, tensor: Any, site: Site, uses_contents: bool = True, writes: bool = False
    ) -> Value:
        """The value of a tensor that an op is about to take."""
        original, tensor = tensor, self.as_it_was(tensor)
        if not tensors.is_readable(tensor):
            if id(tensor) not in self._unreadable:
                self._came_from_outside(self.made(tensor), tensor, site)
            return self._unreadable[id(tensor)][1]
        key, geometry = tensor.untyped_storage(), _geometry(tensor)
        storage = self._storages.get(id(key))
        value = storage.current.get(geometry) if storage else None
        if writes and storage and storage.uninitialized:
            uses_contents = False
        if value is None:
            is_unset = storage is not None and storage.uninitialized and not uses_contents
            value = self._new(tensor, Missing.UNINITIALIZED if is_unset else None)
            if storage is None:
                storage = self._storages[id(key)] = Storage(key)
                storage.outside = value
            if parts := self._parts(storage, geometry):
                self._events.append(Event(None, parts, [value], site))
            else:
                self._came_from_outside(value, original, site)
            storage.current[geometry] = value
        elif value.tensor is None and uses_contents:  # let go of earlier, and wanted again
            value.tensor, value.shape, value.missing, value.checked = (
                tensor,
                tensor.shape,
                None,
                False,
            )
            self.held.append(value)
        return value

    def _came_from_outside(self, value: Value, tensor: Any, site: Site) -> None:
        self.outside[value] = tensor
        self._events.append(Event(None, [], [value], site))

    def _parts(self, storage: Storage, geometry: Any) -> list[Value]:
        """What a view that no op has made is put together from."""
        if geometry in storage.earlier:
            before, writes_held = storage.earlier[geometry]
            return [before, *storage.writes[writes_held:]]
        if storage.writes or storage.outside:
            return list(storage.writes)
        return list(storage.current.values())[:1]

    def _new(self, tensor: Any, missing: str | None) -> Value:
        # A parameter may be given other memory through `.data`, which is no op.
        value = Value(tensors.alias(tensor) if type(tensor) is Parameter else tensor, missing)
        if not missing:
            self.held.append(value)
        return value

    def made(self, tensor: Any, uninitialized: bool = False) -> Value:
        """The value of a tensor that an op has returned."""
        tensor = self.as_it_was(tensor)
        if not tensors.is_readable(tensor):
            value = Value(tensor, tensors.why_unreadable(tensor))
            self._unreadable[id(tensor)] = (tensor, value)
            return value
        key = tensor.untyped_storage()
        storage = self._storages.get(id(key))
        if storage is None:
            storage = self._storages[id(key)] = Storage(key, uninitialized)
            self.held_bytes += key.nbytes()
        value = self._new(tensor, Missing.UNINITIALIZED if storage.uninitialized else None)
        geometry = _geometry(tensor)
        if (same := storage.current.get(geometry)) is not None:
            storage.current[same] = same  # no longer looked up, but still to be cloned
        storage.current[geometry] = value
        return value

    def before_write(self, tensor: Any) -> None:
        if storage := self.storage_of(tensor):
            for geometry, value in storage.current.items():
                if value.tensor is not None:
                    value.tensor = value.tensor.clone()
                    self.held_bytes += value.tensor.nbytes
                storage.earlier[geometry] = (value, len(storage.writes))
            storage.current = {}

    def written(self, tensor: Any, uninitialized: bool = False) -> Value:
        storage = self.storage_of(tensor)
        if storage is None:
            return self.made(tensor, uninitialized)
        tensor = self.as_it_was(tensor)
        if uninitialized or tensor.nbytes >= tensor.untyped_storage().nbytes():
            storage.uninitialized = uninitialized
            storage.earlier, storage.writes = {}, []
        value = self._new(tensor, Missing.UNINITIALIZED if uninitialized else None)
        storage.current[_geometry(tensor)] = value
        storage.writes.append(value)
        return value

    def check(self, values: list[Value]) -> list[Value]:
        """Returns those that are not finite."""
        new = [value for value in values if not value.checked and value.tensor is not None]
        for place in tensors.not_finite([value.tensor for value in new]):
            new[place].is_bad = True
        for value in new:
            value.checked = True
        return [value for value in values if value.is_bad]

    def let_go(self, events: list[Event]) -> None:
        """Keeps only the bad values, and the inputs of the events that made them."""
        wanted = self._wanted
        wanted.update(self.check(self.held))
        for event in events:
            if any(value.is_bad for value in values_in(event.outputs)):
                wanted.update(values_in(event.arguments))
        for value in self.held:
            if value not in wanted:
                value.tensor, value.missing = None, "not kept, and finite"
        self.held = [value for value in self.held if value.tensor is not None]
        self.held_bytes = 0
        self._unreadable.clear()
        storages = self._storages
        for key, storage in list(storages.items()):
            if not isinstance(storage.keeper, ref):
                storage.keeper = ref(storage.keeper, partial(_forget, storages, key))
