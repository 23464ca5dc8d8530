"""A module and all its submodules as they were at the start of a call."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import compress
from typing import Any, NamedTuple

import torch

from graphdbg.backends.torch import private

_Tensor = torch.Tensor
_CONTAINERS = (list, dict, set)


class _Held(NamedTuple):
    buffers: dict[str, Any]
    """What `hold` gave for each."""
    tensors: dict[str, Any]
    """Likewise, for plain attributes."""


_NONE_HELD = _Held({}, {})


class ModuleState:
    """It is made for each generated token, so a module with no tensor to hold costs one copy."""

    def __init__(self, root: Any, hold: Callable[[Any], Any]) -> None:
        self.root = root
        self.held: list[Any] = []
        self._modules: list[Any] = []
        self._attributes: list[dict[str, Any]] = []
        self._all_buffers: list[Any] = []
        self._held_by: dict[int, _Held] = {}
        has_weights, seen, pending = False, {id(root), id(None)}, [root]
        while pending:
            module = pending.pop()
            parameters, buffers, submodules = private.parts_of(module)
            attributes = vars(module).copy()
            if len(buffers) or _Tensor in map(type, attributes.values()):
                own = self._held_by[id(module)] = _Held(
                    {n: hold(each) for n, each in buffers.items() if each is not None},
                    {n: hold(x) for n, x in attributes.items() if type(x) is _Tensor},
                )
                self.held += [*own.buffers.values(), *own.tensors.values()]
                has_weights = has_weights or bool(own.buffers)
            has_weights = has_weights or bool(len(parameters))
            self._modules.append(module)
            self._attributes.append(attributes)
            self._all_buffers.append(buffers)
            for each in submodules.values():
                if id(each) not in seen:
                    seen.add(id(each))
                    pending.append(each)
        self.has_weights, self.has_buffers = has_weights, any(map(len, self._all_buffers))

    def modules(self) -> Iterator[Any]:
        return iter(self._modules)

    def parameters(self) -> Iterator[Any]:
        for module in self.modules():
            yield from (each for _, each in private.parts_of(module)[0].items() if each is not None)

    def buffers(self) -> Iterator[tuple[Any, str, Any, Any]]:
        """Each one's module and name, what `hold` gave for it if any, and its tensor now."""
        for module in compress(self._modules, map(len, self._all_buffers)):
            held = self._held_by.get(id(module), _NONE_HELD).buffers
            for name, now in private.parts_of(module)[1].items():
                if now is not None:
                    yield module, name, held.get(name), now

    def install(
        self, weight: Callable[[Any], Any], resolve: Callable[[Any], Any], undoing: ExitStack
    ) -> None:
        """Puts the modules back as they were, with other tensors, until `undoing` closes."""
        for module, attributes in zip(self._modules, self._attributes, strict=True):
            buffers, plain = self._held_by.get(id(module), _NONE_HELD)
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
