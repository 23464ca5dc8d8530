"""The variables of Keras's layers, which do not reach their tensors as a module does."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from graphdbg.backends.torch.integrations.keras import private


class LayerVariables:
    """As they were at the start of a call. Seeds and moving statistics are held like buffers."""

    def __init__(self, layers: Sequence[Any], hold: Callable[[Any], Any]) -> None:
        self._layers = layers
        self._seeds = private.global_seeds()
        self._weights = _with_tensors([x for each in layers for x in private.own_weights(each)])
        state = [x for each in layers for x in private.own_state(each)]
        state += [self._seeds.state] if self._seeds else []
        self._state = [(variable, hold(tensor)) for variable, tensor in _with_tensors(state)]
        self.held = [held for _, held in self._state]

    def losses(self) -> list[Any]:
        return [loss for each in self._layers for loss in private.own_losses(each)]

    def install(
        self, weight: Callable[[Any], Any], resolve: Callable[[Any], Any], undoing: ExitStack
    ) -> None:
        undoing.callback(private.set_global_seeds(self._seeds))
        for pairs, stand_in_for in ((self._weights, weight), (self._state, resolve)):
            for variable, each in pairs:
                undoing.callback(private.set_tensor, variable, private.tensor_of(variable))
                private.set_tensor(variable, stand_in_for(each))


def _with_tensors(variables: Sequence[Any]) -> list[tuple[Any, Any]]:
    pairs = ((each, private.tensor_of(each)) for each in variables)
    return [pair for pair in pairs if pair[1] is not None]


def paths_in(layer: Any) -> Iterator[tuple[str, Any]]:
    """Each tensor of a layer, of its metrics and of its optimizer, by its variable's path."""
    optimizer = getattr(layer, "optimizer", None)
    found = [*layer.variables, *layer.metrics_variables, *getattr(optimizer, "variables", ())]
    return ((variable.path, tensor) for variable, tensor in _with_tensors(found))
