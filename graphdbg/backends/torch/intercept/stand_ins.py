"""Stand-ins for a PyTorch module or step function, and the loop with no step function."""

import atexit
import inspect
import operator
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from graphdbg.backends.protocol import Observer
from graphdbg.backends.shared.arguments import by_name, variables_in_reach
from graphdbg.backends.shared.callers import call_from
from graphdbg.backends.shared.stand_in import Observed, StandIn
from graphdbg.backends.torch import errors, measuring, private, tensors
from graphdbg.backends.torch.check.candidates import Candidate, gradients_of, weights_of
from graphdbg.backends.torch.check.unread_update import Unread, signs_of
from graphdbg.backends.torch.earlier_steps import EarlierSteps
from graphdbg.backends.torch.integrations import layers, trainers
from graphdbg.backends.torch.intercept import patches
from graphdbg.backends.torch.intercept.call_log.entries import Entry
from graphdbg.backends.torch.intercept.call_logger import CallLogger, start_watching
from graphdbg.backends.torch.intercept.calls import StepCall
from graphdbg.backends.torch.intercept.function_mode import Heard, repair_after_interrupt, thread
from graphdbg.backends.torch.intercept.inline_logger import IN_A_DEVICE_GRAPH
from graphdbg.backends.torch.intercept.step_finder import StepFinder
from graphdbg.backends.torch.internal import Internal

_BAD_GRADIENT = (
    "The gradient of {} is not finite, and the optimizer was given it. A model that is given to "
    "graphdbg shows only its forward pass. To find the line, call graphdbg.guard() with no target."
)
_UNWATCHED_COPY = (
    "A scripted, traced or exported copy of a model is not watched. Give that copy to graphdbg."
)


def stand_in_for(target: Any, observer: Observer) -> Any:
    is_module = isinstance(target, torch.nn.Module)
    make = _module_stand_in if is_module else Function
    if layers.is_layer(target):
        make = layers.stand_in_class()
    stand_in = make(target, observer)
    stop = start_watching(observer, stand_in._graphdbg_earlier)
    finalizer = weakref.finalize(stand_in, _stop_unattended, observer, stop)
    # Python would run it too late to fail the process.
    atexit.register(finalizer)
    weakref.finalize(stand_in, atexit.unregister, finalizer)
    if is_module:
        key, checks = object(), patches.unheard_update_checks
        checks[key] = partial(_say_if_gradient_is_bad, weakref.ref(stand_in))
        weakref.finalize(stand_in, checks.pop, key)
    return stand_in


def _stop_unattended(observer: Observer, stop: Callable[[], None]) -> None:
    try:
        stop()
    except Exception as error:
        observer.report_late(error)


def _say_if_gradient_is_bad(reference: Callable[[], Any], optimizer: Any) -> None:
    """A model's runs end before its backward pass, so there is no run to report this in."""
    model = reference()
    if model is None or getattr(optimizer, "found_inf", None) is not None:  # a GradScaler's job
        return
    with Internal():
        updated = set(map(id, weights_of(optimizer)))
        named = list(layers.named_variables([model._graphdbg_target])) or model.named_parameters()
        names = {id(x): name for name, x in named if id(x) in updated}
        gradients = gradients_of(x for x in model.parameters() if id(x) in names)
        parts = [
            (names[id(x.weight)], part) for x in gradients for part in tensors.float_parts(x.tensor)
        ]
        probes = measuring.magnitudes([part for _, part in parts])
        say = partial(_say_which, model._graphdbg_observer, [name for name, _ in parts], probes)
        if model._graphdbg_earlier.can_leave_unread and tensors.need_a_wait(probes):
            model._graphdbg_earlier.unread.append(Unread(signs_of(probes), say))
        else:
            say()


def _say_which(observer: Observer, names: list[str], probes: list[Any]) -> list[Candidate]:
    if bad := measuring.measure(probes).bad:
        observer.say_once("gradient", _BAD_GRADIENT.format(names[bad[0]]))
    return []


def _listens_already(observer: Observer) -> bool:
    return any(isinstance(x, CallLogger) and x.observer is observer for x in thread.listeners)


@private.not_compiled
def _as_step(stand_in: Any, signed: Any, function: Any, args: Any, kwargs: Any) -> Any:
    """Makes the call as one step. `signed` gives its arguments their names."""
    observer, target = stand_in._graphdbg_observer, stand_in._graphdbg_target
    if thread.is_silenced or private.in_backward() or _listens_already(observer):
        return function(*args, **kwargs)
    if private.is_capturing() or private.is_building_a_graph():
        kind = (
            ("cuda graph", IN_A_DEVICE_GRAPH)
            if private.is_capturing()
            else ("copy", _UNWATCHED_COPY)
        )
        observer.say_once(*kind)
        return function(*args, **kwargs)
    name, given = getattr(target, "__name__", type(target).__name__), by_name(signed, args, kwargs)
    frame = sys._getframe(1)
    heard = Heard(partial(call_from, frame, function), args, kwargs, frame)
    call = StepCall(
        name, given, lambda: [("model", target), *given.items(), *variables_in_reach(target)]
    )
    return CallLogger(observer, stand_in._graphdbg_earlier).run_step(call, heard)


