"""What can be told of a torch function or tensor method before it runs."""

from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, Literal

import torch

from graphdbg.backends.torch import private
from graphdbg.backends.torch.containers import ATOMS

_QUESTIONS = frozenset(
    """
    __get__ __repr__ __hash__ dim element_size get_device is_complex is_contiguous
    is_floating_point is_inference is_pinned ndimension nelement numel size storage_offset stride
    untyped_storage _set_grad_enabled _record_function_enter_new _record_function_exit
    __reduce_ex__ __deepcopy__ _has_compatible_shallow_copy_type
    """.split()  # noqa: SIM905
)
_VIEW_PROPERTIES = frozenset(["data", "T", "mT", "H", "mH", "real", "imag"])
_TAKERS = frozenset(["item", "tolist", "numpy", "__float__", "__array__", "__format__"])
_ASKERS = frozenset(["__bool__", "__int__", "allclose", "equal"])
CASTS = frozenset(["byte", "char", "copy_", "int", "long", "short", "to", "type", "type_as"])
_TESTS = frozenset(["isfinite", "isinf", "isnan"])
_WRITERS = frozenset(
    ["__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__",
     "__ipow__", "__ifloordiv__", "__imod__", "__iand__", "__ior__", "__ixor__"]
)  # fmt: skip
_CONVERSIONS = frozenset(
    ["bfloat16", "clone", "cpu", "cuda", "detach", "double", "float", "half", "to", "zeros_like",
     "__get__", "__set__"]
)  # fmt: skip
_KEEP_FLOATS = frozenset(
    """
    add cat clamp clone contiguous cpu detach div exp expand flatten gather log mul neg permute pow
    reshape rsub squeeze stack sub transpose unsqueeze view where
    """.split()  # noqa: SIM905
)
_FILLERS = frozenset(
    ["__getitem__", "__setitem__", "__iadd__", "add_", "copy_", "index_add_", "index_copy_",
     "index_put_", "scatter_", "scatter_add_"]
)  # fmt: skip
_CHANGES_NOTHING: dict[Any, Callable[..., bool]] = {
    torch.Tensor.cpu: lambda tensor: tensor.is_cpu,
    torch.Tensor.float: lambda tensor: tensor.dtype is torch.float32,
    torch.Tensor.to: lambda tensor, *to: (
        len(to) == 1 and type(to[0]) in ATOMS and to[0] in (tensor.device, tensor.dtype)
    ),
}
_DISTRIBUTIONS = "torch.distributions"
_MOST_KNOWN = 10_000


Job = Literal[
    "computes", "describes", "takes", "asks", "grad", "points", "hooks", "talks", "passes"
]
"""What a function does, where only "computes" goes in the call log as it is.

It "describes" if it gives a shape or the like, "takes" if it brings values to the host, and "asks"
if it gives Python a value to act on, as an `assert` needs. It "points" if it gives an address, as
for a kernel, and "talks" to other processes. "grad" is the use of that attribute. One that "passes"
is of no interest, or a patch takes it from there.
"""


@dataclass(frozen=True, slots=True)
class Traits:
    job: Job
    name: str
    is_python: bool
    writes: bool
    """To its first argument."""
    may_draw: bool
    is_conversion: bool
    """It is no sign of a forward pass, even on a weight."""
    may_decide: bool
    """If it makes integers of floats, it may have made them of a NaN."""
    fills: bool
    """It takes a part of a tensor, or copies or adds into one."""
    is_a_cast: bool
    tests: bool
    """For a NaN or an infinity."""
    cleans: bool
    """It replaces those with numbers."""
    is_usual: bool
    """It computes, and neither writes, tests nor cleans."""
    gives_a_gradient: bool
    may_be_a_helpers: bool
    """It is what a loss scaler or a trainer's logging calls."""
    changes_nothing: Callable[..., bool] | None
    """Tells by the arguments that the result would be the first of them."""


known: dict[Any, Traits] = {}
"""A property's getter is a new object each time, but it is equal to the last."""


def traits_of(function: Any) -> Traits:
    found = known.get(function)
    if found is None:
        if len(known) >= _MOST_KNOWN:  # a program may make a new function for each call
            known.clear()
        found = known[function] = _traits(function)
    return found


def _traits(function: Any) -> Traits:
    name = getattr(function, "__name__", "").partition(".")[0]
    schema = private.schema_of(function)
    is_in_place = name.endswith("_") and not name.endswith("__")
    job = _job(function, name, schema)
    keeps_floats = name.startswith(("is", "new_", "__get", "__set__")) or name.endswith("_like")
    keeps_floats = keeps_floats or name.strip("_") in _KEEP_FLOATS
    is_of_a_distribution = str(getattr(function, "__module__", "")).startswith(_DISTRIBUTIONS)
    raises_at_a_nan = is_of_a_distribution or name == "multinomial"
    writes = name in _WRITERS or is_in_place or bool(schema and schema.is_mutable)
    tests, cleans = name in _TESTS, name.startswith("nan_to_num")
    return Traits(
        job,
        name=name.strip("_"),
        is_python=isinstance(function, FunctionType),
        writes=writes,
        may_draw="sample" in name if is_of_a_distribution else _may_draw(function, name),
        is_conversion=name in _CONVERSIONS or is_in_place,
        may_decide=job == "computes" and not (keeps_floats or raises_at_a_nan),
        fills=name in _FILLERS,
        is_a_cast=name in CASTS or name in ("__setitem__", "as_tensor"),
        tests=tests,
        cleans=cleans,
        is_usual=job == "computes" and not (writes or tests or cleans),
        gives_a_gradient=job == "grad" and name == "__get__",
        may_be_a_helpers=name in ("mul", "clone"),
        changes_nothing=_CHANGES_NOTHING.get(function),
    )


def _job(function: Any, name: str, schema: Any) -> Job:
    home = str(getattr(function, "__module__", ""))
    attribute = getattr(getattr(function, "__self__", None), "__name__", "")
    if attribute == "grad" and name in ("__get__", "__set__", "__delete__"):
        return "grad"
    if name in _QUESTIONS and attribute not in _VIEW_PROPERTIES:
        return "describes"
    if name in _TAKERS or name in _ASKERS:
        return "takes" if name in _TAKERS else "asks"
    if home.startswith("torch.distributed") or "c10d" in (schema.name if schema else home):
        return "talks"
    if name in ("register_hook", "data_ptr"):
        return "hooks" if name == "register_hook" else "points"
    return "passes" if name in ("backward", "__len__", "__index__") else "computes"


def _may_draw(function: Any, name: str) -> bool:
    if name.startswith("__") or name in _CONVERSIONS | CASTS or name.endswith("cross_entropy"):
        return False
    if not isinstance(function, FunctionType):
        return _draws(name) is not False
    if function.__module__ not in ("torch.nn.functional", "torch.functional", "torch._tensor"):
        return True
    # These only wrap ops, some through a helper or a dispatcher whose name tells nothing.
    names = function.__code__.co_names
    return _draws(name) is not False or any(map(_draws, names))


def _draws(name: str) -> bool | None:
    """None if no op has that name."""
    packet = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    if packet is None or not hasattr(packet, "overloads"):
        return None
    overloads = (getattr(packet, each) for each in packet.overloads())
    return any(torch.Tag.nondeterministic_seeded in each.tags for each in overloads)
