"""Follows a GradScaler through one step, and counts the updates that it skips."""

from typing import Any

import torch

from graphdbg.backends.torch.earlier_steps import EarlierSteps
from graphdbg.model.run import Skipped


class Scaling:
    """Its methods must be called in a `private.Quiet` block."""

    def __init__(self, earlier: EarlierSteps) -> None:
        self._earlier = earlier
        self._scale: Any = None
        self._unscaled: dict[int, Any] = {}
        self._has_stepped = False
        self.was_examined = False
        self.skipped: Skipped | None = None

    @property
    def is_on(self) -> bool:
        """Then gradients overflow now and then by design."""
        return self._scale is not None

    @property
    def is_suspicious(self) -> bool:
        return bool(self.skipped and self.skipped.needs_a_look and not self.was_examined)

    def note_scaled(self, result: Any, loss: Any, scale: Any) -> None:
        self._unscaled[id(result)] = loss
        self._scale = scale.clone() if isinstance(scale, torch.Tensor) else torch.tensor(scale)

    def unscaled(self, roots: list[Any]) -> list[Any]:
        losses = [self._unscaled.get(id(each), each) for each in roots]
        self._unscaled.clear()
        return losses

    def note_step(self, has_overflowed: bool) -> None:
        """An optimizer is stepping. A fused one is called even if it is to skip the update."""
        self._has_stepped = True
        if has_overflowed:
            self._skip()
        elif len(self._earlier.optimizers) < 2:
            self._earlier.skips = 0

    def note_new_scale(self, found_inf: Any) -> None:
        """The scaler has itself waited for this number, unless the one optimizer is fused."""
        if self._has_stepped and len(self._earlier.optimizers) < 2:
            return
        if found_inf.item():
            self._skip()
        else:
            self._earlier.skips = 0

    def _skip(self) -> None:
        if self.is_on and self.skipped is None:
            self._earlier.skips += 1
            self.was_examined = False
            self.skipped = Skipped(self._scale.item(), self._earlier.skips)
