"""How much of a step can be captured without running the program out of memory."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

_SHARE = 0.4
"""A tensor may be held twice: as it is, and as the array that is shown and written."""
_MEMINFO = Path("/proc/meminfo")
_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def bytes_to_capture() -> float:
    return _SHARE * min(_free_bytes(), default=math.inf)


def _number(path: Path, key: str) -> int:
    return int(re.findall(rf"^{key}:?\s+(\d+)", path.read_text(), re.MULTILINE)[0])


def _free_bytes() -> Iterator[float]:
    """By each limit that can be read: the machine's, a container's and the GPU's."""
    with suppress(OSError, ValueError, AttributeError):
        yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, IndexError):
        yield _number(_MEMINFO, "MemAvailable") * 1024
    for limit, statistics, used in _CGROUP_FILES:
        with suppress(OSError, IndexError, ValueError):  # "max" is no limit
            yield int((_CGROUP / limit).read_text()) - _number(_CGROUP / statistics, used)
    # Asking about a device that holds nothing would make a context on it.
    if torch.cuda.is_initialized() and (reserved := torch.cuda.memory_reserved()):
        yield torch.cuda.mem_get_info()[0] + reserved - torch.cuda.memory_allocated()
