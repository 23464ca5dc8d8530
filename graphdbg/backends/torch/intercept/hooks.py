"""Hooks on tensors, which run inside the backward pass where no mode hears them."""

from collections.abc import Callable, Iterable
from functools import partial, update_wrapper
from typing import Any

from graphdbg.backends.torch import private


class LoggedHook:
    """One that is put on an activation. A replay runs it only if it has changed a gradient."""

    def __init__(self, hook: Callable[[Any], Any]) -> None:
        update_wrapper(self, hook, updated=())
        self._hook, self._changes = hook, False

    def __call__(self, gradient: Any) -> Any:
        version = None if gradient is None else private.version_of(gradient)
        result = self._hook(gradient)
        was_written = version is not None and version != private.version_of(gradient)
        self._changes |= result is not None or was_written
        return result

    def register_again(self, tensor: Any) -> None:
        if self._changes:
            tensor.register_hook(self._hook)


def looking_before_hooks(
    weights: Iterable[Any], look: Callable[[Any], None]
) -> list[Callable[[], None]]:
    """Until the results are called, `look` is given each gradient before a hook can clean it."""

    def look_and_call(hook: Any, gradient: Any) -> Any:
        look(gradient)
        return hook(gradient)

    undoing: list[Callable[[], None]] = []
    for hooks in filter(None, map(private.hooks_of, weights)):
        key, first = next(iter(hooks.items()))
        hooks[key] = partial(look_and_call, first)
        undoing.append(partial(_put_back, hooks, key, first))
    return undoing


def _put_back(hooks: dict[int, Any], key: int, hook: Any) -> None:
    if key in hooks:  # it may have removed itself
        hooks[key] = hook
