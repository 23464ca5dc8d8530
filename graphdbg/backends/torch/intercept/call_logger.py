"""Logs the modules, graphs and backward passes that one thread calls, one step at a time."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from graphdbg.backends.execution import Trouble
from graphdbg.backends.protocol import Observer
from graphdbg.backends.torch import measuring, private
from graphdbg.backends.torch.check.decisions import Decisions
from graphdbg.backends.torch.check.hidden_nans import holds_no_float, probed
from graphdbg.backends.torch.containers import has_bad_number, tensors_in
from graphdbg.backends.torch.earlier_steps import EarlierSteps
from graphdbg.backends.torch.integrations import trainers
from graphdbg.backends.torch.intercept import patches
from graphdbg.backends.torch.intercept.call_log.entries import CallKind, Entry
from graphdbg.backends.torch.intercept.call_log.environment import RandomState, environment
from graphdbg.backends.torch.intercept.calls import StepCall
from graphdbg.backends.torch.intercept.function_mode import (
    Heard,
    silently,
    steps_going_backward,
    thread,
)
from graphdbg.backends.torch.intercept.hooks import looking_before_hooks
from graphdbg.backends.torch.intercept.inline_logger import InlineLogger, takes_a_weight
from graphdbg.backends.torch.intercept.optimizers import OptimizerFollower
from graphdbg.backends.torch.internal import Internal
from graphdbg.backends.torch.step import Step

_NO_OPS = (
    "{} ran no PyTorch op on its own thread, so nothing in it was checked. Give graphdbg the "
    "function that runs the model, or call graphdbg.guard() with no target."
)
_TAKEN = (
    "At {}, a module took a NaN as a Python number, and then gave finite results. What it did with "
    "that number is not checked."
)
_TALKS = "a module in them talks to other processes"
_MODELS = (CallKind.MODULE, CallKind.GRAPH)
_STRAY = "the loss uses a tensor that no call returned, such as one that a module kept aside"


class CallLogger(InlineLogger):
    """The patches call its `on_...` methods, through `patches.tell`.

    Each makes the call that it has heard, once, and returns the result.
    """

    def __init__(self, observer: Observer, earlier: EarlierSteps) -> None:
        super().__init__(observer, earlier)
        self.optimizers = OptimizerFollower(self)
        self._call: StepCall | None = None
        """The one that the observer may have open."""

    def begin(self, call: StepCall, is_past: bool = False) -> Step | None:
        """None if the observer leaves this step alone."""
        self._call = call
        needs = silently(self.observer.begin, call)
        if needs is None:
            self._call = None
        else:
            self.step = Step(call, needs, self.observer, self.log, self.earlier)
            self.step.start(is_past)
        return self.step

    def end(
        self, result: Any = None, error: Exception | None = None, next_module: Any = None
    ) -> None:
        step, self.step = self.step, None
        if step is not None:
            try:
                step.finish(result, error)
            finally:
                step.stop_tracing()
                self._drop_step(next_module)

    def _drop_step(self, next_module: Any = None) -> None:
        if self.step is not None:
            self.step.stop_tracing()
        if self._call is not None:
            self.observer.abandon(self._call)
        self.step = self._call = self.glanced = None
        with private.Unheard(), Trouble():
            self.restart_log(next_module)

    def restart_log(self, next_module: Any) -> None:
        self.log.restart(next_module)

    def close(self, result: Any = None, error: Exception | None = None) -> None:
        self.stop_listening()
        self.end(result, error)

    def abandon(self) -> None:
        """Stops, and leaves the step unjudged: after Ctrl-C, or in a forked process."""
        self.stop_listening()
        self._drop_step()

    def run_step(self, call: StepCall, heard: Heard) -> Any:
        """Makes the call as this logger's only step."""
        try:
            step = self.begin(call)
            if step is not None:
                self.listen()
            try:
                result = heard.make()
            except Exception as error:
                self.close(error=error)
                raise
            if (
                step
                and step.needs.may_ask_for_the_run
                and not (self.log.has_heard or step.has_updated)
            ):
                self.observer.say_once("no ops", _NO_OPS.format(call.name))
            self.close(result)
        except BaseException:
            self.abandon()
            raise
        return result

    # A logger that finds its own steps overrides these.

    def after_forward(self, entry: Entry, result: Any) -> None:
        pass

    def step_for_backward(self) -> Step | None:
        return self.step

    def step_for_update(self, has_closure: bool) -> Step | None:
        return self.step

    def after_update(self) -> None:
        pass

    # What the patches tell.

    def on_module(self, module: Any, heard: Heard) -> Any:
        if self.log.may_be_full:
            self._bound_the_log()
        if private.in_function_transform():
            return self._in_a_transform(module, heard, begins=True)
        self.before_forward(module, heard)
        step = self.late_step()
        if trainers.is_driver(module):
            if step is not None:
                step.note_driver(module)
            return heard.make()
        if step is not None:
            return self._run_programs_code(step, CallKind.MODULE, module, heard)
        return self.paused(heard)

    def on_function(self, function: Any, heard: Heard) -> Any:
        self._bound_the_log()
        if torch.is_grad_enabled() and takes_a_weight(heard.args):
            self.before_forward(None, heard)
        if (step := self.late_step()) is None or private.in_function_transform():
            return self.paused(heard)
        callee = _all_but_the_first if private.is_ddp_sink(function) else function.apply
        return self._run_programs_code(step, CallKind.FUNCTION, callee, heard)

    def on_graph(self, graph: patches.CompiledGraph, heard: Heard) -> Any:
        self._bound_the_log()
        takes_a_parameter = any(isinstance(each, torch.nn.Parameter) for each in heard.args)
        if takes_a_parameter or (torch.is_grad_enabled() and takes_a_weight(heard.args)):
            self.before_forward(graph, heard)
        if (step := self.late_step()) is None:
            return self.paused(heard)
        return self._run_programs_code(step, CallKind.GRAPH, graph, heard)

    def on_zero_grad(self, _: None, heard: Heard) -> Any:
        if self.step is not None:
            self.step.note_dropped_gradients()
        return self.paused(heard)

    def on_step(self, call: StepCall, heard: Heard) -> Any:
        return heard.make()

    def on_scaling(self, scale: Any, heard: Heard) -> Any:
        result = heard.make()
        if self.step is not None:
            with self.step.internal():
                self.step.checker.scaling.note_scale(scale)
                self.step.checker.scaling.note_scaled(result, heard.args[0])
        return result

    def on_scalers_update(self, _: None, heard: Heard) -> Any:
        if self.step is not None and heard.args[0].is_enabled():
            self.step.note_scalers_update(heard.args[0])
        return self.paused(heard)

    def on_batch(self, _: None, heard: Heard) -> Any:
        batch = self.paused(heard)
        with Internal():
            self.log.name_feeds("batch", batch)
        return batch

    def on_backward(self, _: None, heard: Heard) -> Any:
        step, entry, undoing = self.step_for_backward(), None, []
        if step is None:
            return self.paused(heard)
        with private.Unheard(), step.trouble:
            around = environment(True, RandomState(with_others=False))
            entry = self.log.add_code(CallKind.BACKWARD, private.BACKWARD, heard, around)
            with private.Quiet():
                step.before_backward(entry, heard.args[0])
            reached = self.log.finish_backward(entry)
            self.earlier.trained.update({x.callee for x in reached if x.kind in _MODELS})
            strays = [x for each in reached for x in each.held if x.requires_grad]
            if any(map(step.made_unheard, strays)):
                step.trace_from_now(_STRAY, is_late=True)
            undoing = looking_before_hooks(self.log.weights(), step.note_hooked_gradient)
        try:
            steps_going_backward.append(step)
            result = self._run(entry, heard)
        finally:
            steps_going_backward.remove(step)
            thread.backward_passes += self.is_outermost
            for undo in undoing:
                undo()
        step.after_backward()
        return result

    def _run_programs_code(self, step: Step, kind: CallKind, callee: Any, heard: Heard) -> Any:
        entry, has_grad = None, torch.is_grad_enabled()
        with private.Unheard(), step.trouble:
            around = environment(has_grad, RandomState(with_others=True))
            entry = self.log.add_code(kind, callee, heard, around)
            if step.record.call.is_a_trainers and has_grad and kind is CallKind.GRAPH:
                # The update may be compiled too, so there is no later moment for this.
                self.log.keep_values(held.tensor for held in entry.held if held.is_weight)
        return self.paused(heard) if entry is None else self._run_entry(step, entry, heard)

    def _run_entry(self, step: Step, entry: Entry, heard: Heard) -> Any:
        in_a_job = private.is_in_a_job()
        modules = entry.snapshot.modules() if in_a_job and entry.snapshot else None
        if modules and any(map(trainers.needs_other_processes, modules)):
            step.trace_from_now(_TALKS, is_late=False)
        collectives = private.collectives_made() if in_a_job else 0
        is_probed = False
        if step.needs.may_ask_for_the_run:
            with step.trouble:
                heard, is_probed = probed(entry, heard, self.earlier, self.observer)
        result = self._run(entry, heard)
        with private.Unheard(), step.trouble:
            self.log.finish(entry, result)
            if holds_no_float(result):
                self._note_integers(step, entry, is_probed)
        if in_a_job and private.collectives_made() != collectives:
            step.note_exchange()
            step.trace_from_now(_TALKS, is_late=True)
        if entry.snapshot or entry.kind is CallKind.GRAPH:
            self.after_forward(entry, result)
        return result

    def _note_integers(self, step: Step, entry: Entry, is_probed: bool) -> None:
        """If nothing has looked inside a call that gives no float, it takes a replay to tell."""
        if entry.kind is CallKind.FUNCTION or step.went_backward:
            return
        if step.record.call.trains_for_a_trainer:
            return  # there it is a compiled scaler's test, say, and no answer
        given = [*(x.tensor for x in entry.held), *(x.tensor() for x in entry.sources)]
        if entry.from_weights or not all(map(holds_no_float, given)):
            self.earlier.deciding.add(entry.callee)
            if not is_probed:
                step.checker.note_undecided()

    def _run(self, entry: Entry | None, heard: Heard) -> Any:
        is_a_module = entry is not None and entry.snapshot is not None
        outer = thread.decisions
        is_forward = entry is not None and entry.callee is not private.BACKWARD
        decisions = outer or (Decisions(self.earlier) if is_forward else None)
        if (stream := private.current_stream()) is not None:
            self.earlier.streams.add(stream)
        try:
            thread.decisions = decisions
            result = self.paused(heard, turns_on=is_a_module)
        except Exception as error:
            self._note_error(entry, error)
            raise
        finally:
            thread.decisions = outer
        if decisions and decisions.found and (step := self.late_step()):
            with step.internal():
                step.checker.note_decisions(decisions.probe())
        if decisions and decisions.nan_taken_at:
            with Internal():
                if measuring.are_finite(tensors_in(result)) and not has_bad_number(result):
                    self.observer.say_once("taken", _TAKEN.format(decisions.nan_taken_at))
        return result


