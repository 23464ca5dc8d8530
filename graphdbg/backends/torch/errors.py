"""Which of PyTorch's errors say nothing about a step's values."""

import torch

from graphdbg.backends.torch import private, tensors

_DISTRIBUTED = getattr(torch.distributed, "DistError", ())


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    # The allocators of the CPU and of some devices raise a plain RuntimeError.
    phrases = ("out of memory", "allocate memory", "bad_alloc")
    return isinstance(error, RuntimeError) and any(each in str(error) for each in phrases)


def is_a_device_assert(error: BaseException | None) -> bool:
    """cuBLAS or cuDNN may be the first to notice one, and their errors do not name it."""
    if not isinstance(error, RuntimeError):
        return False
    try:
        if not private.is_capturing():
            tensors.synchronize()
    except RuntimeError as later:
        error = later
    return "device-side assert" in str(error)


def can_replay(error: BaseException) -> bool:
    """After the others a replay could not succeed, and might make matters worse."""
    is_stuck = is_out_of_memory(error) or is_a_device_assert(error)
    return not (is_stuck or isinstance(error, (TimeoutError, _DISTRIBUTED)))
