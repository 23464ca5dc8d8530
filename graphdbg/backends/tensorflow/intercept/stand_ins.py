"""Stand-ins for traced functions, eager step functions, Keras models and loaded models."""

import operator
import sys
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from types import MethodType
from typing import Any

import tensorflow as tf

from graphdbg.backends.protocol import Observer
from graphdbg.backends.shared import keras
from graphdbg.backends.shared.arguments import by_name
from graphdbg.backends.shared.callers import call_from
from graphdbg.backends.shared.stand_in import StandIn
from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.integrations import keras_layers
from graphdbg.backends.tensorflow.intercept import patches
from graphdbg.backends.tensorflow.intercept.eager import threads
from graphdbg.backends.tensorflow.intercept.step_finder import StepFinder

_NO_OPS = (
    "{} ran no eager op and no tf.function on its own thread, so nothing in it was checked. Give "
    "graphdbg the function or the session that runs the model, or call graphdbg.guard() with no "
    "target."
)
_STEP_METHODS = ("call", "predict_step", "test_step", "train_step")


def is_a_target(target: Any) -> bool:
    owner = getattr(target, "__self__", None)
    is_a_method = isinstance(owner, (tf.Module, *keras_layers.classes())) and callable(target)
    if isinstance(target, partial):
        return is_a_target(target.func)
    return is_a_method or private.is_traced(target) or _is_an_object(target)


def _is_an_object(target: Any) -> bool:
    return isinstance(target, keras_layers.classes()) or private.is_trackable_object(target)


def stand_in_for(target: Any, observer: Observer) -> StandIn:
    stand_in = (_Model if _is_an_object(target) else _Function)(target, observer)
    weakref.finalize(stand_in._graphdbg_finder, patches.install())
    return stand_in


def find_runs(observer: Observer) -> Callable[[], None]:
    """Finds the steps of every thread, until the function that it returns is called."""
    finder, undoing = StepFinder(observer), ExitStack()
    undoing.callback(patches.install())
    undoing.callback(threads.install())
    undoing.callback(finder.say_if_unchecked)
    patches.everywhere.append(finder)
    undoing.callback(patches.everywhere.remove, finder)
    return undoing.close


@private.not_converted
def _watched(finder: StepFinder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """While another function is traced it is only a part, and that one's calls are the runs."""
    if not tf.executing_eagerly() or patches.thread.is_busy:
        patches.adopt_the_trace(finder)
        return private.converted(function, args, kwargs)
    name = getattr(function, "__name__", type(function).__name__)
    runs = finder.observer.run_count
    listeners = patches.thread.listeners
    run = partial(call_from, sys._getframe(1), function, *args, **kwargs)
    try:
        patches.thread.listeners = (*listeners, finder)
        if _finds_its_own_runs(function, name):
            result = run()
        else:
            result = finder.as_step(name, by_name(function, args, kwargs), run)
    except Exception as error:
        finder.settle(error)
        raise
    finally:
        patches.thread.listeners = listeners
    finder.settle(None)
    if finder.was_idle and finder.observer.run_count > runs:
        finder.observer.say_once("no ops", _NO_OPS.format(name))
    return result


def _finds_its_own_runs(function: Any, name: str) -> bool:
    if isinstance(function, partial):
        return _finds_its_own_runs(function.func, getattr(function.func, "__name__", ""))
    if private.is_traced(function):
        return not tf.config.functions_run_eagerly()
    owner = getattr(function, "__self__", function)
    return isinstance(owner, keras_layers.classes()) and name not in _STEP_METHODS


@private.not_converted  # or AutoGraph would take it for its target, and pass it by
class _Function(StandIn):
    def __init__(self, target: Any, observer: Observer, finder: StepFinder | None = None) -> None:
        super().__init__(target, observer)
        vars(self)["_graphdbg_finder"] = finder or StepFinder(observer)

    @private.not_converted
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _watched(self._graphdbg_finder, self._graphdbg_target, *args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        target = self._graphdbg_target
        if instance is None or not hasattr(type(target), "__get__"):
            return self
        return self._graphdbg_part(target.__get__(instance, owner))

    def _graphdbg_part(self, function: Any) -> Any:
        return _Function(function, self._graphdbg_observer, self._graphdbg_finder)


class _Model(_Function):
    """A Keras layer or model, a tf.Module, or what `tf.saved_model.load` returns."""

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        if name == "signatures" and isinstance(found, Mapping):
            return {key: self._graphdbg_part(each) for key, each in found.items()}
        is_a_run = name in keras.RUNNING_METHODS and isinstance(found, MethodType)
        is_public = not name.startswith("_") and not name.endswith("_function")
        is_watched = is_a_run or (is_public and private.is_traced(found))
        return self._graphdbg_part(found) if is_watched else found

    @private.not_converted
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        target = self._graphdbg_target
        call = target if isinstance(target, keras_layers.classes()) else target.__call__
        if call is target and keras.are_symbolic(tf.nest.flatten([args, kwargs])):
            patches.adopt_the_layer(target, self._graphdbg_finder)
        return _watched(self._graphdbg_finder, call, *args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle is of the bare model."""
        return operator.getitem, ([self._graphdbg_target], 0)
