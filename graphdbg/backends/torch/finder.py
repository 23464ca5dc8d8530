"""Finds the steps of a program that does not say where they begin and end.

A step begins with a forward pass, and ends with the update that follows. A call of a model that
needs no gradient, as in evaluation and generation, is a step of its own.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch

from graphdbg.backends.protocol import Observer
from graphdbg.backends.torch import hooks, private
from graphdbg.backends.torch.earlier import EarlierSteps
from graphdbg.backends.torch.functions import Traits
from graphdbg.backends.torch.hooks import Proceed
from graphdbg.backends.torch.naming import by_name
from graphdbg.backends.torch.nests import named_tensors
from graphdbg.backends.torch.scope import MOST_BYTES_ON_TAPE, MOST_ENTRIES, Scope
from graphdbg.backends.torch.step import FoundCall, Step
from graphdbg.backends.torch.suspects import Candidate, Role
from graphdbg.backends.torch.tape import Entry, Made

_MOST_IDLE_CALLS = 256
"""Between steps, so many calls are kept, since they may have made the next batch."""


class Finder(Scope):
    def __init__(self, observer: Observer, earlier: EarlierSteps) -> None:
        super().__init__(observer, earlier)
        self._idle_calls = 0
        self._is_evaluation = False
        self._untrained_calls: list[Entry] = []

    def _open(self, module: Any = None, args: Any = (), kwargs: Any = None) -> None:
        is_module = isinstance(module, torch.nn.Module) and not isinstance(
            module, torch.fx.GraphModule
        )
        given = by_name(module.forward, args, kwargs or {}) if is_module else {}
        self._idle_calls, self._is_evaluation, self._untrained_calls = 0, False, []
        if step := self.begin(FoundCall(given, self._give_way)):
            step.counts_inline_state, step.evidence.sums_losses = False, True

    def _give_way(self) -> None:
        if not self.is_paused:
            self.end()

    def _before_work(self, module: Any, args: Any, kwargs: Any) -> None:
        if isinstance(module, torch.nn.Module) and not _has_weights(module):
            return  # a loss, a metric or a transform
        if self.step is not None and self._is_over(self.step):
            self.end()
        if self.step is None:
            self._open(module, args, kwargs)
        else:
            super()._before_work(module, args, kwargs)
            if isinstance(module, torch.nn.Module) and not isinstance(module, torch.fx.GraphModule):
                with private.Quiet():
                    self.tape.name_feeds("input", [*args, *kwargs.values()])

    def _is_over(self, step: Step) -> bool:
        tape = self.tape
        if self._optimizers:
            return False
        if step.has_updated or step.raised or len(tape.entries) > MOST_ENTRIES:
            return True
        if self._is_evaluation or (
            tape.entries and not torch.is_grad_enabled() and tape.module_states
        ):
            return not tape.awaits_backward
        # A model may be evaluated without `no_grad`. Then its results die with no backward pass.
        calls = self._untrained_calls
        is_time_to_look = len(calls) > 1 and not len(calls) & (len(calls) - 1)
        is_long = tape.bytes_held > MOST_BYTES_ON_TAPE and not step.went_backward
        if is_time_to_look or is_long:
            first = (
                calls[0] if calls else next((x for x in tape.entries if x.awaits_backward), None)
            )
            return first is not None and tape.is_abandoned(first)
        return False

    def _after_module(self, entry: Entry, result: Any) -> None:
        step = self.step
        has_weights = entry.module_state.has_weights if entry.module_state else entry.from_weights
        is_trained = entry.awaits_backward and entry.callee in self.earlier.trained
        if step is None or not has_weights or is_trained or not step.strategy.checks:
            return
        results, is_evaluation = [], False
        with step.trouble, private.Quiet():
            named = named_tensors("result", result)
            results = [step.candidate(Role.RESULT, name, x, entry.stack) for name, x in named]
            is_evaluation = not (entry.awaits_backward or self.tape.awaits_backward)
        if is_evaluation:
            self._is_evaluation = True
            step.check_now(results)
        else:
            self._untrained_calls.append(entry)
            step.unjudged += results

    def _on_bad_number(self, candidate: Candidate) -> None:
        """With no loss to go by, a number that comes from the model is the result."""
        step, slot = self.step, candidate.slot
        is_models = isinstance(slot, Made) and slot.entry.from_weights
        if step and is_models and not (step.went_backward or step.has_updated):
            if self.tape.awaits_backward and not self._is_evaluation:
                step.unjudged.append(candidate)
            else:
                step.check_now([candidate])

    def _takes(self, traits: Traits, args: Any) -> bool:
        if self.step is not None:
            return True
        self._idle_calls += 1
        with private.Quiet():
            is_plain = not (
                traits.is_collective or traits.adds_hook or private.in_function_transform()
            )
            is_own = not traits.writes or (args and self.tape.made(args[0]) is not None)
            is_short = (
                self._idle_calls <= _MOST_IDLE_CALLS and self.tape.bytes_held <= MOST_BYTES_ON_TAPE
            )
            if self.tape.entries and not (is_own and is_short):
                self.tape.restart()
        return bool(is_plain and is_own and is_short)

    def _step_for_backward(self) -> Step | None:
        if self.step is None:
            self._open()
        self._untrained_calls.clear()
        self._is_evaluation = False
        return self.step

    def _step_for_update(self, has_closure: bool) -> Step | None:
        if has_closure and self.step is not None and (self.step.has_updated or self._is_evaluation):
            self.end()
        if self.step is None:
            self._open()
        return self.step

    def _after_update(self) -> None:
        if len(self.earlier.optimizers) > 1 and self.step is not None:
            self.step.check_now()  # another optimizer may step on the same gradients
        else:
            self.end()

    def on_module(
        self, module: Any, frame: FrameType, proceed: Proceed, /, *args: Any, **kwargs: Any
    ) -> Any:
        if private.is_replica(module):
            return self._paused(proceed, args, kwargs)
        try:
            return super().on_module(module, frame, proceed, *args, **kwargs)
        except Exception as error:
            if self.tape.entries and self.tape.entries[-1].error is error:
                self.end(error=error)
            raise


def _has_weights(module: Any) -> bool:
    if isinstance(module, torch.fx.GraphModule):
        return True
    return next(module.parameters(), None) is not None or next(module.buffers(), None) is not None


def find_steps(observer: Observer) -> Callable[[], None]:
    """On every thread, until the function that it returns is called."""
    finders: list[tuple[int, Finder]] = []
    earlier = EarlierSteps()

    def join() -> Finder:
        finder = Finder(observer, earlier)
        finder.listen()
        finders[:] = [
            each for each in finders if each[0] in {t.ident for t in threading.enumerate()}
        ]
        finders.append((threading.get_ident(), finder))
        return finder

    def stop() -> None:
        for _, finder in finders:
            finder.stop_listening()
        hooks.thread.joined.pop(join, None)

    undoing = ExitStack()
    undoing.callback(hooks.install())
    undoing.callback(stop)
    undoing.callback(hooks.listen_on_every_thread(join))
    return undoing.close
