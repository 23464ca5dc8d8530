"""A module and all its submodules as they were at the start of a call."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import compress
from typing import Any, NamedTuple

import torch

from graphdbg.backends.torch import private
from graphdbg.backends.torch.integrations.keras import private as keras
from graphdbg.backends.torch.integrations.keras.variables import LayerVariables

_Tensor = torch.Tensor
_JUST_TENSOR = frozenset([_Tensor])
_CONTAINERS = (list, dict, set)


class _OwnTensors(NamedTuple):
    buffers: dict[str, Any]
    """What `hold` gave for each."""
    tensors: dict[str, Any]
    """Likewise, for plain attributes."""


_NONE_HELD = _OwnTensors({}, {})


class ModuleSnapshot:
    """It is made for each generated token, so a module with no tensor to hold costs one copy."""

    def __init__(self, root: Any, hold: Callable[[Any], Any]) -> None:
        self.root = root
        self.held: list[Any] = []
        self._modules = modules = _with_descendants(root)
        parameters, self._all_buffers = zip(*map(private.weights_of, modules), strict=True)
        self._attributes: list[dict[str, Any]] = [vars(each).copy() for each in modules]
        self._held_by: dict[int, _OwnTensors] = {}
        for module, buffers, attributes in zip(
            modules, self._all_buffers, self._attributes, strict=True
        ):
            if len(buffers) or not _JUST_TENSOR.isdisjoint(map(type, attributes.values())):
                own = self._held_by[id(module)] = _OwnTensors(
                    {n: hold(each) for n, each in buffers.items() if each is not None},
                    {n: hold(x) for n, x in attributes.items() if type(x) is _Tensor},
                )
                self.held += [*own.buffers.values(), *own.tensors.values()]
        layers = list(filter(keras.is_layer, modules)) if keras.is_in_use() else None
        self.variables = LayerVariables(layers, hold) if layers else None
        self.held += self.variables.held if self.variables else ()
        self.has_buffers = any(map(len, self._all_buffers))
        self.has_weights = any(map(len, parameters)) or any(
            x.buffers for x in self._held_by.values()
        )

    def modules(self) -> Iterator[Any]:
        return iter(self._modules)

    def parameters(self) -> Iterator[Any]:
        for module in self.modules():
            yield from (
                each for _, each in private.weights_of(module)[0].items() if each is not None
            )

    def buffers(self) -> Iterator[tuple[Any, str, Any, Any]]:
        """Each one's module and name, what `hold` gave for it if any, and its tensor now."""
        for module in compress(self._modules, map(len, self._all_buffers)):
            held = self._held_by.get(id(module), _NONE_HELD).buffers
            for name, now in private.weights_of(module)[1].items():
                if now is not None:
                    yield module, name, held.get(name), now

    def install(
        self, weight: Callable[[Any], Any], resolve: Callable[[Any], Any], undoing: ExitStack
    ) -> None:
        """Puts the modules back as they were, with other tensors, until `undoing` closes."""
        if self.variables:
            self.variables.install(weight, resolve, undoing)
        for module, attributes in zip(self._modules, self._attributes, strict=True):
            buffers, plain = self._held_by.get(id(module), _NONE_HELD)
            parameters, all_buffers = private.weights_of(module)
            if not isinstance(parameters, dict):  # a scripted module, whose tensors lie in C++
                continue
            undoing.callback(_set_attributes, module, vars(module).copy())
            # Copies, so that what the replay appends to a list is dropped with it.
            own = {n: x.copy() if type(x) in _CONTAINERS else x for n, x in attributes.items()}
            own |= {name: resolve(held) for name, held in plain.items()}
            weights = {n: None if x is None else weight(x) for n, x in parameters.items()}
            state = {n: resolve(buffers[n]) if n in buffers else None for n in all_buffers}
            _set_attributes(module, private.with_parts(own, weights, state))


def _with_descendants(root: Any) -> list[Any]:
    found, seen, pending = [], {id(root), id(None)}, [root]
    has_keras = keras.is_in_use()
    while pending:
        found.append(module := pending.pop())
        parts: Iterable[Any] = private.submodules_of(module).values()
        if has_keras and keras.is_layer(module):
            parts = [*parts, *keras.sublayers_of(module)]
        for each in parts:
            if id(each) not in seen:
                seen.add(id(each))
                pending.append(each)
    return found


def _set_attributes(module: Any, attributes: dict[str, Any]) -> None:
    """Without a moment at which another thread would find it empty."""
    own = vars(module)
    own.update(attributes)
    for name in own.keys() - attributes.keys():
        del own[name]
