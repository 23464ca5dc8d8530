"""Readable names for modules, parameters and the optimizer's state."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch.nn import Module

from graphdbg.backends.shared.callers import DISGUISED
from graphdbg.backends.shared.stacks import locals_of, owner_of
from graphdbg.backends.torch.integrations import layers
from graphdbg.backends.torch.tensors import float_parts
from graphdbg.model.graph import GRADIENT_SUFFIX, Owner

_COMPILED = "_orig_mod"


def variables_on(frame: FrameType | None) -> Iterator[tuple[str, Any]]:
    """The names that the user's own frames know things by, the innermost first."""
    while frame is not None:
        code = frame.f_code
        if owner_of(code.co_filename) is Owner.USER and code.co_name != DISGUISED:
            found = {**frame.f_globals, **locals_of(frame)}
            yield from found.items()
            yield from getattr(found.get("self"), "__dict__", {}).items()
        frame = frame.f_back


def _key(module: Any) -> int:
    """A module and its stand-in share their `__dict__`."""
    return id(vars(module))


class Names:
    """Modules go by their path from the outermost one, which is named only if it has rivals."""

    def __init__(
        self,
        roots: Iterable[Any],
        optimizers: Iterable[Any],
        in_reach: Iterable[tuple[str, Any]],
        loose: Iterable[Any],
    ) -> None:
        """The modules that own the `loose` tensors are named too, though they were not called."""
        owned = set(map(id, loose))
        reach = list(in_reach)
        # `issubclass`, since asking a lazy object for its `__class__` may run code.
        named = [(name, x) for name, x in reach if issubclass(type(x), Module)]
        known = {_key(module): name for name, module in reversed(named)}
        modules = {_key(each): each for each in roots}
        used = {_key(part) for root in modules.values() for part in root.modules()}
        # The model may be called only part by part, or through its own `forward`.
        for _, each in named:
            is_an_owner = owned and not owned.isdisjoint(map(id, each.parameters()))
            if is_an_owner or not used.isdisjoint(map(_key, each.modules())):
                modules.setdefault(_key(each), each)
        parts = {_key(x) for root in modules.values() for x in root.modules() if x is not root}
        outermost = [root for key, root in modules.items() if key not in parts]
        models = [root for root in outermost if next(root.parameters(), None) is not None]
        self._paths: dict[int, str] = {}
        self._real: dict[int, Any] = {}
        self.tensors: dict[int, str] = {}
        """By the id of a parameter, a buffer or a tensor of the optimizer's."""
        self.second_names: dict[int, tuple[str]] = {}
        """Of tied weights."""
        self.others = {id(each): name for name, each in reversed(reach)}
        if layers.are_in_use():
            parts_of_roots = [part for root in modules.values() for part in root.modules()]
            for path, tensor in layers.named_variables([*parts_of_roots, *(x for _, x in named)]):
                self._add(tensor, path)
        for root in outermost:
            is_the_model = len(models) == 1 and root is models[0]
            self._add_module(
                root, "" if is_the_model else known.get(_key(root), type(root).__name__)
            )
        for optimizer in optimizers:
            self._add_optimizer(optimizer)

    def _add(self, tensor: Any, name: str) -> str:
        for part in float_parts(tensor):  # a shard goes by the name of the whole
            self.tensors.setdefault(id(part), name)
        if tensor.is_leaf and tensor.grad is not None:
            self.tensors.setdefault(id(tensor.grad), name + GRADIENT_SUFFIX)
        return self.tensors.setdefault(id(tensor), name)

    def _add_module(self, root: Any, prefix: str) -> None:
        """Through `Module`'s own methods, since libraries override them with other arguments."""
        for path, module in Module.named_modules(root, prefix=prefix):
            self._paths.setdefault(_key(module), _plain(path))
        parameters = list(Module.named_parameters(root, prefix, remove_duplicate=False))
        for name, tensor in [*parameters, *Module.named_buffers(root, prefix)]:
            self._add(tensor, _plain(name))
        for name, tensor in parameters:
            if _plain(name) != self.tensors[id(tensor)] and not layers.are_in_use():
                self.second_names.setdefault(id(tensor), (_plain(name),))

    def _add_optimizer(self, optimizer: Any) -> None:
        for path, tensor in layers.named_variables([optimizer]):
            self._add(tensor, path)
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        for place, parameter in enumerate(parameters):
            name = self._add(parameter, self.others.get(id(parameter), f"parameter{place}"))
            for key, tensor in optimizer.state.get(parameter, {}).items():
                if isinstance(tensor, torch.Tensor):
                    self._add(tensor, f"{name}/{key}")

    def add_buffer(self, tensor: Any, module: Any, name: str) -> None:
        """One that the module may no longer have."""
        self._add(tensor, f"{self._paths.get(_key(module), '')}.{name}".lstrip("."))

    def add_copies(self, real: Mapping[int, Any]) -> None:
        """`real` gives, by the id of a replay's tensor, the program's tensor that it stands for."""
        self._real.update(real)

    def real(self, tensor: Any) -> Any:
        return self._real.get(id(tensor), tensor)

    def known(self, tensor: Any) -> str:
        """Empty if the program has no name for it."""
        found = self.tensors.get(id(tensor)) or self.others.get(id(tensor), "")
        return "" if tensor is None else found

    def of(self, tensor: Any) -> str:
        return self.known(tensor) or "tensor"

    def innermost(self, modules: Sequence[Any]) -> str:
        """`encoder.layers.0.linear1 (Linear)` for a chain of calls."""
        if not modules:
            return ""
        path, kind = self._paths.get(_key(modules[-1])), type(modules[-1]).__name__
        return f"{path} ({kind})" if path and path != kind else kind

    def scope(self, modules: Iterable[Any]) -> str:
        """`encoder/layers.0/linear1/` for a chain of calls."""
        scope, outer = "", ""
        for module in modules:
            path = self._paths.get(_key(module), type(module).__name__)
            if layers.is_layer(module):
                scope, outer = f"{scope}{module.name}/", path
            elif path != outer:
                scope += f"{path.removeprefix(f'{outer}.')}/" if path else ""
                outer = path
        return scope


def _plain(path: str) -> str:
    return ".".join(part for part in path.split(".") if part != _COMPILED)
