"""Makes runs of what a thread does: of each call of a traced function, and of each eager step.

Where the program does not mark its eager steps, one begins with a gradient tape, and lasts until
the next forward pass after a gradient. A call of a layer outside any step is a run of its own.
A step that keeps growing, as when an evaluation follows it, is ended early to bound the memory.
"""

import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from graphdbg.backends.execution import observe
from graphdbg.backends.needs import Level
from graphdbg.backends.protocol import Observer
from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.check.eager import AcrossSteps
from graphdbg.backends.tensorflow.intercept import patches
from graphdbg.backends.tensorflow.intercept.eager import threads
from graphdbg.backends.tensorflow.intercept.eager.outcome import outcome_of
from graphdbg.backends.tensorflow.intercept.eager.step import (
    EagerCall,
    EagerStep,
    FoundCall,
    tensors_in,
)
from graphdbg.backends.tensorflow.intercept.function.call import FunctionCall
from graphdbg.backends.tensorflow.intercept.function.plan import FunctionPlan
from graphdbg.backends.tensorflow.intercept.function.state import call_unwatched, state_of
from graphdbg.model.errors import describe

_MOST_EVENTS = 50_000
_MOST_IDLE_EVENTS = 10_000
_MOST_HELD_BYTES = 1 << 25
_IN_PARTS = (
    "An eager step is too long to keep whole, so it is checked in parts. A NaN that one part "
    "makes and a later one takes is reported as coming from outside. Give graphdbg a function "
    "that makes a single step."
)
_LEFT_OPEN = (
    "The last eager step of the thread {} went unchecked, since graphdbg could not tell when it "
    "ended. Pass the step's function through graphdbg.guard()."
)


class _State(threading.local):
    step: EagerStep | None = None
    callback: Any = None
    bytes_at_the_tape = 0
    """What the step held when its last op under a tape had run."""
    idle_events = 0
    """Since the last op that had to do with a tape."""


