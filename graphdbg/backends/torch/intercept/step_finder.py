"""Finds the steps of a program that does not say where they begin and end.

A step begins with a forward pass, and ends with the update that follows. A call of a model that
needs no gradient, as in evaluation and generation, is a step of its own.
"""

import sys
from copy import copy
from functools import partial
from itertools import chain
from typing import Any

import torch

from graphdbg.backends.protocol import Observer
from graphdbg.backends.shared.arguments import by_name
from graphdbg.backends.torch import measuring, private, tensors
from graphdbg.backends.torch.check.candidates import Candidate, Purpose
from graphdbg.backends.torch.check.preparation import note_lead
from graphdbg.backends.torch.check.unread_update import Unread, signs_of
from graphdbg.backends.torch.containers import tensors_in
from graphdbg.backends.torch.earlier_steps import EarlierSteps
from graphdbg.backends.torch.integrations import layers
from graphdbg.backends.torch.intercept.call_log.entries import (
    GRADIENTS,
    UPDATED_WEIGHTS,
    WEIGHTS,
    Entry,
    Produced,
)
from graphdbg.backends.torch.intercept.call_log.log import CallLog
from graphdbg.backends.torch.intercept.call_logger import CallLogger
from graphdbg.backends.torch.intercept.calls import FoundCall, StepCall
from graphdbg.backends.torch.intercept.function_mode import Heard, repair_after_interrupt
from graphdbg.backends.torch.intercept.function_traits import Traits
from graphdbg.backends.torch.internal import Internal
from graphdbg.backends.torch.step import Step
from graphdbg.model.graph import Owner

_MOST_CALLS_BETWEEN_STEPS = 256
"""So many are logged, since they may have made the next batch."""
_MOST_CALLS_CHECKED = 2000
"""Before the first step, for a NaN that is fed later."""
_UNSET_OR_THE_SAME = ("empty", "empty_like", "empty_strided", "new_empty", "resize", "get")
_MOST_STEPS_KEPT = 3
_MOST_MODELS_KEPT = 32
_BAD_MIXTURE = (
    "Between two steps, {file}:{line} made a NaN in a new tensor that comes from the weights. If "
    "that is their moving average, it is spoilt. To stop there, update the average in place."
)


