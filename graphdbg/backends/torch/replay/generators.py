"""Finds the random generators that a replay could draw from, so that it can put them back."""

import gc
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from graphdbg.backends.shared.stacks import owner_of
from graphdbg.backends.torch.intercept.call_log.entries import Entry, External, Produced
from graphdbg.backends.torch.intercept.call_log.environment import GENERATOR_TYPES
from graphdbg.model.graph import Owner

_DEAD_ENDS = (
    torch.Tensor, np.ndarray, str, bytes, int, float, ModuleType, CodeType, FrameType,
    torch.utils.data.Dataset, torch.utils.data.DataLoader, External, Produced,
)  # fmt: skip


def generators_in_reach(entries: Iterable[Entry]) -> Iterator[Any]:
    """Through the calls' modules and arguments, and the names that the user's code in them uses.

    A search of the whole process would also rewind the generators that other threads are using.
    """
    pending: list[Any] = [x for each in entries for x in (each.callee, each.args, each.kwargs)]
    seen: dict[int, Any] = {}
    while pending:
        item = pending.pop()
        # `issubclass`, since asking a lazy object for its `__class__` may run code.
        kind = type(item)
        if issubclass(kind, _DEAD_ENDS) or id(item) in seen:
            continue
        seen[id(item)] = item
        if kind in GENERATOR_TYPES:
            yield item
        elif kind is FunctionType:
            pending += _used_by(item)
        elif issubclass(kind, type):
            pending += _members_of(item)
        else:
            pending += gc.get_referents(item)


def _members_of(kind: Any) -> list[Any]:
    home = kind.__module__.partition(".")[0]
    if home in ("torch", "graphdbg") or home in sys.stdlib_module_names:
        return []
    return [*vars(kind).values(), *kind.__bases__]


def _used_by(function: FunctionType) -> list[Any]:
    found = [function.__closure__, function.__defaults__, function.__kwdefaults__]
    if owner_of(function.__code__.co_filename) is not Owner.USER:
        return found
    names = set(_names_in(function.__code__))
    named = [function.__globals__[name] for name in names & function.__globals__.keys()]
    modules = [vars(each) for each in named if type(each) is ModuleType]
    return [*found, *named, *(each[name] for each in modules for name in names & each.keys())]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _names_in(each)
