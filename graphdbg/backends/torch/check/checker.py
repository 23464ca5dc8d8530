"""What a step has still to check."""

import math
from collections.abc import Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

import torch

from graphdbg.backends.torch import tensors
from graphdbg.backends.torch.check.candidates import (
    Candidate,
    Role,
    Update,
    buffers_of,
    gradients_of,
    suspects_among,
    tensors_of_optimizer,
)
from graphdbg.backends.torch.check.grad_norms import squares_of
from graphdbg.backends.torch.check.hidden_nans import Probe
from graphdbg.backends.torch.containers import has_bad_number, named_tensors
from graphdbg.backends.torch.earlier_steps import EarlierSteps
from graphdbg.backends.torch.evidence import Evidence
from graphdbg.backends.torch.intercept.call_log.log import External, Produced
from graphdbg.backends.torch.replay.trace.sites import CallStack
from graphdbg.model.run import FEW_SKIPS

_MOST_TAKEN = 64
_SKIPPED = "The program has tested this loss, and left out its backward pass."


class Checker:
    """Its methods must be called in a `private.Quiet` block. Each check gives the new suspects."""

    def __init__(
        self, evidence: Evidence, earlier: EarlierSteps, is_found: bool, measures_all: bool
    ) -> None:
        """In a step that `is_found`, and not marked by the program, much else may happen, such as
        logging. So only weights and buffers count as its state."""
        self.decisions: list[Probe] = []
        """Most count only if no backward pass follows, whose loss would show the NaN."""
        self._tested: list[Candidate] = []
        """Losses that the program has tested for a NaN, and not gone backward from so far."""
        self.unjudged: list[Candidate] = []
        """Results that count only if no backward pass follows."""
        self._evidence, self._earlier, self._is_found = evidence, earlier, is_found
        self._measures_all = measures_all
        self._losses: list[Candidate] = []
        self._updates: list[Update] = []
        self._norms: list[Candidate] = []
        self._taken: list[Candidate] = []
        self._gradients_are_due = self._has_losses = False
        self._last_state: object = None
        """The last module call whose buffers have been checked."""

    def candidate(self, role: Role, name: str, tensor: Any, stack: CallStack) -> Candidate:
        log, live = self._evidence.log, self._evidence.live
        slot = log.made(tensor) or log.hold(tensor)
        kept = tensors.alias(tensor) if tensors.is_readable(tensor) else tensor  # with no graph
        value = live.value_of(tensor, stack.site()) if live else None
        return Candidate(role, kept, name, slot, stack=stack, value=value)

    def results(self, result: Any, stack: CallStack) -> list[Candidate]:
        named = named_tensors("result", result)
        return [self.candidate(Role.RESULT, name, tensor, stack) for name, tensor in named]

    def note_loss(self, tensor: Any, stack: CallStack) -> Candidate:
        felt = self._evidence.felt
        count = sum(each.role is Role.LOSS for each in felt)
        felt.append(self.candidate(Role.LOSS, f"loss{count or ''}", tensor, stack))
        self._losses.append(felt[-1])
        self._gradients_are_due = self._has_losses = True
        self.unjudged.clear()
        self._tested.clear()
        self.decisions[:] = [each for each in self.decisions if each.is_a_target]
        self._earlier.skipped_batches = 0
        return felt[-1]

    def note_tested(self, tensor: Any, stack: CallStack) -> None:
        made, states = self._evidence.log.made(tensor), self._evidence.log.snapshots
        is_an_evaluation = not all(each.root.training for each in states[-1:])
        if (
            not is_an_evaluation
            and made
            and made.requires_grad
            and made.entry.awaits_backward
            and tensor.numel() == 1
        ):
            self._tested.append(self.candidate(Role.RESULT, "loss", tensor, stack))

    def skipped_losses(self) -> list[Candidate]:
        bad = tensors.measure([each.tensor for each in self._tested]).bad if self._tested else []
        self._tested = [self._tested[k] for k in bad[:1]]
        return self._tested

    def _take_decisions(self) -> list[Candidate]:
        taken, self.decisions[:] = list(self.decisions), []
        roles = (Role.CAST if each.is_a_cast else Role.DECIDED for each in taken)
        return [Candidate(role, x.scalar, x.name) for role, x in zip(roles, taken, strict=True)]

    def note_norm(self, name: str, tensor: Any, stack: CallStack) -> None:
        self._norms.append(self.candidate(Role.NORM, name, tensor, stack))

    def note_question(self, tensor: Any, frame: FrameType) -> None:
        if self._evidence.live or self._evidence.log.made(tensor):
            self._evidence.asked.append(self.candidate(Role.RESULT, "", tensor, CallStack(frame)))

    def note_skip(self) -> bool:
        """Returns whether the scaler has skipped so many updates that this one needs a look."""
        evidence = self._evidence
        if evidence.scaling.skipped and evidence.live:
            site, found = evidence.stack.site(), gradients_of(evidence.log.weights())
            evidence.overflowed = [
                (x.weight, evidence.live.value_of(x.tensor, site)) for x in found
            ]
        return evidence.scaling.is_suspicious

    def note_taken(self, tensor: Any, numbers: Any, frame: FrameType) -> Candidate | None:
        """Values that the program has brought to the host. Returns them if they are not finite."""
        is_spelled = type(numbers) is str and numbers.strip().lstrip("+-") in ("nan", "inf")
        is_bad = is_spelled or has_bad_number(numbers)
        if not (is_bad or self._evidence.live) or len(self._taken) >= _MOST_TAKEN * (1 + is_bad):
            return None
        if is_bad and self._is_found:
            self.note_tested(tensor, CallStack(frame))
        name = f"number{len(self._taken)}"
        self._taken.append(self.candidate(Role.RESULT, name, tensor, CallStack(frame)))
        self._evidence.took_a_fault |= is_bad
        return self._taken[-1] if is_bad else None

    def note_update(self, update: Update) -> None:
        self._updates.append(update)

    def check_before_update(self, weights: Sequence[Any], update: Update | None) -> list[Candidate]:
        scaling, norms, self._norms = self._evidence.scaling, self._norms, []
        gradients = [] if scaling.is_on else gradients_of(weights)
        found_inf = getattr(update.optimizer, "found_inf", None) if update else None
        signs = [Candidate(Role.SIGN, found_inf)] * isinstance(found_inf, torch.Tensor)
        more = [*gradients, *norms, *signs, *self._take_decisions()]
        if update and update.optimizer not in self._earlier.optimizers:
            self._earlier.optimizers.add(update.optimizer)
            more += tensors_of_optimizer(update, Role.FOUND)
        suspects, are_moderate = self._check(more)
        if update:
            update.has_moderate_gradients = are_moderate and not scaling.is_on
        self._gradients_are_due = False
        if self._measures_all and (scaling.is_on or any(math.isnan(x.squares) for x in gradients)):
            gradients = _measured(weights, update)
        self._note_gradient_norm(gradients, norms)
        scaling.note_step(has_overflowed=any(each.number for each in signs))
        if scaling.skipped:  # the norm of gradients that have overflowed says nothing
            kept = [each for each in self._evidence.suspects if each.role is not Role.NORM]
            self._evidence.suspects, suspects = kept, [x for x in suspects if x in kept]
        return suspects

    def measure_before_update(self, weights: Sequence[Any], update: Update | None) -> None:
        """For the history of a step that is not checked."""
        norms, self._norms = self._norms, []
        self._read(norms)
        self._note_gradient_norm(_measured(weights, update), norms)

    def measure_at_the_end(self, result: Any) -> None:
        results = [Candidate(Role.RESULT, x, name) for name, x in named_tensors("result", result)]
        scalars = [each for each in results if each.tensor.numel() == 1]
        self._evidence.felt += scalars
        self._read(scalars)

    def measure_losses(self) -> None:
        self._read([])

    def _read(self, more: list[Candidate]) -> None:
        candidates, self._losses, self._updates = [*self._losses, *more], [], []
        numbers = tensors.measure([each.tensor for each in candidates]).numbers
        for candidate, number in zip(candidates, numbers, strict=True):
            candidate.number = number

    def _note_gradient_norm(self, gradients: list[Candidate], norms: list[Candidate]) -> None:
        """If the program has clipped the gradients, it has taken their norm before."""
        evidence, squares = self._evidence, sum(each.squares for each in gradients)
        known = [x.number for x in norms if "norm" in x.name and x.number is not None]
        known += [math.sqrt(squares)] if gradients and squares >= 0 else []
        if known:
            evidence.gradient_norm = math.hypot(evidence.gradient_norm or 0, max(known))
        if self._measures_all and 0 < squares < math.inf:
            if not evidence.norms:
                self._earlier.norms.add(evidence.norms)
            clipped_by = max(known) / math.sqrt(squares)
            evidence.measured += [x.weight for x in gradients if id(x.weight) not in evidence.norms]
            evidence.norms |= {id(x.weight): math.sqrt(x.squares) * clipped_by for x in gradients}
        if gradients and not squares:  # the program may have divided by the norm in Python
            evidence.felt += [replace(x, role=Role.RESULT) for x in norms if x.faults][-1:]

    def check_all(self, results: Sequence[Candidate], with_decisions: bool) -> list[Candidate]:
        self._evidence.felt += results
        more = [*results, *self._state()]
        more += self._take_decisions() if with_decisions else []
        if self._gradients_are_due and not self._evidence.scaling.is_on:
            more += gradients_of(self._evidence.log.weights())
        self._gradients_are_due = False
        return self._check(more)[0]

    def check_at_the_end(self, result: Any, reports_each_skip: bool) -> None:
        """Numbers that were taken count if one is returned, or if nothing else could."""
        evidence, returns_a_fault = self._evidence, has_bad_number(result)
        results = self.results(result, evidence.stack)
        has_nothing_else = not results and (result is not None or not self._has_losses)
        if returns_a_fault or (has_nothing_else and not self._is_found):
            results += self._taken
        if returns_a_fault and not evidence.took_a_fault:
            evidence.returned_a_fault = bool(evidence.log.snapshots)
        evidence.has_loose_answers = self._is_found or has_nothing_else
        if skipped := self.skipped_losses():
            self._earlier.skipped_batches += 1
            self.unjudged.clear()
            self.decisions.clear()
            count = self._earlier.skipped_batches
            if reports_each_skip or count >= FEW_SKIPS:
                results += skipped
                evidence.notes.append(
                    _SKIPPED + f" It has done so {count:,} times in a row." * (count > 1)
                )
        if evidence.scaling.is_on:
            results = [each for each in results if not _is_from_gradients(each.slot)]
        self.check_all([*results, *self.unjudged], with_decisions=True)

    def _state(self) -> list[Candidate]:
        log, states = self._evidence.log, self._evidence.log.snapshots
        first = next((k + 1 for k, each in enumerate(states) if each is self._last_state), 0)
        found = {id(each.tensor): each for each in buffers_of(states[first:])}
        self._last_state = states[-1] if states else None
        for held in filter(self._is_state, log.held):
            found.setdefault(id(held.tensor), Candidate(Role.STATE, held.tensor, slot=held))
        return list(found.values())

    def _is_state(self, held: External) -> bool:
        """Not all writes are declared, so a tensor that has a copy to compare with is looked at."""
        if not (held.is_written or (held.is_inline and held.copy is not None)):
            return False
        is_passing = held.feed or held.is_scratch or held.gradient_of is not None
        return held.is_weight or not (is_passing or self._is_found)

    def _check(self, more: list[Candidate]) -> tuple[list[Candidate], bool]:
        updated = [x for each in self._updates for x in tensors_of_optimizer(each, Role.UPDATED)]
        candidates, evidence = [*self._losses, *more, *updated], self._evidence
        self._losses, self._updates = [], []
        suspects, are_moderate = suspects_among(candidates, self._earlier)
        for each in suspects:
            each.slot = each.slot or evidence.log.made(each.tensor)
            if evidence.live and each.role is Role.GRADIENT:
                each.value = evidence.live.value_of(each.tensor, evidence.stack.site())
        evidence.suspects += suspects
        return suspects, are_moderate


def _measured(weights: Sequence[Any], update: Update | None) -> list[Candidate]:
    gradients = gradients_of(weights)
    # A fused optimizer is given gradients that are still scaled.
    scale = getattr(update.optimizer, "grad_scale", None) if update else None
    divisor = (scale.item() ** 2 if isinstance(scale, torch.Tensor) else 0) or 1
    for each, squares in zip(gradients, squares_of([x.tensor for x in gradients]), strict=True):
        each.squares = squares / divisor
    return gradients


def _is_from_gradients(slot: Produced | External | None) -> bool:
    return isinstance(slot, Produced) and slot.entry.from_gradients
