"""Logs the torch functions that one thread calls outside any module."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import grad
from torch.compiler import is_dynamo_compiling

from graphdbg.backends.protocol import Observer
from graphdbg.backends.shared.callers import (
    call_from,
    caller_like,
    drop_disguised_frame,
    programs_frame,
)
from graphdbg.backends.torch import errors, inline_calls, private
from graphdbg.backends.torch.check.candidates import Candidate
from graphdbg.backends.torch.check.decisions import Decisions
from graphdbg.backends.torch.containers import is_bad, tensors_in
from graphdbg.backends.torch.earlier_steps import EarlierSteps
from graphdbg.backends.torch.integrations import trainers
from graphdbg.backends.torch.intercept.call_log.arguments import Unrepeatable
from graphdbg.backends.torch.intercept.call_log.entries import GRADIENTS, Entry, External
from graphdbg.backends.torch.intercept.call_log.environment import RandomState, environment
from graphdbg.backends.torch.intercept.call_log.log import CallLog
from graphdbg.backends.torch.intercept.filling import FillingLoop
from graphdbg.backends.torch.intercept.function_mode import (
    Heard,
    PausableMode,
    repair_after_interrupt,
)
from graphdbg.backends.torch.intercept.function_traits import Traits, known, traits_of
from graphdbg.backends.torch.intercept.hooks import LoggedHook
from graphdbg.backends.torch.internal import Internal
from graphdbg.backends.torch.step import Step

if TYPE_CHECKING:
    from graphdbg.backends.torch.intercept.optimizers import OptimizerFollower

IN_A_DEVICE_GRAPH = "What runs in a CUDA graph is not checked."
_NO_KEYWORDS: dict[str, Any] = {}
_TRANSFORMS = "they use torch.func or forward-mode gradients outside any module"


class InlineLogger(PausableMode):
    optimizers: "OptimizerFollower"

    def __init__(self, observer: Observer, earlier: EarlierSteps) -> None:
        super().__init__()
        self.observer, self.earlier = observer, earlier
        self.log = CallLog(earlier)
        self.step: Step | None = None
        self.filling = FillingLoop(self)
        self._is_in_a_transform = False
        self.glanced: tuple[Any, Any, Any] | None = None
        """The module and arguments of a logged evaluation whose step has not been begun."""

    def stop_listening(self) -> None:
        self.filling.end()
        self.log.stop_sharing()
        super().stop_listening()

    def after_interrupt(self) -> None:
        self.filling.end()
        self.optimizers.in_progress = None
        super().after_interrupt()

    # A logger that finds its own steps overrides these.

    def before_forward(self, callee: Any, heard: Heard) -> None:
        """A forward pass begins or goes on: in a module, in a graph, or with None inline."""
        if self.step is not None:
            self.step.before_forward()

    def late_step(self) -> Step | None:
        """The step, begun now if that has been put off."""
        return self.step

    def on_bad_number(self, candidate: Candidate) -> None:
        pass

    def on_error(self, error: Exception) -> None:
        """A logged call has raised. The program may catch that."""

    def make_room(self) -> None:
        if self.step is not None:
            self.step.shorten(is_forced=True)

    def logs_between_steps(self, traits: Traits, args: Any) -> bool:
        return False

    def after_call_before_steps(self, traits: Traits, args: Any, result: Any) -> None:
        pass

    # The calls.

    @private.not_compiled
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if is_dynamo_compiling() or self.is_paused:
            return function(*args, **(kwargs or {}))
        traits = known.get(function)
        if traits is not None:
            if traits.job == "describes":
                return function(*args, **kwargs) if kwargs else function(*args)
            if traits.changes_nothing and not (types or kwargs) and traits.changes_nothing(*args):
                return args[0]
        callback = private.set_compiler_callback(None)
        try:
            traits, kwargs = traits or traits_of(function), kwargs or _NO_KEYWORDS
            if traits.gives_a_gradient and not types and args[0].is_leaf:
                result = function(*args)  # clipping asks for each weight's several times
                if self.step and result is not None:
                    self.log.note_gradient(result, args[0])
                return result
            frame = programs_frame(sys._getframe(1)) if traits.is_python else sys._getframe(1)
            if traits.is_usual and (self.step or self.glanced) and private.is_plain_eager():
                drawn = RandomState(with_others=False) if traits.may_draw else None
                around = environment(is_grad_enabled(), drawn)
                entry = self.log.add_usual(function, args, kwargs, frame, around)
                return self._compute(function, traits, args, kwargs, frame, entry)
            if traits.job == "computes" and private.is_plain_eager():
                return self._compute(function, traits, args, kwargs, frame)
            return self._do_other_job(function, traits, args, kwargs, frame)
        except KeyboardInterrupt:
            repair_after_interrupt()
            raise
        finally:
            private.set_compiler_callback(callback)

    def _compute(
        self,
        function: Any,
        traits: Traits,
        args: Any,
        kwargs: Any,
        frame: FrameType,
        entry: Entry | None = None,
    ) -> Any:
        """This runs for each small op, where a few microseconds double the program's time."""
        written: Sequence[External] = ()
        if entry is None:
            entry, written = self._add_with_care(function, traits, args, kwargs, frame)
        self.is_paused = True
        try:
            result = caller_like(frame)(function, args, kwargs)
        except Exception as error:
            drop_disguised_frame(error)
            self._note_error(entry, error)
            raise
        finally:
            self.is_paused = self not in self._listeners
        try:
            if entry:
                self.log.finish(entry, result, written)
                if traits.may_decide and not (
                    type(result) is Tensor and result.is_floating_point()
                ):
                    self._after_possible_decision(traits, entry, args, result, frame)
                if (entry.lineage & GRADIENTS or function is grad) and self.step:
                    inline_calls.after_gradients(self.step, traits, entry, args, result)
                if traits.name == "clone" and self.glanced and trainers.is_logging(function, frame):
                    self.late_step()
                if (entry.held or traits.may_be_a_helpers) and self.step:
                    inline_calls.after_helpers_call(self.step, entry, args, result, frame)
            if not (self.earlier.count or self.step):
                self.after_call_before_steps(traits, args, result)
            if traits.fills and entry and not (entry.environment.has_grad or kwargs):
                self.filling.note(traits, args, frame)
            elif self.filling.calls:
                self.filling.end()
        except Exception as trouble:
            self._note_trouble(trouble)
        return result

    def _add_with_care(
        self, function: Any, traits: Traits, args: Any, kwargs: Any, frame: FrameType
    ) -> tuple[Entry | None, Sequence[External]]:
        """Gives the entry if the call is logged, and the old tensors that it will write to."""
        self._bound_the_log()
        has_grad = is_grad_enabled()
        if has_grad and not traits.is_conversion and takes_a_weight(args):
            self.before_forward(None, Heard(function, args, kwargs, frame))
        step, entry = self.late_step() if traits.tests else self.step, None
        written: Sequence[External] = ()
        given = args or tuple(kwargs.values())  # `nn.init` passes its tensor by keyword
        try:
            if step or self.glanced or self.logs_between_steps(traits, given):
                drawn = RandomState(with_others=False) if traits.may_draw else None
                entry = self.log.add(function, args, kwargs, frame, environment(has_grad, drawn))
                if traits.writes or "out" in kwargs or kwargs.get("inplace"):
                    written = self._before_write(entry, traits, given, kwargs)
        except Exception as trouble:
            self._note_trouble(trouble)
        if step and entry and (written or not traits.is_usual):
            inline_calls.before(step, traits, entry, args, written, frame)
        return entry, written

    def _after_possible_decision(
        self, traits: Traits, entry: Entry, args: Any, result: Any, frame: FrameType
    ) -> None:
        # After a backward pass come the metrics, whose NaNs the loss has shown already.
        is_a_target = entry.from_weights and not entry.environment.has_grad
        is_a_metric = self.step and self.step.is_past_backward and not is_a_target
        if (entry.sources or entry.held) and not (is_a_metric or entry.from_gradients):
            with private.Quiet():
                decisions = Decisions(self.earlier)
                probes = decisions.probe() if decisions.note(traits, args, result, frame) else []
            if probes and (step := self.late_step()):
                step.checker.note_decisions(probes)

    def _before_write(self, entry: Entry, traits: Traits, args: Any, kwargs: Any) -> list[External]:
        targets = tensors_in(args[0] if args and kwargs.get("out") is None else kwargs.get("out"))
        written = self.log.before_write(targets)
        if self.step and not written:
            self.step.checker.known_finite.clear()  # a write through `.data` leaves no other sign
        if written and entry.from_updated_weights and (not self.step or self.step.has_updated):
            self.log.note_following_weights(targets, is_partial=traits.name == "setitem")
        return written

    def _note_trouble(self, trouble: Exception) -> None:
        if self.step:
            with self.step.internal():
                raise trouble

    def _do_other_job(
        self, function: Any, traits: Traits, args: Any, kwargs: Any, frame: FrameType
    ) -> Any:
        job = traits.job
        if job in ("describes", "passes"):
            return call_from(frame, function, *args, **kwargs)
        if self.filling.calls:
            self.filling.end()
        if job in ("takes", "asks", "grad", "points"):
            result = call_from(frame, function, *args, **kwargs)
            if job in ("grad", "points"):
                self._after_other_look(traits, args, result, frame)
            elif self.step or (self.glanced and (job == "asks" or is_bad(result))):
                self._after_look(traits, args, result, frame)
            return result
        self.late_step()
        heard = Heard(partial(call_from, frame, function), args, kwargs, frame)
        if private.is_building_a_graph() or private.in_backward() or private.is_capturing():
            return self.on_unwatched(None, replace(heard, proceed=function))
        was_in_a_transform, self._is_in_a_transform = (
            self._is_in_a_transform,
            private.in_function_transform(),
        )
        if self._is_in_a_transform:
            goes_on = bool(self.step) and not was_in_a_transform
            begins = goes_on or (is_grad_enabled() and takes_a_weight(args))
            return self._in_a_transform(function, heard, begins)
        if job == "computes":
            return self._compute(function, traits, args, kwargs, frame)
        step = self.step
        if step and job == "hooks" and self.log.made(args[0]):
            hook = LoggedHook(args[1])
            heard = replace(heard, args=(args[0], hook))
            with step.internal():
                self.log.add(hook.register_again, args[:1], None, frame, environment(True, None))
        result = self.paused(heard)
        if step and job == "talks":
            step.note_exchange()
            with step.internal():
                self.log.add_collective([args, heard.kwargs], result, heard.frame)
        return result

    def _in_a_transform(self, function: Any, heard: Heard, begins: bool) -> Any:
        """Of torch.func. Its tensors are wrappers, so only a trace can follow them.

        With `begins`, a forward pass may begin here.
        """
        if begins:
            with private.outside_transforms():
                self.before_forward(function, heard)
        if self.step:
            self.step.trace_from_now(_TRANSFORMS, is_late=False)
        result = self.paused(heard)
        if self.step and function is torch.autograd.grad:
            with private.outside_transforms(), self.step.internal():
                inline_calls.after_gradients_in_a_transform(
                    self.step, heard.args[0], result, heard.frame
                )
        return result

    def _after_other_look(self, traits: Traits, args: Any, result: Any, frame: FrameType) -> None:
        if traits.job == "points":
            made = self.log.made(args[0])
            if made and "empty" in getattr(made.entry.callee, "__name__", ""):
                with Internal():
                    self.log.add(_unseen_kernel, args, None, frame, made.entry.environment)
        elif self.step and result is not None:
            self.log.note_gradient(result, args[0])
        elif self.step and traits.writes and args[1] is None:
            self.step.note_dropped_gradients()

    def _after_look(self, traits: Traits, args: Any, result: Any, frame: FrameType) -> None:
        if (step := self.late_step()) is None:
            return
        is_taken = traits.job == "takes" and not self.optimizers.in_progress
        step.checker.note_question(args, frame, is_a_branch=traits.name == "bool")
        bad = None
        if is_taken and (step.record.live or is_bad(result)):
            with step.internal():
                bad = step.checker.note_taken(args[0], result, frame)
        if bad:
            self.on_bad_number(bad)

    def _bound_the_log(self) -> None:
        if self.log.may_be_full and not self.optimizers.in_progress:
            is_full = False
            with Internal():
                is_full = self.log.is_full()
            if is_full:
                self.late_step()
                self.make_room()

    def on_unwatched(self, _: Any, heard: Heard) -> Any:
        return self.on_device_graph(None, heard) if private.is_capturing() else self.paused(heard)

    def on_device_graph(self, _: Any, heard: Heard) -> Any:
        self.observer.say_once("cuda graph", IN_A_DEVICE_GRAPH)
        return self.paused(heard)

    def _note_error(self, entry: Entry | None, error: Exception) -> None:
        # The error is not kept, since its traceback holds the tensors of the failed call.
        if entry is not None:
            entry.has_raised = True
        self.late_step()
        if errors.is_out_of_memory(error):
            self.log.make_full()
        self.on_error(error)


def _unseen_kernel(tensor: Any) -> None:
    """Going on, a replay would blame the memory that the kernel has filled for being unset."""
    raise Unrepeatable("a kernel outside any module or autograd function wrote to a tensor")


def takes_a_weight(args: Any) -> bool:
    """One that is being trained."""
    for each in args:  # noqa: SIM110
        if isinstance(each, Tensor) and each.requires_grad and each.is_leaf:
            return True
    return False