class StepFinder:
    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self._state = _State()
        self._across = AcrossSteps()
        self._with_a_step: set[threading.Thread] = set()
        self.was_idle = False
        """Whether the last step ran no op."""

    @property
    def step(self) -> EagerStep | None:
        """The step that is open on this thread."""
        return self._state.step

    def on_function(self, function: Any, arguments: Any, call: Callable[..., Any]) -> Any:
        step = self.step
        if step is not None and not step.log.goes_on_with(arguments):
            self._end_if_over()
        if (step := self.step) is None:
            return patches.busy(self._as_a_run, function, arguments, call)
        with step.trouble:
            patches.busy(step.log.before_function, function, arguments)
        outputs = patches.busy(call_unwatched, function, lambda each: call(each, *arguments))
        with step.trouble:
            step.note(function, arguments, (), outputs, None, sys._getframe(1))
        self._note_output(outputs)
        self._end_if_too_long(step)
        return outputs

    def _as_a_run(self, function: Any, arguments: Any, call: Callable[..., Any]) -> Any:
        state, say_once = state_of(function), self.observer.say_once
        if not state.is_planned:
            state.plan, state.is_planned = self._plan(function, arguments), True
        if state.plan is None:
            return call_unwatched(function, lambda each: call(each, *arguments))
        return observe(self.observer, FunctionCall(state.plan, function, arguments, call, say_once))

    def _plan(self, function: Any, arguments: Any) -> FunctionPlan | None:
        if private.is_called_by_tensorflow(sys._getframe(5)) or private.is_initializer(function):
            return None
        try:
            return FunctionPlan(function, arguments)
        except Exception as error:
            name, why = function.graph.name, describe(error)
            message = f"{name} goes unchecked, since graphdbg could not read it ({why})."
            self.observer.say_once(f"plan {name}", message)
            return None

    def on_layer(self, layer: Any, proceed: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        given = tf.nest.flatten([args, kwargs])
        if not any(private.is_eager_tensor(each) or type(each) is np.ndarray for each in given):
            return proceed()  # a model is being put together
        named = {"inputs": args[0] if len(args) == 1 else args, **kwargs}
        result = self.on_call(layer.name, named, proceed)
        self._note_output(result)
        return result

    def on_call(self, name: str, given: Mapping[str, Any], proceed: Callable[[], Any]) -> Any:
        self._end_if_over()
        return self.as_step(name, given, proceed)

    def _note_output(self, result: Any) -> None:
        """Gives the open step the result of a call that would otherwise be a run of its own."""
        step, is_a_part = self._found_step, patches.thread.layers or _is_under_a_tape()
        if step is not None and not is_a_part:
            step.outputs.append(result)
            step.log.held_bytes += sum(map(private.bytes_of, tensors_in("", result).values()))

    def on_tape(self) -> None:
        last = self.step
        if last is not None and not _is_under_a_tape():
            log = last.log
            is_large = log.held_bytes > _MOST_HELD_BYTES or len(log.events) > _MOST_IDLE_EVENTS
            if not isinstance(last.call, FoundCall):
                if is_large and last.has_differentiated and not last.needs.keep:
                    self._cut(last)  # the marked function is a whole training loop
            elif last.has_differentiated or is_large or last.dropped_loss is not None:
                self._end(None, None)
        self._begin_a_found_step(last)

    def _begin_a_found_step(self, last: EagerStep | None) -> None:
        if self.step is None and (step := self._begin(FoundCall(self.settle))):
            self._with_a_step.add(threading.current_thread())
            threads.when_done(self.settle)
            if last is not None:
                step.lead_in = last.log.tail()

    def on_error(self, error: BaseException) -> None:
        """The program may catch it and try again, so the failed try's tensors must go."""
        if (step := self._found_step) is None or _is_under_a_tape():
            return
        if isinstance(error, Exception):
            self._end(None, error)
        else:
            self._abandon(step.call)

    def before_gradient(self) -> None:
        """The step that recorded the tape may have been ended early."""
        self._begin_a_found_step(None)

    def on_gradient(self, target: Any, sources: Any, gradients: Any) -> None:
        if (step := self.step) is not None:
            with step.trouble:
                step.note_gradient(target, sources, gradients)

    def as_step(self, name: str, given: Mapping[str, Any], run: Callable[[], Any]) -> Any:
        """Makes the call as one step, unless it is part of one."""
        if self.step is not None:
            return run()
        call = EagerCall(name, given)
        try:
            if not self._begin(call):
                return patches.unheard(run)
            try:
                result = run()
            except Exception as error:
                self._end(None, error)
                raise
            self._end(result, None)
            return result
        except BaseException:
            self._abandon(call)
            raise

    @property
    def _found_step(self) -> EagerStep | None:
        step = self.step
        return step if step is not None and isinstance(step.call, FoundCall) else None

    def _begin(self, call: EagerCall) -> EagerStep | None:
        state = self._state
        try:
            if (needs := patches.busy(self.observer.begin, call)) is None:
                return None
            self._stop_hearing()
            step = EagerStep(call, needs, self._across.names)
            state.step, state.bytes_at_the_tape, state.idle_events = step, 0, 0
            state.callback = partial(self._on_op, step)
            private.add_op_callback(state.callback)
            return step
        except BaseException:
            self._abandon(call)
            raise

    def _on_op(
        self, step: EagerStep, op: Any, *given: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        """Replicas' threads come here too, and have no state of their own."""
        if graph is not None or patches.thread.is_busy:
            return None
        if step.is_over:  # a Ctrl-C came before this callback was removed
            return self._stop_hearing()
        inputs, attrs, outputs, name, *_ = *given, op_name
        with step.trouble:
            op_type = op.decode() if isinstance(op, bytes) else op
            step.note(op_type, inputs, attrs, outputs, name, sys._getframe(1))
        return self._end_if_too_long(step) if step is self.step else None

    def _end_if_too_long(self, step: EagerStep) -> None:
        state, log, needs = self._state, step.log, step.needs
        keeps_all = needs.keep or needs.check is Level.ALL
        if not log.events or (keeps_all and not isinstance(step.call, FoundCall)):
            return  # the user has asked for all of this call
        is_under_a_tape = _is_under_a_tape()
        is_of_the_step = is_under_a_tape or not log.of_the_tape.isdisjoint(log.events[-1].inputs)
        state.idle_events = 0 if is_of_the_step else state.idle_events + 1
        if is_under_a_tape or (is_of_the_step and keeps_all):
            state.bytes_at_the_tape = log.held_bytes
        has_grown = log.held_bytes - state.bytes_at_the_tape > _MOST_HELD_BYTES
        if has_grown or state.idle_events > _MOST_IDLE_EVENTS or len(log.events) > _MOST_EVENTS:
            self._cut(step)

    def _cut(self, step: EagerStep) -> None:
        """Ends the step here. If its work is not done, the rest is a step of its own."""
        is_found = isinstance(step.call, FoundCall)
        self._end(None, None)
        if not is_found:
            self._begin(step.call)
        elif _is_under_a_tape():
            self._begin_a_found_step(None)
        else:
            return
        self.observer.say_once("long step", _IN_PARTS)

    def _stop_hearing(self) -> None:
        if (callback := self._state.callback) is not None:
            with suppress(KeyError):  # it was never added, or is gone
                private.remove_op_callback(callback)
            self._state.callback = None

    def _end(self, result: Any, error: Exception | None) -> None:
        if (step := self.step) is None:
            return
        try:
            self._close(step)
            self.was_idle = not step.log.events
            outcome = patches.busy(outcome_of, step, self._across, result, error)
            patches.busy(self.observer.end, outcome)
        except BaseException:
            self._abandon(step.call)
            raise

    def _close(self, step: EagerStep) -> None:
        step.is_over, self._state.step = True, None
        self._stop_hearing()
        self._with_a_step.discard(threading.current_thread())

    def _abandon(self, call: EagerCall) -> None:
        if (step := self.step) is not None and step.call is call:
            self._close(step)
        self.observer.abandon(call)

    def _end_if_over(self) -> None:
        step = self._found_step
        if step is not None and step.has_differentiated and not _is_under_a_tape():
            self._end(None, None)

    def settle(self, error: Exception | None) -> None:
        """Ends a step that was only waiting for a sign of its end."""
        if self._found_step is not None:
            self._end(None, error)

    def say_if_unchecked(self) -> None:
        """Tells of the steps left open when the watching ends. Only its own thread can end one."""
        for thread in self._with_a_step - {threading.current_thread()}:
            self.observer.say_once("left open", _LEFT_OPEN.format(thread.name))


def _is_under_a_tape() -> bool:
    return patches.thread.is_differentiating or bool(private.is_taping())
