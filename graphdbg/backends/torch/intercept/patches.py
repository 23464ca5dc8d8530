"""Steps in where a program enters a module, `backward`, an optimizer or a compiled graph.

The patches are in place while anything needs them, and do nothing on a thread with no listener.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from types import FrameType
from typing import Any, Protocol

import torch
from torch.compiler import is_dynamo_compiling

from graphdbg.backends.shared.imports import when_imported
from graphdbg.backends.shared.patches import Installation, patch
from graphdbg.backends.torch import private
from graphdbg.backends.torch.integrations import trainers
from graphdbg.backends.torch.integrations.keras import private as keras
from graphdbg.backends.torch.intercept.call_log.environment import is_capturing

Proceed = Callable[..., Any]
KerasStep = tuple[Any, str]
"""A model, and the name of its step."""


@dataclass(eq=False)
class CompiledGraph:
    """Part of a compiled function that is called outside any module."""

    graph: Any
    """As dynamo captured it."""
    compiled: Callable[..., Any]


class Listener(Protocol):
    """Each method that is given `proceed` calls it once, with the arguments, for the result."""

    is_paused: bool

    def on_module(
        self, module: Any, frame: FrameType, proceed: Proceed, /, *args: Any, **kwargs: Any
    ) -> Any: ...

    def on_function(
        self, function: Any, frame: FrameType, proceed: Proceed, /, *args: Any, **kwargs: Any
    ) -> Any: ...

    def on_graph(self, graph: Any, frame: FrameType, proceed: Proceed, /, *args: Any) -> Any: ...

    def on_backward(
        self, _: None, frame: FrameType, proceed: Proceed, /, *args: Any, **kwargs: Any
    ) -> Any: ...

    def on_batch(self, _: None, frame: FrameType, proceed: Proceed, /, *args: Any) -> Any: ...

    def on_step(
        self, step: KerasStep, frame: FrameType, proceed: Proceed, /, *args: Any, **kwargs: Any
    ) -> Any: ...

    def on_scaling(self, scale: Any, frame: FrameType, proceed: Proceed, /, loss: Any) -> Any: ...

    def on_unwatched(
        self, _: Any, frame: FrameType, proceed: Proceed, /, *args: Any, **kwargs: Any
    ) -> Any: ...

    def before_optimizer(self, optimizer: Any, frame: FrameType, closure: Any) -> Any:
        """Returns the closure to use."""

    def after_optimizer(self, frame: FrameType) -> None: ...

    def abandon(self) -> None: ...

    def recover(self, frame: FrameType) -> None:
        """Resumes if it paused for an optimizer's step that has raised since."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self.is_busy = False
        """Every listener is inside a call, so nothing further in is of interest."""
        self.is_silenced = False
        self.joined: dict[object, Listener] = {}
        self.backward_passes = 0
        """Since the last update."""
        self.passes_per_update = 1


thread = _Thread()
_joiners: list[Callable[[], Listener]] = []
"""Each gives a listener for a thread that turns out to use PyTorch."""
unheard_update_checks: dict[object, Callable[[Any], None]] = {}
"""Each is given an optimizer that is about to step outside any run."""


def listen_on_every_thread(join: Callable[[], Listener]) -> Callable[[], None]:
    _joiners.append(join)
    _join()
    return partial(_joiners.remove, join)


def _after_fork() -> None:
    for listener in list(thread.listeners):
        listener.abandon()
    thread.joined.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _join() -> None:
    for join in () if torch.utils.data.get_worker_info() else _joiners:
        if join not in thread.joined:
            thread.joined[join] = join()


def note_update() -> None:
    thread.passes_per_update = thread.backward_passes or thread.passes_per_update
    thread.backward_passes = 0


@contextmanager
def silenced(modes: tuple[type, ...]) -> Iterator[None]:
    """For the debugger's own work. Modes of these types are off for that long."""
    stacks = (private.FUNCTION_MODES, private.DISPATCH_MODES)
    ours = [(stack, x) for stack in stacks for x in stack.modes() if isinstance(x, modes)]
    for stack, mode in ours:
        stack.remove(mode)
    before = thread.is_silenced, thread.is_busy
    thread.is_silenced, thread.is_busy = True, False
    try:
        yield
    finally:
        thread.is_silenced, thread.is_busy = before
        for stack, mode in reversed(ours):
            stack.add(mode)


def _listeners(frame: FrameType) -> list[Listener]:
    if thread.is_silenced or private.in_backward():
        return []
    if _joiners:
        _join()
    for each in thread.listeners:
        each.recover(frame)
    return [each for each in thread.listeners if not each.is_paused]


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
    finally:
        private.set_compiler_callback(callback)


