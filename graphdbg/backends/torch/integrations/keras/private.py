"""Every use of Keras's private API in this adapter. The cases in test_keras.py need each one."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

TRAINER = "keras.src.backend.torch.trainer"
"""Only this back end imports it, and only after the layers and optimizers."""
SYMBOLIC_BUILD = "_symbolic_build"
_SEEDS = "global_seed_generator"


def _module(name: str) -> Any:
    return sys.modules[f"keras.src.{name}"]


def is_in_use() -> bool:
    return TRAINER in sys.modules


def trainer_class() -> Any:
    found = vars(sys.modules[TRAINER])
    return found.get("TorchTrainer") or found["Trainer"]


def layer_class() -> Any:
    return _module("layers.layer").Layer


def optimizer_class() -> Any:
    return _module("optimizers.base_optimizer").BaseOptimizer


def scaler_class() -> Any:
    return _module("optimizers.loss_scale_optimizer").LossScaleOptimizer


def is_layer(item: Any) -> bool:
    return TRAINER in sys.modules and issubclass(type(item), layer_class())


def is_layer_class(kind: type) -> bool:
    return TRAINER in sys.modules and issubclass(kind, layer_class())


def is_variable(item: Any) -> bool:
    return TRAINER in sys.modules and issubclass(type(item), _module("backend").Variable)


def is_finding_shapes() -> bool:
    return bool(_module("backend.common.symbolic_scope").in_symbolic_scope())


def tensor_of(variable: Any) -> Any:
    """Its `value` may be a cast."""
    return variable._value


def scale_of(scaler: Any) -> Any:
    return tensor_of(scaler.dynamic_scale) if scaler.built else scaler.initial_scale


def set_tensor(variable: Any, tensor: Any) -> None:
    variable._value = tensor


def sublayers_of(layer: Any) -> list[Any]:
    """PyTorch does not know of those in a list."""
    return layer._layers  # type: ignore[no-any-return]


def own_weights(layer: Any) -> list[Any]:
    """Frozen ones too."""
    return layer._trainable_variables  # type: ignore[no-any-return]


def own_state(layer: Any) -> list[Any]:
    return [*layer._non_trainable_variables, *(each.state for each in layer._seed_generators)]


def own_losses(layer: Any) -> list[Any]:
    """From `add_loss`, in the latest call."""
    return layer._losses  # type: ignore[no-any-return]


def trained_by(optimizer: Any) -> list[Any]:
    return optimizer._trainable_variables  # type: ignore[no-any-return]


def global_seeds() -> Any:
    """None until the first draw that names no seed."""
    return _module("backend.common.global_state").get_global_attribute(_SEEDS)


def set_global_seeds(generator: Any) -> Callable[[], None]:
    """Returns the undoing."""
    put = partial(_module("backend.common.global_state").set_global_attribute, _SEEDS)
    undo = partial(put, global_seeds())
    put(generator)
    return undo
