"""What kind of tensor something is, whether it can be read, and how it gets to the host."""

import math
import re
from collections.abc import Hashable, Iterable, Sequence
from itertools import filterfalse
from operator import attrgetter
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from graphdbg.backends.torch import private
from graphdbg.model.values import Array, dtype_named

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_NO_DISPATCH = torch.Tensor.__torch_dispatch__
_BITS = {1: torch.uint8, 2: torch.int16}
_PACKED_DTYPES = frozenset(
    each
    for name, each in vars(torch).items()
    if isinstance(each, torch.dtype) and re.fullmatch(r"bits.*|u?int[1-7]|float4.*", name)
)
"""They hold raw bits or several numbers in a byte, and have next to no kernels."""
_form_of = attrgetter("dtype", "is_cpu", "is_nested")
_USUAL_FORM = (torch.float32, True, False)


def dtype_of(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def wraps_others(tensor_type: Any) -> bool:
    """Whether it is a subclass, such as DTensor, whose values lie in other tensors."""
    return tensor_type not in PLAIN_TYPES and tensor_type.__torch_dispatch__ is not _NO_DISPATCH


def is_usual(tensor: Any) -> bool:
    """Whether it has float32 values on the CPU that can be read. It spares all other tests."""
    return (
        type(tensor) in PLAIN_TYPES
        and private.has_storage(tensor)
        and _form_of(tensor) == _USUAL_FORM
        and tensor.data_ptr() > 0
        and tensor.numel() > 0
        and not tensor.storage_offset()
    )


def is_readable(tensor: Any) -> bool:
    return (
        (type(tensor) in PLAIN_TYPES or not (wraps_others(type(tensor)) or is_lazy(tensor)))
        and tensor.layout is torch.strided
        and tensor.dtype not in _PACKED_DTYPES
        and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)
        and private.has_storage(tensor)
        and (tensor.is_cpu or tensor.device.type not in ("xla", "lazy"))
    )


def has_memory(tensor: Any) -> bool:
    """FSDP frees a storage that tensors still point to, and reading one kills the process."""
    if (last := tensor.numel() - 1) < 0:
        return True
    if not tensor.storage_offset():
        return bool(tensor.data_ptr())
    if not tensor.is_contiguous():
        last = sum(
            (size - 1) * each for size, each in zip(tensor.shape, tensor.stride(), strict=True)
        )
    needed = (tensor.storage_offset() + last + 1) * tensor.element_size()
    return bool(needed <= tensor.untyped_storage().nbytes() and tensor.data_ptr())


def can_be_copied(tensor: Any) -> bool:
    return is_readable(tensor) and has_memory(tensor)


def was_freed(tensor: Any) -> bool:
    """A tensor that is known to be all zeros never had memory, and needs none."""
    return is_readable(tensor) and not has_memory(tensor) and not private.is_zeros(tensor)


def why_unreadable(tensor: Any) -> str:
    kinds = [kind for kind in ("nested", "meta", "quantized") if getattr(tensor, f"is_{kind}")]
    kinds += [dtype_of(tensor)] if tensor.dtype in _PACKED_DTYPES else []
    layout = str(tensor.layout).removeprefix("torch.")
    kinds += [layout] if layout != "strided" else [type(tensor).__name__]
    return f"a {kinds[0]} tensor"


def alias(tensor: Any) -> Any:
    """The same memory, in an object that keeps its shape and storage if the tensor's change."""
    with private.Quiet():
        return tensor.data


def launch_group(tensor: Any) -> Hashable:
    """One tensor with gaps, such as an expanded one, costs its whole list a launch for each."""
    return tensor.device, tensor.dtype, tensor.is_contiguous()


def in_few_launches(tensors: Sequence[Any], on_the_cpu: Any, on_a_device: Any) -> list[Any]:
    """`on_the_cpu` takes one tensor, and `on_a_device` all those of one device and dtype."""
    made = [on_the_cpu(each) if each.is_cpu else None for each in tensors]
    groups: dict[Any, list[int]] = {}
    for place, tensor in enumerate(tensors):
        if made[place] is None:
            groups.setdefault(launch_group(tensor), []).append(place)
    for places in groups.values():
        for place, each in zip(places, on_a_device([tensors[k] for k in places]), strict=True):
            made[place] = each
    return made


def copies(tensors: Sequence[Any]) -> list[Any]:
    return in_few_launches(tensors, torch.Tensor.clone, private.copies)


def identity(tensor: Any) -> Hashable:
    """Equal for tensors on a device that hold the same, while they live. None if unknown."""
    if tensor.is_cpu or not is_readable(tensor) or tensor.is_inference():
        return None
    place = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
    return *place, private.version_of(tensor)


def need_a_wait(tensors: Iterable[Any]) -> bool:
    """Whether any has floats on a device."""
    return any(map(float_parts, filterfalse(attrgetter("is_cpu"), tensors)))


def free_on_device() -> float:
    module = private.DEVICE_MODULE
    is_in_use = hasattr(module, "mem_get_info") and private.is_device_in_use()
    # Asking about a device that holds nothing would make a context on it.
    if is_in_use and (reserved := module.memory_reserved()):
        return float(module.mem_get_info()[0] + reserved - module.memory_allocated())
    return math.inf


def to_host(tensor: Any, is_ours: bool = False) -> Array:
    # Of the program's a copy: it may write to it, and NumPy would pin its storage against resizing.
    with private.Quiet():
        copy = tensor.detach().resolve_conj().resolve_neg().to("cpu", copy=not is_ours)
        if copy.dtype is torch.complex32:
            copy = copy.to(torch.complex64)
        native = (torch.float16, torch.float32, torch.float64)
        if copy.is_floating_point() and copy.dtype not in native:
            bits = copy.view(_BITS[copy.element_size()]).numpy()
            return bits.view(dtype_named(dtype_of(copy)))  # type: ignore[no-any-return]
        return copy.numpy()  # type: ignore[no-any-return]


def from_host(array: Array, like: Any) -> Any:
    """With the dtype and device of `like`."""
    if array.dtype.kind not in "biufc" or array.dtype.name.startswith("float8"):
        array = array.astype("float32")
    return torch.from_numpy(array.copy()).to(like.device, like.dtype)


def float_parts(tensor: Any) -> list[Any]:
    """The plain tensors that hold its floats: itself, a shard, or a sparse tensor's values."""
    if is_usual(tensor):
        return [tensor]
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return []
    if is_readable(tensor):
        return [tensor] if has_memory(tensor) and tensor.numel() else []
    if tensor.is_mkldnn:
        return float_parts(tensor.detach().to_dense())
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [
            part for each in inner if isinstance(each, torch.Tensor) for part in float_parts(each)
        ]
    if "sparse" in str(tensor.layout) or (tensor.is_nested and type(tensor) is torch.Tensor):
        return float_parts(private.sparse_values(tensor))
    return []


def synchronize(device: Any = None) -> None:
    """Waits for every stream of the accelerator, without starting one that is not in use."""
    if private.DEVICE_MODULE is not torch.cpu and private.is_device_in_use():
        # With no argument it takes the current device, and MPS accepts none.
        private.DEVICE_MODULE.synchronize(*([device] if device and device.index else []))
