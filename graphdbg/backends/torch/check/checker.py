"""Decides which tensors of a step are checked, and when."""

import math
from collections.abc import Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

import torch

from graphdbg.backends.outcome import Update
from graphdbg.backends.torch import private, tensors
from graphdbg.backends.torch.check import lost_updates
from graphdbg.backends.torch.check.candidates import (
    STATE_PURPOSES,
    UNCERTAIN_PURPOSES,
    Candidate,
    OptimizerStep,
    Purpose,
    buffers_of,
    gradients_of,
    measure_all,
    suspects_among,
    tensors_of_optimizer,
)
from graphdbg.backends.torch.check.findings import Findings, Question
from graphdbg.backends.torch.check.grad_norms import GradientNorms
from graphdbg.backends.torch.check.lost_updates import BackwardPass, LossScaling
from graphdbg.backends.torch.check.unread_update import UnreadUpdate, can_be_read_late
from graphdbg.backends.torch.containers import has_bad_number, is_bad, named_tensors, tensors_in
from graphdbg.backends.torch.intercept.call_log.entries import External, Produced
from graphdbg.backends.torch.replay.record import StepRecord
from graphdbg.backends.torch.replay.trace.sites import CallStack

_MOST_TAKEN = 64
_MOST_LOSSES = 1024
_MOST_MICRO_BATCHES = 256
_LONGEST_TRAJECTORY = 256
"""So many gradients may a sampler take before it tests the point that it has come to."""
_MOST_WAITING = 256
_MOST_BYTES_WAITING = 1 << 22


