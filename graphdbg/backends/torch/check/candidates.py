"""The tensors of a step that must be finite, and the look at them."""

import math
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch

from graphdbg.backends.rules.hidden_nans import Hidden
from graphdbg.backends.torch import measuring, private
from graphdbg.backends.torch.earlier_steps import EarlierSteps
from graphdbg.backends.torch.intercept.call_log.entries import External, Produced
from graphdbg.backends.torch.intercept.call_log.module_snapshot import ModuleSnapshot
from graphdbg.backends.torch.replay.trace.sites import CallStack
from graphdbg.backends.torch.replay.trace.versions import Value
from graphdbg.model.values import NonFinite

_ADAMS = (torch.optim.Adam, torch.optim.AdamW)


class Purpose(Enum):
    """Why a tensor is looked at."""

    LOSS = auto()
    RESULT = auto()
    TRIED = auto()
    """A scalar that was given to `autograd.grad`."""
    GRADIENT = auto()
    STATE = auto()
    """A buffer, or another lasting tensor that the step may have written."""
    FOUND = auto()
    """A tensor of an optimizer's, before its first step."""
    UPDATED = auto()
    """A tensor of an optimizer's, after a step."""
    DECIDED = auto()
    """A probe of what an op has made integers of."""
    NORM = auto()
    """A scalar that was worked out from gradients."""
    SIGN = auto()
    """A number that is only to be read along with the rest."""


UNCERTAIN_PURPOSES = (Purpose.DECIDED, Purpose.NORM)
"""Only a replay can tell whether such a suspect does any harm."""
STATE_PURPOSES = (Purpose.STATE, Purpose.FOUND, Purpose.UPDATED)


@dataclass(eq=False, slots=True)
class OptimizerStep:
    optimizer: Any
    stack: CallStack
    is_opaque: bool = True
    """Its ops are not in the call log."""
    has_moderate_gradients: bool = False
    has_its_gradients: bool = True
    """The weights still hold those that it was given."""
    closure_calls: int = 0


@dataclass(eq=False, slots=True)
class Candidate:
    purpose: Purpose
    tensor: Any
    name: str = ""
    """Of a loss or a result."""
    slot: Produced | External | None = None
    weight: Any = None
    """That a gradient or an optimizer's tensor belongs to."""
    optimizer_step: OptimizerStep | None = None
    stack: CallStack | None = None
    value: Value | None = None
    """In the trace of a step that is being traced."""
    hidden: Hidden = Hidden.NOTHING
    """What the op of a probe can hide."""
    line: tuple[str, int] | None = None
    """Of that op."""
    identity: Hashable = None
    """As `tensors.identity` gave, if the same tensor may come up again in the step."""
    number: float | None = None
    squares: float = 0.0
    faults: NonFinite | None = None


def weights_of(optimizer: Any) -> list[Any]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def gradients_of(weights: Iterable[Any]) -> list[Candidate]:
    return [
        Candidate(Purpose.GRADIENT, grad, weight=each)
        for each in weights
        if each.is_leaf and (grad := each.grad) is not None
    ]


def tensors_of_optimizer(update: OptimizerStep, purpose: Purpose) -> Iterator[Candidate]:
    state = update.optimizer.state
    weights_tell = purpose is Purpose.UPDATED and _weights_tell(update)
    for weight in weights_of(update.optimizer):
        own = state.get(weight, {})
        if weight.requires_grad or own:
            yield Candidate(purpose, weight, weight=weight, optimizer_step=update)
        is_told = weights_tell and weight.dtype is not torch.float16
        for key, each in own.items() if isinstance(own, dict) and not is_told else ():
            if isinstance(each, torch.Tensor) and key != "step":
                yield Candidate(purpose, each, weight=weight, optimizer_step=update)


def is_plainly_harmless(update: OptimizerStep) -> bool:
    """On the CPU, a quick look at the weights mostly spares the optimizer's tensors a check."""
    return (
        _weights_tell(update) and measuring.sum_of_squares(weights_of(update.optimizer)) < math.inf
    )


