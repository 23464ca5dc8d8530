"""Keeps the value that each op saw, although PyTorch changes tensors in place.

A value is a plain reference until something is about to write to its storage; then it is cloned.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import ref

from torch import Tensor, strided

from graphdbg.backends.torch import private, tensors
from graphdbg.backends.torch.replay.trace.schemas import Operator
from graphdbg.backends.torch.replay.trace.sites import OpSite
from graphdbg.model.run import Missing
from graphdbg.model.values import NonFinite, Summary

FREED = "its memory was freed"
ONLY_VIEWED = "not kept: it was being filled part by part"
WORKSPACE = "a kernel's workspace"
_SMALL_BYTES = 1 << 12
_WORTH_SHARING = 1 << 16


@dataclass(eq=False, slots=True)
class Value:
    """One version of one tensor."""

    tensor: Any
    dtype: Any
    shape: Any
    missing: str | None = None
    is_checked: bool = False
    is_read: bool = False
    faults: NonFinite | None = None
    summary: Summary | None = None

    def drop(self, reason: str) -> None:
        """One that was never checked loses its shape, which says that a fault may pass through."""
        self.tensor, self.missing = None, reason
        if not self.is_checked:
            self.shape = None


@dataclass(eq=False, slots=True)
class Event:
    """An op that ran; or with no operator, a tensor that came from outside or from writes."""

    operator: Operator | None
    arguments: list[Any]
    """With a Value for each tensor."""
    outputs: list[Any]
    """Values, or lists of them."""
    site: OpSite
    autograd: tuple[int | None, int] | None = None
    """The sequence number of the op that it differentiates, if any, and its own, or else -1."""
    name: str = ""
    """For its node, in place of the usual one."""
    times: tuple[float, float] = (0.0, 0.0)


def values_in(items: list[Any]) -> list[Value]:
    nested = (item if type(item) is list else [item] for item in items)
    return [each for group in nested for each in group if type(each) is Value]


class Storage:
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
        self.may_have_gaps = uninitialized
        """No op has set all of it, although one such as `index_copy_` may have given the whole."""
        self.partial_writes = 0
        self.is_a_workspace = False


def _forget(storages: dict[int, Storage], key: int, reference: object) -> None:
    storages.pop(key, None)


def _geometry(tensor: Any) -> Any:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def _held(tensor: Any) -> Any:
    """A weight may be given other memory through `.data`, which is no op."""
    is_plain = type(tensor) is Tensor and not (tensor.requires_grad and tensor.is_leaf)
    return tensor if is_plain else tensors.alias(tensor)


def _plain(tensor: Any) -> Any:
    """A sparse or nested tensor is followed by way of the plain one that holds its floats."""
    is_packed = tensor.is_nested or (tensor.layout is not strided and not tensor.is_mkldnn)
    if not is_packed or tensors.wraps_others(type(tensor)):
        return tensor
    with private.Quiet():
        return next(iter(tensors.float_parts(tensor)), tensor)


def _unless_needed(storage: Storage | None, tensor: Any) -> str | None:
    """Why a tensor is not kept until an op uses its contents, if there is a reason."""
    if storage is None:
        return None
    if storage.uninitialized:
        return Missing.UNINITIALIZED
    # Filling a tensor row by row would otherwise copy the whole of it for each row.
    is_being_filled = storage.partial_writes > 1 and tensor.nbytes > _SMALL_BYTES
    return ONLY_VIEWED if is_being_filled else None


class Versions:
    def __init__(self, events: list[Event]) -> None:
        self._storages: dict[int, Storage] = {}
        self.outside: dict[Value, Any] = {}
        """Each tensor that was there before the run, by its first value."""
        self.held: list[Value] = []
        self.held_bytes = 0
        self._events = events
        self._unreadable: dict[int, tuple[Any, Value]] = {}

    def storage_of(self, tensor: Any) -> Storage | None:
        is_readable = tensors.is_readable(tensor)
        return self._storages.get(id(tensor.untyped_storage())) if is_readable else None

    def read(
        self, tensor: Any, site: OpSite, uses_contents: bool = True, writes: bool = False
    ) -> Value:
        """The value of a tensor that an op is about to take."""
        whole, tensor = tensor, _plain(tensor)
        if not tensors.is_readable(tensor):
            if id(tensor) not in self._unreadable:
                self._came_from_outside(self.made(tensor), tensor, site)
            return self._unreadable[id(tensor)][1]
        key, geometry = tensor.untyped_storage(), _geometry(tensor)
        storage = self._storages.get(id(key))
        value = storage.current.get(geometry) if storage else None
        if value and value.missing is WORKSPACE:
            return value
        if writes and storage and storage.uninitialized:
            uses_contents = False
        if value is None:
            value = self._new(tensor, None if uses_contents else _unless_needed(storage, tensor))
            if storage is None:
                storage = self._storages[id(key)] = Storage(key)
                storage.outside = value
            if parts := self._parts(storage, geometry):
                self._events.append(Event(None, parts, [value], site))
            else:
                self._came_from_outside(value, whole, site)
            storage.current[geometry] = value
        elif value.tensor is None and uses_contents:  # let go of earlier, and wanted again
            value.tensor, value.shape, value.missing = _held(tensor), tensor.shape, None
            self.held.append(value)
        value.is_read = value.is_read or (uses_contents and not writes)
        return value

    def _came_from_outside(self, value: Value, tensor: Any, site: OpSite) -> None:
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
        if missing:
            return Value(None, tensor.dtype, None, missing)
        self.held.append(Value(_held(tensor), tensor.dtype, tensor.shape))
        return self.held[-1]

    def made(self, tensor: Any, uninitialized: bool = False, is_view: bool = False) -> Value:
        """The value of a tensor that an op has returned."""
        tensor = _plain(tensor)
        if not tensors.is_readable(tensor):
            value = self._copy_or_absence(tensor, uninitialized)
            self._unreadable[id(tensor)] = (tensor, value)
            return value
        key = tensor.untyped_storage()
        storage = self._storages.get(id(key))
        if storage is None:
            storage = self._storages[id(key)] = Storage(key, uninitialized)
            self.held_bytes += key.nbytes()
        is_lazy = is_view or storage.uninitialized
        if storage.is_a_workspace:
            value = Value(None, tensor.dtype, tensor.shape, WORKSPACE, is_checked=True)
        else:
            value = self._new(tensor, _unless_needed(storage, tensor) if is_lazy else None)
        geometry = _geometry(tensor)
        if (same := storage.current.get(geometry)) is not None:
            storage.current[same] = same  # no longer looked up, but still to be cloned
        storage.current[geometry] = value
        return value

    def note_workspaces(self, results: list[Any]) -> None:
        """Before they are `made`. A real fault in one shows in its op's first result too."""
        for key in (x.untyped_storage() for x in results if tensors.is_readable(x)):
            self._storages.setdefault(id(key), Storage(key)).is_a_workspace = True

    def _copy_or_absence(self, tensor: Any, uninitialized: bool) -> Value:
        if uninitialized or not tensor.is_mkldnn:
            return self._new(tensor, tensors.why_unreadable(tensor))
        with private.Quiet():
            copy = tensor.to_dense()
        self.held_bytes += copy.nbytes
        return self._new(copy, None)

    def before_write(self, tensor: Any, is_partial: bool = False) -> None:
        if storage := self.storage_of(_plain(tensor)):
            self._set_aside(storage, is_partial)

    def before_resize(self, memory: Any, size: int) -> None:
        """Memory that is freed and allocated again no longer holds what the ops saw."""
        if size < memory.nbytes() or not memory.nbytes():
            storage = self._storages.setdefault(id(memory), Storage(memory))
            self._set_aside(storage, is_partial=False)
            storage.uninitialized |= not (size and memory.nbytes())

    def _set_aside(self, storage: Storage, is_partial: bool) -> None:
        for geometry, value in storage.current.items():
            # Of a run of partial writes, each with the whole as its result, the last one serves.
            is_passing = is_partial and not value.is_read and value in storage.writes[-1:]
            if value.tensor is None:
                pass
            elif not tensors.has_memory(value.tensor):
                value.drop(FREED)
            elif is_passing and (storage.may_have_gaps or value.tensor.nbytes > _SMALL_BYTES):
                value.drop(ONLY_VIEWED)
            else:
                value.tensor = value.tensor.clone()
                self.held_bytes += value.tensor.nbytes
            storage.earlier[geometry] = (value, len(storage.writes))
        storage.current = {}

    def written(self, tensor: Any, uninitialized: bool = False, is_partial: bool = False) -> Value:
        tensor = _plain(tensor)
        storage = self.storage_of(tensor)
        if storage is None:
            return self.made(tensor, uninitialized)
        if uninitialized or tensor.nbytes >= tensor.untyped_storage().nbytes():
            storage.uninitialized = uninitialized
            storage.may_have_gaps = uninitialized or (is_partial and storage.may_have_gaps)
            storage.earlier, storage.writes, storage.partial_writes = {}, [], 0
        else:
            storage.partial_writes += 1
        value = self._new(tensor, Missing.UNINITIALIZED if uninitialized else None)
        storage.current[_geometry(tensor)] = value
        storage.writes.append(value)
        return value

    def forget_storages(self) -> None:
        """Lets each storage die once the program and the values are done with it."""
        self._unreadable.clear()
        storages = self._storages
        for key, storage in storages.copy().items():  # a collection may remove some meanwhile
            if not isinstance(storage.keeper, ref):
                storage.keeper = ref(storage.keeper, partial(_forget, storages, key))


def left_to_us(values: Iterable[Value]) -> set[Value]:
    """Those in large host memory that nothing else refers to, and that thus can never change."""
    by_storage: dict[int, list[Value]] = {}
    with private.Quiet():
        for value in dict.fromkeys(values):
            tensor = value.tensor
            if type(tensor) is Tensor and tensor.is_cpu and tensors.is_readable(tensor):
                by_storage.setdefault(private.storage_key(tensor), []).append(value)
        tensor, found = None, set()
        for key, sharing in by_storage.items():
            storage = sharing[0].tensor.untyped_storage()
            # One that cannot be resized is borrowed, as from an array that a loader refills.
            if (
                storage.nbytes() > _WORTH_SHARING
                and storage.resizable()
                and not storage.is_shared()
            ):
                for value in sharing:  # the program may hold the very same object
                    value.tensor = tensors.alias(value.tensor)
                if private.count_users(key) == len(sharing) + 1:
                    found.update(sharing)
    return found
