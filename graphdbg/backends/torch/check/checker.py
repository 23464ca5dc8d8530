"""Checks what has been collected of a step: before an update, at a checkpoint, and at its end."""

import math
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch

from graphdbg.backends.torch import measuring, private, tensors
from graphdbg.backends.torch.check import lost_updates
from graphdbg.backends.torch.check.candidates import (
    STATE_PURPOSES,
    Candidate,
    OptimizerStep,
    Purpose,
    buffers_of,
    gradients_of,
    is_a_mask,
    suspects_among,
    tensors_of_optimizer,
)
from graphdbg.backends.torch.check.collector import Collector, bad_among
from graphdbg.backends.torch.check.findings import Findings
from graphdbg.backends.torch.check.lost_updates import BackwardPass
from graphdbg.backends.torch.check.unread_update import Unread, signs_of
from graphdbg.backends.torch.containers import has_bad_number
from graphdbg.backends.torch.intercept.call_log.entries import External, Produced

_MOST_LOSSES = 1024
_MOST_MICRO_BATCHES = 256
_LONGEST_TRAJECTORY = 256
"""So many gradients may a sampler take before it tests the point that it has come to."""


class Checker(Collector):
    """Its methods run inside `Step.internal`."""

    has_waited = False
    """For a device."""
    has_late_suspects = False
    """They are of an update whose check was read with this step's."""
    put_off: list[Candidate] | None = None
    """What the check at the end has left to be read with the next step's."""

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
        self.known_finite = {}
        self._snapshots_seen = 0
        self.scaling.restart()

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
        if not bad_among(passes[-1].losses):
            return True
        return len(passes) >= _LONGEST_TRAJECTORY and not any(x.was_looked_at for x in passes)

    @property
    def has_tested_a_loss(self) -> bool:
        return bool(self._tested_losses)

    def has_skipped_a_batch(self) -> bool:
        """Whether the program has tested a bad loss, and left out its backward pass."""
        self._tested_losses = bad_among(self._tested_losses)[:1]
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
        if not bad_among([*losses, *self._norms, *self._tested_gradients]):
            return False
        self._check([], with_norms=True)
        self.note_updates([lost_updates.LOST])
        return True

    def check_before_update(self, weights: Sequence[Any], step: OptimizerStep | None) -> bool:
        if step and self._is_plainly_healthy(weights, step):
            return False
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
        if len(self._earlier.optimizers) > 1 and tensors.need_a_wait(weights):
            more += self._gradients_for_later(gradients)
        was_tested = self.is_in_trials and self._passes[-1].was_tested
        suspects, are_moderate = self._check(more, with_norms=True)
        if was_tested:  # what `autograd.grad` gave
            self.findings.tested += [each for each in suspects if each.purpose is Purpose.TRIED]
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

    def _is_plainly_healthy(self, weights: Sequence[Any], step: OptimizerStep) -> bool:
        """The whole check of most steps on the CPU. Unless all is well, it changes nothing."""
        waiting = self._decisions or self._tested_gradients or self._optimizer_steps
        if waiting or self.scaling.is_on or self.norms.is_detailed or self.findings.tested:
            return False
        if step.optimizer not in self._earlier.optimizers or hasattr(step.optimizer, "found_inf"):
            return False
        if any(map(attrgetter("has_state"), self._log.snapshots)) or self._earlier.unread:
            return False
        scalars = [loss for each in self._passes for loss in each.losses] + self._norms
        for each in scalars:
            is_a_number = tensors.is_usual(each.tensor) and each.tensor.numel() == 1
            each.number = each.tensor.item() if is_a_number else None
            if each.number is None or not math.isfinite(each.number):
                return False
        gradients = [x for each in weights if each.is_leaf and (x := each.grad) is not None]
        squares = measuring.sum_of_squares(gradients)
        if not squares < measuring.MODERATE**2:
            return False
        self.norms.note([(None, squares)], _norms_among(self._norms))
        self._passes, self._norms, step.has_moderate_gradients = [], [], True
        self.updates.append(lost_updates.GOOD)
        return True

    def _gradients_for_later(self, own: list[Candidate]) -> list[Candidate]:
        """One wait serves all the optimizers that step after the same backward pass."""
        is_first = bool(self._passes and own)
        others = gradients_of(self._log.weights()) if is_first else []
        for each in (*own, *others):
            each.identity = tensors.identity(each.tensor)
        taken = {None, *(each.identity for each in own)}
        return [replace(x, purpose=Purpose.SIGN) for x in others if x.identity not in taken]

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
        self,
        results: Sequence[Candidate],
        with_decisions: bool = False,
        is_the_end: bool = False,
        may_wait: bool = False,
    ) -> bool:
        self.findings.results += results
        passes, more = self._passes, [*results, *self._state()]
        if with_decisions:
            more += self._take_decisions()
        if passes and not self.scaling.is_on:
            more += gradients_of(self._log.weights())
        if may_wait and self._put_off(more):
            return False
        suspects = self._check(more)[0]
        if not (passes or suspects):
            return False
        if passes and all(each.is_trial for each in passes):
            self._judge_trials(passes, is_the_end)
        elif any(x.purpose in (Purpose.LOSS, Purpose.GRADIENT) for x in suspects):
            self._judge_unapplied(passes, is_the_end)
        return any(each in self.findings.suspects for each in suspects)

    def _put_off(self, more: list[Candidate]) -> bool:
        """Launches a check that would be the step's second wait, if the step is cheap to keep."""
        if self._passes or self._tested_gradients or self._has_tested_results:
            return False
        steps = self._optimizer_steps
        due = [x for each in steps for x in tensors_of_optimizer(each, Purpose.UPDATED)]
        due += self._unknown_among(more)
        results = [x for x in due if x.purpose is Purpose.RESULT and tensors.is_readable(x.tensor)]
        is_due = tensors.need_a_wait(each.tensor for each in due)
        if not (is_due and self._log.can_be_kept(sum(x.tensor.nbytes for x in results))):
            return False
        self._follow_other_streams()
        # These are read as they are, since their numbers are wanted or may be infinite.
        numbers = [each for each in results if each.tensor.numel() == 1]
        for each, copy in zip(numbers, tensors.copies([x.tensor for x in numbers]), strict=True):
            each.tensor = copy
        direct = {*numbers, *(each for each in due if is_a_mask(each, self._earlier))}
        signs = signs_of([each.tensor for each in due if each not in direct])
        self._unread = Unread([*direct, *signs])
        self._earlier.unread.append(self._unread)
        self.put_off, self._optimizer_steps = due, []
        for step in steps:
            step.has_its_gradients = False
        self._log = self._record.log = self._log.kept()
        return True

    def check_what_was_put_off(self) -> None:
        due, self.put_off = self.put_off, None
        is_unread = any(each is self._unread for each in self._earlier.unread) if due else False
        if due and (is_unread or self._unread.is_bad):
            self._check(due)

    def check_unread(self) -> bool:
        suspects = self._read([], must_wait=True)[0]
        self.findings.suspects += suspects
        return bool(suspects)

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

    def check_at_the_end(self, result: Any, may_wait: bool) -> None:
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
        is_calm = not (findings.suspects or findings.is_undecided)
        is_calm = is_calm and not (findings.has_lost_an_update or findings.took_a_fault)
        may_wait = may_wait and self.has_waited and is_calm and not returns_a_fault
        self.check_all([*results, *self._unjudged], True, is_the_end=True, may_wait=may_wait)
        self.known_finite = {}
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
        suspects, are_moderate = self._read([*losses, *more, *tested, *updated])
        for each in suspects:
            each.slot = each.slot or self._log.made(each.tensor)
            if live and each.purpose is Purpose.GRADIENT:
                each.value = live.value_of(each.tensor, self._record.stack.site())
        self.findings.suspects += suspects
        self.findings.tested += [each for each in tested if each.faults]
        return suspects, are_moderate

    def _unknown_among(self, candidates: list[Candidate]) -> list[Candidate]:
        """The others get the numbers that were read for them before."""
        for each in candidates:
            if known := self.known_finite.get(each.identity):
                each.number, each.squares = known.number, known.squares
        return [each for each in candidates if each.identity not in self.known_finite]

    def _read(
        self, candidates: list[Candidate], must_wait: bool = False
    ) -> tuple[list[Candidate], bool]:
        """As `suspects_among`. A wait for a device also serves the checks that were left unread."""
        earlier = self._earlier
        due = self._unknown_among(candidates) if self.known_finite else candidates
        if not (must_wait or tensors.need_a_wait(each.tensor for each in due)):
            suspects, are_moderate = suspects_among(due, earlier)
            return suspects, are_moderate and len(due) == len(candidates)
        self._follow_other_streams()
        self.has_waited, unread, earlier.unread = True, earlier.unread, []
        own = set(due)
        signs = dict.fromkeys(x for each in unread for x in each.signs if x not in own)
        found, are_moderate = suspects_among([*due, *signs], earlier)
        self.known_finite |= {x.identity: x for x in due if x.identity and not x.faults}
        late = [x for each in unread if each.is_bad for x in each.follow_up()]
        late = suspects_among(late, earlier)[0]
        self.has_late_suspects |= bool(late)
        # All else that is wrong in this step follows from the late ones.
        suspects = late or [each for each in found if each not in signs]
        return suspects, are_moderate and len(due) == len(candidates)

    def _follow_other_streams(self) -> None:
        """The check runs on the current stream, and must come after the calls on any other."""
        streams, self._earlier.streams = self._earlier.streams, set()
        current = private.current_stream()
        for each in streams - {current}:
            current.wait_stream(each)

    def _note_gradient_norm(self, gradients: list[Candidate], norms: list[Candidate]) -> None:
        self.norms.note([(each.weight, each.squares) for each in gradients], _norms_among(norms))
        if gradients and not any(each.squares for each in gradients):
            # The program may have divided them by an infinite norm in Python.
            infinite = [replace(x, purpose=Purpose.RESULT) for x in norms if x.faults]
            self.findings.results += infinite[-1:]


def _norms_among(scalars: list[Candidate]) -> list[float]:
    return [each.number for each in scalars if "norm" in each.name and each.number is not None]


def _measured(weights: Sequence[Any], step: OptimizerStep | None) -> list[Candidate]:
    gradients = gradients_of(weights)
    # A fused optimizer is given gradients that are still scaled.
    scale = getattr(step.optimizer, "grad_scale", None) if step else None
    divisor = (scale.item() ** 2 if isinstance(scale, torch.Tensor) else 0) or 1
    all_squares = measuring.squares_of([each.tensor for each in gradients])
    for each, squares in zip(gradients, all_squares, strict=True):
        each.squares = squares / divisor
    return gradients


def _is_from_gradients(slot: Produced | External | None) -> bool:
    return isinstance(slot, Produced) and slot.entry.from_gradients
