"""Searches the code that a module may run for decisions, which may lie in a rare branch."""

import dis
import gc
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice, pairwise
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from graphdbg.backends.shared.stacks import owner_of
from graphdbg.backends.torch import private
from graphdbg.backends.torch.containers import ATOMS
from graphdbg.backends.torch.intercept.function_traits import CASTS
from graphdbg.model.graph import Owner

SURE_DECISIONS = frozenset(
    "argmax argmin argsort bucketize searchsorted sort topk ge gt le lt".split()  # noqa: SIM905
)
DECISIONS = SURE_DECISIONS | frozenset(
    """
    eq ne greater greater_equal less less_equal not_equal max min kthvalue median mode cummax cummin
    all any argwhere nonzero count_nonzero signbit logical_and logical_not logical_or logical_xor
    """.split()  # noqa: SIM905
)
"""Functions of `torch`. The further ones are mostly given integers, or give floats."""
METHODS = frozenset({*DECISIONS, *CASTS, "bool"}.intersection(dir(torch.Tensor)))
_COMPARISON = "<"
_FUNCTIONS = [
    *(getattr(torch, name) for name in DECISIONS),
    *(getattr(torch.Tensor, name) for name in METHODS),
    *(torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64),  # a float may be assigned
    torch,  # as in `getattr(torch, name)`
]
_FUNCTION_IDS = frozenset(map(id, _FUNCTIONS))
_ENTRANCES = ("forward", "call", "__call__", "__wrapped__", "original", *private.FORWARD_HOOKS)
_DEAD_ENDS: Any = (*ATOMS, torch.Tensor, torch.nn.Module)
_TENSOR_CLASSES = torch.Tensor.__mro__[:-1]
_CONTAINERS: Any = (dict, list, tuple)
_HOLDERS = (partial, MethodType, CellType, staticmethod, classmethod, property)
_LONGEST_TABLE = 256
"""A longer container holds data, whose first items stand for the rest."""


class Reach:
    """The code that some modules or functions may run, perhaps in a branch that is rare.

    It has all that they lead to by the names in their code, through variables, tables and other
    objects. Submodules are left out.
    """

    def __init__(self, roots: Sequence[Any]) -> None:
        self.helpers: set[tuple[type, str]] = set()
        """The methods of a library's plain classes that name a function which may decide."""
        self._names = set(_ENTRANCES)
        self._found = {id(each): each for each in roots}
        self._attributes: dict[int, Any] = {}
        """Of the objects and classes so far, where a later name may lead on."""
        new = list(roots)
        while new:
            parts = [part for each in new for part in self._parts_of(each)]
            parts += (own[x] for own in self._attributes.values() for x in own.keys() & self._names)
            unseen = {id(each): each for each in parts if id(each) not in self._found}
            self._found |= unseen
            new = [each for each in unseen.values() if not issubclass(type(each), _DEAD_ENDS)]

    @property
    def has_a_function(self) -> bool:
        """Whether it may decide otherwise than by a tensor's method or operator."""
        return not _FUNCTION_IDS.isdisjoint(self._found)

    @property
    def has_a_method(self) -> bool:
        return not self._names.isdisjoint(METHODS)

    @property
    def may_decide(self) -> bool:
        names_one = not self._names.isdisjoint({*SURE_DECISIONS, _COMPARISON})
        return names_one or self.has_a_function or bool(self.helpers)

    def _parts_of(self, item: Any) -> Iterator[Any]:
        """It runs none of the object's own code."""
        kind = type(item)
        if kind is FunctionType:
            yield from self._used_by(item)
        elif kind in _HOLDERS:
            yield from gc.get_referents(item)
        for container in filter(partial(issubclass, kind), _CONTAINERS):
            items = dict.values(item) if container is dict else container.__iter__(item)
            yield from islice(items, _LONGEST_TABLE)
        for owner in (item if issubclass(kind, type) else kind).__mro__[:-1]:
            if not issubclass(owner, _TENSOR_CLASSES):
                self._attributes[id(owner)] = vars(owner)
        with suppress(AttributeError):
            if not issubclass(kind, type):
                self._attributes[id(item)] = object.__getattribute__(item, "__dict__")

    def _used_by(self, function: Any) -> Iterator[Any]:
        if (owner := owner_of(function.__code__.co_filename)) is Owner.FRAMEWORK:
            return
        place = _place_of(function) if owner is Owner.LIBRARY else None
        yield from (function.__defaults__, function.__kwdefaults__, function.__closure__)
        for variable, attribute in _words_in(function.__code__):
            value = torch if variable == "torch" else function.__globals__.get(variable)
            if variable == "Tensor":
                value = getattr(torch.Tensor, attribute, None)
            elif attribute and type(value) is ModuleType:
                value = vars(value).get(attribute)
            if place and id(value) in _FUNCTION_IDS:
                self.helpers.add(place)
            else:
                yield value
            if attribute and variable not in ("np", "numpy"):
                self._names.add(attribute)


def _place_of(function: Any) -> tuple[type, str] | None:
    """Its class and name, if it is an ordinary method of a class that is no module's."""
    home, _, name = function.__qualname__.partition(".")
    kind = function.__globals__.get(home)
    if not isinstance(kind, type) or issubclass(kind, torch.nn.Module):
        return None
    found = vars(kind).get(name)
    is_ordinary = found is function or getattr(found, "__dict__", {}).get("original") is function
    return (kind, name) if is_ordinary else None


@lru_cache(4096)
def _words_in(code: CodeType) -> set[tuple[str, str]]:
    """Its globals, and its attributes with the variables that they follow."""
    found = set()
    for first, second in pairwise(dis.get_instructions(code)):
        variable = first.argval if first.opname == "LOAD_GLOBAL" else ""
        if second.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"):
            is_pytorchs = first.argval in ("torch", "Tensor")
            found.add((first.argval if is_pytorchs else variable, second.argval))
        else:
            found.add((variable, _COMPARISON if second.opname == "COMPARE_OP" else ""))
    return found.union(*(_words_in(x) for x in code.co_consts if isinstance(x, CodeType)))
