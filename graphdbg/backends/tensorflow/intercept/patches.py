"""Steps in where a program calls a traced function, a tape, a layer or a variable.

The patches are in place while anything needs them, and do nothing on a thread with no listener.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

import tensorflow as tf

from graphdbg.backends.shared import keras
from graphdbg.backends.shared.callers import call_from
from graphdbg.backends.shared.patches import Installation, patch
from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.check.assignments import Assignments
from graphdbg.backends.tensorflow.graph.training import note_losses
from graphdbg.backends.tensorflow.integrations import keras_layers, tf_data
from graphdbg.backends.tensorflow.intercept.function import state

if TYPE_CHECKING:
    from graphdbg.backends.tensorflow.intercept.step_finder import StepFinder

_Result = TypeVar("_Result")


class _Thread(threading.local):
    """Each field is set inside a `try`, and put back by a plain assignment in its `finally`.

    A context manager would not do: a Ctrl-C can land on the way into its `__exit__`.
    """

    listeners: tuple[StepFinder, ...] = ()
    is_busy = False
    is_differentiating = False
    layers: tuple[Any, ...] = ()
    layer: keras.Layer | None = None


thread = _Thread()
everywhere: list[StepFinder] = []
_adopted: WeakKeyDictionary[Any, StepFinder] = WeakKeyDictionary()
"""The graphs into which a stand-in was traced, and the layers that it has put into other models."""


def listener(last_resort: StepFinder | None = None) -> StepFinder | None:
    """The innermost listener, if this thread is running the program's own eager code."""
    is_heard = thread.listeners or everywhere or last_resort
    if thread.is_busy or not is_heard or not tf.executing_eagerly():
        return None
    if thread.listeners:
        return thread.listeners[-1]
    # The runtime's own threads, which Python calls dummies, run py_funcs in the midst of a call.
    is_a_part = threading.current_thread().name.startswith("Dummy-")
    if is_a_part or private.is_a_replicas_thread():
        return None
    return everywhere[-1] if everywhere else last_resort


def adopt_the_trace(heard: StepFinder | None) -> None:
    """Each call of the functions that are being traced is to be a run of this listener's."""
    if heard and not (thread.is_busy or tf.executing_eagerly()):
        for graph in private.graphs_being_traced():
            _adopted.setdefault(graph, heard)


def adopt_the_layer(layer: Any, heard: StepFinder) -> None:
    """A model that is built of a stand-in goes on to call the bare layer."""
    _adopted[layer] = heard


def unheard(work: Callable[[], _Result]) -> _Result:
    was_busy = thread.is_busy
    try:
        thread.is_busy = True
        return work()
    finally:
        thread.is_busy = was_busy


def busy(work: Callable[..., _Result], *arguments: Any) -> _Result:
    """Hides ops from the listeners and tapes: our own, and those of a call watched as a whole."""
    was_busy, were_paused = thread.is_busy, private.are_tapes_paused()
    try:
        thread.is_busy = True
        private.pause_tapes()
        return work(*arguments)
    finally:
        thread.is_busy = was_busy
        if not were_paused:
            private.resume_tapes()


