"""Checks that are launched on a device at once, and read with its next wait.

A step waits before its update, while a bad gradient can still be stopped. What comes after the
update is read with the next step's wait, or before the weights are saved, or at the end.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from graphdbg.backends.torch import measuring, tensors
from graphdbg.backends.torch.check.candidates import (
    Candidate,
    OptimizerStep,
    Purpose,
    tensors_of_optimizer,
    weights_of,
)

READ_LATE = (
    "On a device an update is checked with the next run, when its gradients are gone. So it may be "
    "that of the run before."
)


class Unread(NamedTuple):
    signs: list[Candidate]
    """Once read, they are all finite if all is well."""
    follow_up: Callable[[], list[Candidate]] = list
    """If they are not, it gives the tensors that the step in progress should look at."""

    @property
    def is_bad(self) -> bool:
        return any(each.faults for each in self.signs)


def signs_of(checked: Sequence[Any]) -> list[Candidate]:
    """One for each device."""
    by_device: dict[Any, list[Any]] = {}
    for each in sorted(measuring.probes_of(checked), key=lambda each: id(each.dtype)):
        by_device.setdefault(each.device, []).append(each)
    return [Candidate(Purpose.SIGN, measuring.stacked(each).sum()) for each in by_device.values()]


def can_be_read_late(update: OptimizerStep) -> bool:
    """An update that is in the call log is read late along with the log, by its step."""
    is_plain = update.is_opaque and isinstance(update.optimizer, torch.optim.Optimizer)
    return is_plain and tensors.need_a_wait(weights_of(update.optimizer))


def unread_update(update: OptimizerStep) -> Unread:
    """It holds no tensor of the program's, which may be about to build another model."""
    signs = signs_of([each.tensor for each in tensors_of_optimizer(update, Purpose.UPDATED)])
    reference, kind = weakref.ref(update.optimizer), type(update.optimizer)
    groups = [
        {**group, "params": list(map(weakref.ref, group["params"]))}
        for group in update.optimizer.param_groups
    ]
    update = replace(update, optimizer=None, has_its_gradients=False)

    def follow_up() -> list[Candidate]:
        late = replace(update, optimizer=reference() or _stand_in(kind, groups))
        return list(tensors_of_optimizer(late, Purpose.UPDATED))

    return Unread(signs, follow_up)


def _stand_in(kind: Any, groups: list[dict[str, Any]]) -> Any:
    """The weights may have outlived their optimizer."""
    optimizer = object.__new__(kind)
    optimizer.state, optimizer.param_groups = {}, []
    for group in groups:
        weights = [x for each in group["params"] if (x := each()) is not None]
        optimizer.param_groups.append({**group, "params": weights})
    return optimizer
