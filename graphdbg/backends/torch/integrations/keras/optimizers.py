"""One call of a Keras optimizer, in the shape of a PyTorch optimizer."""

from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch

from graphdbg.backends.torch import measuring
from graphdbg.backends.torch.integrations.keras import private

_SETTINGS = ("beta_1", "beta_2", "epsilon", "momentum", "rho", "weight_decay")


class KerasOptimizer:
    """It does not hold the optimizer, which is its key."""

    def __init__(self) -> None:
        self.name = ""
        self.param_groups: list[dict[str, Any]] = []
        self.state: dict[Any, dict[str, Any]] = {}
        self.found_inf: Any = None
        """As a GradScaler tells a fused optimizer."""
        self.bad_gradients: list[Any] = []
        """Those for which it is skipping the update. The weights need not hold them."""
        self.is_plain = True
        """It runs only Keras's own code, on the gradients that the weights hold."""
        self._variables: list[Any] = []

    def paths(self) -> Iterator[tuple[str, Any]]:
        return ((each.path, private.tensor_of(each)) for each in self._variables)

    def note_call(self, optimizer: Any, gradients: Sequence[Any], variables: Any) -> None:
        is_scaler = isinstance(optimizer, private.scaler_class())
        inner = optimizer.inner_optimizer if is_scaler else optimizer
        variables = list(private.trained_by(optimizer) if variables is None else variables)
        weights = list(map(private.tensor_of, variables))
        settings = {name: getattr(inner, name, None) for name in _SETTINGS}
        self.name, self.param_groups = type(inner).__name__, [{"params": weights, **settings}]
        self.is_plain = all(
            type(each).__module__.startswith("keras.")
            for each in (inner, *(x.constraint for x in variables if x.constraint))
        ) and all(x.grad is each for x, each in zip(weights, gradients, strict=False))
        if is_scaler:
            given = [each for each in gradients if isinstance(each, torch.Tensor)]
            self.bad_gradients = [given[place] for place in measuring.measure(given).bad]
            self.found_inf = torch.tensor(float(bool(self.bad_gradients)))
        self.note_state(optimizer, variables)

    def note_state(self, optimizer: Any, variables: Sequence[Any]) -> None:
        """Keras does not say which weight a variable serves, except in its name."""
        own = optimizer.variables
        if len(self._variables) == len(variables) + len(own):
            return
        self._variables, self.state = [*variables, *own], {}
        served = {x.path.replace("/", "_"): private.tensor_of(x) for x in variables}
        for each in own:
            name = each.name
            while name and name not in served:
                name = name.rpartition("_")[0]
            if name:
                self.state.setdefault(served[name], {})[each.path] = private.tensor_of(each)

    def note_return(self, optimizer: Any) -> None:
        """Its first call may have made its state."""
        self.bad_gradients = []
        self.note_state(optimizer, self._variables[: len(self.param_groups[0]["params"])])


_known: WeakKeyDictionary[Any, KerasOptimizer] = WeakKeyDictionary()


def seen_as_torch(optimizer: Any) -> KerasOptimizer:
    return _known.get(optimizer) or _known.setdefault(optimizer, KerasOptimizer())
