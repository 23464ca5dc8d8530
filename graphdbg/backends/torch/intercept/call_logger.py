"""Logs the calls that one thread makes outside any module, for one step at a time."""

import sys
from contextlib import nullcontext
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from graphdbg.backends.protocol import Observer, Trouble
from graphdbg.backends.torch import private
from graphdbg.backends.torch.check.candidates import Candidate
from graphdbg.backends.torch.check.hidden_nans import holds_no_float, probing_inside
from graphdbg.backends.torch.containers import tensors_of
from graphdbg.backends.torch.earlier_steps import EarlierSteps
from graphdbg.backends.torch.integrations import trainers
from graphdbg.backends.torch.intercept import patches
from graphdbg.backends.torch.intercept.call_log.environment import (
    RandomState,
    environment,
    is_capturing,
)
from graphdbg.backends.torch.intercept.call_log.log import (
    CallLog,
    Entry,
    External,
    Kind,
    is_compiled,
)
from graphdbg.backends.torch.intercept.function_mode import PausableMode, silenced
from graphdbg.backends.torch.intercept.function_traits import Traits, traits_of
from graphdbg.backends.torch.intercept.optimizers import Updates
from graphdbg.backends.torch.intercept.patches import CompiledGraph, KerasStep, Proceed
from graphdbg.backends.torch.step import Step, StepCall

_NOTHING = nullcontext()
_NO_OPS = (
    "{} ran no PyTorch op on its own thread, so nothing in it was checked. Give graphdbg the "
    "function that runs the model, or call graphdbg.guard() with no target."
)
_TALKS = "a module in them talks to other processes"
_TRANSFORMS = "they use torch.func or forward-mode gradients outside any module"
_HOOK = "a hook is put on a tensor outside any module"
_STRAY = "the loss uses a tensor that no call returned, such as one that a module kept aside"


