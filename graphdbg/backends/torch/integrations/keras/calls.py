"""One call of a Keras model's step function."""

from collections.abc import Sequence
from typing import Any

from graphdbg.backends.torch.integrations.keras import private
from graphdbg.backends.torch.intercept.calls import StepCall


class KerasCall(StepCall):
    is_a_trainers = True
    batch_axis = 0

    def __init__(self, model: Any, name: str, args: Sequence[Any]) -> None:
        """The step function is given a list of batches."""
        batches = args[0] if args and type(args[0]) is list else []
        parts = [each if isinstance(each, tuple | list) else (each,) for each in batches]
        columns = (x[0] if len(x) == 1 else x for x in zip(*parts, strict=False))
        given = dict(zip(("x", "y", "sample_weight"), columns, strict=False))
        super().__init__(name, given, lambda: [("model", model)])
        self.trains_for_a_trainer = name == "train_step"
        scaler = getattr(model, "optimizer", None)
        is_scaled = self.trains_for_a_trainer and isinstance(scaler, private.scaler_class())
        if is_scaled and model.jit_compile:
            self.unheard_scale = private.scale_of(scaler)
