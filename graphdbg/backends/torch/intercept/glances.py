"""Puts off the step of an evaluation until something in it needs one.

A policy in reinforcement learning is called once for each move, and beginning and ending a step
would take longer than that call. So the call only goes in the call log, and its results get a quick
look. The step is begun late at a bad value, a decision, an error or the like. If none comes before
the next forward pass, the observer just counts the call.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

import torch

from graphdbg.backends.execution import Trouble
from graphdbg.backends.protocol import Observer
from graphdbg.backends.shared.arguments import by_name
from graphdbg.backends.torch import measuring, private
from graphdbg.backends.torch.check.hidden_nans import holds_no_float, probed
from graphdbg.backends.torch.containers import tensors_in
from graphdbg.backends.torch.earlier_steps import EarlierSteps
from graphdbg.backends.torch.integrations import layers, trainers
from graphdbg.backends.torch.intercept import patches
from graphdbg.backends.torch.intercept.call_log.entries import CallKind
from graphdbg.backends.torch.intercept.call_log.environment import RandomState, environment
from graphdbg.backends.torch.intercept.call_logger import start_watching
from graphdbg.backends.torch.intercept.calls import FoundCall
from graphdbg.backends.torch.intercept.function_mode import Heard, thread
from graphdbg.backends.torch.intercept.step_finder import StepFinder
from graphdbg.backends.torch.step import Step


class GlancingFinder(StepFinder):
    def on_module(self, module: Any, heard: Heard) -> Any:
        if not torch.is_grad_enabled() and module in self.earlier.with_weights:
            self._end_if_over(module)
            if self.step is None and self._can_glance_at(module):
                self._is_evaluation = True
                # Kept in the log, the next observation needs neither a look nor a copy.
                batch = self.glanced and heard.args and self.log.take_batch(heard.args[0])
                self._count_the_glance(module)
                if batch:
                    self.log.put_back(batch)
                return self._glance(module, heard)
        return super().on_module(module, heard)

    def _can_glance_at(self, module: Any) -> bool:
        earlier = self.earlier
        is_special = earlier.need_tracing or module in earlier.tested or trainers.is_driver(module)
        is_plain = private.is_plain_eager() and not private.is_in_a_job()
        return is_plain and not (is_special or earlier.unread) and self.observer.minds_only_faults()

    def _glance(self, module: Any, heard: Heard) -> Any:
        entry = None
        with private.Unheard(), Trouble():
            around = environment(False, RandomState(with_others=True))
            entry = self.log.add_code(CallKind.MODULE, module, heard, around)
        if entry is None or entry.snapshot is None:
            return super().on_module(module, heard)
        self.glanced = (module, heard.args, heard.kwargs)
        is_probed = False
        try:
            if entry.snapshot.held or self.log.awaits_backward:
                step, self._is_evaluation = self.late_step(), False
                return self._run_entry(step, entry, heard) if step else self.paused(heard)
            with Trouble():
                heard, is_probed = probed(entry, heard, self.earlier, self.observer)
            result = self._run(entry, heard)
        except Exception as error:
            if entry.has_raised:
                self.end(error=error)
            raise
        is_healthy = False
        with private.Unheard(), Trouble():
            self.log.finish(entry, result)
            results = tensors_in(result, is_a_result=True)
            has_floats = any(map(torch.Tensor.is_floating_point, results))
            is_healthy = has_floats and measuring.are_finite(results)
        if not is_healthy and (step := self.late_step()):
            with step.internal():
                if holds_no_float(result):
                    self._note_integers(step, entry, is_probed)
            self.after_forward(entry, result)
        return result

    def late_step(self) -> Step | None:
        if self.glanced:
            (module, args, kwargs), self.glanced = self.glanced, None
            given = by_name(layers.forward_of(module), args, kwargs)
            self.begin(FoundCall(given, self._give_way), is_past=True)
        return self.step

    def _count_the_glance(self, next_module: Any = None) -> None:
        glanced, self.glanced = self.glanced is not None, None
        if glanced:
            self.observer.count_call()
            self.earlier.count += 1
        self.check_between_steps()
        if glanced:
            self._calls_between_steps = 0
            self._keep_what_made_a_fault(next_module, has_trained=False)
            with private.Unheard(), Trouble():
                self.restart_log(next_module)

    def _open(self, given: dict[str, Any], module: Any = None) -> None:
        if self.glanced:
            self._count_the_glance(module)
        super()._open(given)

    def stop_listening(self) -> None:
        super().stop_listening()
        if self.glanced:
            self._count_the_glance()


def find_steps(observer: Observer) -> Callable[[], None]:
    """On every thread, until the function that it returns is called."""
    finders: WeakKeyDictionary[GlancingFinder, threading.Thread] = WeakKeyDictionary()
    earlier = EarlierSteps()

    def join() -> GlancingFinder:
        finder = GlancingFinder(observer, earlier)
        finder.listen()
        finders[finder] = threading.current_thread()
        return finder

    def stop() -> None:
        own = thread.joined.pop(join, None)
        for finder in list(finders):
            finder.stop_listening()
            if finder.step and not finders[finder].is_alive():
                finder.step.stop_tracing()  # or compiled code would stay eager for good
        if own is not None:
            own.check_between_steps(may_wait=False)

    undoing = ExitStack()
    undoing.callback(start_watching(observer, earlier))
    undoing.callback(stop)
    undoing.callback(patches.listen_on_every_thread(join))
    return undoing.close
