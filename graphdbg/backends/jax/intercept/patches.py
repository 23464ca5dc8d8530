"""Finds the calls of a program's own jitted functions, those that exist already included.

The patches are in place while anything needs them, and do nothing on a thread with no observer.
"""

import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

import jax

from graphdbg.backends.jax import private
from graphdbg.backends.jax.check.strays import look_for_strays, note_loose_results
from graphdbg.backends.jax.intercept.call import everywhere, has_met_a_fault, name_of
from graphdbg.backends.jax.intercept.eager_call import EagerCall, LinearizingCall
from graphdbg.backends.jax.intercept.equation_log import EquationLog
from graphdbg.backends.jax.intercept.functions import CompiledFunction, JittedFunction
from graphdbg.backends.protocol import Observer
from graphdbg.backends.shared import keras
from graphdbg.backends.shared.patches import Installation, census, patch
from graphdbg.backends.shared.stacks import users_line

_FORWARD = "graphdbg_forward_pass"
"""Each function whose calls are runs has this attribute. A derivative's may have a log in it."""
_UNDER_A_TRANSFORMATION = (
    "{} is called under a transformation such as vmap, outside any jitted function, and "
    "such calls are not checked. Put the outermost function under jax.jit, or give it to graphdbg."
)
_COMPILED_EARLIER = (
    "A function that was lowered before graphdbg began to watch is not checked. Call graphdbg "
    "before lower()."
)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.observers: list[Observer] = []
        self.nested_steps = 0
        """Counts the calls that would have been runs, had nothing been tracing them."""


_thread = _Thread()
_stages: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""For a lowered function, what it was traced as; for a compiled one, its `CompiledFunction`."""
_loose_vmaps: weakref.WeakKeyDictionary[Observer, set[Any]] = weakref.WeakKeyDictionary()
"""By line and function, those whose last call held no step."""


def _observer() -> Observer | None:
    """The runtime's own threads run callbacks in the midst of a call."""
    if _thread.observers:
        return _thread.observers[-1]
    is_a_part = not everywhere or threading.current_thread().name.startswith("Dummy-")
    return None if is_a_part else everywhere[-1]


def call_observed(observer: Observer, call: Callable[[], Any]) -> Any:
    """Shows the observer the jitted calls that this one makes on its thread."""
    outer = _thread.observers
    try:
        _thread.observers = [*outer, observer]
        return call()
    finally:
        _thread.observers = outer


def find_runs(observer: Observer) -> Callable[[], None]:
    """On every thread, until the function that it returns is called."""
    undoing = ExitStack()
    undoing.callback(install())
    everywhere.append(observer)
    undoing.callback(everywhere.remove, observer)
    look_for_strays(undoing, observer, partial(has_met_a_fault, observer))
    return undoing.close


def _observer_of(function: Any) -> Observer | None:
    """Of a call that is a run if nothing is tracing it."""
    observer = _observer()
    if observer is None or private.is_top_level():
        return observer
    _thread.nested_steps += 1
    if private.is_transforming_eagerly():
        observer.say_once("transformed", _UNDER_A_TRANSFORMATION.format(name_of(function)))
    return None


def _on_call(function: JittedFunction, twin: Any, args: Any, kwargs: Any) -> Any:
    if observer := _observer_of(function.definition.function):
        return function.call(observer, twin, args, kwargs)
    return twin(*args, **kwargs)


def _patch_jit(undoing: ExitStack) -> None:
    diverted = weakref.WeakSet[Any]()

    def divert(jitted: Any) -> None:
        if private.is_the_programs(jitted) and private.is_from_jit(jitted):
            private.divert(jitted, partial(_on_call, JittedFunction(private.Definition(jitted))))
            diverted.add(jitted)

    def restore_all() -> None:
        for each in list(diverted):
            private.restore(each)

    undoing.callback(restore_all)
    undoing.callback(census(private.Jitted, *private.MAKE_JITTED).follow(divert))


