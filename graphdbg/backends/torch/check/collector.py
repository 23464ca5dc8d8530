"""Collects the tensors of a step that are to be checked, without waiting for their device."""

from collections.abc import Hashable, Sequence
from functools import reduce
from operator import or_
from types import FrameType
from typing import Any

from graphdbg.backends.outcome import Update
from graphdbg.backends.rules.hidden_nans import Hidden
from graphdbg.backends.torch import measuring, private, tensors
from graphdbg.backends.torch.check.candidates import (
    UNCERTAIN_PURPOSES,
    Candidate,
    OptimizerStep,
    Purpose,
    gradients_of,
    is_plainly_harmless,
    measure_all,
    suspects_among,
)
from graphdbg.backends.torch.check.findings import Findings, Question
from graphdbg.backends.torch.check.grad_norms import GradientNorms
from graphdbg.backends.torch.check.lost_updates import BackwardPass, LossScaling
from graphdbg.backends.torch.check.unread_update import can_be_read_late, unread_update
from graphdbg.backends.torch.containers import is_bad, named_tensors, tensors_in
from graphdbg.backends.torch.intercept.call_log.entries import Produced, is_compiled
from graphdbg.backends.torch.replay.record import StepRecord
from graphdbg.backends.torch.replay.trace.sites import CallStack
from graphdbg.backends.torch.replay.trace.versions import Value

_MOST_TAKEN = 64
_MOST_WAITING = 256
_MOST_BYTES_WAITING = 1 << 22


class Collector:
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
        self.known_finite: dict[Hashable, Candidate] = {}
        """By identity, what has been read from a device since the last backward pass."""
        self._probed_gradients: set[Hashable] = set()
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

    def candidate(self, purpose: Purpose, name: str, tensor: Any, stack: CallStack) -> Candidate:
        live = self._record.live
        slot = self._log.made(tensor) or self._log.hold(tensor)
        kept = tensors.alias(tensor) if tensors.is_readable(tensor) else tensor  # with no graph
        value = live.value_of(tensor, stack.site()) if live else None
        identity = tensors.identity(tensor)
        is_small = identity and kept.nbytes <= _MOST_BYTES_WAITING
        if is_small and isinstance(slot, Produced) and is_compiled(slot.entry):
            kept, identity = kept.clone(), None  # a CUDA graph's next run overwrites its results
        return Candidate(purpose, kept, name, slot, stack=stack, value=value, identity=identity)

    def results(self, result: Any, stack: CallStack) -> list[Candidate]:
        if result is None:
            return []
        named = named_tensors("result", result, is_a_result=True)
        return [self.candidate(Purpose.RESULT, name, tensor, stack) for name, tensor in named]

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
        self.known_finite, self._probed_gradients = {}, set()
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
            self._unjudged, self._unjudged_bytes = bad_among(self._unjudged)[:1], 0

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
        identity = None if live else tensors.identity(tensor)
        if identity and not self._probed_gradients:
            # A loop over the gradients may have begun, and one launch serves for all its turns.
            gradients = [each.tensor for each in gradients_of(self._log.weights())]
            if any(each is tensor for each in gradients):
                self._probed_gradients = set(map(tensors.identity, gradients))
                self.probe_gradients(gradients)
        if not (identity and identity in self._probed_gradients):
            self.probe_gradients([tensor], value)

    def probe_gradients(self, gradients: Sequence[Any], value: Value | None = None) -> None:
        """Before the program may clean them."""
        probes = measuring.magnitudes([x for each in gradients for x in tensors.float_parts(each)])
        self._tested_gradients += [Candidate(Purpose.SIGN, each, value=value) for each in probes]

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
        if is_plainly_harmless(step):
            return
        if may_wait and can_be_read_late(step):
            self._earlier.unread.append(unread_update(step))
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
            bad = bad_among([*self._taken, *alive])
            self.findings.first_nan = next((x for x in bad if x.faults and x.faults.nan), None)

    def accept_fixed_decisions(self) -> None:
        """The observer has let the step pass, so the same faults need no further replay."""
        for each in self.findings.suspects:
            if each.faults and each.line in self.findings.fixed_lines:
                kinds = (x for x in (Hidden.NAN, Hidden.INFINITY) if x.is_in(each.faults))
                self._earlier.harmless[each.line] = reduce(or_, kinds)

    def forget_suspects(self, *more: Purpose) -> None:
        """Those that have been cleared, so that they are not judged again at the end."""
        findings, purposes = self.findings, (*UNCERTAIN_PURPOSES, *more)
        findings.suspects = [each for each in findings.suspects if each.purpose not in purposes]
        findings.is_undecided = False


def bad_among(candidates: list[Candidate]) -> list[Candidate]:
    return measure_all(candidates)[0] if candidates else []
