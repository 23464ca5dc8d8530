"""A module and all its submodules as they were at the start of a call."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from graphdbg.backends.torch import private

_Tensor = torch.Tensor
_CONTAINERS = (list, dict, set)


class _Part(NamedTuple):
    module: Any
    attributes: dict[str, Any]
    buffers: dict[str, Any]
    """What `hold` gave for each."""
    tensors: dict[str, Any]
    """Likewise, for plain attributes."""


class ModuleState:
    def __init__(self, root: Any, hold: Callable[[Any], Any]) -> None:
        self.root = root
        self.has_weights = self.has_buffers = False
        self.held: list[Any] = []
        self._parts: list[_Part] = []
        seen, pending = {id(root)}, [root]
        while pending:
            module = pending.pop()
            parameters, buffers, submodules = private.parts_of(module)
            attributes = vars(module).copy()
            part = _Part(module, attributes, {}, {})
            if len(buffers):
                part.buffers.update(
                    (n, hold(each)) for n, each in buffers.items() if each is not None
                )
            if _Tensor in map(type, attributes.values()):
                part.tensors.update(
                    (n, hold(x)) for n, x in attributes.items() if type(x) is _Tensor
                )
            if part.buffers or part.tensors:
                self.held += [*part.buffers.values(), *part.tensors.values()]
            self.has_buffers = self.has_buffers or bool(len(buffers))
            self.has_weights = self.has_weights or bool(len(parameters) or part.buffers)
            self._parts.append(part)
            for each in submodules.values():
                if each is not None and id(each) not in seen:
                    seen.add(id(each))
                    pending.append(each)

    def modules(self) -> Iterator[Any]:
        return (part.module for part in self._parts)

    def parameters(self) -> Iterator[Any]:
        for module in self.modules():
            yield from (each for _, each in private.parts_of(module)[0].items() if each is not None)

    def buffers(self) -> Iterator[tuple[Any, str, Any, Any]]:
        """Each one's module and name, what `hold` gave for it if any, and its tensor now."""
        for part in self._parts:
            for name, now in private.parts_of(part.module)[1].items():
                if now is not None:
                    yield part.module, name, part.buffers.get(name), now

    def install(
        self, weight: Callable[[Any], Any], resolve: Callable[[Any], Any], undoing: ExitStack
    ) -> None:
        """Puts the modules back as they were, with other tensors, until `undoing` closes."""
        for module, attributes, buffers, plain in self._parts:
            parameters, all_buffers, _ = private.parts_of(module)
            if not isinstance(parameters, dict):  # a scripted module, whose tensors lie in C++
                continue
            undoing.callback(_set_attributes, module, vars(module).copy())
            # Copies, so that what the replay appends to a list is dropped with it.
            own = {n: x.copy() if type(x) in _CONTAINERS else x for n, x in attributes.items()}
            own |= {name: resolve(held) for name, held in plain.items()}
            weights = {n: None if x is None else weight(x) for n, x in parameters.items()}
            state = {n: resolve(buffers[n]) if n in buffers else None for n in all_buffers}
            _set_attributes(module, private.with_parts(own, weights, state))


def _set_attributes(module: Any, attributes: dict[str, Any]) -> None:
    """Without a moment at which another thread would find it empty."""
    own = vars(module)
    own.update(attributes)
    for name in own.keys() - attributes.keys():
        del own[name]
