"""Steps in where a program calls a traced function, opens a gradient tape or calls a layer.

The patches are in place while anything needs them, and do nothing on a thread with no listener.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import tensorflow as tf

from graphdbg.backends.shared import keras
from graphdbg.backends.shared.patches import Installation, patch
from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.integrations import keras_layers, tf_data


class Listener(Protocol):
    def on_function(self, function: Any, arguments: Any, proceed: Callable[..., Any]) -> Any: ...

    def on_layer(self, layer: Any, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...

    def on_replicas(self, proceed: Callable[[], Any], given: Any) -> Any: ...

    def on_reduction(self, reduce_op: Any, given: Any, result: Any) -> None: ...

    def on_tape(self) -> None: ...

    def on_first_scale(self, scale: float) -> None: ...

    def on_gradient(self, target: Any, gradients: Any) -> None: ...


class _Thread(threading.local):
    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self.is_busy = False
        self.gradients = 0
        """How many are being worked out."""
        self.layers: list[Any] = []
        self.layer: keras.Layer | None = None


thread = _Thread()
everywhere: list[Listener] = []
_adopted: WeakKeyDictionary[Any, Listener] = WeakKeyDictionary()
"""The graphs into which a stand-in was traced, and the layers that it has put into other models."""


def listener(last_resort: Listener | None = None) -> Listener | None:
    """The innermost. The runtime's own threads run Python functions in the midst of a call."""
    is_heard = thread.listeners or everywhere or last_resort
    if thread.is_busy or not is_heard or not tf.executing_eagerly():
        return None
    if thread.listeners:
        return thread.listeners[-1]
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


@contextmanager
def unheard() -> Iterator[None]:
    was_busy, thread.is_busy = thread.is_busy, True
    try:
        yield
    finally:
        thread.is_busy = was_busy


@contextmanager
def busy() -> Iterator[None]:
    """Around the debugger's own ops, and a call that is being watched as a whole."""
    with unheard(), private.unrecorded():
        yield


def _patch_functions(undoing: ExitStack) -> None:
    original = getattr(*private.FUNCTION_CALL)

    @wraps(original)
    def call(function: Any, /, *arguments: Any) -> Any:
        graph = private.traced_graph(function) if _adopted else None
        adopter = None if graph is None else _adopted.get(graph)
        if (heard := listener(adopter)) is None:
            adopt_the_trace(adopter)
            return original(function, *arguments)

        def proceed(copy: Any = None) -> Any:
            return original(copy or function, *arguments)

        return heard.on_function(function, arguments, proceed)

    patch(undoing, *private.FUNCTION_CALL, call)


def _patch_tapes(undoing: ExitStack) -> None:
    for kind in (tf.GradientTape, tf.autodiff.ForwardAccumulator):
        patch(undoing, kind, "__enter__", _announcing(kind.__enter__))
    for name in ("gradient", "jacobian", "batch_jacobian"):
        patch(undoing, tf.GradientTape, name, _telling(getattr(tf.GradientTape, name)))


def _announcing(enter: Any) -> Any:
    @wraps(enter)
    def enter_and_tell(tape: Any) -> Any:
        if heard := listener():
            heard.on_tape()
        return enter(tape)

    return enter_and_tell


def _telling(differentiate: Any) -> Any:
    @wraps(differentiate)
    def differentiate_and_tell(tape: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        thread.gradients += 1
        try:
            found = differentiate(tape, target, *args, **kwargs)
        finally:
            thread.gradients -= 1
        if not thread.gradients and (heard := listener()):  # or else it is a part of another
            heard.on_gradient(target, found)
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
    outer, described = thread.layer, keras.described_at_a_call(layer, thread.layers)
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    thread.layers.append(layer)
    thread.layer = described
    try:
        with keras_layers.tracing(graph, described) if graph else nullcontext():
            return original(layer, *args, **kwargs)
    finally:
        thread.layers.pop()
        thread.layer = outer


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

    _patch_functions(undoing)
    _patch_tapes(undoing)
    _patch_strategies(undoing)
    _patch_reductions(undoing)
    _patch_iterators(undoing)
    keras.when_classes_exist(undoing, patch_layers)


install = Installation(_patch_all).acquire
"""Returns the function to call once the patches are no longer needed."""
