"""Steps in where a program calls a traced function, opens a gradient tape or calls a layer.

The patches are in place while anything needs them, and do nothing on a thread with no listener.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial, wraps
from typing import Any, Protocol, TypeVar
from weakref import WeakKeyDictionary

import tensorflow as tf

from graphdbg.backends.shared import keras
from graphdbg.backends.shared.callers import call_from
from graphdbg.backends.shared.patches import Installation, patch
from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.graph.training import note_losses
from graphdbg.backends.tensorflow.integrations import keras_layers, tf_data
from graphdbg.backends.tensorflow.intercept.function import state

_Result = TypeVar("_Result")


class Listener(Protocol):
    def on_function(self, function: Any, arguments: Any, call: Callable[..., Any]) -> Any: ...

    def on_layer(self, layer: Any, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...

    def on_replicas(self, proceed: Callable[[], Any], given: Any) -> Any: ...

    def on_reduction(self, reduce_op: Any, given: Any, result: Any) -> None: ...

    def on_tape(self) -> None: ...

    def on_error(self, error: BaseException) -> None:
        """One that has left a tape's block or a gradient's computation."""

    def on_first_scale(self, scale: float) -> None: ...

    def before_gradient(self) -> None: ...

    def on_gradient(self, target: Any, sources: Any, gradients: Any) -> None: ...


class _Thread(threading.local):
    """Each field is set inside a `try`, and put back by a plain assignment in its `finally`.

    A context manager would not do: a Ctrl-C can land on the way into its `__exit__`.
    """

    listeners: tuple[Listener, ...] = ()
    is_busy = False
    is_differentiating = False
    layers: tuple[Any, ...] = ()
    layer: keras.Layer | None = None


thread = _Thread()
everywhere: list[Listener] = []
_adopted: WeakKeyDictionary[Any, Listener] = WeakKeyDictionary()
"""The graphs into which a stand-in was traced, and the layers that it has put into other models."""


def listener(last_resort: Listener | None = None) -> Listener | None:
    """The innermost one, if this thread is running the program's own eager code."""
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


def adopt_the_trace(heard: Listener | None) -> None:
    """Each call of the functions that are being traced is to be a run of this listener's."""
    if heard and not (thread.is_busy or tf.executing_eagerly()):
        for graph in private.graphs_being_traced():
            _adopted.setdefault(graph, heard)


def adopt_the_layer(layer: Any, heard: Listener) -> None:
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
    """For the debugger's own ops, and a call that is watched as a whole. No tape hears of them."""
    was_busy, were_paused = thread.is_busy, private.are_tapes_paused()
    try:
        thread.is_busy = True
        private.pause_tapes()
        return work(*arguments)
    finally:
        thread.is_busy = was_busy
        if not were_paused:
            private.resume_tapes()


def _patch_functions(undoing: ExitStack) -> None:
    original, initialize = getattr(*private.FUNCTION_CALL), getattr(*private.FUNCTION_MAKING)

    @wraps(original)
    def call(function: Any, /, *arguments: Any) -> Any:
        graph = private.traced_graph(function) if _adopted else None
        adopter = None if graph is None else _adopted.get(graph)
        if heard := listener(adopter):
            return heard.on_function(function, arguments, original)
        if tf.executing_eagerly():
            return state.call_unwatched(function, lambda each: original(each, *arguments))
        adopt_the_trace(adopter)
        return original(function, *arguments)

    @wraps(initialize)
    def initialize_and_note(function: Any, /, *args: Any, **kwargs: Any) -> None:
        initialize(function, *args, **kwargs)
        state.note_made(function)

    patch(undoing, *private.FUNCTION_CALL, call)
    patch(undoing, *private.FUNCTION_MAKING, initialize_and_note)


def _patch_tapes(undoing: ExitStack) -> None:
    for kind in (tf.GradientTape, tf.autodiff.ForwardAccumulator):
        patch(undoing, kind, "__enter__", _entering(kind.__enter__))
        patch(undoing, kind, "__exit__", _leaving(kind.__exit__))
    for name in ("gradient", "jacobian", "batch_jacobian"):
        patch(undoing, tf.GradientTape, name, _differentiating(getattr(tf.GradientTape, name)))


def _entering(enter: Any) -> Any:
    @wraps(enter)
    def tell_and_enter(tape: Any) -> Any:
        if heard := listener():
            heard.on_tape()
        return enter(tape)

    return tell_and_enter