class Function(StandIn):
    def __init__(self, target: Any, observer: Observer) -> None:
        super().__init__(target, observer)
        vars(self)["_graphdbg_earlier"] = EarlierSteps()

    @private.not_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        target = self._graphdbg_target
        return outside_graphs(self, target, target, args, kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)


@private.not_compiled
def outside_graphs(stand_in: Any, signed: Any, function: Any, args: Any, kwargs: Any) -> Any:
    """If the stand-in is itself compiled, the function still is, and our own work is not."""
    callback = private.set_compiler_callback(None)
    try:
        return _as_step(stand_in, signed, patches.resuming(callback, function), args, kwargs)
    except KeyboardInterrupt:
        repair_after_interrupt()
        raise
    finally:
        private.set_compiler_callback(callback)


def _compilable(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo starts no graph in PyTorch's own files."""
    return function(*args, **kwargs)


def _module_stand_in(target: Any, observer: Observer) -> Any:
    """A second object with the module's own `__dict__`, so that trainers and compilers take it."""
    own = {
        "_graphdbg_target": target,
        "_graphdbg_observer": observer,
        "_graphdbg_earlier": EarlierSteps(),
    }
    stand_in = object.__new__(_subclass(type(target), own))
    object.__setattr__(stand_in, "__dict__", vars(target))
    return stand_in


def _subclass(base: Any, own: dict[str, Any]) -> Any:
    def step_method(original: Any) -> Any:
        is_built_in = original.__module__.startswith("torch.")

        @private.not_compiled
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(self, *args, **kwargs)
            bound = MethodType(original, self)
            call = partial(_compilable, bound) if is_built_in else bound
            return outside_graphs(self, bound, call, args, kwargs)

        return wraps(original)(method)

    @private.not_compiled
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return base.__call__(self, *args, **kwargs)
        return outside_graphs(self, self.forward, partial(base.__call__, self), args, kwargs)

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if name == "__class__" and not issubclass(value, Observed):  # a lazy module has grown up
            own["_graphdbg_target"].__class__, value = value, _subclass(value, own)
        base.__setattr__(self, name, value)

    def __prepare_scriptable__(self: Any) -> Any:
        self._graphdbg_observer.say_once("copy", _UNWATCHED_COPY)
        target = self._graphdbg_target
        return getattr(target, "__prepare_scriptable__", lambda: target)()

    members = {
        **{name: staticmethod(each) for name, each in own.items()},
        **{name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")},
        "__call__": __call__,
        "__setattr__": __setattr__,
        "__prepare_scriptable__": __prepare_scriptable__,
        # A copy or a pickle is of the bare module.
        "__reduce_ex__": lambda self, _: (operator.getitem, ([self._graphdbg_target], 0)),
        "_graphdbg_as_step": outside_graphs,
    }
    for names, wrapped in (
        (trainers.STEP_METHODS, step_method),
        (trainers.LOOP_METHODS, loop_method),
    ):
        found = {name: inspect.getattr_static(base, name, None) for name in names}
        members |= {name: wrapped(each) for name, each in found.items() if inspect.isfunction(each)}
    return type(base)(base.__name__, (Observed, base), members)


def loop_method(original: Any) -> Any:
    @wraps(original)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if thread.is_silenced or _listens_already(self._graphdbg_observer):
            return original(self, *args, **kwargs)
        finder = StepFinder(self._graphdbg_observer, self._graphdbg_earlier)
        try:
            finder.listen()
            try:
                result = original(self, *args, **kwargs)
            except Exception as error:
                finder.close(error=error)
                raise
            finder.close()
        except BaseException:
            finder.abandon()
            raise
        return result

    return method


class _LoopLogger(CallLogger):
    """The body of a loop does not tell its generator what it raised, so this keeps the error."""

    _error: tuple[Entry, Exception] | None = None

    def on_error(self, error: Exception) -> None:
        is_worth_keeping = self.log.entries and errors.can_replay(error)
        self._error = (self.log.entries[-1], error) if is_worth_keeping else None

    def take_error(self) -> Exception | None:
        """If the last call raised."""
        last, self._error = self._error, None
        return last[1] if last and last[0] in self.log.entries[-1:] else None


def observed_iterations(batches: Iterable[Any], observer: Observer) -> Iterator[Any]:
    """Each pass through the body of the caller's loop is one run."""
    earlier, logger = EarlierSteps(), None
    stop = start_watching(observer, earlier)
    try:
        for batch in batches:
            for unfinished in list(thread.listeners):  # of a loop that was left hanging
                if isinstance(unfinished, CallLogger) and unfinished.observer is observer:
                    unfinished.close()
            logger = _LoopLogger(observer, earlier)
            if logger.begin(StepCall("step", {"batch": batch})):
                logger.listen()
            try:
                yield batch
            except GeneratorExit:
                # After `break` or an error, Python closes this and ignores what it raises.
                try:
                    logger.close(error=logger.take_error())
                except Exception as error:
                    observer.report_late(error)
                except (SystemExit, KeyboardInterrupt):
                    pass  # at a prompt, which has said what it had to
                return
            logger.take_error()
            logger.close()
        stop()
    except KeyboardInterrupt:
        repair_after_interrupt()
        raise
    finally:
        if logger is not None:
            logger.abandon()
        _stop_unattended(observer, stop)