class StepFinder(CallLogger):
    def __init__(self, observer: Observer, earlier: EarlierSteps) -> None:
        super().__init__(observer, earlier)
        self._calls_between_steps = self._calls_checked = 0
        self._is_evaluation = False
        self._lost_at_the_end: int | None = None
        """The lineage of the calls that the log then forgets. With None it forgets all."""
        self._steps_in_the_log = 0
        self._unjudged_calls: list[Entry] = []
        """Of models, whose results have not gone into a backward pass so far."""
        self._evaluated: Any = None
        """The last of those models that was in evaluation mode."""

    def _open(self, given: dict[str, Any], module: Any = None) -> None:
        self.check_between_steps()
        self._calls_between_steps, self._is_evaluation = 0, False
        self.begin(FoundCall(given, self._give_way))

    def _drop_step(self, next_module: Any = None) -> None:
        self._unjudged_calls, self._evaluated = [], None
        super()._drop_step(next_module)

    def restart_log(self, next_module: Any) -> None:
        lost, self._lost_at_the_end = self._lost_at_the_end, None
        self._steps_in_the_log = 0 if lost is None else self._steps_in_the_log + 1
        if lost is None:
            self.log.restart(next_module)
        elif lost:
            self.log.drop(lost)

    def _end_if_over(self, next_module: Any = None) -> None:
        step = self.step
        if step is not None and self._is_over(step):
            if not step.raised:
                self._keep_what_made_a_fault(next_module, step.has_updated or step.went_backward)
            self.end(next_module=next_module)

    def _keep_what_made_a_fault(self, next_module: Any, has_trained: bool) -> None:
        """Inline calls may have left a bad tensor, such as a target or the next batch.

        The next step may use it, and then its replay needs those calls.
        """
        lost = WEIGHTS | GRADIENTS if has_trained else 0
        made = self.log.live_inline_results(but_from=lost)
        if not made:
            return
        # A target may go through several networks in turn. Generation calls the same one again,
        # masks with infinities, and should not wait for a device once more.
        goes_on = next_module is not None and all(
            x.root is not next_module for x in self.log.snapshots
        )
        if self._steps_in_the_log >= (_MOST_MODELS_KEPT if goes_on else _MOST_STEPS_KEPT):
            return
        is_thorough = (goes_on or torch.is_grad_enabled()) and not has_trained
        models = self.log.snapshots
        is_a_target = is_thorough and self._is_evaluation and models
        if is_a_target and all(each.is_small and each.root.training for each in models):
            self._lost_at_the_end = lost  # a look would cost more than keeping them
            return
        with Internal():
            made = made if is_thorough else [each for each in made if each.is_cpu]
            masks = () if is_thorough else range(len(made))
            # In training, an evaluation's calls on a device are kept without a look.
            trains = torch.is_grad_enabled() or self.earlier.updated_weights
            is_unknown = trains and self._is_evaluation and tensors.need_a_wait(made)
            if is_unknown or (
                not measuring.are_finite(made) and measuring.measure(made, masks).bad
            ):
                self._lost_at_the_end = lost

    def _give_way(self, error: Exception | None) -> None:
        try:
            self.optimizers.recover(sys._getframe())
            if not self.is_paused:
                self.end(error=error)
        except KeyboardInterrupt:
            repair_after_interrupt()
            raise

    def after_interrupt(self) -> None:
        self._drop_step()
        super().after_interrupt()

    def before_forward(self, callee: Any, heard: Heard) -> None:
        is_module = isinstance(callee, torch.nn.Module)
        if is_module and callee not in self.earlier.with_weights:
            if next(chain(callee.parameters(), callee.buffers()), None) is None:
                return  # a loss, a metric or a transform
            self.earlier.with_weights.add(callee)
        self._end_if_over(callee)
        given = by_name(layers.forward_of(callee), heard.args, heard.kwargs) if is_module else {}
        if self.step is None:
            self._open(given, callee)
            return
        self.step.before_forward()
        with private.Unheard(), self.step.trouble:
            for name, item in given.items():
                self.log.name_feeds(name, item)

    def _is_over(self, step: Step) -> bool:
        log, checker = self.log, step.checker
        if self.optimizers.in_progress or step.is_in_a_bad_trial:
            return False
        if step.has_updated or step.raised or checker.findings.has_lost_an_update:
            return True
        if checker.has_tested_a_loss:
            with step.internal():
                if checker.has_skipped_a_batch():
                    return True
        if checker.is_in_trials:
            with step.internal():
                is_training = any(each.awaits_backward for each in log.entries if each.snapshot)
                return not is_training and checker.are_trials_over()
            return False
        if step.has_dropped_gradients and not log.awaits_backward:
            return True
        if self._is_evaluation or (log.snapshots and not torch.is_grad_enabled()):
            return not log.awaits_backward
        # A model may be evaluated without `no_grad`. Then its results die with no backward pass.
        if self._evaluated is not None and self._evaluated.training:
            return True
        calls = self._unjudged_calls
        has_doubled = len(calls) > 1 and len(calls).bit_count() == 1
        if has_doubled or (log.is_heavy and not step.went_backward):
            first = next(iter(calls or (x for x in log.entries if x.awaits_backward)), None)
            return first is not None and log.is_abandoned(first)
        return False

    def make_room(self) -> None:
        step = self.step
        if step is None:
            self._restart_between_steps()
        elif step.needs.waits and not self.log.awaits_backward:
            self.end()
        else:
            step.shorten(is_forced=True)
            self._unjudged_calls = []

    def after_forward(self, entry: Entry, result: Any) -> None:
        step, state = self.step, entry.snapshot
        has_weights = state.has_weights if state else any(held.is_weight for held in entry.held)
        is_training = entry.awaits_backward and entry.callee in self.earlier.trained
        is_training = is_training and (state is None or state.root.training)
        if step is None or not has_weights or is_training or self.optimizers.in_progress:
            return
        may_be_trained = entry.awaits_backward or self.log.awaits_backward
        if may_be_trained:
            self._unjudged_calls.append(entry)
            if state and not state.root.training:
                self._evaluated = state.root
        else:
            self._is_evaluation = True
        results, can_wait = [], may_be_trained or entry.callee in self.earlier.tested
        with step.internal():
            results = step.checker.results(result, entry.stack)
            if can_wait:
                step.checker.note_unjudged(results)
        if not can_wait:
            step.check_now(results, is_an_answer=entry.callee in self.earlier.deciding)

    def on_bad_number(self, candidate: Candidate) -> None:
        """With no loss to go by, a number that comes from the model is the result."""
        step, slot = self.step, candidate.slot
        is_the_models = isinstance(slot, Produced) and slot.entry.from_weights
        if step is None or not is_the_models or step.went_backward or step.has_updated:
            return
        may_be_handled = any(each.root in self.earlier.tested for each in self.log.snapshots[-1:])
        if may_be_handled or (self.log.awaits_backward and not self._is_evaluation):
            with step.internal():
                step.checker.note_unjudged([candidate])
        else:
            step.check_now([candidate])

    def step_for_backward(self) -> Step | None:
        if self.step is None:
            self._open({})
        self._unjudged_calls, self._is_evaluation, self._evaluated = [], False, None
        return self.step

    def step_for_update(self, has_closure: bool) -> Step | None:
        if has_closure and self.step is not None and (self.step.has_updated or self._is_evaluation):
            self.end()
        if self.step is None:
            self._open({})
        return self.step

    def after_update(self) -> None:
        if len(self.earlier.optimizers) > 1 and self.step is not None:
            self.step.check_now()  # another optimizer may step on the same gradients
        else:
            self.end()

    def on_step(self, call: StepCall, heard: Heard) -> Any:
        """A trainer says where its steps begin and end."""
        self.end()
        logger = CallLogger(self.observer, self.earlier)
        return self.paused(heard.through(logger.run_step, call))

    def on_module(self, module: Any, heard: Heard) -> Any:
        if private.is_replica(module):
            return self.paused(heard)
        try:
            return super().on_module(module, heard)
        except Exception as error:
            if self.log.entries and self.log.entries[-1].has_raised:
                self.end(error=error)
            raise

    # Between steps a program makes its next batch, and may update an average of the weights.

    def logs_between_steps(self, traits: Traits, args: Any) -> bool:
        log = self.log
        if self.earlier.updated_weights and any(map(log.is_from_updated_weights, tensors_in(args))):
            return True
        self._calls_between_steps += 1
        if self._calls_between_steps > _MOST_CALLS_BETWEEN_STEPS + 1:
            return False
        # A write to a tensor from outside would need a copy. Without it, a logged call that has
        # read the tensor cannot be repeated.
        targets = tensors_in(args[:1]) if traits.writes else []
        foreign = [each for each in targets if not log.made(each)]
        is_too_much = log.is_heavy or self._calls_between_steps > _MOST_CALLS_BETWEEN_STEPS
        if foreign and not is_too_much:
            with Internal():
                is_too_much = any(map(log.held_under, foreign))
        if is_too_much:
            self._restart_between_steps()
        return not (is_too_much or foreign)

    def after_call_before_steps(self, traits: Traits, args: Any, result: Any) -> None:
        """Data is mostly prepared before the first step, too long before for a replay to show."""
        is_setting = traits.may_draw and not traits.is_python  # as of a new model's weights
        if traits.fills or is_setting or traits.name in _UNSET_OR_THE_SAME:
            return
        self._calls_checked += 1
        if self._calls_checked < _MOST_CALLS_CHECKED:
            with Internal():
                note_lead(traits, args, result)

    def _restart_between_steps(self) -> None:
        self.check_between_steps()
        with Internal():
            self.log.restart()

    def check_between_steps(self, may_wait: bool = True) -> None:
        """What was written from the weights is state. If spoilt, it makes a step of its own."""
        log, is_spoilt = self.log, False
        if self.step is not None or not log.has_used_updated_weights:
            return
        with Internal():
            due = [*(x.tensor for x in log.held if x.follows_weights), *_mixtures_in(log)]
            if may_wait and self.earlier.can_leave_unread and tensors.need_a_wait(due):
                follow_up = partial(self._spoilt_in, copy(log))
                self.earlier.unread.append(Unread(signs_of(due), follow_up))
            else:
                is_spoilt = bool(due and self._spoilt_in(log))
            if not is_spoilt:
                log.drop(UPDATED_WEIGHTS)
        if is_spoilt:
            self.begin(FoundCall({}, self._give_way), is_past=True)
            self.end()

    def _spoilt_in(self, log: CallLog) -> list[Candidate]:
        """If any average is, the calls that wrote it take the place of the present ones."""
        written = [each for each in log.held if each.follows_weights]
        if measuring.measure([each.tensor for each in written]).bad:
            self.log.entries, self.log.held = log.entries, log.held
            return [Candidate(Purpose.STATE, each.tensor, slot=each) for each in written]
        # A new tensor may be an average or a mere statistic, so it stops nothing.
        mixtures = _mixtures_in(log)
        if bad := measuring.measure(list(mixtures)).bad:
            stack = list(mixtures.values())[bad[0]].stack.stack()
            frame = next((x for x in reversed(stack) if x.owner is not Owner.FRAMEWORK), stack[-1])
            self.observer.say_once("mixture", _BAD_MIXTURE.format(file=frame.file, line=frame.line))
        return []


def _mixtures_in(log: CallLog) -> dict[Any, Entry]:
    """The new tensors that calls have made of the updated weights and something else."""
    return {
        tensor: made.entry
        for tensor in log.live_inline_results()
        if (made := log.made(tensor)) and made.entry.from_updated_weights
        if tensor.ndim and len(made.entry.sources) + len(made.entry.held) > 1
    }
