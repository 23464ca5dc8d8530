"""Which of PyTorch's errors say nothing about a step's values."""

import torch

_DISTRIBUTED = getattr(torch.distributed, "DistError", ())


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    # The allocators of the CPU and of some devices raise a plain RuntimeError.
    phrases = ("out of memory", "allocate memory", "bad_alloc")
    return isinstance(error, RuntimeError) and any(each in str(error) for each in phrases)


def can_replay(error: BaseException) -> bool:
    """After the others a replay could not succeed, and might make matters worse."""
    return not (is_out_of_memory(error) or isinstance(error, (TimeoutError, _DISTRIBUTED)))