def start_watching(observer: Observer, earlier: EarlierSteps) -> Callable[[], None]:
    """Returns the function that ends it, which raises if the last update turns out to be bad."""
    catch_up, undoing = partial(_catch_up, observer, earlier), ExitStack()
    undoing.callback(patches.install())
    patches.before_saving.append(catch_up)
    undoing.callback(patches.before_saving.remove, catch_up)
    undoing.callback(catch_up)
    return undoing.close


def _catch_up(observer: Observer, earlier: EarlierSteps, caller: object = None) -> None:
    """Reads the checks that were left to a next step. A bad update makes a step of its own."""
    if (caller and earlier.is_a_habit(caller)) or not earlier.unread:
        return
    own = (each for each in thread.listeners if each.earlier is earlier and not each.is_paused)
    logger = next(own, None) or CallLogger(observer, earlier)
    if logger.step is not None:
        logger.step.check_unread()
        return
    silently(observer.settle)
    is_spoilt = False
    with Internal():
        is_spoilt = not measuring.are_finite(
            [x.tensor for each in earlier.unread for x in each.signs]
        )
    if is_spoilt and (step := logger.begin(StepCall("step", {}), is_past=True)):
        with ExitStack() as afterwards:
            afterwards.callback(logger.end)
            step.check_unread()
    earlier.unread = []


def _all_but_the_first(*inputs: Any) -> Any:
    return inputs[1:]
