"""Steps in where a program enters a module, `backward`, an optimizer or a compiled graph.

The patches are in place while anything needs them, and do nothing on a thread with no listener.
"""

import inspect
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial, wraps
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_dynamo_compiling

from graphdbg.backends.execution import Trouble
from graphdbg.backends.shared.callers import call_from
from graphdbg.backends.shared.imports import when_imported
from graphdbg.backends.shared.patches import Installation, patch
from graphdbg.backends.torch import private
from graphdbg.backends.torch.check.hidden_nans import (
    has_a_decision,
    hide_from_dynamo,
    patch_deciding_methods,
    say_of_compiled_decision,
)
from graphdbg.backends.torch.integrations import layers, trainers
from graphdbg.backends.torch.intercept.distributions import patch_distributions
from graphdbg.backends.torch.intercept.function_mode import (
    Heard,
    repair_after_interrupt,
    steps_going_backward,
    thread,
)

if TYPE_CHECKING:
    from graphdbg.backends.torch.intercept.call_logger import CallLogger as Listener


@dataclass(eq=False)
class CompiledGraph:
    """Part of a compiled function that is called outside any module."""

    graph: Any
    """As dynamo captured it."""
    compiled: Callable[..., Any]


_joiners: list[Callable[[], "Listener"]] = []
"""Each gives a listener for a thread that turns out to use PyTorch."""
unheard_update_checks: dict[object, Callable[[Any], None]] = {}
"""Each is given an optimizer that is about to step outside any run."""
before_saving: list[Callable[[object], None]] = []
"""Each reads the checks that are still on a device, so that no spoilt weights are saved.

It is given the line that asks for a state dict, or None if a file is about to be written.
"""


def listen_on_every_thread(join: Callable[[], "Listener"]) -> Callable[[], None]:
    _joiners.append(join)
    _join()
    return partial(_joiners.remove, join)


def _after_fork() -> None:
    """The step in progress belongs to the parent."""
    for listener in list(thread.listeners):
        listener.abandon()
    thread.joined.clear()
    thread.is_silenced, thread.backward_passes = False, 0
    thread.prober = thread.decisions = None
    callers = traceback.walk_stack(sys._getframe())
    if any(frame.f_code.co_filename == private.LOADER_FILE for frame, _ in callers):
        # A data loader's worker is left alone, and pays nothing.
        _joiners.clear()
        _installed.undo()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _join() -> None:
    for join in _joiners:
        if join not in thread.joined and not torch.utils.data.get_worker_info():
            thread.joined[join] = join()


def _listeners(frame: FrameType) -> list["Listener"]:
    found: list[Listener] = []
    if thread.is_silenced or private.in_backward():
        return found
    if _joiners:
        _join()
    for each in thread.listeners:
        if each.optimizers.in_progress:
            each.optimizers.recover(frame)
        if each.filling.calls:
            each.filling.end()
        if not each.is_paused:
            found.append(each)
    return found


