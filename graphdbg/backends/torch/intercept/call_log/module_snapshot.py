"""A module and all its submodules as they were at the start of a call."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import chain, compress
from operator import attrgetter, is_
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType
from typing import Any, NamedTuple, Self

import torch
from torch.utils.hooks import RemovableHandle

from graphdbg.backends.torch import private, tensors
from graphdbg.backends.torch.containers import ATOMS
from graphdbg.backends.torch.integrations import layers
from graphdbg.backends.torch.intercept.call_log.arguments import thaw
from graphdbg.backends.torch.intercept.call_log.environment import GENERATOR_TYPES, saved_state

_Tensor = torch.Tensor
_CHANGING_TYPES = GENERATOR_TYPES | {_Tensor, list}
_FUNCTION_TYPES = {FunctionType, BuiltinFunctionType, MethodDescriptorType, MethodType, partial}
_SPECIAL_TYPES = _CHANGING_TYPES | _FUNCTION_TYPES
_LONGEST_LIST = 64
_BYTES_PER_MODULE = 800
_SMALL_MODEL_BYTES = 1 << 20
_MOST_VIEWS_KEPT = 256
_IN_EVERY_MODULE = vars(torch.nn.Module()).keys()
_hooks_of = attrgetter(*private.FORWARD_HOOKS)
_CONTAINERS = (list, dict, set)


class _OwnTensors(NamedTuple):
    buffers: dict[str, Any]
    """What `hold` gave for each."""
    tensors: dict[str, Any]
    """Likewise for plain attributes, and copies of short lists."""


_NONE_HELD = _OwnTensors({}, {})


class ModuleSnapshot:
    """It is needed for each generated token, so calls share all of it that has not changed."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self._modules = modules = _with_descendants(root)
        self.kinds = set(map(type, modules))
        self.code: set[Any] = set(self.kinds)
        """With the code of the functions that are attributes or hooks."""
        hooks = chain.from_iterable(map(_hooks_of, modules))
        self.code.update(map(_code_of, chain.from_iterable(map(dict.values, hooks))))
        self.size = _BYTES_PER_MODULE * len(modules)
        parameters, self._all_buffers = zip(*map(private.weights_of, modules), strict=True)
        self._attributes: list[dict[str, Any]] = [vars(each).copy() for each in modules]
        self._lists: list[list[Any]] = []
        """Short ones of settings, such as the sizes of layers."""
        self._with_state = [
            (module, buffers, own)
            for module, buffers, own in zip(
                modules, self._all_buffers, self._attributes, strict=True
            )
            if self._has_changing_parts(own) or len(buffers)
        ]
        # `functional_call` puts other tensors in place of the parameters, for this call only.
        self._weights = [each.copy() if type(each) is dict else {} for each in parameters]
        weights = chain.from_iterable(map(dict.values, self._weights))
        self._is_functional = _Tensor in map(type, weights)
        self.has_buffers = any(map(len, self._all_buffers))
        self.has_weights = any(map(len, parameters))
        has_layers = layers.are_in_use() and any(map(layers.is_layer, modules))
        self.has_state = bool(self._with_state or self._is_functional or has_layers)
        """Then each call needs `with_state`."""
        self._generators: list[Callable[[], None]] = []
        self.held: list[Any] = []
        self._held_by: dict[int, _OwnTensors] = {}
        self.variables: Any = None
        dicts: list[Any] = [*map(vars, modules), *parameters, *self._all_buffers]
        dicts += map(private.submodules_of, modules)
        are_plain = {dict, OrderedDict}.issuperset(map(type, dicts))
        is_shared = are_plain and not (self._is_functional or has_layers)
        self._views = [*map(dict.values, dicts), *self._lists] if is_shared else []
        self._values = self._values_now()

    def _has_changing_parts(self, attributes: dict[str, Any]) -> bool:
        """It notes the functions too, and copies the lists of settings."""
        if _SPECIAL_TYPES.isdisjoint(map(type, attributes.values())):
            return False
        found = False
        for name, each in attributes.items():
            if type(each) is list and _are_settings(each):
                self._lists.append(each)
                attributes[name] = each.copy()
            elif type(each) in _CHANGING_TYPES:
                found = True
            elif type(each) in _FUNCTION_TYPES:
                self.code.add(_code_of(each))
        return found

    def _values_now(self) -> list[Any]:
        return [*chain.from_iterable(self._views), *map(len, self._lists), RemovableHandle.next_id]

    def is_current(self) -> bool:
        """False if any attribute of any module is another object by now, or if a hook is new."""
        now = self._values_now()
        is_as_long = bool(self._views) and len(now) == len(self._values)
        return is_as_long and all(map(is_, now, self._values))

    def with_state(self, hold: Callable[[Any], Any], keep: Callable[[Any], Any]) -> Self:
        """A copy for one call.

        `hold` is given its lasting tensors, and `keep` those that may stand in for weights. What
        `keep` does not know, it gives back.
        """
        made = object.__new__(type(self))
        vars(made).update(vars(self), _generators=[], held=[], _held_by={})
        made.is_compiled = self.is_compiled  # or each copy would go through the modules again
        for module, buffers, attributes in self._with_state:
            own = made._held_by[id(module)] = _OwnTensors(
                {n: hold(each) for n, each in buffers.items() if each is not None},
                {n: hold(x) for n, x in attributes.items() if type(x) is _Tensor},
            )
            made.held += [*own.buffers.values(), *own.tensors.values()]
            made.has_weights |= bool(own.buffers)
            for name, each in attributes.items():
                if type(each) is list and len(each) <= _LONGEST_LIST:
                    own.tensors[name] = _copied(each, keep)
                elif type(each) in GENERATOR_TYPES:
                    made._generators.append(saved_state(each))
        if self._is_functional:
            for own_weights in self._weights:
                computed = (x for x in own_weights.items() if x[1] is not None and x[1].grad_fn)
                own_weights.update({name: keep(each) for name, each in computed})
        made.variables = layers.variables_of(self._modules, hold)
        made.held += made.variables.held if made.variables else ()
        return made

    def modules(self) -> Iterator[Any]:
        return iter(self._modules)

    @cached_property
    def modes(self) -> tuple[bool, ...]:
        """For each module, whether it was in training mode."""
        return tuple(each.get("training", True) for each in self._attributes)

    @cached_property
    def is_compiled(self) -> bool:
        return any(map(private.is_compiled, self._modules))

    @cached_property
    def is_small(self) -> bool:
        """Then it may outlast its step, since it holds little if the program drops the model."""
        if self.has_state or not 0 < len(self._views) <= _MOST_VIEWS_KEPT:
            return False
        own = [each[name] for each in self._attributes for name in each.keys() - _IN_EVERY_MODULE]
        settings = chain.from_iterable(x if type(x) in (tuple, list) else [x] for x in own)
        weights = self.parameters()
        is_plain = ATOMS.issuperset(map(type, settings)) and all(map(tensors.is_usual, weights))
        return is_plain and sum(each.nbytes for each in weights) <= _SMALL_MODEL_BYTES

    def parameters(self) -> list[Any]:
        parts = map(private.weights_of, self._modules)
        return [each for own, _ in parts for each in own.values() if each is not None]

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
        for restore in self._generators:
            restore()
        for module, attributes, then in zip(
            self._modules, self._attributes, self._weights, strict=True
        ):
            buffers, plain = self._held_by.get(id(module), _NONE_HELD)
            parameters, all_buffers = private.weights_of(module)
            if not isinstance(parameters, dict):  # a scripted module, whose tensors lie in C++
                continue
            undoing.callback(_set_attributes, module, vars(module).copy())
            # Copies, so that what the replay appends to a list is dropped with it.
            own = {n: x.copy() if type(x) in _CONTAINERS else x for n, x in attributes.items()}
            own |= {name: thaw(held, resolve) for name, held in plain.items()}
            weights = {
                name: weight(each) if isinstance(each, _Tensor) else resolve(each)
                for name, each in (then or parameters).items()
            }
            state = {n: resolve(buffers[n]) if n in buffers else None for n in all_buffers}
            _set_attributes(module, private.with_parts(own, weights, state))