def _patch_stages(undoing: ExitStack) -> None:
    stages = jax.stages
    lower, compile_, call = stages.Traced.lower, stages.Lowered.compile, stages.Compiled.__call__

    @wraps(lower)
    def lower_and_note(traced: Any, /, **options: Any) -> Any:
        lowered = lower(traced, **options)
        _stages[lowered] = private.traced_by_user(traced)
        return lowered

    @wraps(compile_)
    def compile_and_note(lowered: Any, /, *args: Any, **options: Any) -> Any:
        compiled = compile_(lowered, *args, **options)
        if lowered in _stages:
            _stages[compiled] = CompiledFunction(_stages[lowered], compiled.__class__)
        return compiled

    @wraps(call)
    def __call__(compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (observer := _observer()) and private.is_top_level():
            if function := _stages.get(compiled):
                return function.call(observer, partial(call, compiled), args, kwargs)
            observer.say_once("compiled", _COMPILED_EARLIER)
        return call(compiled, *args, **kwargs)

    patch(undoing, stages.Traced, "lower", lower_and_note)
    patch(undoing, stages.Lowered, "compile", compile_and_note)
    patch(undoing, stages.Compiled, "__call__", __call__)


def _as_a_run(function: Any, signed: Any = None, forward: EquationLog | None = None) -> Any:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if observer := _observer_of(function):
            return EagerCall(observer, function, args, kwargs, signed, forward).observed()
        return function(*args, **kwargs)

    vars(call)[_FORWARD] = forward
    return call


def _as_a_run_if_it_holds_a_step(function: Any, signed: Any) -> Any:
    """Only a call can show that, so the first one from each line is logged. Most hold none."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not (private.is_top_level() and (observer := _observer())):
            return function(*args, **kwargs)
        place, before = (users_line(), getattr(signed, "__code__", None)), _thread.nested_steps
        loose = _loose_vmaps.setdefault(observer, set())
        try:
            if place in loose:
                return function(*args, **kwargs)
            mapped = EagerCall(observer, function, args, kwargs, signed)
            mapped.is_a_step = lambda: _thread.nested_steps > before
            made = mapped.observed()
            if not mapped.is_a_step():
                note_loose_results(made)
            return made
        finally:
            (loose.discard if _thread.nested_steps > before else loose.add)(place)

    return call


def _making_runs(transform: Any) -> Any:
    @wraps(transform)
    def transformed(fun: Any, *options: Any, **more: Any) -> Any:
        return _as_a_run(transform(fun, *options, **more), fun, _marks_on(fun).get(_FORWARD))

    return transformed


def _mapping(vmap: Any, is_public: bool) -> Any:
    """JAX's own code maps many functions, of which only a pullback is of interest."""

    @wraps(vmap)
    def transformed(fun: Any, *options: Any, **more: Any) -> Any:
        made, marks = vmap(fun, *options, **more), _marks_on(fun)
        if _FORWARD in marks:
            return _as_a_run(made, fun, marks[_FORWARD])
        is_the_programs = is_public and private.is_the_programs(fun)
        return _as_a_run_if_it_holds_a_step(made, fun) if is_the_programs else made

    return transformed


def _linearizing(transform: Any) -> Any:
    """Its call is a run. So is each call of the function that it gives, with the ops of both."""

    @wraps(transform)
    def call(fun: Any, *primals: Any, **options: Any) -> Any:
        proceed = partial(transform, fun, **options)
        if not (observer := _observer_of(transform)):
            return proceed(*primals)
        forward = LinearizingCall(observer, proceed, primals, {}, fun)
        value, linear, *aux = forward.observed()
        linear = private.with_calls_wrapped(linear, partial(_as_a_run, forward=forward.log))
        _marks_on(linear)[_FORWARD] = forward.log  # for a `vmap` of it
        return value, linear, *aux

    return call


def _marks_on(function: Any) -> dict[str, Any]:
    return getattr(private.behind_a_pullback(function), "__dict__", {})


def _patch_eager_steps(undoing: ExitStack) -> None:
    """Outside `jit`, a step is a call of a derivative, a compiled loop, or a `vmap` of a step."""
    patch(undoing, *private.VALUE_AND_GRAD, _making_runs(getattr(*private.VALUE_AND_GRAD)))
    for name in ("grad", "hessian", "jacfwd", "jacobian", "jacrev", "value_and_grad"):
        patch(undoing, jax, name, _making_runs(getattr(jax, name)))
    patch(undoing, jax, "linear_transpose", _making_runs(jax.linear_transpose))
    patch(undoing, jax, "jvp", _as_a_run(jax.jvp))
    for owner, name in ((jax, "linearize"), (jax, "vjp"), private.VJP):
        patch(undoing, owner, name, _linearizing(getattr(owner, name)))
    for owner, name in ((jax, "vmap"), (jax.numpy, "vectorize"), private.VMAP):
        patch(undoing, owner, name, _mapping(getattr(owner, name), (owner, name) != private.VMAP))
    for name in ("fori_loop", "map", "scan", "while_loop"):
        patch(undoing, jax.lax, name, _as_a_run(getattr(jax.lax, name)))


def _patch_all(undoing: ExitStack) -> None:
    with ExitStack() as patches:  # none stays if one fails
        _patch_jit(patches)
        _patch_stages(patches)
        _patch_eager_steps(patches)
        undoing.push(patches.pop_all())
    keras.note_applications(undoing, "jax")


install = Installation(_patch_all).acquire
"""Returns the function to call once the patches are no longer needed."""