def _leaving(leave: Any) -> Any:
    @wraps(leave)
    def leave_and_tell(tape: Any, kind: Any, error: Any, traceback: Any) -> None:
        leave(tape, kind, error, traceback)
        if error is not None and (heard := listener()):
            heard.on_error(error)

    return leave_and_tell


def _differentiating(differentiate: Any) -> Any:
    @wraps(differentiate)
    def differentiate_and_tell(tape: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        if thread.is_differentiating:  # it is a part of another gradient
            return differentiate(tape, target, *args, **kwargs)
        if heard := listener():
            heard.before_gradient()
        try:
            try:
                thread.is_differentiating = True
                found = differentiate(tape, target, *args, **kwargs)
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

    return differentiate_and_tell


def _patch_strategies(undoing: ExitStack) -> None:
    owner = next(each for each in tf.distribute.Strategy.__mro__ if "run" in vars(each))
    original = owner.run

    @private.not_converted
    @wraps(original)
    def run(strategy: Any, fn: Any, args: Any = (), kwargs: Any = None, options: Any = None) -> Any:
        proceed = partial(original, strategy, fn, args, kwargs, options)
        heard = None if private.is_traced(fn) else listener()
        return heard.on_replicas(proceed, args) if heard else proceed()

    patch(undoing, owner, "run", run)


def _patch_reductions(undoing: ExitStack) -> None:
    original = tf.distribute.StrategyExtended.batch_reduce_to

    @private.not_converted
    @wraps(original)
    def reduce(
        extended: Any, reduce_op: Any, value_destination_pairs: Any, options: Any = None
    ) -> Any:
        made = original(extended, reduce_op, value_destination_pairs, options)
        if heard := listener():
            for (given, _), result in zip(value_destination_pairs, made, strict=False):
                heard.on_reduction(reduce_op, given, result)
        return made

    patch(undoing, tf.distribute.StrategyExtended, "batch_reduce_to", reduce)


def _patch_iterators(undoing: ExitStack) -> None:
    original = getattr(*private.NEXT_BATCH)

    @wraps(original)
    def next_batch(iterator: Any) -> Any:
        batch = original(iterator)
        if not thread.is_busy and tf.executing_eagerly():  # a stand-in is given it later
            tf_data.note_batch(iterator, batch)
        return batch

    patch(undoing, *private.NEXT_BATCH, next_batch)


def _patch_layer(undoing: ExitStack, layer_class: Any) -> None:
    original = layer_class.__call__

    @private.not_converted
    @wraps(original)
    def __call__(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not thread.layers and keras.are_symbolic(tf.nest.flatten(args)):
            keras.note_applied(layer, sys._getframe(1))
        if thread.layers and _adopted:
            adopt_the_trace(_adopted.get(layer))
        heard = None if thread.layers else listener()
        proceed = partial(_call_layer, original, layer)
        return heard.on_layer(layer, proceed, args, kwargs) if heard else proceed(*args, **kwargs)

    patch(undoing, layer_class, "__call__", __call__)


def _call_layer(original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    callers, outer = thread.layers, thread.layer
    described = keras.described_at_a_call(layer, callers)
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    try:
        thread.layers, thread.layer = (*callers, layer), described
        with keras_layers.tracing(graph, described) if graph else nullcontext():
            return call_from(sys._getframe(), original, layer, *args, **kwargs)
    finally:
        thread.layers, thread.layer = callers, outer


def _patch_scaler(undoing: ExitStack, scaler_class: Any) -> None:
    original = scaler_class.scale_loss

    @private.not_converted
    @wraps(original)
    def scale_loss(scaler: Any, loss: Any) -> Any:
        if not scaler.built and (heard := listener()):
            heard.on_first_scale(float(scaler.initial_scale))
        return original(scaler, loss)

    patch(undoing, scaler_class, "scale_loss", scale_loss)


def _patch_all(undoing: ExitStack) -> None:
    patched: set[type] = set()

    def patch_layers() -> None:
        for each in set(keras_layers.classes()) - patched:
            patched.add(each)
            _patch_layer(undoing, each)
        for each in set(keras.scaler_classes("tensorflow")) - patched:
            patched.add(each)
            _patch_scaler(undoing, each)

    undoing.callback(install_for_functions())
    _patch_tapes(undoing)
    _patch_strategies(undoing)
    _patch_reductions(undoing)
    _patch_iterators(undoing)
    keras.when_classes_exist(undoing, patch_layers)


install = Installation(_patch_all).acquire
install_for_functions = Installation(_patch_functions).acquire
"""Each returns the function to call once its patches are no longer needed."""
