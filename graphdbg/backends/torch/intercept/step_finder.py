"""Finds the steps of a program that does not say where they begin and end.

A step begins with a forward pass, and ends with the update that follows. A call of a model that
needs no gradient, as in evaluation and generation, is a step of its own.
"""

from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any
from weakref import WeakSet

import torch

from graphdbg.backends.protocol import Observer, Trouble
from graphdbg.backends.shared.arguments import by_name
from graphdbg.backends.torch import private
from graphdbg.backends.torch.check.candidates import Candidate
from graphdbg.backends.torch.earlier_steps import EarlierSteps
from graphdbg.backends.torch.integrations.keras import private as keras
from graphdbg.backends.torch.intercept import patches
from graphdbg.backends.torch.intercept.call_log.log import Entry, Produced
from graphdbg.backends.torch.intercept.call_logger import CallLogger
from graphdbg.backends.torch.intercept.function_traits import Traits
from graphdbg.backends.torch.intercept.patches import KerasStep, Proceed
from graphdbg.backends.torch.step import (
    MOST_BYTES_LOGGED,
    MOST_ENTRIES,
    FoundCall,
    KerasCall,
    Step,
)

_MOST_CALLS_BETWEEN_STEPS = 256
"""So many go in the call log, since they may have made the next batch."""


class StepFinder(CallLogger):
    def __init__(self, observer: Observer, earlier: EarlierSteps) -> None:
        super().__init__(observer, earlier)
        self._calls_between_steps = 0
        self._is_evaluation = False
        self._unjudged_calls: list[Entry] = []
        """Of models, whose results have not gone into a backward pass so far."""
        self._evaluated: Any = None
        """The last of those models that was in evaluation mode."""

    def _open(self, given: dict[str, Any]) -> None:
        self._calls_between_steps, self._is_evaluation, self._unjudged_calls = 0, False, []
        self._evaluated = None
        self.begin(FoundCall(given, self._give_way))

    def _give_way(self, error: Exception | None) -> None:
        if not self.is_paused:
            self.end(error=error)

    def before_forward(self, callee: Any, args: Any, kwargs: Any) -> None:
        is_module = isinstance(callee, torch.nn.Module)
        if is_module and not _has_weights(callee):
            return  # a loss, a metric or a transform
        if self.step is not None and self._is_over(self.step):
            self.end()
        signed = callee.call if keras.is_layer(callee) else is_module and callee.forward
        given = by_name(signed, args, kwargs) if is_module else {}
        if self.step is None:
            self._open(given)
            return
        self.step.shorten()
        with self.step.trouble, private.Quiet():
            for name, item in given.items():
                self.log.name_feeds(name, item)

    def _is_over(self, step: Step) -> bool:
        log = self.log
        if self.updates.in_progress:
            return False
        if step.has_updated or step.raised or len(log.entries) > MOST_ENTRIES:
            return True
        with step.trouble, private.Quiet():
            if step.checker.skipped_losses():
                return True
            if step.has_dropped_its_gradients and not log.awaits_backward:
                patches.thread.backward_passes = 0
                return True
        if self._is_evaluation or (log.snapshots and not torch.is_grad_enabled()):
            return not log.awaits_backward
        # A model may be evaluated without `no_grad`. Then its results die with no backward pass.
        if self._evaluated is not None and self._evaluated.training:
            return True
        calls = self._unjudged_calls
        is_time_to_look = len(calls) > 1 and len(calls).bit_count() == 1
        if is_time_to_look or (log.bytes_held > MOST_BYTES_LOGGED and not step.went_backward):
            first = next(iter(calls or (x for x in log.entries if x.awaits_backward)), None)
            return first is not None and log.is_abandoned(first)
        return False

    def after_forward(self, entry: Entry, result: Any) -> None:
        step, state = self.step, entry.snapshot
        has_weights = state.has_weights if state else any(held.is_weight for held in entry.held)
        is_training = entry.awaits_backward and entry.callee in self.earlier.trained
        is_training = is_training and (state is None or state.root.training)
        if step is None or not has_weights or is_training or self.updates.in_progress:
            return
        results = []
        with step.trouble, private.Quiet():
            results = step.checker.results(result, entry.stack)
        if entry.awaits_backward or self.log.awaits_backward:
            self._unjudged_calls.append(entry)
            if state and not state.root.training:
                self._evaluated = state.root
            step.checker.unjudged += results
        else:
            self._is_evaluation = True
            step.check_now(results, is_an_answer=entry.callee in self.earlier.deciding)

    def on_bad_number(self, candidate: Candidate) -> None:
        """With no loss to go by, a number that comes from the model is the result."""
        step, slot = self.step, candidate.slot
        is_the_models = isinstance(slot, Produced) and slot.entry.from_weights
        if step is None or not is_the_models or step.went_backward or step.has_updated:
            return
        if self.log.awaits_backward and not self._is_evaluation:
            step.checker.unjudged.append(candidate)
        else:
            step.check_now([candidate])

    def logs_between_steps(self, traits: Traits, args: Any) -> bool:
        """A write to a tensor from outside would need a copy, so the call log starts anew."""
        self._calls_between_steps += 1
        log = self.log
        is_short = self._calls_between_steps <= _MOST_CALLS_BETWEEN_STEPS
        is_own = not traits.writes or bool(args and log.made(args[0]))
        if not (is_short and is_own and log.bytes_held <= MOST_BYTES_LOGGED):
            if log.entries:
                with Trouble(), private.Quiet():
                    log.restart()
            return False
        return not (traits.is_collective or traits.adds_hook or private.in_function_transform())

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

    def on_step(
        self, step: KerasStep, frame: FrameType, proceed: Proceed, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Keras says where its steps begin and end."""
        self.end()
        scope, call = CallLogger(self.observer, self.earlier), KerasCall(*step, args)
        return self.paused(scope.run_step, (call, proceed, args, kwargs), {})

    def on_module(
        self, module: Any, frame: FrameType, proceed: Proceed, /, *args: Any, **kwargs: Any
    ) -> Any:
        if private.is_replica(module):
            return self.paused(proceed, args, kwargs)
        try:
            return super().on_module(module, frame, proceed, *args, **kwargs)
        except Exception as error:
            if self.log.last_error is error:
                self.end(error=error)
            raise


def _has_weights(module: Any) -> bool:
    return next(module.parameters(), None) is not None or next(module.buffers(), None) is not None


def find_steps(observer: Observer) -> Callable[[], None]:
    """On every thread, until the function that it returns is called."""
    finders: WeakSet[StepFinder] = WeakSet()
    earlier = EarlierSteps()

    def join() -> StepFinder:
        finder = StepFinder(observer, earlier)
        finder.listen()
        finders.add(finder)
        return finder

    def stop() -> None:
        for finder in list(finders):
            finder.stop_listening()
        patches.thread.joined.pop(join, None)

    undoing = ExitStack()
    undoing.callback(patches.install())
    undoing.callback(stop)
    undoing.callback(patches.listen_on_every_thread(join))
    return undoing.close