class Checker:
    """Its methods run inside `Step.internal`."""

    def __init__(self, record: StepRecord, measures_norms: bool) -> None:
        self.findings = Findings()
        self.scaling = LossScaling()
        self.norms = GradientNorms(record.earlier.norms, measures_norms)
        self.earlier_losses: list[float] = []
        """Of the part of a long step that has been forgotten."""
        self.updates: list[Update] = []
        """Those that the observer has not been told of."""
        self._record, self._log, self._earlier = record, record.log, record.earlier
        self._has_losses = self._has_lost_earlier = self._has_tested_results = False
        self._snapshots_seen = 0
        # What waits for the next check.
        self._passes: list[BackwardPass] = []
        self._optimizer_steps: list[OptimizerStep] = []
        self._decisions: list[Candidate] = []
        self._norms: list[Candidate] = []
        self._tested_gradients: list[Candidate] = []
        self._tested_losses: list[Candidate] = []
        """Those that the program has tested for a NaN, and not gone backward from so far."""
        self._unjudged: list[Candidate] = []
        """Results that count only if no backward pass follows."""
        self._unjudged_bytes = 0
        self._taken: list[Candidate] = []
        """Tensors whose numbers the program has brought to the host."""

    def restart(self) -> None:
        """Before the call log forgets the step so far."""
        old = self.findings
        self._check([])
        numbers = [each.number for each in old.losses if each.number is not None]
        self.earlier_losses = [*self.earlier_losses, *numbers][-_MOST_LOSSES:]
        self._has_lost_earlier |= old.has_lost_an_update
        self.findings = Findings(first_nan=old.first_nan)
        self._norms, self._tested_gradients, self._tested_losses, self._taken = [], [], [], []
        self._decisions.clear()
        self._snapshots_seen = 0
        self.scaling.restart()

    def candidate(self, purpose: Purpose, name: str, tensor: Any, stack: CallStack) -> Candidate:
        live = self._record.live
        slot = self._log.made(tensor) or self._log.hold(tensor)
        kept = tensors.alias(tensor) if tensors.is_readable(tensor) else tensor  # with no graph
        value = live.value_of(tensor, stack.site()) if live else None
        return Candidate(purpose, kept, name, slot, stack=stack, value=value)

    def results(self, result: Any, stack: CallStack) -> list[Candidate]:
        named = () if result is None else named_tensors("result", result, is_a_result=True)
        return [self.candidate(Purpose.RESULT, name, tensor, stack) for name, tensor in named]

    # What the step tells.

    def note_backward(self, roots: list[Any], stack: CallStack, is_trial: bool) -> list[Candidate]:
        """Returns the losses."""
        known, losses = self.findings.losses, []
        if not is_trial:  # what was differentiated before has only served to make this loss
            self._passes = [each for each in self._passes if not each.is_trial]
        for tensor in self.scaling.unscaled(roots):
            losses.append(self.candidate(Purpose.LOSS, f"loss{len(known) or ''}", tensor, stack))
            known.append(losses[-1])
        self._passes.append(BackwardPass(losses, is_trial, was_tested=bool(self._tested_losses)))
        self._has_losses, self.findings.is_undecided = True, False
        self._unjudged, self._tested_losses = [], []
        return losses

    def note_differentiated(
        self, outputs: list[Any], gradients: list[Any], stack: CallStack
    ) -> None:
        """By `autograd.grad`, as a sampler or an attack does. They are no loss of the step's."""
        named = [("loss", each) for each in outputs if each.numel() == 1]
        named += [("gradient", each) for each in gradients]
        tried = [self.candidate(Purpose.TRIED, name, each, stack) for name, each in named]
        if tried and not self._has_losses:
            self._passes.append(BackwardPass(tried, True, was_tested=bool(self._tested_losses)))
            self._unjudged, self._tested_losses = [], []

    def note_unjudged(self, results: Sequence[Candidate]) -> None:
        if not self._unjudged:
            self._unjudged_bytes = 0
        self._unjudged += results
        self._unjudged_bytes += sum(
            x.tensor.nbytes for x in results if tensors.is_readable(x.tensor)
        )
        if self._unjudged_bytes > _MOST_BYTES_WAITING or len(self._unjudged) > _MOST_WAITING:
            self._unjudged, self._unjudged_bytes = _bad_among(self._unjudged)[:1], 0

    def note_decisions(self, probes: Sequence[Candidate]) -> None:
        self._decisions += probes
        if len(self._decisions) > _MOST_WAITING:
            with private.Quiet():
                bad = suspects_among(self._decisions, self._earlier)[0]
            self._decisions = list({each.name: each for each in bad}.values())

    def note_undecided(self) -> None:
        self.findings.is_undecided = True

    def note_norm(self, name: str, tensor: Any, stack: CallStack) -> None:
        self._norms.append(self.candidate(Purpose.NORM, name, tensor, stack))

    def note_tested(self, tensor: Any, stack: CallStack, is_by_the_user: bool) -> None:
        """The program has called `isnan` or the like."""
        made, snapshots = self._log.made(tensor), self._log.snapshots
        self._note_tested_loss(tensor, stack)
        if self._passes:
            self._passes[-1].was_tested = True
        elif is_by_the_user and snapshots and made and made.entry.from_weights:
            self._has_tested_results = not (made.requires_grad or self._has_losses)
            if self._has_tested_results:
                self._earlier.tested.add(snapshots[-1].root)

    def _note_tested_loss(self, tensor: Any, stack: CallStack) -> None:
        made, snapshots = self._log.made(tensor), self._log.snapshots
        is_training = not snapshots or snapshots[-1].root.training
        may_be_a_loss = made and made.requires_grad and made.entry.awaits_backward
        if is_training and may_be_a_loss and tensor.numel() == 1:
            self._tested_losses.append(self.candidate(Purpose.RESULT, "loss", tensor, stack))

    def note_tested_gradient(self, tensor: Any, stack: CallStack) -> None:
        """Before the program tests or cleans it, or a number that comes from it."""
        self._earlier.test_gradients, live = True, self._record.live
        value = live.value_of(tensor, stack.site()) if live else None
        self._tested_gradients += [
            Candidate(Purpose.SIGN, tensors.magnitude(part), value=value)
            for part in tensors.float_parts(tensor)
        ]

    def note_hooked_gradient(self, gradient: Any) -> None:
        """Before a hook of the program's is given it, which may clean it."""
        self._tested_gradients += [
            Candidate(Purpose.SIGN, tensors.magnitude(x)) for x in tensors.float_parts(gradient)
        ]

    def note_question(self, args: Any, frame: FrameType, is_a_branch: bool) -> None:
        """It may be called outside `Step.internal`, since each `assert` of a tensor comes here."""
        if is_a_branch and self._passes:
            self._passes[-1].was_branched_on = True
        live = self._record.live
        for tensor in tensors_in(args):
            if (made := self._log.made(tensor)) or live:
                question = Question(made, None, CallStack(frame))
                if live:
                    with private.Quiet():
                        question.value = live.value_of(tensor, question.stack.site())
                self.findings.asked.append(question)

    def note_taken(self, tensor: Any, numbers: Any, frame: FrameType) -> Candidate | None:
        """Values that the program has brought to the host. Returns them if they are not finite."""
        if not is_bad(numbers):
            if self._record.live and len(self._taken) < _MOST_TAKEN:
                self._take(tensor, CallStack(frame))
            return None
        self.findings.took_a_fault = True
        if self._passes:
            self._passes[-1].was_read = True
        if self._record.call.is_found or self._earlier.updated_weights:
            self._note_tested_loss(tensor, CallStack(frame))
        return self._take(tensor, CallStack(frame))

    def _take(self, tensor: Any, stack: CallStack) -> Candidate:
        self._taken.append(
            self.candidate(Purpose.RESULT, f"number{len(self._taken)}", tensor, stack)
        )
        return self._taken[-1]

    def note_optimizer_step(self, step: OptimizerStep, may_wait: bool) -> None:
        if may_wait and self._earlier.unread_update is None and can_be_read_late(step):
            self._earlier.unread_update = UnreadUpdate(step)
        else:
            self._optimizer_steps.append(step)

    def note_updates(self, updates: Sequence[Update]) -> None:
        self.updates += updates
        if not any(each.is_lost for each in updates):
            return
        findings, live = self.findings, self._record.live
        findings.has_lost_an_update = True
        # The norm of gradients that were not applied says nothing.
        findings.suspects = [x for x in findings.suspects if x.purpose is not Purpose.NORM]
        if live and self.scaling.has_skipped:
            for each in gradients_of(self._log.weights()):
                each.value = live.value_of(each.tensor, self._record.stack.site())
                findings.tested.append(each)

    def note_first_nan(self) -> None:
        """Before a long step is forgotten, so that a NaN at its end can still be explained."""
        if self.findings.first_nan is None:
            stack, live = self._record.stack, self._log.live_tensors()
            alive = [self.candidate(Purpose.RESULT, "result", each, stack) for each in live]
            bad = _bad_among([*self._taken, *alive])
            self.findings.first_nan = next((x for x in bad if x.faults and x.faults.nan), None)

    def forget_suspects(self, *more: Purpose) -> None:
        """Those that have been cleared, so that they are not judged again at the end."""
        findings, purposes = self.findings, (*UNCERTAIN_PURPOSES, *more)
        findings.suspects = [each for each in findings.suspects if each.purpose not in purposes]
        findings.is_undecided = False

    # The checks. Each returns whether it has found a new suspect.

    @property
    def is_in_trials(self) -> bool:
        """Whether the last backward pass trained nothing, so that later ones may redeem it."""
        return bool(self._passes) and self._passes[-1].is_trial

    def are_trials_over(self) -> bool:
        """Whether the last one was good, or so many were bad that no look at them will come."""
        passes = self._passes
        if self._has_losses and len(passes) < _MOST_MICRO_BATCHES:
            return False  # the first update may be yet to come
        if not _bad_among(passes[-1].losses):
            return True
        return len(passes) >= _LONGEST_TRAJECTORY and not any(x.was_looked_at for x in passes)

    @property
    def has_tested_a_loss(self) -> bool:
        return bool(self._tested_losses)

    def has_skipped_a_batch(self) -> bool:
        """Whether the program has tested a bad loss, and left out its backward pass."""
        self._tested_losses = _bad_among(self._tested_losses)[:1]
        return bool(self._tested_losses)

    def check_skipped_batch(self) -> bool:
        if not self.has_skipped_a_batch():
            return False
        self.findings.results += self._tested_losses
        self.findings.suspects += self._tested_losses
        self._tested_losses, self._unjudged, self._decisions = [], [], []
        trains = self._log.snapshots or self._earlier.updated_weights
        self.note_updates([lost_updates.LOST if trains else lost_updates.LOST_TRIAL])
        return True

    def check_dropped_gradients(self) -> bool:
        """The program is clearing gradients that no update has used."""
        if self.scaling.is_on or all(each.is_trial for each in self._passes):
            return False
        was_seen = any(each.was_read or each.was_branched_on for each in self._passes)
        was_tested = any(each.was_tested for each in self._passes)
        if not (was_tested or (was_seen and self._earlier.updated_weights)):
            return False  # it would have cleared them whatever they held
        losses = [loss for each in self._passes for loss in each.losses]
        if not _bad_among([*losses, *self._norms, *self._tested_gradients]):
            return False
        self._check([], with_norms=True)
        self.note_updates([lost_updates.LOST])
        return True

    def check_before_update(self, weights: Sequence[Any], step: OptimizerStep | None) -> bool:
        scaling, norms = self.scaling, self._norms
        gradients = [] if scaling.is_on else gradients_of(weights)
        more = [*gradients, *self._take_decisions(), *self._buffers()]
        # A fused optimizer is called even if it is to skip the update, and is given this flag.
        flag = getattr(step.optimizer, "found_inf", None) if step else None
        overflow = Candidate(Purpose.SIGN, flag)
        if isinstance(flag, torch.Tensor):
            more.append(overflow)
        if step is None:
            self._earlier.note_updated(weights)
        elif step.optimizer not in self._earlier.optimizers:
            self._earlier.optimizers.add(step.optimizer)
            self._earlier.note_updated(weights)
            more += tensors_of_optimizer(step, Purpose.FOUND)
        suspects, are_moderate = self._check(more, with_norms=True)
        if step:
            step.has_moderate_gradients = are_moderate and not scaling.is_on
        is_unknown = scaling.is_on or any(math.isnan(each.squares) for each in gradients)
        if self.norms.is_detailed and is_unknown:
            gradients = _measured(weights, step)
        self._note_gradient_norm(gradients, norms)
        # With several optimizers, only a GradScaler's own update tells whether all went well.
        is_alone = len(self._earlier.optimizers) < 2 or self._record.call.is_a_trainers
        if not scaling.is_on:
            self._note_plain_update(suspects)
        elif overflow.number or is_alone:
            self.note_updates(scaling.report(bool(overflow.number)))
        if step and overflow.number:
            for each in filter(self._log.made, getattr(step.optimizer, "bad_gradients", ())):
                self.findings.results.append(
                    self.candidate(Purpose.RESULT, "grad", each, step.stack)
                )
        return bool(suspects)

    def check_trial(
        self, weights: Sequence[Any], step: OptimizerStep | None, follows_a_bad_one: bool
    ) -> bool:
        earlier = list(self.findings.suspects)
        has_found = self.check_before_update(weights, step)
        if follows_a_bad_one:  # the first bad one explains the rest, and a good one ends the doubt
            self.findings.suspects = earlier if has_found else []
        return has_found

    def _note_plain_update(self, suspects: list[Candidate]) -> None:
        if any(each.purpose is Purpose.GRADIENT for each in suspects):
            # Whatever the program has done so far was not enough.
            self.updates, self.findings.has_lost_an_update = [], False
            return
        self.note_updates([lost_updates.LOST if self.findings.tested else lost_updates.GOOD])

    def check_scalers_update(self, overflows: Sequence[Any]) -> None:
        updates = self.scaling.finish(overflows)
        if any(each.is_lost for each in updates):
            self._check([])
        self.note_updates(updates)

    def check_all(
        self, results: Sequence[Candidate], with_decisions: bool = False, is_the_end: bool = False
    ) -> bool:
        self.findings.results += results
        passes, more = self._passes, [*results, *self._state()]
        if with_decisions:
            more += self._take_decisions()
        if passes and not self.scaling.is_on:
            more += gradients_of(self._log.weights())
        suspects = self._check(more)[0]
        if passes and all(each.is_trial for each in passes):
            self._judge_trials(passes, is_the_end)
        elif any(x.purpose in (Purpose.LOSS, Purpose.GRADIENT) for x in suspects):
            self._judge_unapplied(passes, is_the_end)
        return any(each in self.findings.suspects for each in suspects)

    def check_unjudged(self) -> bool:
        """No backward pass has followed them in a long while."""
        results, self._unjudged = self._unjudged, []
        self.note_first_nan()
        return self.check_all(results, with_decisions=True)

    def _judge_trials(self, passes: list[BackwardPass], is_the_end: bool) -> None:
        if not self.findings.purposes.isdisjoint((Purpose.RESULT, *STATE_PURPOSES)):
            return
        updates = lost_updates.judge_trials(passes, is_the_end)
        has_piled_up = Purpose.GRADIENT in self.findings.purposes and not passes[-1].is_bad
        if updates is None or has_piled_up:
            return
        self.note_updates(updates)
        if not passes[-1].is_bad and any(each.is_bad for each in passes):
            self.forget_suspects(Purpose.LOSS, Purpose.TRIED)

    def _judge_unapplied(self, passes: list[BackwardPass], is_the_end: bool) -> None:
        """A bad loss or gradient has not reached the weights so far. Will it?"""
        if not is_the_end:
            if self.scaling.is_on:
                self.note_updates(self.scaling.report(is_lost=True))
            elif self._earlier.test_gradients:
                self.note_updates([lost_updates.LOST])
            return
        has_looked = any(each.was_tested or each.was_read for each in passes)
        if has_looked and self._earlier.updated_weights and not self._record.accumulates:
            self.note_updates([lost_updates.LOST])

    def check_at_the_end(self, result: Any) -> None:
        """Numbers that were taken count if one is returned, or if nothing else could."""
        findings, is_found = self.findings, self._record.call.is_found
        returns_a_fault = has_bad_number(result)
        results = self.results(result, self._record.stack)
        has_nothing_else = not results and (result is not None or not self._has_losses)
        if returns_a_fault or (has_nothing_else and not is_found):
            results += self._taken
        if returns_a_fault and not (findings.took_a_fault or self._has_lost_earlier):
            findings.returned_a_fault = bool(self._log.snapshots)
            results += [findings.first_nan] if findings.first_nan else []
        findings.has_loose_answers = is_found or has_nothing_else
        if self._has_lost_earlier:  # its bad loss may be among the results
            results = [each for each in results if isinstance(each.slot, Produced)]
        if self.scaling.is_on:
            results = [each for each in results if not _is_from_gradients(each.slot)]
        self.check_skipped_batch()
        self.check_all([*results, *self._unjudged], with_decisions=True, is_the_end=True)
        if is_found and self._has_tested_results:
            is_rejected = Purpose.RESULT in findings.purposes
            self.note_updates([lost_updates.LOST_TRIAL if is_rejected else lost_updates.GOOD_TRIAL])

    def _take_decisions(self) -> list[Candidate]:
        taken, self._decisions = self._decisions, []
        return taken

    def _buffers(self) -> list[Candidate]:
        """Of the module calls since the last look."""
        snapshots, seen = self._log.snapshots, self._snapshots_seen
        self._snapshots_seen = len(snapshots)
        return buffers_of(snapshots[seen:])

    def _state(self) -> list[Candidate]:
        found = {id(each.tensor): each for each in self._buffers()}
        for held in filter(self._is_state, self._log.held):
            found.setdefault(id(held.tensor), Candidate(Purpose.STATE, held.tensor, slot=held))
        return list(found.values())

    def _is_state(self, held: External) -> bool:
        """Not all writes are declared, so a tensor that has a copy to compare with is looked at.

        Much else may happen in a step that is found, such as logging. There only weights, their
        averages and buffers count.
        """
        if not (held.is_written or (held.is_inline and held.copy is not None)):
            return False
        if held.is_weight or held.follows_weights:
            return True
        is_passing = held.feed or held.is_scratch or held.gradient_of is not None
        return not (is_passing or self._record.call.is_found)

    def _check(
        self, more: list[Candidate], with_norms: bool = False
    ) -> tuple[list[Candidate], bool]:
        """Reads these along with all that waits. Also gives `Measurement.are_moderate`."""
        if not (
            more or with_norms or self._passes or self._optimizer_steps or self._tested_gradients
        ):
            return [], True
        losses = [loss for each in self._passes for loss in each.losses]
        steps, tested, live = self._optimizer_steps, self._tested_gradients, self._record.live
        updated = [x for each in steps for x in tensors_of_optimizer(each, Purpose.UPDATED)]
        self._passes, self._optimizer_steps, self._tested_gradients = [], [], []
        if with_norms:
            more, self._norms = [*more, *self._norms], []
        unread, self._earlier.unread_update = self._earlier.unread_update, None
        more = [*more, *unread.signs] if unread else more
        suspects, are_moderate = suspects_among([*losses, *more, *tested, *updated], self._earlier)
        if unread and (late := unread.candidates()):
            # All else that is wrong in this step follows from those.
            suspects = suspects_among(late, self._earlier)[0] or suspects
        for each in suspects:
            each.slot = each.slot or self._log.made(each.tensor)
            if live and each.purpose is Purpose.GRADIENT:
                each.value = live.value_of(each.tensor, self._record.stack.site())
        self.findings.suspects += suspects
        self.findings.tested += [each for each in tested if each.faults]
        return suspects, are_moderate

    def _note_gradient_norm(self, gradients: list[Candidate], norms: list[Candidate]) -> None:
        taken = [x.number for x in norms if "norm" in x.name and x.number is not None]
        self.norms.note([(each.weight, each.squares) for each in gradients], taken)
        if gradients and not any(each.squares for each in gradients):
            # The program may have divided them by an infinite norm in Python.
            infinite = [replace(x, purpose=Purpose.RESULT) for x in norms if x.faults]
            self.findings.results += infinite[-1:]


def _bad_among(candidates: list[Candidate]) -> list[Candidate]:
    return measure_all(candidates)[0] if candidates else []


def _measured(weights: Sequence[Any], step: OptimizerStep | None) -> list[Candidate]:
    gradients = gradients_of(weights)
    # A fused optimizer is given gradients that are still scaled.
    scale = getattr(step.optimizer, "grad_scale", None) if step else None
    divisor = (scale.item() ** 2 if isinstance(scale, torch.Tensor) else 0) or 1
    all_squares = tensors.squares_of([each.tensor for each in gradients])
    for each, squares in zip(gradients, all_squares, strict=True):
        each.squares = squares / divisor
    return gradients


def _is_from_gradients(slot: Produced | External | None) -> bool:
    return isinstance(slot, Produced) and slot.entry.from_gradients
