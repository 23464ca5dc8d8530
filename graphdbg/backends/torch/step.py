"""One step of a PyTorch program, from the observer's `begin` to its `end`."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

import torch

from graphdbg.backends.execution import Trouble
from graphdbg.backends.needs import Level, Needs
from graphdbg.backends.outcome import Outcome, Reading, Update
from graphdbg.backends.protocol import Observer
from graphdbg.backends.torch import errors, private
from graphdbg.backends.torch.check import lost_updates, reading
from graphdbg.backends.torch.check.candidates import Candidate, OptimizerStep, weights_of
from graphdbg.backends.torch.check.checker import Checker
from graphdbg.backends.torch.check.device_asserts import advice_after_an_assert
from graphdbg.backends.torch.check.every_op import EveryOpCheck
from graphdbg.backends.torch.earlier_steps import EarlierSteps, model_number
from graphdbg.backends.torch.integrations import trainers
from graphdbg.backends.torch.intercept.call_log.entries import Entry, External
from graphdbg.backends.torch.intercept.call_log.environment import EAGER
from graphdbg.backends.torch.intercept.call_log.log import CallLog
from graphdbg.backends.torch.intercept.calls import StepCall
from graphdbg.backends.torch.intercept.function_mode import silently, steps_going_backward, thread
from graphdbg.backends.torch.internal import Internal
from graphdbg.backends.torch.replay.recipe import StepRecipe
from graphdbg.backends.torch.replay.record import StepRecord
from graphdbg.backends.torch.replay.trace.sites import CallStack
from graphdbg.backends.torch.replay.trace.traced import Traced
from graphdbg.backends.torch.replay.trace.tracer import Tracer
from graphdbg.model.notes import IDLE_OPTIMIZER

_LONGEST_TRACE = 50_000
_FORGOTTEN = "The step was too long to keep whole, so the replay begins part of the way through."
_OTHER_ROUNDING = "In a traced step, PyTorch rounds a few gradients differently, such as prod's."


class Step:
    def __init__(
        self, call: StepCall, needs: Needs, observer: Observer, log: CallLog, earlier: EarlierSteps
    ) -> None:
        # Watched tensors are taken from a trace of the whole step.
        self.needs = replace(needs, keep=True, waits=True) if needs.watch else needs
        self.record = StepRecord(call, log, earlier)
        self.checker = Checker(self.record, needs.gradient_norms)
        self.has_updated = self.went_backward = self.has_dropped_gradients = False
        self.raised: Exception | None = None
        """By the observer, which has thereby had its say on this step."""
        self._observer, self._log, self._earlier = observer, log, earlier
        self.trouble = Trouble()
        self.internal = partial(Internal, self.trouble)
        self._shows_each_update = needs.gradient_norms and needs.check and needs.exact
        self._first_node = private.next_sequence_number()
        self.is_past_backward = self.is_in_a_bad_trial = False
        self.has_gradients_of_parameters = False
        """From `autograd.grad`. Those of other tensors may be a sampler's."""
        self._steps_in_backward: list[OptimizerStep] = []
        self._every_op: EveryOpCheck | None = None
        self._modes: ExitStack | None = None

    def start(self, is_past: bool) -> None:
        """If the step `is_past`, its calls have been made and logged already."""
        needs, record = self.needs, self.record
        with self.internal():
            record.position = trainers.position_at(sys._getframe())
            for name, tensor in record.call.fed_tensors():
                self._log.name_feeds(name, tensor)
                if self._log.made(tensor) is None:
                    record.feeds.append(self._log.hold(tensor))
                else:
                    record.made_feeds.add(name)
            self.checker.has_waited = is_past
            if record.call.unheard_scale is not None:
                self.checker.scaling.note_scale(record.call.unheard_scale)
            if is_past or not needs.may_ask_for_the_run:
                return
            if needs.keep or needs.timings or needs.trace or self._earlier.need_tracing:
                self._trace()
            elif needs.check is Level.ALL:
                self._every_op = EveryOpCheck()
                self._push(self._every_op)

    def _push(self, mode: Any) -> ExitStack:
        modes = self._modes = self._modes or ExitStack()
        modes.callback(private.DISPATCH_MODES.remove, mode)
        modes.enter_context(EAGER)
        private.DISPATCH_MODES.add(mode)
        return modes

    def _trace(self) -> None:
        tracer = Tracer(keeps_all=self.needs.keep and not self.needs.timings)
        live = self.record.live = Traced(tracer)
        site = tracer.sites.latest = self.record.stack.site()
        for held in self.record.feeds:
            live.trace.memory.read(held.tensor, site)
        self._push(tracer).callback(tracer.sites.forget)

    def trace_from_now(self, reason: str, is_late: bool) -> None:
        """For a step that a replay could not repeat. `is_late` if that part has already run."""
        if self.record.live or not self.needs.may_ask_for_the_run:
            return
        self._earlier.need_tracing = True
        self._observer.say_once(
            "tracing",
            f"A replay could not repeat these steps, since {reason}. So each is traced, which is "
            "slower, and may round a few gradients differently, such as that of prod.",
        )
        if is_late:
            self._note(f"The replay may differ from the real run, since {reason}.")
        else:
            with private.Quiet():
                self._trace()

    def _note(self, note: str) -> None:
        if note not in self.record.notes:
            self.record.notes.append(note)

    def made_unheard(self, held: External) -> bool:
        """Whether autograd made the tensor in this step, though no entry gave it."""
        node = held.tensor.grad_fn if held.requires_grad else None
        return node is not None and private.forward_sequence_number(node) >= self._first_node

    def check_every_op(self, is_on: bool) -> None:
        """An optimizer's ops are many and small, and the check of its tensors covers them."""
        if self._every_op:
            private.DISPATCH_MODES.remove(self._every_op)
            if is_on:
                private.DISPATCH_MODES.add(self._every_op)

    # The forward pass.

    def note_driver(self, module: Any) -> None:
        self.record.drivers[id(module)] = module
        self.record.exchanges |= trainers.is_data_parallel(module)

    def note_exchange(self) -> None:
        self.record.exchanges = True

    # The backward pass.

    def before_backward(self, entry: Entry, roots: Sequence[Any]) -> None:
        """Inside `internal`."""
        self.went_backward = self.is_past_backward = True
        self.has_dropped_gradients = False
        self.record.passes[entry] = thread.backward_passes + 1
        trains = self._log.snapshots or self._earlier.updated_weights
        given = [each for each in roots if isinstance(each, torch.Tensor)]
        losses = self.checker.note_backward(given, entry.stack, is_trial=not trains)
        entry.losses = [each.slot for each in losses]

    def note_hooked_gradient(self, gradient: Any) -> None:
        with self.internal():
            self.checker.probe_gradients([gradient])

    def note_update_in_backward(self, optimizer: Any, frame: FrameType) -> None:
        """No replay can be made in the midst of a backward pass, so a fault waits for its end."""
        if len(steps_going_backward) > 1 and not self._has_weights_of(optimizer):
            return  # another thread is training another model
        step = OptimizerStep(optimizer, CallStack(frame))
        self._steps_in_backward.append(step)
        with self.internal():
            if self.checker.check_before_update(weights_of(optimizer), step):
                self._log.keep_values(weights_of(optimizer))
            else:
                self.record.weights_changed = True

    def _has_weights_of(self, optimizer: Any) -> bool:
        return not set(map(id, self._log.weights())).isdisjoint(map(id, weights_of(optimizer)))

    def after_backward(self) -> None:
        if live := self.record.live:
            self.record.pass_ends.append(len(live.trace.events))
        steps, self._steps_in_backward = self._steps_in_backward, []
        for each in steps:
            self.after_update(each)
        if steps:
            self.has_updated = self.record.saw_an_update = True
            thread.note_update()
            self._check(lambda: self.checker.check_all([]) or bool(self.checker.findings.suspects))

    def note_dropped_gradients(self) -> None:
        """The program clears them, as it also does when it skips the update for a bad batch."""
        if self.has_updated or self.has_dropped_gradients or not self.went_backward:
            return
        self.has_dropped_gradients, is_lost = True, False
        thread.backward_passes = 0
        with self.internal():
            is_lost = self.checker.check_dropped_gradients()
        if is_lost and self._log.awaits_backward and not self.needs.waits:
            self._checkpoint()  # the next batch has begun
            self._forget()

    # The update.

    def before_write(self, written: Sequence[External]) -> None:
        """A first write to a weight after a backward pass is an update that is made by hand."""
        has_gradients = self.went_backward or self.has_gradients_of_parameters
        if has_gradients and not self.has_updated and any(x.is_weight for x in written):
            self.before_update(self._log.weights(), None)
            thread.note_update()

    def before_update(
        self, weights: Sequence[Any], step: OptimizerStep | None, is_a_trial: bool = False
    ) -> None:
        """The last moment at which the step can be replayed as it was."""
        record, checker = self.record, self.checker
        record.saw_an_update = True
        if is_a_trial:
            # A line search may try a bad point. That is held back until it shows how it went on.
            with self.internal():
                was_bad = self.is_in_a_bad_trial
                self.is_in_a_bad_trial = checker.check_trial(weights, step, was_bad)
        else:
            self._check(
                partial(checker.check_before_update, weights, step), self._shows_each_update
            )
        self.has_updated = True
        with private.Unheard(), self.trouble:
            if self.went_backward and step and _is_idle(step, weights):
                self._note(IDLE_OPTIMIZER)
            if record.live or checker.scaling.has_skipped:  # a skip leaves the weights as they are
                return
            findings = checker.findings
            is_in_doubt = findings.suspects or findings.has_lost_an_update or findings.took_a_fault
            if (is_in_doubt and self.needs.check) or self.needs.replayable or self._is_dirty():
                self._log.keep_values(weights)
            else:
                record.weights_changed |= step is not None and step.is_opaque

    @property
    def _may_read_late(self) -> bool:
        """A target's first call may be its only one, so that is judged before it returns."""
        is_a_loop = self.record.call.is_found or self._earlier.count > 0
        is_watched = self.needs.waits or self.record.live
        return is_a_loop and self._earlier.can_leave_unread and not is_watched

    def after_update(self, step: OptimizerStep) -> None:
        may_wait = self._may_read_late and not self.checker.findings.suspects
        with self.internal():
            self.checker.note_optimizer_step(step, may_wait)
        self.record.optimizer_steps.append(step)
        self.record.optimizers[id(step.optimizer)] = step.optimizer
        if self.is_in_a_bad_trial:  # the session sees whether it has spoilt the weights
            self.is_in_a_bad_trial = False
            self.checker.note_updates([lost_updates.LOST_TRIAL])

    def note_scalers_update(self, scaler: Any) -> None:
        """It comes also when the optimizer's step was skipped."""
        stepped = {id(each.optimizer) for each in self.record.optimizer_steps}
        with self.internal():
            self.checker.check_scalers_update(private.overflow_flags(scaler, but_for=stepped))
        self.has_updated = True
        thread.note_update()

    # Checks in the midst of the step.

    def check_now(self, results: Sequence[Candidate] = (), is_an_answer: bool = False) -> None:
        """Checks these results and all that is due, without ending the step.

        With `is_an_answer`, the program has had its chance to mask what it has decided so far.
        """

        def check() -> bool:
            has_found = self.checker.check_all(results, with_decisions=is_an_answer)
            return has_found or (is_an_answer and self.checker.findings.is_undecided)

        self._check(check)

    def check_unread(self) -> None:
        self._check(self.checker.check_unread)

    def before_forward(self) -> None:
        """A step may hold many updates or batches. Each is checked, and then forgotten."""
        self.is_past_backward, log = False, self._log
        is_finished = self.has_updated or self.checker.findings.has_lost_an_update
        if self.checker.has_tested_a_loss and not is_finished:
            with self.internal():
                is_finished = self.checker.check_skipped_batch()
        if is_finished or (self.went_backward and log.is_heavy and not log.awaits_backward):
            self.shorten(is_forced=False)

    def shorten(self, is_forced: bool) -> None:
        """It `is_forced` when the call log is full."""
        needs, checker = self.needs, self.checker
        is_wanted_whole = needs.replayable or self.is_in_a_bad_trial
        if (self.record.live and needs.waits) or (is_wanted_whole and not is_forced):
            return
        if is_forced:
            self._check(checker.check_unjudged)
        else:
            self.check_now(is_an_answer=True)
        if needs.waits and (checker.findings.suspects or self._is_dirty()):
            return
        if checker.findings.has_lost_an_update and checker.updates:
            self._checkpoint()
        if is_forced or (self._shows_each_update and not self.has_updated):
            self._note(_FORGOTTEN)
        self._forget(is_forced)

    def _forget(self, is_forced: bool = False) -> None:
        self.has_updated = self.went_backward = self.is_in_a_bad_trial = False
        self.has_gradients_of_parameters = False
        record = self.record
        with self.internal():
            is_long = record.live and len(record.live.trace.events) > _LONGEST_TRACE
            ends_the_trace = record.live and (is_forced or is_long)
            self.checker.restart()
            self._log.restart()
            record.restart()
            record.position = trainers.position_at(sys._getframe())
            if ends_the_trace:
                self.stop_tracing()
                self._trace()
            if is_forced:
                record.call.forget_arguments()
                # What autograd has made so far is no stray.
                self._first_node = private.next_sequence_number()

    def _is_dirty(self) -> bool:
        return self._every_op is not None and self._every_op.is_dirty()

    def _check(self, check: Callable[[], bool], is_always_shown: object = False) -> None:
        """`check` tells whether there are new suspects."""
        is_due, checker, unread = is_always_shown, self.checker, self._earlier.unread
        with self.internal():
            is_due = check() or is_due
        if unread and unread is not self._earlier.unread and not checker.has_late_suspects:
            self._tell(self._observer.settle)  # the step before may have left its verdict open
        # After a lost update no harm is at hand, and the step is judged along with its results.
        if is_due and not self.checker.findings.is_contained:
            self._checkpoint()

    def _tell(self, method: Callable[..., None], *args: Any) -> None:
        try:
            silently(method, *args)
        except Exception as error:
            self.raised = error
            raise

    def _checkpoint(self) -> None:
        self._tell(self._observer.checkpoint, self._outcome(None, None))
        if not self.needs.waits:
            self.checker.accept_fixed_decisions()
            self.checker.forget_suspects()

    # The end.

    def stop_tracing(self) -> None:
        if self._modes:
            self._modes.close()

    def finish(self, result: Any, error: Exception | None) -> None:
        """Ends the step, and lets the observer act on it."""
        self.stop_tracing()
        error, self.raised = error or self.raised, None
        if error is None:
            with self.internal():
                self.checker.check_at_the_end(result, self._may_read_late)
                self._earlier.count += 1
        if self.record.live and self.record.live.tracer.has_other_rounding:
            self._observer.say_once("rounding", _OTHER_ROUNDING)
        if errors.is_a_device_assert(error or self.trouble.error):
            advice, self.trouble.error = advice_after_an_assert(self._log.entries), None
            if error:
                error.add_note(f"graphdbg: {advice}")
            else:
                self._observer.say_once("assert", advice)
        silently(self._observer.end, self._outcome(result, error))
        self.checker.accept_fixed_decisions()

    def _outcome(self, result: Any, error: Exception | None) -> Outcome:
        live, checker = self.record.live, self.checker
        updates, checker.updates = checker.updates, []
        follows_losses = bool(self.needs.replayable or self._shows_each_update)
        return Outcome(
            partial(self._read, result, updates),
            StepRecipe(self.record, checker, self.needs, follows_losses, error),
            result=result,
            error=error,
            trouble=self.trouble.error or (live.tracer.trouble if live else None),
            ready=checker.put_off is None,
            is_routine=isinstance(error, StopIteration),
            can_replay=error is None or errors.can_replay(error),
        )

    def _read(self, result: Any, updates: list[Update], is_last: bool) -> Reading:
        record, checker = self.record, self.checker
        with private.Quiet():
            checker.check_what_was_put_off()
        findings = checker.findings
        is_screened = self._every_op is not None and not record.live
        model = None
        if self.needs.gradient_norms:
            with private.Quiet():
                model = model_number(record.log.first_trained_weight())
        return Reading(
            suspects=reading.suspects_in(findings, record) if self.needs.check else (),
            all_finite=is_screened and not (findings.suspects or self._is_dirty()),
            values=reading.scalars_of(checker, result, sums_losses=record.call.is_found),
            lacks_watched=bool(self.needs.watch),
            updates=updates,
            model=model,
            gradient_norms=lambda: checker.norms.leaps(record.names(findings).of),
        )


def _is_idle(step: OptimizerStep, weights: Sequence[Any]) -> bool:
    """Other optimizers than PyTorch's own may get their gradients in other ways."""
    is_pytorchs = type(step.optimizer).__module__.startswith("torch.optim.")
    return is_pytorchs and all(each.is_leaf and each.grad is None for each in weights)
