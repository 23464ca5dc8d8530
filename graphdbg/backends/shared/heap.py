"""Spares page faults where copies of the weights are made and freed in every step."""

import numpy as np

_MOST_BYTES = 30 << 20
"""glibc takes no notice of a block over 32 MiB."""


def expect_copies(size: int) -> None:
    """glibc hands free memory back to the system beyond twice the largest block that it has freed.

    A step would then fetch the memory for its copies anew each time, page by page. One larger
    block, never touched, raises that mark, just as any array of the program's would.
    """
    np.empty(min(4 * size, _MOST_BYTES), np.uint8)
