"""Logs the calls that one thread makes outside any module, for one step at a time."""

import sys
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from graphdbg.backends.protocol import Observer
from graphdbg.backends.shared.callers import call_from
from graphdbg.backends.torch import errors, private
from graphdbg.backends.torch.check.candidates import Candidate
from graphdbg.backends.torch.check.hidden_nans import holds_no_float, probed
from graphdbg.backends.torch.containers import tensors_in
from graphdbg.backends.torch.earlier_steps import EarlierSteps
from graphdbg.backends.torch.integrations import trainers
from graphdbg.backends.torch.intercept.call_log.environment import (
    RandomState,
    environment,
    is_capturing,
)
from graphdbg.backends.torch.intercept.call_log.log import CallKind, CallLog, Entry, External
from graphdbg.backends.torch.intercept.calls import StepCall
from graphdbg.backends.torch.intercept.function_mode import (
    Heard,
    PausableMode,
    repair_after_interrupt,
    silently,
    thread,
)
from graphdbg.backends.torch.intercept.function_traits import Traits, traits_of
from graphdbg.backends.torch.intercept.optimizers import OptimizerFollower
from graphdbg.backends.torch.intercept.patches import CompiledGraph
from graphdbg.backends.torch.internal import Internal
from graphdbg.backends.torch.step import Step

_NO_OPS = (
    "{} ran no PyTorch op on its own thread, so nothing in it was checked. Give graphdbg the "
    "function that runs the model, or call graphdbg.guard() with no target."
)
_TALKS = "a module in them talks to other processes"
_TRANSFORMS = "they use torch.func or forward-mode gradients outside any module"
_HOOK = "a hook is put on a tensor outside any module"
_STRAY = "the loss uses a tensor that no call returned, such as one that a module kept aside"