@private.not_compiled
def tell(event: str, subject: Any, function: Any, args: Any, kwargs: Any) -> Any:
    """Calls the function through each listener. Dynamo is kept from compiling any of them."""
    callback = private.set_compiler_callback(None)
    try:
        frame = sys._getframe(2)
        proceed = resuming(callback, function)
        if listeners := _listeners(frame):
            is_real = not (private.is_building_a_graph() or is_capturing())
            event = event if is_real else "on_unwatched"
        for listener in reversed(listeners):
            proceed = partial(getattr(listener, event), subject, frame, proceed)
        return proceed(*args, **kwargs)
    finally:
        private.set_compiler_callback(callback)


def _patch_modules(undoing: ExitStack) -> None:
    original = torch.nn.Module.__call__

    @private.not_compiled
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or thread.is_busy:
            return original(self, *args, **kwargs)
        if thread.is_silenced:  # a replay, which must not talk to other processes
            while trainers.is_data_parallel(self):
                self = self.module
            return original(self, *args, **kwargs)
        # The step of a compiled stand-in must begin outside the compiled code.
        inner = private.compiled_from(self)
        if as_step := getattr(type(inner), "_graphdbg_as_step", None):
            call = partial(tell, "on_module", self, partial(original, self))
            return as_step(inner, inner.forward, lambda *a, **k: call(a, k), args, kwargs)
        if not (thread.listeners or _joiners):
            return original(self, *args, **kwargs)
        return tell("on_module", self, partial(original, self), args, kwargs)

    patch(undoing, torch.nn.Module, "__call__", __call__)


def _patch_functions(undoing: ExitStack) -> None:
    owner, name = private.CUSTOM_FUNCTION

    @private.not_compiled
    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        original = getattr(super(owner, cls), name)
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


def _patch_compiler(undoing: ExitStack) -> None:
    module, class_name, name = private.GRAPH_COMPILER
    owner = getattr(sys.modules[module], class_name)
    original = getattr(owner, name)

    @wraps(original)
    def compile_graph(output: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        compiled = original(output, graph, *args, **kwargs)
        # Inside a module the whole call is in the call log. Dynamo keeps the two cases apart.
        if all(each.is_paused for each in thread.listeners):
            return compiled
        both = CompiledGraph(graph, compiled)
        return lambda *inputs: tell("on_graph", both, compiled, inputs, {})

    patch(undoing, owner, name, compile_graph)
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
    if not (thread.listeners or _joiners):
        for look in list(unheard_update_checks.values()):
            look(optimizer)
        return closure
    for listener in _listeners(frame):
        closure = listener.before_optimizer(optimizer, frame, closure)
    return closure


def after_update(frame: FrameType) -> None:
    try:
        for listener in list(thread.listeners):
            listener.after_optimizer(frame)
    finally:
        note_update()


@private.outside_graphs
def _before_optimizer(optimizer: Any, args: Any, kwargs: Any) -> Any:
    """`args` begins with the optimizer."""
    if is_capturing():
        return None
    by_position = len(args) > 1 and callable(args[1])
    given = args[1] if by_position else kwargs.get("closure")
    closure = before_update(optimizer, _optimizer_frame(), given)
    if closure is given:
        return None
    return (
        ((args[0], closure, *args[2:]), kwargs)
        if by_position
        else (args, {**kwargs, "closure": closure})
    )


@private.outside_graphs
def _after_optimizer(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not thread.is_silenced:
        after_update(_optimizer_frame())


def _patch_keras(undoing: ExitStack) -> None:
    from graphdbg.backends.torch.integrations.keras.patches import (
        patch_all,  # which builds on this file
    )

    patch_all(undoing)


def _patch_all(undoing: ExitStack) -> None:
    _patch_modules(undoing)
    _patch_functions(undoing)
    patch_plainly(undoing, private.BACKWARD_ENGINE, "on_backward")
    patch_plainly(undoing, private.NEXT_BATCH, "on_batch")
    # It asks twice for each gradient, and a listener has nothing to learn from that.
    patch_plainly(undoing, (torch.optim.Optimizer, "zero_grad"), "on_unwatched")
    undoing.callback(when_imported(private.COMPILER, partial(_patch_compiler, undoing)))
    # Not for `keras` itself, which is only half imported when it imports PyTorch.
    undoing.callback(when_imported(keras.TRAINER, partial(_patch_keras, undoing)))
    undoing.enter_context(private.before_optimizer_step(_before_optimizer))
    undoing.enter_context(private.after_optimizer_step(_after_optimizer))


# The collector may release it in the midst of a compilation, which has seen the patches.
_installed = Installation(_patch_all, can_undo=lambda: not private.is_building_a_graph())


def install() -> Callable[[], None]:
    """Returns the function to call once they are no longer needed."""
    if not thread.listeners:
        thread.backward_passes, thread.passes_per_update = 0, 1
    return _installed.acquire()
