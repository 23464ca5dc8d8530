"""Notices changes to memory that no op makes: a kernel such as Triton's, or FSDP's freeing.

Python gives such a kernel the addresses of its tensors. So each tensor whose address is asked for
is copied, and held against that copy before the next op.
"""

import sys
from contextlib import ExitStack
from typing import Any

import torch

from graphdbg.backends.shared.patches import patch
from graphdbg.backends.torch import private, tensors
from graphdbg.backends.torch.ops import UNTRACED
from graphdbg.backends.torch.replay.trace.schemas import Operator

KERNEL = Operator("kernel", UNTRACED, arguments=("inputs", "outputs"), written=(1,))


def patch_addresses(undoing: ExitStack) -> None:
    original, resize = torch.Tensor.data_ptr, torch.UntypedStorage.resize_

    def data_ptr(tensor: Any) -> Any:
        frame = sys._getframe(1)
        is_ours = private.is_quiet() or frame.f_globals.get("__name__", "").startswith("graphdbg.")
        if not is_ours:
            for tracer in _tracers():
                tracer.note_address(tensor, frame)
        return original(tensor)

    def resize_(storage: Any, size: int) -> Any:
        for tracer in _tracers():
            tracer.note_resize(storage, size)
        return resize(storage, size)

    patch(undoing, torch.Tensor, "data_ptr", data_ptr)
    patch(undoing, torch.UntypedStorage, "resize_", resize_)


def _tracers() -> list[Any]:
    return [each for each in private.DISPATCH_MODES.modes() if hasattr(each, "note_address")]


def has_changed(tensor: Any, copy: Any) -> bool:
    now, before = (each.reshape(-1).contiguous().view(torch.uint8) for each in (tensor, copy))
    return not torch.equal(now, before)


class Rewrite:
    """Takes back a kernel's writes, and makes them again as an op that a tracer can run."""

    def __init__(self, written: list[tuple[Any, Any]]) -> None:
        """Takes each tensor with its copy from before."""
        self._values = tensors.copies([tensor for tensor, _ in written])
        for tensor, copy in written:
            tensor.data.copy_(copy)

    def __call__(self, inputs: list[Any], outputs: list[Any]) -> None:
        for tensor, value in zip(outputs, self._values, strict=True):
            tensor.data.copy_(value)