class CallLogger(PausableMode):
    """The patches call its `on_...` methods, through `patches.tell`.

    Each makes the call that it has heard, once, and returns the result.
    """

    def __init__(self, observer: Observer, earlier: EarlierSteps) -> None:
        super().__init__()
        self.observer, self.earlier = observer, earlier
        self.log = CallLog(earlier)
        self.step: Step | None = None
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

    def end(self, result: Any = None, error: Exception | None = None) -> None:
        step, self.step = self.step, None
        if step is not None:
            try:
                step.finish(result, error)
            finally:
                step.stop_tracing()
                self._drop_step()

    def _drop_step(self) -> None:
        if self.step is not None:
            self.step.stop_tracing()
        if self._call is not None:
            self.observer.abandon(self._call)
        self.step = self._call = None
        with Internal():
            self.log.restart()

    def close(self, result: Any = None, error: Exception | None = None) -> None:
        self.stop_listening()
        self.end(result, error)

    def abandon(self) -> None:
        """Stops, and leaves the step unjudged: after Ctrl-C, or in a forked process."""
        self.stop_listening()
        self._drop_step()

    def after_interrupt(self) -> None:
        self.optimizers.in_progress = None
        super().after_interrupt()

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

    def before_forward(self, callee: Any, heard: Heard) -> None:
        """A forward pass begins or goes on: in a module, in a graph, or with None inline."""
        if self.step is not None:
            self.step.before_forward()

    def after_forward(self, entry: Entry, result: Any) -> None:
        pass

    def on_bad_number(self, candidate: Candidate) -> None:
        pass

    def on_error(self, error: Exception) -> None:
        """A logged call has raised. The program may catch that."""

    def make_room(self) -> None:
        if self.step is not None:
            self.step.shorten(is_forced=True)

    def step_for_backward(self) -> Step | None:
        return self.step

    def step_for_update(self, has_closure: bool) -> Step | None:
        return self.step

    def after_update(self) -> None:
        pass

    def logs_between_steps(self, traits: Traits, args: Any) -> bool:
        return False

    # Inline calls.

    @private.not_compiled
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if is_dynamo_compiling() or self.is_paused:
            return function(*args, **(kwargs or {}))
        callback = private.set_compiler_callback(None)
        try:
            traits, frame = traits_of(function), sys._getframe(1)
            if traits.is_backward:  # the patch of the engine takes it from here
                return function(*args, **(kwargs or {}))
            if traits.asks and self.step is not None:
                with self.step.internal():
                    for tensor in tensors_in(args):
                        self.step.checker.note_question(tensor, frame, traits.name == "bool")
            if not (traits.is_question or traits.takes_numbers or traits.is_about_grad):
                return self._inline(function, traits, args, kwargs or {}, frame)
            result = call_from(frame, function, *args, **(kwargs or {}))
            if traits.takes_numbers or traits.is_about_grad or isinstance(result, torch.Tensor):
                self._after_question(function, traits, args, result, frame)
            return result
        except KeyboardInterrupt:
            repair_after_interrupt()
            raise
        finally:
            private.set_compiler_callback(callback)

    def _after_question(
        self, function: Any, traits: Traits, args: Any, result: Any, frame: FrameType
    ) -> None:
        step, bad = self.step, None
        if traits.is_about_grad:
            if step and traits.writes and args[1] is None:
                step.note_dropped_gradients()
            elif step and result is not None:
                self.log.note_gradient(result, args[0])
        elif traits.takes_numbers:
            if step and not self.optimizers.in_progress:
                with step.internal():
                    bad = step.checker.note_taken(args[0], result, frame)
            if bad:
                self.on_bad_number(bad)
        elif not traits.is_copy and (step or self.logs_between_steps(traits, args)):
            with step.internal() if step else Internal():  # a view, such as `.T` or `.data`
                around = environment(result.requires_grad, None)
                entry = self.log.add(CallKind.FUNCTION, function, (args, {}), frame, around)
                self.log.finish(entry, result)
            self._bound_the_log()

    def _inline(
        self, function: Any, traits: Traits, args: Any, kwargs: Any, frame: FrameType
    ) -> Any:
        heard = Heard(partial(call_from, frame, function), args, kwargs, frame)
        if private.is_building_a_graph() or private.in_backward() or is_capturing():
            return self.on_unwatched(None, heard._replace(proceed=function))
        self._bound_the_log()
        if not traits.is_conversion and _starts_autograd(args):
            self.before_forward(None, heard)
        step = self.step
        if step is None:
            if self.logs_between_steps(traits, args):
                return self._logged(CallKind.FUNCTION, function, heard, traits)
        elif private.in_function_transform():
            step.trace_from_now(_TRANSFORMS, is_late=False)
        elif traits.adds_hook:
            if self.log.made(args[0]):
                step.trace_from_now(_HOOK, is_late=True)
        elif traits.is_collective:
            result = self.paused(heard)
            step.note_exchange()
            with step.internal():
                self.log.add_collective([args, kwargs], result, frame, environment(False, None))
            return result
        else:
            result = self._logged(CallKind.FUNCTION, function, heard, traits)
            if frame.f_code.co_filename.endswith(private.SCALER_FILES):
                step.note_scalers_call(args, result, frame)
            elif trainers.is_logging(function, frame) and not torch.is_grad_enabled():
                step.note_logged(args[0])
            return result
        return self.paused(heard)

    def _bound_the_log(self) -> None:
        if self.log.may_be_full and not self.optimizers.in_progress:
            is_full = False
            with Internal():
                is_full = self.log.is_full()
            if is_full:
                self.make_room()

    # What the patches tell.

    def on_module(self, module: Any, heard: Heard) -> Any:
        self._bound_the_log()
        self.before_forward(module, heard)
        step = self.step
        if trainers.is_driver(module):
            if step is not None:
                step.note_driver(module)
            return heard.make()
        if step is not None and private.in_function_transform():
            step.trace_from_now(_TRANSFORMS, is_late=False)
        elif step is not None:
            return self._logged(CallKind.MODULE, module, heard)
        return self.paused(heard)

    def on_function(self, function: Any, heard: Heard) -> Any:
        self._bound_the_log()
        if _starts_autograd(heard.args):
            self.before_forward(None, heard)
        if self.step is None or private.in_function_transform():
            return self.paused(heard)
        callee = _all_but_the_first if private.is_ddp_sink(function) else function.apply
        return self._logged(CallKind.FUNCTION, callee, heard)

    def on_graph(self, graph: CompiledGraph, heard: Heard) -> Any:
        self._bound_the_log()
        takes_a_weight = any(isinstance(each, torch.nn.Parameter) for each in heard.args)
        if takes_a_weight or _starts_autograd(heard.args):
            self.before_forward(graph, heard)
        if self.step is None:
            return self.paused(heard)
        return self._logged(CallKind.GRAPH, graph, heard)

    def on_unwatched(self, _: Any, heard: Heard) -> Any:
        if is_capturing():
            self.observer.say_once("cuda graph", "What runs in a CUDA graph is not checked.")
        return self.paused(heard)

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
        step, entry = self.step_for_backward(), None
        if step is None:
            return self.paused(heard)
        with step.internal():
            around = environment(True, RandomState(with_others=False))
            entry = self.log.add(
                CallKind.BACKWARD, private.BACKWARD, (heard.args, heard.kwargs), heard.frame, around
            )
            step.before_backward(entry, heard.args[0])
            reached = self.log.finish_backward(entry)
            self.earlier.trained.update(
                x.callee for x in reached if x.kind in (CallKind.MODULE, CallKind.GRAPH)
            )
            if any(step.made_unheard(held) for each in reached for held in each.held):
                step.trace_from_now(_STRAY, is_late=True)
        try:
            result = self._run(entry, heard)
        finally:
            thread.backward_passes += self.is_outermost
        step.after_backward()
        return result

    def _logged(
        self, kind: CallKind, callee: Any, heard: Heard, traits: Traits | None = None
    ) -> Any:
        """Makes a call as an entry. With no `traits` it is the program's own code."""
        step, log, entry, has_grad = self.step, self.log, None, torch.is_grad_enabled()
        _, args, kwargs, frame = heard
        internal = step.internal if step else Internal
        written: list[External] = []
        with internal():
            drawn = RandomState(with_others=not traits) if not traits or traits.may_draw else None
            entry = log.add(kind, callee, (args, kwargs), frame, environment(has_grad, drawn))
            if traits and step and (traits.tests or traits.cleans) and args:
                step.before_inline(traits, entry, args, frame)
            if traits and (traits.writes or "out" in kwargs or kwargs.get("inplace")):
                targets = tensors_in(args[:1] if kwargs.get("out") is None else kwargs["out"])
                written = log.before_write(targets)
                if entry.from_updated_weights and (step is None or step.has_updated):
                    log.note_following_weights(targets, is_partial=traits.name == "setitem")
            elif kind is CallKind.GRAPH and has_grad and step and step.record.call.is_a_trainers:
                # The update may be compiled too, so there is no later moment for this.
                log.keep_values(held.tensor for held in entry.held if held.is_weight)
        if entry is None:
            return self.paused(heard)
        if step and not traits:
            return self._run_programs_code(step, entry, heard)
        if step and written:
            step.before_write(written)
        elif step and traits and traits.name == "zero" and entry.from_gradients:
            step.note_dropped_gradients()
        result = self._run(entry, heard)
        with internal():
            log.finish(entry, result, written)
            if step and traits:
                step.after_inline(traits, entry, args, result)
        return result

    def _run_programs_code(self, step: Step, entry: Entry, heard: Heard) -> Any:
        in_a_job = private.is_in_a_job()
        modules = entry.snapshot.modules() if entry.snapshot else ()
        if in_a_job and any(map(trainers.needs_other_processes, modules)):
            step.trace_from_now(_TALKS, is_late=False)
        collectives = private.collectives_made() if in_a_job else 0
        is_probed = False
        if step.needs.may_ask_for_the_run:
            with step.internal():
                heard, is_probed = probed(entry, heard, self.earlier, step.checker.note_decisions)
        result = self._run(entry, heard)
        with step.internal():
            self.log.finish(entry, result)
            if entry.kind is not CallKind.FUNCTION and not step.went_backward:
                self._note_integers(step, entry, result, is_probed)
        if in_a_job and private.collectives_made() != collectives:
            step.note_exchange()
            step.trace_from_now(_TALKS, is_late=True)
        if entry.kind is not CallKind.FUNCTION:
            self.after_forward(entry, result)
        return result

    def _note_integers(self, step: Step, entry: Entry, result: Any, is_probed: bool) -> None:
        """If nothing has looked inside a call that gives no float, it takes a replay to tell."""
        if step.record.call.trains_for_a_trainer or not holds_no_float(result):
            return  # in a trainer's step it is a compiled scaler's test, say, and no answer
        given = [*(x.tensor for x in entry.held), *(x.tensor() for x in entry.sources)]
        if entry.from_weights or not all(map(holds_no_float, given)):
            self.earlier.deciding.add(entry.callee)
            if not is_probed:
                step.checker.note_undecided()

    def _run(self, entry: Entry | None, heard: Heard) -> Any:
        try:
            is_a_module = entry is not None and entry.kind is CallKind.MODULE
            return self.paused(heard, turns_on=is_a_module)
        except Exception as error:
            # The error is not kept, since its traceback holds the tensors of the failed call.
            if entry is not None:
                entry.has_raised = True
            if errors.is_out_of_memory(error):
                self.log.make_full()
            self.on_error(error)
            raise


def _starts_autograd(args: Any) -> bool:
    """Whether one of them is a weight that is being trained."""
    if not torch.is_grad_enabled():
        return False
    return any(isinstance(x, torch.Tensor) and x.requires_grad and x.is_leaf for x in args)


def _all_but_the_first(*inputs: Any) -> Any:
    return inputs[1:]
