"""The list of adapters. Nothing here imports a framework that the program has not."""

import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from types import ModuleType
from typing import Any

from graphdbg.backends.protocol import Adapter, Observer
from graphdbg.backends.shared.arguments import variables_in_reach
from graphdbg.backends.shared.imports import when_imported
from graphdbg.backends.shared.observers import StackedObservers
from graphdbg.backends.shared.private_names import require_private_names
from graphdbg.backends.shared.stand_in import observer_of, target_of
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.graph import Translation, no_translation

_FOLDERS = ("tensorflow", "onnx", "torch", "jax", "mini")
_WITHOUT_ADAPTER = frozenset(["mlx", "mxnet", "paddle"])
"""Frameworks whose functions must be refused, and not taken for plain Python ones."""


@cache
def adapters() -> tuple[Adapter, ...]:
    return tuple(importlib.import_module(f"{__package__}.{each}").ADAPTER for each in _FOLDERS)


def _in_use() -> list[Adapter]:
    return [adapter for adapter in adapters() if sys.modules.get(adapter.module)]


def _checked(adapter: Adapter) -> Adapter:
    require_private_names(adapter)
    return adapter


def _packages_of(target: object) -> set[str]:
    """Where the target's classes come from, and those of what it is bound to."""
    parts = [target, getattr(target, "__self__", None)]
    found = _packages_of(target.func) if isinstance(target, partial) else set()
    classes = (each for part in parts for each in part.__class__.__mro__)
    return found | {str(each.__module__).partition(".")[0] for each in classes}


def adapter_for(target: object) -> Adapter:
    packages = _packages_of(target)
    for adapter in _in_use():
        if not packages.isdisjoint(adapter.packages) and _checked(adapter).claims(target):
            return adapter
    foreign = _WITHOUT_ADAPTER.union(*(adapter.packages for adapter in adapters()))
    if callable(target) and packages.isdisjoint(foreign) and (fallback := _for_function(target)):
        return _checked(fallback)
    origin = "".join(f" of {name}" for name in sorted(packages & foreign)[:1])
    raise TypeError(
        f"graphdbg cannot debug a {type(target).__name__}{origin}. "
        f"Give it {'; '.join(adapter.targets for adapter in adapters())}."
    )


def _for_function(function: object) -> Adapter | None:
    """The framework that a plain function refers to most. `claim_on_functions` breaks a tie."""
    candidates = [adapter for adapter in _in_use() if adapter.claim_on_functions]
    if len(candidates) < 2:
        return next(iter(candidates), None)
    function = function.func if isinstance(function, partial) else function
    found = [*variables_in_reach(function), *getattr(function, "__dict__", {}).items()]
    used = [(_packages_behind(each), each) for _, each in found]

    def weight(adapter: Adapter) -> tuple[int, int]:
        own = adapter.packages.difference(*(x.packages for x in candidates if x is not adapter))
        shared = adapter.packages - own
        count = sum(bool(packages & (own | adapter.companions)) for packages, _ in used)
        count += sum(not shared.isdisjoint(x) and adapter.claims(item) for x, item in used)
        return count, adapter.claim_on_functions

    return max(candidates, key=weight)


def _packages_behind(item: object) -> set[str]:
    """The packages that an object comes from, by its type alone: a lazy one may run code."""
    if issubclass(type(item), ModuleType):
        return {str(vars(item).get("__name__")).partition(".")[0]}
    return {str(each.__module__).partition(".")[0] for each in type(item).__mro__}


def stand_in_for(target: object, observer: Observer) -> Any:
    if (older := observer_of(target)) is not None:
        # One of the same kind takes the older one's place, so that there is one prompt.
        if type(older) is not type(observer):
            observer = StackedObservers(older, observer)
        target = target_of(target)
    return adapter_for(target).stand_in(target, observer)


def attach(observer: Observer) -> Callable[[], None]:
    """Attaches to each framework once the program imports it. Returns a function to detach."""
    undoing = ExitStack()

    def attach_to(adapter: Adapter) -> None:
        try:
            require_private_names(adapter)
        except GraphdbgError as refusal:
            if _in_use() == [adapter]:
                raise
            observer.say_once(adapter.module, str(refusal))  # another may only have imported it
        else:
            undoing.callback(adapter.attach(observer))

    try:
        for adapter in adapters():
            undoing.callback(when_imported(adapter.module, partial(attach_to, adapter)))
    except BaseException:
        undoing.close()
        raise
    return undoing.close


def observed_steps(batches: Iterable[Any], observer: Observer) -> Iterator[Any]:
    for adapter in _in_use():
        if type(adapter).steps is not Adapter.steps:
            require_private_names(adapter)
        if (steps := adapter.steps(batches, observer)) is not None:
            return steps
    raise TypeError("graphdbg.steps watches PyTorch ops. For a session, use graphdbg.wrap.")


def current_rank() -> int | None:
    """None outside a job of several processes."""
    place = next(filter(None, (adapter.rank() for adapter in _in_use())), None)
    if place is None:  # launchers tell before the job has started
        told = [os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE")]
        place = (int(told[0]), int(told[1])) if all(map(str.isdecimal, told)) else (0, 1)
    return place[0] if place[1] > 1 else None


@cache
def _background_threads() -> tuple[str, ...]:
    return tuple(name for adapter in adapters() for name in adapter.background_threads)


def is_background(thread: threading.Thread) -> bool:
    return thread.name.startswith(_background_threads())


def is_helper_process(module: str) -> bool:
    """Whether a child process that runs a function of this module is a framework's own."""
    return any(module.startswith(adapter.helper_processes) for adapter in adapters())


def frameworks_in_use() -> dict[str, str]:
    """The version of each framework that the program has imported, by title."""
    versions = {
        each.title: getattr(sys.modules[each.module], "__version__", "") for each in _in_use()
    }
    return {title: str(version) for title, version in versions.items() if version}


def translation_for(framework: str) -> Translation:
    """The ops of a framework that only a later release knows are all unknown."""
    known = (each.translation for each in adapters() if each.translation.framework == framework)
    return next(known, no_translation(framework))