def _weights_tell(update: OptimizerStep) -> bool:
    """Whether the optimizer's own state is finite if the weights are.

    A bad momentum spoils its weight at once. Only a mean of squares can overflow unnoticed.
    """
    kind = type(update.optimizer)
    if kind is torch.optim.Adam and any(g["weight_decay"] for g in update.optimizer.param_groups):
        return False  # it adds the weights to the gradients
    return kind is torch.optim.SGD or (kind in _ADAMS and update.has_moderate_gradients)


def buffers_of(states: Iterable[ModuleSnapshot]) -> list[Candidate]:
    found: dict[int, Candidate] = {}
    for state in states:
        for held in state.held:
            found.setdefault(id(held.tensor), Candidate(Purpose.STATE, held.tensor, slot=held))
        for _, _, held, now in state.buffers() if state.has_buffers else ():
            if held is None or held.tensor is not now:
                found[id(now)] = Candidate(Purpose.STATE, now)
    return list(found.values())


def measure_all(
    candidates: Sequence[Candidate], masks: Container[int] = ()
) -> tuple[list[Candidate], bool]:
    """Gives those that are not finite, and `Measurement.are_moderate`.

    Each scalar gets its `number`. It reads from each device once, if all are finite.
    """
    numbers, places, are_moderate, squares = measuring.measure(
        [x.tensor for x in candidates], masks
    )
    for candidate, number, total in zip(candidates, numbers, squares, strict=True):
        candidate.number, candidate.squares = number, total
    bad = [candidates[place] for place in places]
    for candidate in bad:
        candidate.faults = measuring.faults_in([candidate.tensor])[0]
    return bad, are_moderate


def suspects_among(
    candidates: Sequence[Candidate], earlier: EarlierSteps
) -> tuple[list[Candidate], bool]:
    """Like `measure_all`, less the faults that do no harm."""
    # Counting a mask's infinities anew would wait for its device several times.
    on_a_device = (pair for pair in enumerate(candidates) if not pair[1].tensor.is_cpu)
    masks = {place for place, each in on_a_device if is_a_mask(each, earlier)}
    bad, are_moderate = measure_all(candidates, masks)
    return [x for x in bad if x.faults and _is_new(x, x.faults, earlier)], are_moderate


def is_a_mask(candidate: Candidate, earlier: EarlierSteps) -> bool:
    """Whether it is on a device, and its infinities are known to do no harm."""
    tensor = candidate.tensor
    if candidate.purpose is Purpose.DECIDED:
        return Hidden.INFINITY not in candidate.hidden
    is_known = candidate.purpose is Purpose.STATE and id(tensor) in earlier.bad_buffers
    is_known = is_known and not tensor.is_cpu
    return is_known and earlier.bad_buffers[id(tensor)] == private.version_of(tensor)


def _is_new(candidate: Candidate, faults: NonFinite, earlier: EarlierSteps) -> bool:
    """A mask in a buffer, or an infinity that a weight began with, is not the step's doing."""
    key, held = id(candidate.tensor), candidate.slot
    if candidate.purpose in (Purpose.DECIDED, Purpose.SIGN):
        return candidate.hidden.is_in(faults)
    if candidate.purpose is Purpose.NORM:  # a NaN would be in the gradients too
        return not faults.nan
    if candidate.purpose is Purpose.FOUND and not faults.nan:
        earlier.infinite_weights[key] = faults.inf
        return False
    if candidate.purpose is Purpose.UPDATED:
        return bool(faults.nan) or faults.inf > earlier.infinite_weights.get(key, 0)
    if candidate.purpose is not Purpose.STATE or not isinstance(held, External):
        return True
    was_bad = key in earlier.bad_buffers
    earlier.bad_buffers[key] = private.version_of(candidate.tensor)
    if held.copy is None:
        return held.is_written or (earlier.count > 0 and not was_bad)
    now, before = held.tensor.detach(), held.copy
    if now.shape != before.shape:
        return True
    is_same = (now == before) | (now.isnan() & before.isnan())
    return not bool((is_same | now.isfinite()).all()) or (held.is_written and bool(faults.nan))
