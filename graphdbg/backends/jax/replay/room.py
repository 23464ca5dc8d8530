"""Tells whether a device has the memory to leave a large call unread during the next.

That takes one more copy of the weights, only until the next call has been dispatched. Without it
the host must wait before each call, and the device idles meanwhile.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax

from graphdbg.backends.jax.processes import SpreadCall

_FULL = 0.9
"""The share of a device's memory beyond which its allocator may not find a piece that fits."""


def bytes_on_a_device(value: Any) -> int:
    if isinstance(value, jax.Array):
        return int(math.prod(value.sharding.shard_shape(value.shape)) * value.dtype.itemsize)
    return getattr(value, "nbytes", 0)


def spare_bytes(device: Any) -> float | None:
    """When it was fullest. None for a CPU, whose memory is not the job's alone."""
    stats = device.memory_stats() or {}
    limit, peak = stats.get("bytes_limit"), stats.get("peak_bytes_in_use")
    return _FULL * limit - peak if limit and peak is not None else None


class Room:
    """For the calls of one program."""

    def __init__(self) -> None:
        self.devices: Sequence[Any] = ()
        """Empty until a call has put the program's own needs into the allocator's peak."""
        self.is_lacking = False
        self._asked = self._most_held = 0
        """So much has been held during a call, and is in the peak too."""

    def fits(self, held_bytes: int, spread: SpreadCall | None) -> bool:
        self._asked += 1
        more = max(held_bytes - self._most_held, 0)
        if spread and self._asked.bit_count() > 1:  # to ask the other processes takes time
            return not (more or self.is_lacking)
        spare = list(map(spare_bytes, self.devices))
        if not spare or None in spare:
            return False
        fits = all((each or 0) >= more for each in spare)
        # All processes must read their checks at the same points.
        self.is_lacking = not (spread.holds_for_all("room", fits) if spread else fits)
        self._most_held += 0 if self.is_lacking else more
        return not self.is_lacking
