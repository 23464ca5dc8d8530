"""What can be told of a torch function or tensor method before it runs."""

from typing import Any, NamedTuple

import torch

from graphdbg.backends.torch import private

_QUESTIONS = frozenset(
    """
    __get__ __len__ __repr__ __hash__ __bool__ __int__ __index__ data_ptr dim element_size
    get_device is_complex is_contiguous is_floating_point is_inference is_pinned ndimension nelement
    numel size storage_offset stride untyped_storage _set_grad_enabled _record_function_enter_new
    _record_function_exit __reduce_ex__ __deepcopy__ _has_compatible_shallow_copy_type
    """.split()  # noqa: SIM905
)
_TAKERS = frozenset(["item", "tolist", "numpy", "__float__", "__array__", "__format__"])
_ASKERS = frozenset(["__bool__", "__int__", "allclose", "equal"])
_CASTS = frozenset(["byte", "char", "int", "long", "short", "to", "type", "type_as"])
_TESTS = frozenset(["isfinite", "isinf", "isnan"])
_WRITERS = frozenset(
    ["__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__",
     "__ipow__", "__ifloordiv__", "__imod__", "__iand__", "__ior__", "__ixor__"]
)  # fmt: skip
_CONVERSIONS = frozenset(
    ["bfloat16", "clone", "cpu", "cuda", "detach", "double", "float", "half", "to", "zeros_like"]
)
_GRAD = torch.Tensor.grad
_MOST_KNOWN = 10_000


class Traits(NamedTuple):
    is_question: bool
    """It changes nothing, so it goes in the call log only if it turns out to give a tensor."""
    takes_numbers: bool
    """It brings values to the host."""
    writes: bool
    """To its first argument."""
    may_draw: bool
    is_collective: bool
    is_about_grad: bool
    """It gets or sets `.grad`."""
    adds_hook: bool
    is_backward: bool
    is_copy: bool
    is_conversion: bool
    """It is no sign of a forward pass, even on a weight."""
    asks: bool
    """It gives Python a value to act on, as an `assert` needs."""
    may_decide: bool
    """If it makes integers of floats, it may have made them of a NaN."""
    is_a_cast: bool
    tests: bool
    """For a NaN or an infinity."""
    cleans: bool
    """It replaces those with numbers."""
    name: str


_known: dict[Any, Traits] = {}


def traits_of(function: Any) -> Traits:
    # A property's getter is a new object each time, bound to one descriptor.
    owner = getattr(function, "__self__", None)
    key = function if owner is None else (id(owner), function.__name__)
    found = _known.get(key)
    if found is None:
        if len(_known) >= _MOST_KNOWN:  # a program may make a new function for each call
            _known.clear()
        found = _known[key] = _traits(function, owner)
    return found


def _traits(function: Any, owner: Any) -> Traits:
    name = getattr(function, "__name__", "").partition(".")[0]
    schema = private.schema_of(function)
    is_in_place = name.endswith("_") and not name.endswith("__")
    home = str(getattr(function, "__module__", ""))
    return Traits(
        is_question=name in _QUESTIONS,
        takes_numbers=name in _TAKERS,
        writes=name in _WRITERS or is_in_place or bool(schema and schema.is_mutable),
        may_draw=_may_draw(function, name),
        is_collective=home.startswith("torch.distributed")
        or "c10d" in (schema.name if schema else home),
        is_about_grad=owner is _GRAD,
        adds_hook=name == "register_hook",
        is_backward=name == "backward",
        is_copy=name == "__deepcopy__",
        is_conversion=name in _CONVERSIONS or is_in_place or name == "__set__",
        asks=name in _TAKERS or name in _ASKERS,
        may_decide=not (name.startswith(("is", "new_")) or name.endswith("_like")),
        is_a_cast=name in _CASTS,
        tests=name in _TESTS,
        cleans=name.startswith("nan_to_num"),
        name=name.strip("_"),
    )


def _may_draw(function: Any, name: str) -> bool:
    packet = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    if not hasattr(packet, "overloads") or packet is None:
        return not name.startswith("__")  # nothing is known of it
    overloads = (getattr(packet, each) for each in packet.overloads())
    is_python = hasattr(function, "__code__")
    return is_python or any(torch.Tag.nondeterministic_seeded in each.tags for each in overloads)