def _code_of(function: Any) -> Any:
    """What tells it from other functions, and holds none of its tensors."""
    function = getattr(function, "func", function)
    return getattr(function, "__code__", getattr(function, "__name__", type(function)))


def _are_settings(items: list[Any]) -> bool:
    return len(items) <= _LONGEST_LIST and not any(isinstance(x, list | _Tensor) for x in items)


def _copied(item: Any, keep: Callable[[Any], Any], depth: int = 2) -> Any:
    """A learner that unrolls its updates keeps each set of weights in a list."""
    if type(item) is list and depth and len(item) <= _LONGEST_LIST:
        return [_copied(each, keep, depth - 1) for each in item]
    return keep(item) if isinstance(item, _Tensor) and item.requires_grad else item


def _with_descendants(root: Any) -> list[Any]:
    """`modules()` takes several times as long."""
    found, seen, has_layers = [root], {id(root), id(None)}, layers.are_in_use()
    for module in found:
        parts: Iterable[Any] = private.submodules_of(module).values()
        if has_layers:
            parts = [*parts, *layers.hidden_parts_of(module)]
        for each in parts:
            if id(each) not in seen:
                seen.add(id(each))
                found.append(each)
    return found


def _set_attributes(module: Any, attributes: dict[str, Any]) -> None:
    """Without a moment at which another thread would find it empty."""
    own = vars(module)
    own.update(attributes)
    for name in own.keys() - attributes.keys():
        del own[name]
