"""Notices that the program has dealt with a NaN itself, and at what price.

It may skip an update, clean the gradients, or reject a proposal. The session is told of each such
update and of each good one, and decides whether the program recovers.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from graphdbg.backends.outcome import Update
from graphdbg.backends.torch.check.candidates import Candidate

_TRIALS = "trials"
GOOD = Update(False)
LOST = Update(True)
GOOD_TRIAL = Update(False, owner=_TRIALS, is_trial=True)
LOST_TRIAL = Update(True, owner=_TRIALS, is_trial=True)


@dataclass(eq=False, slots=True)
class BackwardPass:
    """One that no update has followed so far."""

    losses: list[Candidate]
    is_trial: bool
    """It trains nothing, as in a sampler."""
    was_tested: bool = False
    """With `isnan` or the like."""
    was_read: bool = False
    """A bad number has been brought to the host since."""
    was_branched_on: bool = False
    """Python has asked a tensor for a truth value since."""

    @property
    def was_looked_at(self) -> bool:
        return self.was_tested or self.was_read or self.was_branched_on

    @property
    def is_bad(self) -> bool:
        return any(each.faults for each in self.losses)


def judge_trials(passes: Sequence[BackwardPass], is_the_end: bool) -> list[Update] | None:
    """None if the program has gone on with a bad pass, and never looked at it.

    One proposal may take many passes, so the bad ones count once for each look.
    """
    updates: list[Update] = []
    bad: list[BackwardPass] = []
    for each in passes:
        if each.is_bad:
            bad.append(each)
        elif bad and not any(x.was_looked_at for x in bad):
            return None
        else:
            updates, bad = [GOOD_TRIAL], []
    if not bad:
        return updates
    looks = sum(each.was_tested or each.was_branched_on for each in bad)
    may_be_looked_at_later = not is_the_end and len(bad) < len(passes)
    if not (looks or may_be_looked_at_later):
        return None
    return updates + [LOST_TRIAL] * max(looks, 1)


class LossScaling:
    """Follows a loss scaler through one step."""

    def __init__(self) -> None:
        self.has_skipped = False
        self._scale: Any = None
        self._owner: Hashable = None
        self._unscaled: dict[int, Any] = {}
        self._verdict: bool | None = None
        """Whether the update at hand is lost, once that has been reported."""

    @property
    def is_on(self) -> bool:
        """Then gradients overflow now and then by design."""
        return self._scale is not None

    @property
    def scale(self) -> float:
        """Reading it waits for the device."""
        return float(self._scale) if self.is_on else 1.0

    def note_scale(self, scale: Any, owner: Hashable = None) -> None:
        self._scale = scale.clone() if isinstance(scale, torch.Tensor) else scale
        self._owner = owner

    def note_scaled(self, result: Any, loss: Any) -> None:
        self._unscaled[id(result)] = loss

    def unscaled(self, roots: list[Any]) -> list[Any]:
        losses = [self._unscaled.get(id(each), each) for each in roots]
        self._unscaled.clear()
        return losses

    def report(self, is_lost: bool) -> list[Update]:
        """There may be several signs of how an update went, and each is reported only once."""
        is_known = self.has_skipped if is_lost else self._verdict is not None
        if not self.is_on or (is_known and self._verdict is not None):
            return []
        self._verdict, self.has_skipped = is_lost, self.has_skipped or is_lost
        return [Update(is_lost, self.scale if is_lost else None, self._owner)]

    def finish(self, overflows: Sequence[Any]) -> list[Update]:
        """The scaler is about to choose its next scale. It has a flag for each optimizer."""
        verdict = self._verdict
        updates = self.report(any(x.item() for x in overflows) if verdict is None else verdict)
        self._verdict = None
        return updates

    def restart(self) -> None:
        self.has_skipped = False
