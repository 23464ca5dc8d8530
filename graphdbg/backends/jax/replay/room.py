"""Tells whether a device has the memory to leave a large call unread during the next.

That takes one more copy of the weights, only until the next call has been dispatched. Without it
the host must wait before each call, and the device idles meanwhile.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from graphdbg.backends.jax.processes import SpreadCall

_FULL = 0.9
"""The share of a device's memory beyond which its allocator may not find a piece that fits."""


def bytes_on_a_device(values: Iterable[Any]) -> int:
    arrays = (each for each in values if hasattr(each, "dtype"))
    return sum(math.prod(_shard_shape(each)) * each.dtype.itemsize for each in arrays)


def _shard_shape(array: Any) -> Any:
    return array.sharding.shard_shape(array.shape) if hasattr(array, "sharding") else array.shape


def spare_bytes(device: Any) -> float | None:
    """When it was fullest. None for a CPU, whose memory is not the job's alone."""
    stats = device.memory_stats() or {}
    limit, peak = stats.get("bytes_limit"), stats.get("peak_bytes_in_use")
    return _FULL * limit - peak if limit and peak is not None else None


class Room:
    """For the calls of one program. Its own needs are in the allocator's peak by now."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self._devices, self._fits, self._calls = devices, False, 0
        self._most_held = 0
        """So much has been held during a call, and is in the peak too."""
        self.is_lacking = False

    def fits(self, held_bytes: int, spread: SpreadCall | None) -> bool:
        self._calls += 1
        if spread and self._calls.bit_count() > 1:  # to ask the other processes takes time
            return self._fits and held_bytes <= self._most_held
        spare = list(map(spare_bytes, self._devices))
        more = max(held_bytes - self._most_held, 0)
        fits = all(each is not None and each >= more for each in spare)
        # All processes must read their checks at the same points.
        self._fits = spread.holds_for_all("room", fits) if spread else fits
        self.is_lacking = not self._fits and None not in spare
        if self._fits:
            self._most_held += more
        return self._fits
