"""Readable names for modules, parameters and the optimizer's state."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch

_COMPILED = "_orig_mod"


def variables_in_reach(step: Any, depth: int = 2) -> Iterator[tuple[str, Any]]:
    """The names that a step function, and the functions that it calls, know things by."""
    function = getattr(step, "__func__", step)
    if inspect.isfunction(function):
        found = {name: function.__globals__.get(name) for name in function.__code__.co_names}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # not yet assigned
                found[name] = cell.cell_contents
        yield from found.items()
        yield from getattr(getattr(step, "__self__", None), "__dict__", {}).items()
        for each in found.values() if depth else ():
            yield from variables_in_reach(each, depth - 1)


class Names:
    """Modules go by their path from the outermost one, which is named only if it has rivals."""

    def __init__(
        self, roots: Iterable[Any], optimizers: Iterable[Any], in_reach: Iterable[tuple[str, Any]]
    ) -> None:
        reach = [
            (
                name,
                getattr(each, "_graphdbg_target", each)
                if isinstance(each, torch.nn.Module)
                else each,
            )
            for name, each in in_reach
        ]
        known = {id(each): name for name, each in reversed(reach)}
        modules = {id(each): each for each in roots}
        used = {id(part) for root in modules.values() for part in root.modules()}
        # The model may be called only part by part, or through its own `forward`.
        for _, each in reach:
            if isinstance(each, torch.nn.Module) and not used.isdisjoint(map(id, each.modules())):
                modules[id(each)] = each
        parts = {
            id(part) for root in modules.values() for part in root.modules() if part is not root
        }
        outermost = [root for key, root in modules.items() if key not in parts]
        models = [root for root in outermost if next(root.parameters(), None) is not None]
        self._paths: dict[int, str] = {}
        self.tensors: dict[int, str] = {}
        """By the id of a parameter, a buffer or a tensor of the optimizer's."""
        self.state: list[Any] = []
        self.parameters: list[Any] = []
        for root in outermost:
            is_the_model = len(models) == 1 and root is models[0]
            self._add_module(root, "" if is_the_model else known.get(id(root), type(root).__name__))
        for optimizer in optimizers:
            self._add_optimizer(optimizer, known)
        self.others = known

    def _add_module(self, root: Any, prefix: str) -> None:
        for path, module in root.named_modules(prefix=prefix):
            self._paths.setdefault(id(module), _plain(path))
        self.parameters += root.parameters()
        for name, tensor in [*root.named_parameters(prefix), *root.named_buffers(prefix)]:
            self.tensors.setdefault(id(tensor), _plain(name))

    def _add_optimizer(self, optimizer: Any, known: Mapping[int, str]) -> None:
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        self.parameters += parameters
        for place, parameter in enumerate(parameters):
            name = self.tensors.setdefault(
                id(parameter), known.get(id(parameter), f"parameter{place}")
            )
            for key, tensor in optimizer.state.get(parameter, {}).items():
                if isinstance(tensor, torch.Tensor):
                    self.tensors.setdefault(id(tensor), f"{name}/{key}")
                    self.state.append(tensor)

    def scope(self, modules: Iterable[Any]) -> str:
        """`encoder/layers.0/linear1/` for a chain of calls."""
        scope, outer = "", ""
        for module in modules:
            path = self._paths.get(id(module), type(module).__name__)
            if path != outer:
                scope += f"{path.removeprefix(f'{outer}.')}/" if path else ""
                outer = path
        return scope


def _plain(path: str) -> str:
    return ".".join(part for part in path.split(".") if part != _COMPILED)
