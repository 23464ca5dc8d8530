"""Stand-ins for jitted and plain functions, their stages, and Keras models."""

import atexit
import operator
import sys
import weakref
from functools import partial
from types import MethodType
from typing import Any

import jax

from graphdbg.backends.jax import integrations, private
from graphdbg.backends.jax.intercept import patches
from graphdbg.backends.jax.intercept.call import name_of
from graphdbg.backends.jax.intercept.eager_call import EagerCall
from graphdbg.backends.jax.intercept.functions import CompiledFunction, JittedFunction
from graphdbg.backends.needs import NOTHING
from graphdbg.backends.protocol import Observer
from graphdbg.backends.shared import keras
from graphdbg.backends.shared.callers import call_from
from graphdbg.backends.shared.stand_in import StandIn

_NO_OPS = (
    "{} ran no JAX op on its own thread, so nothing in it was checked. Give graphdbg the function "
    "that runs the model, or call graphdbg.guard() with no target."
)
_ONLY_A_PART = (
    "{} is being traced into another function, and such calls are not checked. Give graphdbg the "
    "outermost function, or call graphdbg.guard() with no target."
)


def _is_of_keras(target: Any) -> bool:
    return isinstance(getattr(target, "__self__", target), keras.layer_classes("jax"))


def is_a_target(target: Any) -> bool:
    if isinstance(target, partial):
        return is_a_target(target.func)
    of_jax = type(target).__module__.partition(".")[0] in ("jax", "jaxlib")
    is_jitted = isinstance(getattr(target, "__func__", target), private.Jitted)
    is_compiled = isinstance(target, jax.stages.Compiled)  # its jaxpr is gone
    return is_jitted or _is_of_keras(target) or (of_jax and callable(target) and not is_compiled)


def stand_in_for(target: Any, observer: Observer) -> StandIn:
    kind: type[_Function] = _Function
    if isinstance(target, private.Jitted) and private.is_from_jit(target):
        kind = _Jitted
    elif isinstance(target, keras.layer_classes("jax")):
        kind = _Model
    elif _finds_its_own_runs(target):
        kind = _Caller
    return kind(target, _Watch(observer, needs_hooks=kind in (_Model, _Caller)))


def _finds_its_own_runs(target: Any) -> bool:
    """Whether all that it computes is in the jitted functions that it calls."""
    if isinstance(target, partial):
        return _finds_its_own_runs(target.func)
    if _is_of_keras(target):
        return name_of(target) in keras.LOOPING_METHODS
    function = getattr(target, "__func__", target)
    return isinstance(function, private.Jitted) or private.is_jitted_by_flax(function)


class _Watch:
    """It lives as long as a stand-in or any part of it. Then the last call's check is read."""

    def __init__(self, observer: Observer, needs_hooks: bool) -> None:
        self.observer = observer
        if needs_hooks:
            weakref.finalize(self, patches.install())
        # Exit handlers run in reverse, so this one comes before JAX's own.
        atexit.register(weakref.finalize(self, observer.close_unattended))


class _Function(StandIn):
    def __init__(self, target: Any, watch: _Watch) -> None:
        super().__init__(target, watch.observer)
        vars(self)["_graphdbg_watch"] = watch

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        target = self._graphdbg_target
        if private.is_top_level():
            return self._graphdbg_run(args, kwargs)
        if not self._graphdbg_observer.run_count:
            self._graphdbg_observer.say_once("traced", _ONLY_A_PART.format(name_of(target)))
        return call_from(sys._getframe(), target, *args, **kwargs)

    def _graphdbg_run(self, args: Any, kwargs: Any) -> Any:
        call = EagerCall(self._graphdbg_observer, self._graphdbg_target, args, kwargs)
        result = call.observed()
        if call.needs is not NOTHING and not call.log.has_run_an_op:
            call.observer.say_once("no ops", _NO_OPS.format(name_of(self._graphdbg_target)))
        return result

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        is_bound = instance is not None and hasattr(type(self._graphdbg_target), "__get__")
        return MethodType(self, instance) if is_bound else self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle is of the bare target."""
        return operator.getitem, ([self._graphdbg_target], 0)


class _Jitted(_Function):
    def __init__(self, target: Any, watch: _Watch) -> None:
        super().__init__(target, watch)
        vars(self)["_graphdbg_function"] = JittedFunction(private.Definition(target))

    def _graphdbg_run(self, args: Any, kwargs: Any) -> Any:
        function, observer = self._graphdbg_function, self._graphdbg_observer
        return function.call(observer, self._graphdbg_target, args, kwargs)

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        with integrations.naming():
            stage = self._graphdbg_target.trace(*args, **kwargs)
        function = self._graphdbg_function.definition.function
        compiled = partial(CompiledFunction, private.traced_by_user(stage), function)
        return _Stage(stage, self._graphdbg_watch, compiled)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.trace(*args, **kwargs).lower()


class _Stage(StandIn):
    """Traced or lowered: on the way to a compiled function, which is watched too."""

    def __init__(self, target: Any, watch: _Watch, compiled: Any) -> None:
        super().__init__(target, watch.observer)
        vars(self).update(_graphdbg_watch=watch, _graphdbg_compiled=compiled)

    def lower(self, /, **options: Any) -> Any:
        lowered = self._graphdbg_target.lower(**options)
        return _Stage(lowered, self._graphdbg_watch, self._graphdbg_compiled)

    def compile(self, /, *args: Any, **options: Any) -> Any:
        compiled = _Compiled(self._graphdbg_target.compile(*args, **options), self._graphdbg_watch)
        vars(compiled)["_graphdbg_function"] = self._graphdbg_compiled()
        return compiled


class _Compiled(_Function):
    _graphdbg_run = _Jitted._graphdbg_run


class _Caller(_Function):
    """Each outermost jitted call that it makes is a run."""

    def _graphdbg_run(self, args: Any, kwargs: Any) -> Any:
        call = partial(call_from, sys._getframe(), self._graphdbg_target, *args, **kwargs)
        result = patches.call_observed(self._graphdbg_observer, call)
        if _is_of_keras(self._graphdbg_target):
            self._graphdbg_observer.settle()
        return result


class _Model(_Function):
    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        if name not in keras.RUNNING_METHODS or not isinstance(found, MethodType):
            return found
        return (_Caller if _finds_its_own_runs(found) else _Function)(found, self._graphdbg_watch)
