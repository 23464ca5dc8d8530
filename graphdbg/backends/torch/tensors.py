"""Looks at tensors: on their own device for a check, on the host for a value."""

from collections.abc import Sequence
from typing import Any

import torch

from graphdbg.model.values import Array, dtype_named

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_SUMMED_AS = {torch.float16: torch.float32, torch.bfloat16: torch.float32}
_BITS = {1: torch.uint8, 2: torch.int16}


def dtype_of(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def is_readable(tensor: Any) -> bool:
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)
    )


def why_unreadable(tensor: Any) -> str:
    kinds = [kind for kind in ("nested", "meta", "quantized") if getattr(tensor, f"is_{kind}")]
    layout = str(tensor.layout).removeprefix("torch.")
    kinds += [layout] if layout != "strided" else [type(tensor).__name__]
    return f"a {kinds[0]} tensor"


def alias(tensor: Any) -> Any:
    """The same memory, in an object that keeps its shape and storage if the tensor's change."""
    return tensor.data


def to_host(tensor: Any) -> Array:
    # Always a copy: NumPy would otherwise pin the program's storage against resizing.
    copy = tensor.detach().resolve_conj().resolve_neg().to("cpu", copy=True)
    if copy.dtype is torch.complex32:
        copy = copy.to(torch.complex64)
    if copy.is_floating_point() and copy.dtype not in (torch.float16, torch.float32, torch.float64):
        bits = copy.view(_BITS[copy.element_size()]).numpy()
        return bits.view(dtype_named(dtype_of(copy)))  # type: ignore[no-any-return]
    return copy.numpy()  # type: ignore[no-any-return]


def not_finite(tensors: Sequence[Any]) -> list[int]:
    """The places of those that hold a NaN or an infinity, with one wait for each device."""
    sums: dict[Any, dict[int, Any]] = {}
    with torch.no_grad():
        for place, tensor in enumerate(tensors):
            if tensor.is_floating_point() or tensor.is_complex():
                total = _checkable(tensor)
                if total.ndim:
                    wider = _SUMMED_AS.get(total.dtype)
                    total = total.sum(dtype=wider) if wider else total.sum()
                sums.setdefault((total.device, total.dtype), {})[place] = total
        suspects = [
            place
            for group in sums.values()
            for place, ok in zip(
                group, torch.stack([*group.values()]).isfinite().tolist(), strict=True
            )
            if not ok
        ]
        # Large finite values overflow a sum, so only a finite sum is final.
        return [
            place for place in sorted(suspects) if not _checkable(tensors[place]).isfinite().all()
        ]


def _checkable(tensor: Any) -> Any:
    return tensor.float() if tensor.element_size() == 1 else tensor  # float8 has few kernels
