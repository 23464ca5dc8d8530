"""The check after an update on a device, which is read with the next step's to save a wait."""

import weakref
from dataclasses import replace
from typing import Any

import torch

from graphdbg.backends.torch import tensors
from graphdbg.backends.torch.check.candidates import (
    Candidate,
    OptimizerStep,
    Purpose,
    tensors_of_optimizer,
    weights_of,
)

READ_LATE = (
    "The update at fault is that of the run before. On a device it is checked with the next run."
)


def can_be_read_late(update: OptimizerStep) -> bool:
    """The gradients will be gone by then, and only PyTorch's own updates are known without them."""
    is_pytorchs = type(update.optimizer).__module__.startswith("torch.optim.")
    return is_pytorchs and not any(each.is_cpu for each in weights_of(update.optimizer))


class UnreadUpdate:
    """It holds no tensor of the program's, which may be about to build another model."""

    def __init__(self, update: OptimizerStep) -> None:
        written = [each.tensor for each in tensors_of_optimizer(update, Purpose.UPDATED)]
        by_device: dict[Any, list[Any]] = {}
        for each in tensors.probes_of(written):
            by_device.setdefault(each.device, []).append(each)
        sums = (torch.stack(each).sum() for each in by_device.values())
        self.signs = [Candidate(Purpose.SIGN, each) for each in sums]
        self._optimizer, self._kind = weakref.ref(update.optimizer), type(update.optimizer)
        self._groups = [
            {**group, "params": list(map(weakref.ref, group["params"]))}
            for group in update.optimizer.param_groups
        ]
        self._update = replace(update, optimizer=None, has_its_gradients=False)

    def candidates(self) -> list[Candidate]:
        """Once the signs have been read: the tensors to look at, if they gave cause."""
        if not any(each.faults for each in self.signs):
            return []
        update = replace(self._update, optimizer=self._optimizer() or self._stand_in())
        return list(tensors_of_optimizer(update, Purpose.UPDATED))

    def _stand_in(self) -> Any:
        """The weights may have outlived their optimizer."""
        optimizer = object.__new__(self._kind)
        optimizer.state, optimizer.param_groups = {}, []
        for group in self._groups:
            weights = [x for each in group["params"] if (x := each()) is not None]
            optimizer.param_groups.append({**group, "params": weights})
        return optimizer