class CallLogger(PausableMode):
    def __init__(self, observer: Observer, earlier: EarlierSteps) -> None:
        super().__init__()
        self.observer, self.earlier = observer, earlier
        self.log = CallLog(earlier)
        self.step: Step | None = None
        self.updates = Updates(self)

    def begin(self, call: StepCall) -> Step | None:
        """None if the observer leaves this step alone."""
        with silenced():
            mode = self.observer.begin(call)
        if mode is not None:
            self.step = Step(call, mode, self.observer, self.log, self.earlier)
        return self.step

    def end(self, result: Any = None, error: BaseException | None = None) -> None:
        step, self.step = self.step, None
        if step is not None:
            try:
                step.finish(result, error)
            finally:
                with private.Quiet():
                    self.log.restart()

    def close(self, result: Any = None, error: BaseException | None = None) -> None:
        self.stop_listening()
        self.end(result, error)

    def run_step(self, call: StepCall, function: Any, args: Any, kwargs: Any) -> Any:
        """Makes the call as this scope's only step."""
        step = self.begin(call)
        if step is None:
            return function(*args, **kwargs)
        self.listen()
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            self.close(error=error)
            raise
        if step.strategy.checks and not (self.log.has_heard or step.has_updated):
            self.observer.say_once("no ops", _NO_OPS.format(call.arguments[0]))
        self.close(result)
        return result

    def abandon(self) -> None:
        """In a forked process, to which the step in progress does not belong."""
        self.close(error=GeneratorExit())

    # A scope that finds its own steps overrides these.

    def before_forward(self, callee: Any, args: Any, kwargs: Any) -> None:
        """A forward pass begins or goes on: in a module, in a graph, or with None inline."""
        if self.step is not None:
            self.step.shorten()

    def after_forward(self, entry: Entry, result: Any) -> None:
        pass

    def on_bad_number(self, candidate: Candidate) -> None:
        pass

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
            traits = traits_of(function)
            if traits.is_backward:  # the engine's hook takes it from here
                return function(*args, **(kwargs or {}))
            if traits.asks and self.step is not None:
                with self.step.trouble, private.Quiet():
                    for tensor in tensors_of(args):
                        self.step.checker.note_question(tensor, sys._getframe(1))
            if not (traits.is_question or traits.takes_numbers or traits.is_about_grad):
                return self._inline(function, traits, args, kwargs or {}, sys._getframe(1))
            result = function(*args, **(kwargs or {}))
            if self.step is not None and (traits.takes_numbers or isinstance(result, torch.Tensor)):
                self._after_question(self.step, function, traits, args, result)
            return result
        finally:
            private.set_compiler_callback(callback)

    def _after_question(
        self, step: Step, function: Any, traits: Traits, args: Any, result: Any
    ) -> None:
        if traits.is_about_grad:
            return self.log.note_gradient(result, args[0])
        frame, bad = sys._getframe(2), None
        with step.trouble, private.Quiet():
            if traits.takes_numbers:
                bad = (
                    None
                    if self.updates.in_progress
                    else step.checker.note_taken(args[0], result, frame)
                )
            elif not traits.is_copy:  # a view, such as `.T` or `.data`
                around = environment(result.requires_grad, None)
                self.log.finish(
                    self.log.add(Kind.FUNCTION, function, (args, {}), frame, around), result
                )
        return self.on_bad_number(bad) if bad else None

    def _inline(
        self, function: Any, traits: Traits, args: Any, kwargs: Any, frame: FrameType
    ) -> Any:
        if private.is_building_a_graph() or private.in_backward() or is_capturing():
            return self.on_unwatched(None, frame, function, *args, **kwargs)
        if not traits.is_conversion and _starts_autograd(args):
            self.before_forward(None, args, kwargs)
        step = self.step
        if step is None:
            if self.logs_between_steps(traits, args):
                return self._logged(Kind.FUNCTION, function, function, args, kwargs, frame, traits)
        elif private.in_function_transform():
            step.trace_from_now(_TRANSFORMS, is_late=False)
        elif traits.adds_hook:
            if self.log.made(args[0]):
                step.trace_from_now(_HOOK, is_late=True)
        elif traits.is_collective:
            result, step.evidence.exchanges = self.paused(function, args, kwargs), True
            with step.trouble, private.Quiet():
                self.log.add_collective([args, kwargs], result, frame, environment(False, None))
            return result
        else:
            result = self._logged(Kind.FUNCTION, function, function, args, kwargs, frame, traits)
            if frame.f_code.co_filename == private.SCALER_FILE:
                step.note_scaler(function, args, result)
            elif trainers.is_logging(function, frame) and not torch.is_grad_enabled():
                step.note_logged(args[0])
            return result
        return self.paused(function, args, kwargs)

    # What the hooks tell.

    def on_module(
        self, module: Any, frame: FrameType, proceed: Proceed, /, *args: Any, **kwargs: Any
    ) -> Any:
        self.before_forward(module, args, kwargs)
        step = self.step
        if trainers.is_driver(module):
            if step is not None:
                step.evidence.drivers[id(module)] = module
                step.evidence.exchanges |= trainers.is_data_parallel(module)
            return proceed(*args, **kwargs)
        if step is not None and private.in_function_transform():
            step.trace_from_now(_TRANSFORMS, is_late=False)
        elif step is not None:
            return self._logged(Kind.MODULE, module, proceed, args, kwargs, frame)
        return self.paused(proceed, args, kwargs)

    def on_function(
        self, function: Any, frame: FrameType, proceed: Proceed, /, *args: Any, **kwargs: Any
    ) -> Any:
        if _starts_autograd(args):
            self.before_forward(None, args, kwargs)
        if self.step is None or private.in_function_transform():
            return self.paused(proceed, args, kwargs)
        callee = _all_but_the_first if private.is_ddp_sink(function) else function.apply
        return self._logged(Kind.FUNCTION, callee, proceed, args, kwargs, frame)

    def on_graph(
        self, graph: CompiledGraph, frame: FrameType, proceed: Proceed, /, *args: Any
    ) -> Any:
        if _starts_autograd(args) or any(isinstance(each, torch.nn.Parameter) for each in args):
            self.before_forward(graph, args, {})
        if self.step is None:
            return self.paused(proceed, args, {})
        return self._logged(Kind.GRAPH, graph, proceed, args, {}, frame)

    def on_unwatched(
        self, _: Any, frame: FrameType, proceed: Proceed, /, *args: Any, **kwargs: Any
    ) -> Any:
        if is_capturing():
            self.observer.say_once("cuda graph", "What runs in a CUDA graph is not checked.")
        return self.paused(proceed, args, kwargs)

    def on_step(
        self, step: KerasStep, frame: FrameType, proceed: Proceed, /, *args: Any, **kwargs: Any
    ) -> Any:
        return proceed(*args, **kwargs)

    def on_scaling(self, scale: Any, frame: FrameType, proceed: Proceed, /, loss: Any) -> Any:
        result = proceed(loss)
        if self.step is not None:
            with self.step.trouble, private.Quiet():
                self.step.evidence.scaling.note_scaled(result, loss, scale)
        return result

    def on_batch(self, _: None, frame: FrameType, proceed: Proceed, /, *args: Any) -> Any:
        batch = self.paused(proceed, args, {})
        with Trouble(), private.Quiet():
            self.log.name_feeds("batch", batch)
        return batch

    def on_backward(
        self, _: None, frame: FrameType, proceed: Proceed, /, *args: Any, **kwargs: Any
    ) -> Any:
        step, entry = self.step_for_backward(), None
        if step is None:
            return self.paused(proceed, args, kwargs)
        with step.trouble, private.Quiet():
            around = environment(True, RandomState(with_others=False))
            entry = self.log.add(Kind.BACKWARD, private.BACKWARD, (args, kwargs), frame, around)
            step.before_backward(entry, args[0])
            reached = self.log.finish_backward(entry)
            self.earlier.trained.update(
                x.callee for x in reached if x.kind in (Kind.MODULE, Kind.GRAPH)
            )
            if any(step.made_unheard(held) for each in reached for held in each.held):
                step.trace_from_now(_STRAY, is_late=True)
        try:
            return self._run(entry, proceed, args, kwargs)
        finally:
            patches.thread.backward_passes += self.is_outermost
            step.after_backward()

    def before_optimizer(self, optimizer: Any, frame: FrameType, closure: Any) -> Any:
        return self.updates.begin(optimizer, frame, closure)

    def after_optimizer(self, frame: FrameType) -> None:
        self.updates.end(frame)

    def recover(self, frame: FrameType) -> None:
        self.updates.recover(frame)

    def _logged(
        self, kind: Kind, callee: Any, run: Proceed, args: Any, kwargs: Any, frame: FrameType,
        traits: Traits | None = None,
    ) -> Any:  # fmt: skip
        """Makes a call as an entry. With no `traits` it is the program's own code."""
        step, log, entry, has_grad = self.step, self.log, None, torch.is_grad_enabled()
        trouble = step.trouble if step else Trouble()
        written: list[External] = []
        with trouble, private.Quiet():
            drawn = RandomState(with_others=not traits) if not traits or traits.may_draw else None
            entry = log.add(kind, callee, (args, kwargs), frame, environment(has_grad, drawn))
            if traits and (traits.writes or "out" in kwargs or kwargs.get("inplace")):
                targets = tensors_of(args[:1] if kwargs.get("out") is None else kwargs["out"])
                written = [held for tensor in targets for held in log.held_under(tensor)]
                log.before_write(written)
            elif kind is Kind.GRAPH and has_grad and step and step.evidence.is_of_keras:
                # Keras compiles the update too, so there is no later moment for this.
                log.keep_values(held.tensor for held in entry.held if held.is_weight)
        if entry is None:
            return self.paused(run, args, kwargs)
        if step is not None and written:
            step.before_write(written)
        in_a_job = step is not None and not traits and private.is_in_a_job()
        if (
            step
            and in_a_job
            and entry.snapshot
            and any(map(trainers.needs_other_processes, entry.snapshot.modules()))
        ):
            step.trace_from_now(_TALKS, is_late=False)
        collectives = private.collectives_made() if in_a_job else 0
        is_probed = step is not None and self._looks_inside(step, entry)
        with probing_inside(step.checker.decisions) if step and is_probed else _NOTHING:
            result = self._run(entry, run, args, kwargs)
        with trouble, private.Quiet():
            log.finish(entry, result, written)
            if step and traits:
                step.note_inline(traits, entry, args, result)
            elif step and kind is not Kind.FUNCTION and not (is_probed or step.went_backward):
                self._note_integers(step, entry, result)
        if step and in_a_job and private.collectives_made() != collectives:
            step.evidence.exchanges = True
            step.trace_from_now(_TALKS, is_late=True)
        if kind is not Kind.FUNCTION:
            self.after_forward(entry, result)
        return result

    def _looks_inside(self, step: Step, entry: Entry) -> bool:
        if entry.kind is not Kind.MODULE or entry.callee not in self.earlier.deciding:
            return False
        return step.strategy.checks and not is_compiled(entry)

    def _note_integers(self, step: Step, entry: Entry, result: Any) -> None:
        """That a module gives no float is known only afterwards, when it takes a replay to tell."""
        if not holds_no_float(result):
            return
        if step.evidence.is_of_keras and "train_step" in step.evidence.fetch_names:
            return  # a compiled loss scaler's test, say; the step's own loss is checked
        given = [*(x.tensor for x in entry.held), *(x.tensor() for x in entry.sources)]
        if entry.from_weights or not all(map(holds_no_float, given)):
            step.evidence.is_undecided = True
            self.earlier.deciding.add(entry.callee)

    def _run(self, entry: Entry | None, run: Proceed, args: Any, kwargs: Any) -> Any:
        try:
            return self.paused(run, args, kwargs)
        except Exception as error:
            if entry is not None:
                entry.error = error
            raise


def _starts_autograd(args: Any) -> bool:
    """Whether one of them is a weight that is being trained."""
    if not torch.is_grad_enabled():
        return False
    return any(isinstance(x, torch.Tensor) and x.requires_grad and x.is_leaf for x in args)


def _all_but_the_first(*inputs: Any) -> Any:
    return inputs[1:]