def _around(undoing: ExitStack, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """The wrapper is given the original method, and then the arguments."""
    original = getattr(owner, name)

    @private.not_converted
    @wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    patch(undoing, owner, name, patched)


def _call_function(original: Any, function: Any, /, *arguments: Any) -> Any:
    graph = private.traced_graph(function) if _adopted else None
    adopter = None if graph is None else _adopted.get(graph)
    if heard := listener(adopter):
        return heard.on_function(function, arguments, original)
    if tf.executing_eagerly():
        return state.call_unwatched(function, lambda each: original(each, *arguments))
    adopt_the_trace(adopter)
    return original(function, *arguments)


def _make_function(original: Any, function: Any, /, *args: Any, **kwargs: Any) -> None:
    original(function, *args, **kwargs)
    state.note_made(function)


def _enter_tape(original: Any, tape: Any) -> Any:
    if heard := listener():
        heard.on_tape()
    return original(tape)


def _hearing_errors(original: Any) -> Any:
    """The original comes first, since a Ctrl-C before it would leave the tape recording."""

    @private.not_converted
    def leave_tape(tape: Any, kind: Any, error: Any, traceback: Any) -> None:
        original(tape, kind, error, traceback)
        if error is not None and (heard := listener()):
            heard.on_error(error)

    return leave_tape


def _differentiate(original: Any, tape: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
    if thread.is_differentiating:  # it is a part of another gradient
        return original(tape, target, *args, **kwargs)
    if heard := listener():
        heard.before_gradient()
    try:
        try:
            thread.is_differentiating = True
            found = original(tape, target, *args, **kwargs)
        finally:
            thread.is_differentiating = False
    except BaseException as error:
        if heard:
            heard.on_error(error)
        raise
    if heard:
        sources = args[0] if args else kwargs.get("sources", kwargs.get("source"))
        heard.on_gradient(target, sources, found)
    elif not (tf.executing_eagerly() or private.is_taping()):
        note_losses(filter(tf.is_symbolic_tensor, tf.nest.flatten(target)))
    return found


def _run_replicas(original: Any, strategy: Any, fn: Any, *rest: Any, **named: Any) -> Any:
    proceed = partial(original, strategy, fn, *rest, **named)
    heard = None if private.is_traced(fn) else listener()
    args = rest[0] if rest else named.get("args", ())
    return heard.on_call("run", {"args": args}, proceed) if heard else proceed()


def _reduce(original: Any, extended: Any, *args: Any, **kwargs: Any) -> Any:
    made = original(extended, *args, **kwargs)
    if (heard := listener()) and (step := heard.step) and not private.is_taping():
        with step.trouble:
            reduce_op, pairs, *_ = *args, *kwargs.values()
            for (given, _), result in zip(pairs, made, strict=False):
                step.note_reduction(reduce_op, given, result)
    return made


def _next_batch(original: Any, iterator: Any) -> Any:
    batch = original(iterator)
    if not thread.is_busy and tf.executing_eagerly():  # a stand-in is given it later
        tf_data.note_batch(iterator, batch)
    return batch


def _call_layer(original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not thread.layers and keras.are_symbolic(tf.nest.flatten(args)):
        keras.note_applied(layer, sys._getframe(2))
    if thread.layers and _adopted:
        adopt_the_trace(_adopted.get(layer))
    heard = None if thread.layers else listener()
    proceed = partial(_run_layer, original, layer, args, kwargs)
    return heard.on_layer(layer, proceed, args, kwargs) if heard else proceed()


def _run_layer(original: Any, layer: Any, args: Any, kwargs: Any) -> Any:
    callers, outer = thread.layers, thread.layer
    described = keras.described_at_a_call(layer, callers)
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    try:
        thread.layers, thread.layer = (*callers, layer), described
        with keras_layers.tracing(graph, described) if graph else nullcontext():
            return call_from(sys._getframe(), original, layer, *args, **kwargs)
    finally:
        thread.layers, thread.layer = callers, outer


def _assign(known: Assignments, original: Any, variable: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Outside any step, as for a moving average, a write is a run only if it takes a fault."""
    heard, name = listener(), original.__name__
    key = "value" if name == "assign" else "delta"
    value = args[0] if args else kwargs.get(key)
    if heard and not heard.step and busy(known.would_spoil, variable, value, name == "assign"):
        given = busy(tf.convert_to_tensor, value, variable.dtype)
        args, kwargs = (given, *args[1:]), {x: y for x, y in kwargs.items() if x != key}
        return heard.as_step(name, {"value": given}, partial(original, variable, *args, **kwargs))
    return original(variable, *args, **kwargs)


def _make_constant(known: Assignments, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    made = original(*args, **kwargs)
    known.note_constant(args[1] if len(args) > 1 else kwargs.get("value"), made)
    return made


def _scale_loss(original: Any, scaler: Any, loss: Any) -> Any:
    if not scaler.built and (heard := listener()) and heard.step:
        heard.step.first_scale = float(scaler.initial_scale)
    return original(scaler, loss)


def _patch_functions(undoing: ExitStack) -> None:
    _around(undoing, *private.FUNCTION_CALL, _call_function)
    _around(undoing, *private.FUNCTION_MAKING, _make_function)


def _patch_all(undoing: ExitStack) -> None:
    patched: set[type] = set()

    def patch_keras() -> None:
        layers, scalers = keras_layers.classes(), keras.scaler_classes("tensorflow")
        for each in set(layers) - patched:
            _around(undoing, each, "__call__", _call_layer)
        for each in set(scalers) - patched:
            _around(undoing, each, "scale_loss", _scale_loss)
        patched.update(layers, scalers)

    undoing.callback(install_for_functions())
    for kind in (tf.GradientTape, tf.autodiff.ForwardAccumulator):
        _around(undoing, kind, "__enter__", _enter_tape)
        patch(undoing, kind, "__exit__", _hearing_errors(kind.__exit__))
    for name in ("gradient", "jacobian", "batch_jacobian"):
        _around(undoing, tf.GradientTape, name, _differentiate)
    strategy = next(each for each in tf.distribute.Strategy.__mro__ if "run" in vars(each))
    _around(undoing, strategy, "run", _run_replicas)
    _around(undoing, tf.distribute.StrategyExtended, "batch_reduce_to", _reduce)
    known = Assignments()
    for name in ("assign", "assign_add", "assign_sub"):
        _around(undoing, private.VARIABLE, name, partial(_assign, known))
    for maker in (private.MAKE_CONSTANT, private.FILL):
        _around(undoing, *maker, partial(_make_constant, known))
    _around(undoing, *private.NEXT_BATCH, _next_batch)
    keras.when_classes_exist(undoing, patch_keras)


install = Installation(_patch_all).acquire
install_for_functions = Installation(_patch_functions).acquire
"""Each returns the function to call once its patches are no longer needed."""
