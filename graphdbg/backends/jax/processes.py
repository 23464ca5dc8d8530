"""Arrays that are spread over the processes of a job.

A check of such arrays is a collective, so it is made only if all those processes are guarded. They
then see a fault in the same call, and stop together. For the replay they swap their shards through
the job's key-value store, where unlike in a collective no order matters and each wait has an end.
"""

import io
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np

from graphdbg.backends.jax import arrays, private
from graphdbg.model.ordering import grouped

WAIT_SECONDS = 30
_MOST_SWAPPED_BYTES = 1 << 31
"""In one swap. The first process holds them all."""
_KEPT_SWAPS = 8

_Group = tuple[int, ...]
_calls: Counter[_Group] = Counter()
_swaps: deque[str] = deque()
_silent: set[_Group] = set()
"""The groups of which some process has let a wait run out."""


class SpreadCall(NamedTuple):
    """A call that several processes make together. It has the same number in each."""

    group: _Group
    number: int

    def holds_for_all(self, title: str, own: bool) -> bool:
        return set(_swap(self.group, f"{self.number}/{title}", bytes([own]))) == {bytes([True])}

    def whole(self, title: str, values: Sequence[Any]) -> list[Any]:
        """Those that are spread come back on the host, or as they are if some part is not had."""
        found = [arrays.on_host(x) if _is_spread(x) and arrays.is_whole(x) else x for x in values]
        parted = {k: _numbers_of(x) for k, x in enumerate(found) if _is_spread(x)}
        if not parted or sum(each.nbytes for each in parted.values()) > _MOST_SWAPPED_BYTES:
            return found
        own = (arrays.own_part(x.data) for each in parted.values() for x in _shards(each))
        every = _swap(self.group, f"{self.number}/{title}", b"".join(x.tobytes() for x in own))
        if not every:
            return found
        wholes = {k: np.empty(each.shape, each.dtype) for k, each in parted.items()}
        for process, data in zip(self.group, map(io.BytesIO, every), strict=True):
            for k, whole in wholes.items():
                for part in (whole[index] for index in _indices(parted[k], process)):
                    part.flat = np.frombuffer(data.read(part.nbytes), whole.dtype)
        return [_like(x, wholes[k]) if k in wholes else x for k, x in enumerate(found)]


def spread_call(given: Sequence[Any]) -> SpreadCall | None:
    """Counts it. None for a call of this process's alone."""
    spread = next(filter(_is_spread, given), None) if private.job_store() else None
    if spread is None:
        return None
    group = tuple(sorted({each.process_index for each in spread.sharding.device_set}))
    _calls[group] += 1
    return SpreadCall(group, _calls[group])


@cache
def are_all_guarded(group: _Group) -> bool:
    """Only a guarded process asks. The first answer holds for all, as one may come too late."""
    store, key = private.job_store(), f"graphdbg/{group}/verdict"
    verdict = bytes([bool(_swap(group, "guarded", b"."))])
    with suppress(jax.errors.JaxRuntimeError):  # another process has given it
        store.key_value_set_bytes(key, verdict)
    return bool(store.blocking_key_value_get_bytes(key, WAIT_SECONDS * 1000)[0])


def filled_with_own_part(value: Any) -> Any:
    """As if each shard that another process holds were one of this process's."""
    numbers = _numbers_of(value)
    whole = np.empty(numbers.shape, numbers.dtype)
    for index in numbers.sharding.devices_indices_map(numbers.shape).values():
        whole[index] = arrays.own_part(numbers.addressable_data(0))
    for shard in numbers.addressable_shards:
        whole[shard.index] = arrays.own_part(shard.data)
    return _like(value, whole)


def who_holds(value: Any) -> str:
    """So that a bad sample can be traced to the process that loaded it."""
    indices = value.sharding.devices_indices_map(value.shape).items()
    rows = grouped((x.process_index, y[0].indices(len(value))[:2]) for x, y in indices)
    spans = ((k, min(each)[0], max(each)[1] - 1) for k, each in rows.items())
    return ", ".join(f"process {k} held rows {first} to {last}" for k, first, last in spans)


def _swap(group: _Group, title: str, own: bytes) -> list[bytes]:
    """What each process gives under this title. Empty if one gives nothing in time."""
    store, folder = private.job_store(), f"graphdbg/{group}/{title}"
    store.key_value_set_bytes(key := f"{folder}/{jax.process_index()}", own, True)
    _swaps.append(key)
    if len(_swaps) > _KEPT_SWAPS:
        store.key_value_delete(_swaps.popleft())
    wait = 1 if group in _silent else WAIT_SECONDS * 1000
    try:
        given = [store.blocking_key_value_get_bytes(f"{folder}/{k}", wait) for k in group]
    except jax.errors.JaxRuntimeError:
        _silent.add(group)
        return []
    _silent.discard(group)
    return given


def _shards(value: Any) -> list[Any]:
    return sorted(value.addressable_shards, key=lambda each: each.device.id)


def _indices(value: Any, process: int) -> list[Any]:
    """Of the `_shards` in that process."""
    indices = value.sharding.devices_indices_map(value.shape)
    return [indices[x] for x in sorted(indices, key=lambda x: x.id) if x.process_index == process]


def _is_spread(value: Any) -> bool:
    return not getattr(value, "is_fully_addressable", True) and not arrays.is_gone(value)


def _numbers_of(value: Any) -> Any:
    return jax.random.key_data(value) if arrays.is_key(value) else value


def _like(value: Any, numbers: Any) -> Any:
    if not arrays.is_key(value):
        return numbers
    return jax.random.wrap_key_data(numbers, impl=jax.random.key_impl(value))