@private.not_compiled
def _resumed(callback: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    private.set_compiler_callback(callback)
    try:
        return function(*args, **kwargs)
    finally:
        private.set_compiler_callback(None)


def resuming(callback: Any, function: Any) -> Any:
    """The function, with dynamo switched back to what it did before our own work began."""
    return function if callback is None else partial(_resumed, callback, function)


@private.not_compiled
def outside_compiler(work: Any, /, *args: Any) -> Any:
    """`work` is first given what switches dynamo back on for a function of the program's."""
    callback = private.set_compiler_callback(None)
    try:
        return work(partial(resuming, callback), *args)
    except KeyboardInterrupt:
        repair_after_interrupt()
        raise
    finally:
        private.set_compiler_callback(callback)


@private.not_compiled
def tell(event: str, subject: Any, function: Any, args: Any, kwargs: Any) -> Any:
    """Calls the function through each listener. Dynamo is kept from compiling any of them."""
    callback = private.set_compiler_callback(None)
    try:
        frame = sys._getframe(2)
        if callback is not None:
            function = resuming(callback, function)
        heard = Heard(partial(call_from, frame, function), args, kwargs, frame)
        listeners = _listeners(frame)
        if not listeners:
            return heard.make()
        if private.is_building_a_graph() or private.is_capturing():
            event = "on_unwatched"
        while len(listeners) > 1:
            heard = heard.through(getattr(listeners.pop(), event), subject)
        return getattr(listeners[0], event)(subject, heard)
    except KeyboardInterrupt:
        repair_after_interrupt()
        raise
    finally:
        private.set_compiler_callback(callback)


def _patch_modules(undoing: ExitStack) -> None:
    original = torch.nn.Module.__call__
    is_plain = original is private.PLAIN_CALL

    @private.not_compiled
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(self, *args, **kwargs)
        if thread.is_busy:
            prober = thread.prober
            if prober is not None and (prober.current or type(self) in prober.wanted):
                return prober.call(self, original, (self, *args), kwargs)
            if is_plain:  # this frame takes the place of PyTorch's own
                return (private.compiled_call_of(self) or private.call_of(self))(*args, **kwargs)
            return original(self, *args, **kwargs)
        if thread.is_silenced:  # a replay, which must not talk to other processes
            while trainers.is_data_parallel(self):
                self = self.module
            return original(self, *args, **kwargs)
        # The step of a compiled stand-in must begin outside the compiled code.
        inner = private.compiled_from(self)
        if inner is not None and (as_step := getattr(type(inner), "_graphdbg_as_step", None)):
            call = partial(tell, "on_module", self, partial(original, self))
            return as_step(inner, inner.forward, lambda *a, **k: call(a, k), args, kwargs)
        if not (thread.listeners or _joiners):
            return original(self, *args, **kwargs)
        return tell("on_module", self, partial(original, self), args, kwargs)

    patch(undoing, torch.nn.Module, "__call__", __call__)


def _patch_functions(undoing: ExitStack) -> None:
    owner, name = private.CUSTOM_FUNCTION
    inherited = inspect.getattr_static(owner, name)

    @private.not_compiled
    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        original = inherited.__get__(None, cls)
        if is_dynamo_compiling() or thread.is_busy or not thread.listeners:
            return original(*args, **kwargs)
        return tell("on_function", cls, original, args, kwargs)

    patch(undoing, owner, name, classmethod(apply))


def patch_plainly(undoing: ExitStack, place: tuple[Any, str], event: str) -> None:
    original = getattr(*place)

    @private.not_compiled
    def patched(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or thread.is_busy or not (thread.listeners or _joiners):
            return original(*args, **kwargs)
        return tell(event, None, original, args, kwargs)

    patch(undoing, *place, wraps(original)(patched))


def _patch_saving(undoing: ExitStack, owner: Any, name: str) -> None:
    original = getattr(owner, name)

    @private.not_compiled
    def patched(*args: Any, **kwargs: Any) -> Any:
        if not (is_dynamo_compiling() or thread.is_busy or thread.is_silenced):
            frame = sys._getframe(1)
            for catch_up in list(before_saving):
                catch_up(None if owner is torch else (frame.f_code, frame.f_lineno))
        return original(*args, **kwargs)

    patch(undoing, owner, name, wraps(original)(patched))


def _patch_compiler(undoing: ExitStack) -> None:
    module, class_name, name = private.GRAPH_COMPILER
    owner = getattr(sys.modules[module], class_name)
    original, initialize = getattr(owner, name), owner.__init__
    hide_from_dynamo(is_compiling=False)

    @wraps(initialize)
    def begin_graph(*args: Any, **kwargs: Any) -> None:
        hide_from_dynamo(is_compiling=True)
        initialize(*args, **kwargs)

    @wraps(original)
    def compile_graph(output: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        compiled = original(output, graph, *args, **kwargs)
        thread.graphs_compiled += 1
        if thread.prober is not None:  # without that mode, dynamo would compile the code again
            thread.prober.stay_in_this_module()
        with Trouble():
            if thread.listeners and has_a_decision(graph):
                say_of_compiled_decision(thread.listeners[-1].observer)
        # Inside a module the whole call is logged. Dynamo keeps the two cases apart.
        if all(each.is_paused for each in thread.listeners):
            return compiled
        both = CompiledGraph(graph, compiled)
        return lambda *inputs: tell("on_graph", both, compiled, inputs, {})

    patch(undoing, owner, name, compile_graph)
    patch(undoing, owner, "__init__", begin_graph)
    # Told that ours is the plain call, dynamo traces and guards a module as it would alone.
    module, name = private.PLAIN_MODULE_CALL
    if hasattr(sys.modules.get(module), name):
        patch(undoing, sys.modules[module], name, torch.nn.Module.__call__)


def _optimizer_frame() -> FrameType:
    """Of the wrapper that calls an optimizer's hooks and its step."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename != private.OPTIMIZER_FILE:
        frame = frame.f_back
    return frame


def before_update(optimizer: Any, frame: FrameType, closure: Any) -> Any:
    """Returns the closure to use. `frame` lasts for as long as the update."""
    if private.in_backward() and steps_going_backward:
        for step in list(steps_going_backward):
            step.note_update_in_backward(optimizer, frame)
        return closure
    if not (thread.listeners or _joiners):
        for look in list(unheard_update_checks.values()):
            look(optimizer)
        return closure
    for listener in _listeners(frame):
        closure = listener.optimizers.begin(optimizer, frame, closure)
    return closure


def after_update(frame: FrameType) -> None:
    try:
        for listener in list(thread.listeners):
            listener.optimizers.end(frame)
    finally:
        thread.note_update()


@private.outside_graphs
def _before_optimizer(optimizer: Any, args: Any, kwargs: Any) -> Any:
    """`args` begins with the optimizer."""
    if private.is_capturing():
        return None
    by_position = len(args) > 1 and callable(args[1])
    given = args[1] if by_position else kwargs.get("closure")
    try:
        closure = before_update(optimizer, _optimizer_frame(), given)
    except KeyboardInterrupt:
        repair_after_interrupt()
        raise
    if closure is given:
        return None
    return (
        ((args[0], closure, *args[2:]), kwargs)
        if by_position
        else (args, {**kwargs, "closure": closure})
    )


@private.outside_graphs
def _after_optimizer(optimizer: Any, args: Any, kwargs: Any) -> None:
    try:
        if not thread.is_silenced:
            after_update(_optimizer_frame())
    except KeyboardInterrupt:
        repair_after_interrupt()
        raise


def _patch_collectives(undoing: ExitStack) -> None:
    """Older releases do not show them to a function mode."""

    def shown(original: Any) -> Any:
        @wraps(original)
        def collective(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not private.has_function_mode():
                return original(*args, **kwargs)
            return torch.overrides.handle_torch_function(original, (), *args, **kwargs)

        return collective

    for name in private.UNHEARD_COLLECTIVES:
        patch(undoing, torch.distributed, name, shown(getattr(torch.distributed, name)))


def _patch_sharded_scaler(undoing: ExitStack) -> None:
    scaler = sys.modules[private.SHARDED_SCALER].ShardedGradScaler
    patch_plainly(undoing, (scaler, "update"), "on_scalers_update")


def _patch_all(undoing: ExitStack) -> None:
    _patch_modules(undoing)
    _patch_functions(undoing)
    patch_distributions(undoing)
    patch_deciding_methods(undoing)
    _patch_collectives(undoing)
    for kind in private.DEVICE_GRAPHS:
        patch_plainly(undoing, (kind, "replay"), "on_device_graph")
    _patch_saving(undoing, torch.nn.Module, "state_dict")
    _patch_saving(undoing, torch, "save")
    patch_plainly(undoing, private.BACKWARD_ENGINE, "on_backward")
    patch_plainly(undoing, private.NEXT_BATCH, "on_batch")
    patch_plainly(undoing, (torch.optim.Optimizer, "zero_grad"), "on_zero_grad")
    patch_plainly(undoing, (torch.amp.GradScaler, "update"), "on_scalers_update")
    undoing.callback(when_imported(private.SHARDED_SCALER, partial(_patch_sharded_scaler, undoing)))
    undoing.callback(when_imported(private.COMPILER, partial(_patch_compiler, undoing)))
    layers.patch_when_imported(undoing)
    undoing.enter_context(private.before_optimizer_step(_before_optimizer))
    undoing.enter_context(private.after_optimizer_step(_after_optimizer))


# The collector may release it in the midst of a compilation, which has seen the patches.
_installed = Installation(_patch_all, can_undo=lambda: not private.is_building_a_graph())


def install() -> Callable[[], None]:
    """Returns the function to call once they are no longer needed."""
    if not thread.listeners:
        thread.backward_passes, thread.passes_per_update = 0, 1
    return _installed.acquire()
