"""Hears the calls that one thread makes outside any module, and puts them on a tape."""

import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from graphdbg.backends.protocol import Observer, Trouble
from graphdbg.backends.torch import hooks, private, trainers
from graphdbg.backends.torch.earlier import EarlierSteps
from graphdbg.backends.torch.environment import RandomState, environment, is_capturing
from graphdbg.backends.torch.functions import Traits, traits_of
from graphdbg.backends.torch.hooks import Proceed
from graphdbg.backends.torch.nests import tensors_of
from graphdbg.backends.torch.sites import CallStack
from graphdbg.backends.torch.step import OUR_MODES, ListeningMode, Step, StepCall
from graphdbg.backends.torch.suspects import Update, weights_of
from graphdbg.backends.torch.tape import Entry, Held, Kind, Tape

MOST_BYTES_ON_TAPE = 1 << 25
MOST_ENTRIES = 50_000
_SMALL_OPTIMIZER_BYTES = 1 << 20


class Scope(ListeningMode):
    """It holds one step at a time. While that step is inside a module, the mode is off."""

    def __init__(self, observer: Observer, earlier: EarlierSteps) -> None:
        super().__init__()
        self.observer, self.earlier = observer, earlier
        self.tape = Tape(earlier)
        self.step: Step | None = None
        self.is_paused = False
        self._listeners: list[Any] = []
        self._unscaled: tuple[int, Any] | None = None
        """The id of the loss that a GradScaler gave, and the loss that it was given."""
        self._optimizers: list[tuple[Update, FrameType, bool]] = []
        """The steps in progress, each with its frame and whether the mode is off for it."""
        self._first_node = 0

    @property
    def last_error(self) -> Exception | None:
        """What the last call on the tape raised, or else the observer since."""
        entries = self.tape.entries
        return (self.step and self.step.raised) or (entries[-1].error if entries else None)

    def listen(self) -> None:
        self._listeners = hooks.thread.listeners
        self._listeners.append(self)
        private.FUNCTION_MODES.add(self)
        hooks.thread.is_busy = False

    def stop_listening(self) -> None:
        self.is_paused = True  # on another thread, it may still be on the stack
        if self in self._listeners:
            self._listeners.remove(self)
        private.FUNCTION_MODES.remove(self)
        self._note_busy()

    def abandon(self) -> None:
        """In a forked process, to which the step in progress does not belong."""
        self.stop_listening()
        self.end(error=GeneratorExit())

    def begin(self, call: StepCall) -> Step | None:
        """None if the observer leaves this step alone."""
        with hooks.silenced(OUR_MODES):
            mode = self.observer.begin(call)
        if mode is not None:
            self._first_node = private.next_sequence_number()
            self.step = Step(call, mode, self.observer, self.tape, self.earlier)
        return self.step

    def end(self, result: Any = None, error: BaseException | None = None) -> None:
        step, self.step, self._unscaled = self.step, None, None
        if step is not None:
            try:
                step.finish(result, error)
            finally:
                with private.Quiet():
                    self.tape.restart()

    # What a subclass may add.

    def _before_work(self, module: Any, args: Any, kwargs: Any) -> None:
        """A forward pass begins or goes on, in this module or, with None, inline."""
        step, tape = self.step, self.tape
        if step is None:
            return
        is_long = tape.bytes_held > MOST_BYTES_ON_TAPE and step.went_backward
        if (step.has_updated or is_long or len(tape.entries) > MOST_ENTRIES) and step.can_forget:
            if step.has_updated or len(tape.entries) > MOST_ENTRIES or not tape.awaits_backward:
                step.check_now()
                with private.Quiet():
                    step.forget_so_far()

    def _after_module(self, entry: Entry, result: Any) -> None:
        pass

    def _on_bad_number(self, candidate: Any) -> None:
        pass

    def _after_update(self) -> None:
        pass

    def _takes(self, traits: Traits, args: Any) -> bool:
        """Whether an inline call goes on the tape."""
        return self.step is not None

    # The calls.

    @private.not_compiled
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if is_dynamo_compiling() or self.is_paused:
            return function(*args, **(kwargs or {}))
        callback = private.set_compiler_callback(None)
        try:
            return self._inline(function, args, kwargs or {}, sys._getframe(1))
        finally:
            private.set_compiler_callback(callback)

    def _inline(self, function: Any, args: Any, kwargs: Any, frame: FrameType) -> Any:
        traits = traits_of(function)
        if traits.is_question or traits.takes_numbers or traits.is_about_grad:
            result = function(*args, **kwargs)
            if traits.takes_numbers or isinstance(result, torch.Tensor):
                self._after_question(function, traits, args, result, frame)
            return result
        if traits.is_backward:  # the engine's hook takes it from here
            return function(*args, **kwargs)
        if private.is_building_a_graph() or private.in_backward() or is_capturing():
            return self.on_unwatched(None, frame, function, *args, **kwargs)
        if torch.is_grad_enabled() and not traits.is_conversion and any(map(_is_trainable, args)):
            self._before_work(None, args, kwargs)
        if not self._takes(traits, args):
            return self._paused(function, args, kwargs)
        if (step := self.step) is not None:
            if traits.is_collective:
                step.evidence.exchanges = True
                result = self._paused(function, args, kwargs)
                with step.trouble, private.Quiet():
                    around = environment(False, None)
                    self.tape.add_collective([args, kwargs], result, result is None, frame, around)
                return result
            if traits.adds_hook and self.tape.made(args[0]):
                step.trace_from_now("a hook is put on a tensor outside any module", is_late=True)
            if private.in_function_transform():
                step.trace_from_now("they use torch.func outside any module", is_late=False)
            if traits.adds_hook or private.in_function_transform():
                return self._paused(function, args, kwargs)
        result = self._taped(Kind.FUNCTION, function, function, args, kwargs, frame, traits)
        if step is not None and frame.f_code.co_filename == private.SCALER_FILE:
            self._note_scaler(step, function, args, result)
        return result

    def _after_question(
        self, function: Any, traits: Traits, args: Any, result: Any, frame: FrameType
    ) -> None:
        step = self.step
        if step is None or not isinstance(args[0], torch.Tensor):
            return
        bad = None
        with step.trouble, private.Quiet():
            if traits.is_about_grad:
                self.tape.note_gradient(result, args[0])
            elif traits.takes_numbers:
                if step.strategy.checks and not self._optimizers:
                    bad = step.note_taken(args[0], result, partial(CallStack, frame))
            elif not traits.is_copy:  # a view, such as `.T` or `.data`
                around = environment(result.requires_grad, None)
                self.tape.finish(
                    self.tape.add(Kind.FUNCTION, function, (args, {}), frame, around), result
                )
        if bad:
            self._on_bad_number(bad)

    def _note_scaler(self, step: Step, function: Any, args: Any, result: Any) -> None:
        if function is private.UPDATE_SCALE:  # also when the optimizer's step was skipped
            step.has_updated = True
            hooks.note_update()
        elif isinstance(result, torch.Tensor) and result.requires_grad:
            step.is_scaled, self._unscaled = True, (id(result), args[0])
        for held in self.tape.entries[-1].held if self.tape.entries else ():
            held.is_scratch = True

    def on_module(
        self, module: Any, frame: FrameType, proceed: Proceed, /, *args: Any, **kwargs: Any
    ) -> Any:
        if trainers.is_driver(module):
            self._before_work(module, args, kwargs)
            if self.step is not None:
                self.step.evidence.drivers[id(module)] = module
                self.step.evidence.exchanges |= trainers.is_data_parallel(module)
            return proceed(*args, **kwargs)
        self._before_work(module, args, kwargs)
        if self.step is None:
            return self._paused(proceed, args, kwargs)
        if private.in_function_transform():
            self.step.trace_from_now("they use torch.func outside any module", is_late=False)
            return self._paused(proceed, args, kwargs)
        return self._taped(Kind.MODULE, module, proceed, args, kwargs, frame)

    def on_function(
        self, function: Any, frame: FrameType, proceed: Proceed, /, *args: Any, **kwargs: Any
    ) -> Any:
        if torch.is_grad_enabled() and any(map(_is_trainable, args)):
            self._before_work(None, args, kwargs)
        if self.step is None:
            return self._paused(proceed, args, kwargs)
        callee = _passed_on if private.is_ddp_sink(function) else function.apply
        return self._taped(
            Kind.FUNCTION,
            callee,
            proceed,
            args[private.is_ddp_sink(function) :],
            kwargs,
            frame,
            given=args,
        )

    def on_graph(self, graph: Any, frame: FrameType, proceed: Proceed, /, *args: Any) -> Any:
        if any(isinstance(each, torch.nn.Parameter) or _is_trainable(each) for each in args):
            self._before_work(graph, args, {})
        if self.step is None:
            return self._paused(proceed, args, {})
        return self._taped(Kind.GRAPH, graph, proceed, args, {}, frame)

    def on_unwatched(
        self, _: Any, frame: FrameType, proceed: Proceed, /, *args: Any, **kwargs: Any
    ) -> Any:
        if is_capturing():
            self.observer.say_once(
                "cuda graph", "What runs in a CUDA graph is not checked or replayed."
            )
        return self._paused(proceed, args, kwargs)

    def on_batch(self, _: None, frame: FrameType, proceed: Proceed, /, *args: Any) -> Any:
        batch = self._paused(proceed, args, {})
        with private.Quiet():
            self.tape.name_feeds("batch", batch)
        return batch

    def on_backward(
        self, _: None, frame: FrameType, proceed: Proceed, /, *args: Any, **kwargs: Any
    ) -> Any:
        step = self._step_for_backward()
        if step is None:
            return self._paused(proceed, args, kwargs)
        roots, entry = tuple(args[0]), None
        with step.trouble, private.Quiet():
            around = environment(True, RandomState(with_others=False))
            entry = self.tape.add(
                Kind.BACKWARD, private.BACKWARD, ((roots, *args[1:]), kwargs), frame, around
            )
            scaled, loss = self._unscaled or (0, None)
            step.note_backward(
                entry,
                [loss if id(x) == scaled else x for x in roots if isinstance(x, torch.Tensor)],
            )
            self._after_reaching(step, self.tape.finish_backward(entry))
        self._unscaled = None
        try:
            return self._paused(proceed, args, kwargs)
        except Exception as error:
            if entry:
                entry.error = error
            raise
        finally:
            hooks.thread.backward_passes += self is self._listeners[0]
            if step.evidence.live and step.evidence.pass_starts:
                number = step.evidence.pass_starts[-1][1]
                step.evidence.pass_starts[-1] = (len(step.evidence.live.trace.events), number)

    def _step_for_backward(self) -> Step | None:
        return self.step

    def _after_reaching(self, step: Step, reached: list[Entry]) -> None:
        for entry in reached:
            if entry.kind in (Kind.MODULE, Kind.GRAPH):
                self.earlier.trained.add(entry.callee)
            strays = (held.tensor.grad_fn for held in entry.held if held.requires_grad)
            if any(
                node and private.forward_sequence_number(node) >= self._first_node
                for node in strays
            ):
                reason = (
                    "the loss uses a tensor that no call returned, such as one from a forward hook"
                )
                step.trace_from_now(reason, is_late=True)

    def _taped(
        self, kind: Kind, callee: Any, run: Proceed, args: Any, kwargs: Any, frame: FrameType,
        traits: Traits | None = None, given: Any = None,
    ) -> Any:  # fmt: skip
        step, tape, entry, written = self.step, self.tape, None, []
        trouble = step.trouble if step else Trouble()
        has_grad = torch.is_grad_enabled()
        is_whole = traits is None
        with trouble, private.Quiet():
            drawn = RandomState(with_others=is_whole) if traits is None or traits.may_draw else None
            entry = tape.add(kind, callee, (args, kwargs), frame, environment(has_grad, drawn))
            if traits and (traits.writes or "out" in kwargs or kwargs.get("inplace")):
                written = self._written_by(entry, args, kwargs)
        if step is not None and entry is not None:
            if not step.has_updated and step.went_backward and any(x.is_weight for x in written):
                with private.Quiet():
                    weights = tape.weights()
                step.before_update(weights, None)  # the program updates its weights by hand
                hooks.note_update()
            if (
                entry.module_state
                and torch.distributed.is_available()
                and torch.distributed.is_initialized()
            ):
                if any(map(trainers.needs_other_processes, entry.module_state.modules())):
                    step.trace_from_now("a module in them talks to other processes", is_late=False)
        if written:
            with trouble, private.Quiet():
                tape.before_write(written)
        collectives = private.collectives_made() if is_whole else 0
        try:
            result = self._paused(run, args if given is None else given, kwargs)
        except Exception as error:
            if entry is not None:
                entry.error = error
            raise
        if entry is not None:
            with trouble, private.Quiet():
                tape.finish(entry, result, written)
            if step is not None and is_whole and private.collectives_made() != collectives:
                step.evidence.exchanges = True
                step.trace_from_now("a module in them talks to other processes", is_late=True)
            if kind is not Kind.FUNCTION:
                self._after_module(entry, result)
        return result

    def _written_by(self, entry: Entry, args: Any, kwargs: Any) -> list[Held]:
        targets = tensors_of(kwargs["out"] if kwargs.get("out") is not None else args[:1])
        return [held for tensor in targets for held in self.tape.held_under(tensor)]

    def _paused(self, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        thread, was_paused = hooks.thread, self.is_paused
        was_busy, was_on = thread.is_busy, private.FUNCTION_MODES.remove(self)
        self.is_paused = True
        self._note_busy()
        try:
            return run(*args, **kwargs)
        finally:
            self.is_paused, thread.is_busy = was_paused, was_busy
            if was_on:
                private.FUNCTION_MODES.add(self)

    def _note_busy(self) -> None:
        listeners = hooks.thread.listeners
        hooks.thread.is_busy = bool(listeners) and all(each.is_paused for each in listeners)

    # The optimizer.

    def before_optimizer(self, optimizer: Any, frame: FrameType, closure: Any) -> Any:
        if self._optimizers:  # one that calls another, or its base class
            self._optimizers.append((self._optimizers[-1][0], frame, False))
            return closure
        step = self._step_for_update(closure is not None)
        if step is None:
            return closure
        update = Update(optimizer, CallStack(frame))
        if closure is None:
            step.before_update(weights_of(optimizer), update)
        # An optimizer of the program's own goes on the tape, if that is cheap, to be seen op by op.
        is_own = not type(optimizer).step.__module__.startswith("torch.")
        with private.Quiet():
            size = (
                sum(each.numel() * each.element_size() for each in weights_of(optimizer))
                if is_own
                else 0
            )
        is_opaque = not is_own or size > _SMALL_OPTIMIZER_BYTES or closure is not None
        self._optimizers.append((update, frame, is_opaque))
        if is_opaque:
            self._hear(False)
        return closure and partial(self._closure, closure, update)

    def _step_for_update(self, has_closure: bool) -> Step | None:
        return self.step

    def _hear(self, is_on: bool) -> None:
        self.is_paused = not is_on
        (private.FUNCTION_MODES.add if is_on else private.FUNCTION_MODES.remove)(self)
        if self.step is not None:
            self.step.screen_optimizer(is_on)

    def _closure(self, closure: Any, update: Update, *args: Any, **kwargs: Any) -> Any:
        in_progress, self._optimizers = self._optimizers, []
        self._hear(True)
        result = closure(*args, **kwargs)  # if it raises, the mode is as it should be afterwards
        if self.step is not None:
            self.step.before_update(weights_of(update.optimizer), update)
        self._optimizers = in_progress
        self._hear(False)
        return result

    def after_optimizer(self, optimizer: Any, frame: FrameType) -> None:
        if not self._optimizers or self._optimizers[-1][1] is not frame:
            return
        update, _, is_opaque = self._optimizers.pop()
        if is_opaque:
            self._hear(True)
        if self.step is not None and not self._optimizers:
            self.step.after_update(update, is_opaque)
            self._after_update()

    def recover(self, frame: FrameType) -> None:
        if not self._optimizers:
            return
        outer: FrameType | None = frame
        while outer is not None and outer is not self._optimizers[0][1]:
            outer = outer.f_back
        if outer is None:
            was_opaque, self._optimizers = self._optimizers[0][2], []
            if was_opaque:
                self._hear(True)


def _is_trainable(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.requires_grad and item.is_leaf


def _passed_on(*inputs: Any) -> Any:
    return inputs
