"""One call of a Keras model's step function."""

from collections.abc import Sequence
from typing import Any

from graphdbg.backends.outcome import Update
from graphdbg.backends.torch.integrations.keras import private
from graphdbg.backends.torch.intercept.calls import StepCall
from graphdbg.backends.torch.internal import Internal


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
        self._optimizer: Any = getattr(model, "optimizer", None)
        has_scaler = isinstance(self._optimizer, private.scaler_class())
        if has_scaler and self.trains_for_a_trainer and model.jit_compile:
            with Internal():
                self.unheard_scale = self._scale()

    def _scale(self) -> float:
        scaler = self._optimizer
        if not scaler.built:
            return float(scaler.initial_scale)
        return float(private.tensor_of(scaler.dynamic_scale))

    def unheard_update(self) -> Update | None:
        if self.unheard_scale is None:
            return None
        # The count of good steps starts anew after a skip, and when the scale is raised.
        has_restarted = not int(private.tensor_of(self._optimizer.step_counter))
        return Update(has_restarted and self._scale() <= self.unheard_scale, self.unheard_scale)
