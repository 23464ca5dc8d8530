"""Takes each call of a jitted, compiled or plain function to an observer."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import jax

from graphdbg.backends.execution import observe
from graphdbg.backends.jax import integrations, private
from graphdbg.backends.jax.intercept.call import order_of
from graphdbg.backends.jax.intercept.eager_call import EagerCall, UntraceableCall
from graphdbg.backends.jax.intercept.jitted_call import JittedCall, Pace
from graphdbg.backends.jax.program import Program
from graphdbg.backends.needs import NOTHING
from graphdbg.backends.protocol import Observer
from graphdbg.model.errors import GraphdbgError, describe

_NO_OPS = (
    "{} ran no JAX op on its own thread, so nothing in it was checked. Give graphdbg the function "
    "that runs the model, or call graphdbg.guard() with no target."
)
_MOST_PROGRAMS = 256


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def call_plain(
    observer: Observer, function: Any, args: Any, kwargs: Any, signed: Any = None
) -> Any:
    call = EagerCall(observer, function, args, kwargs, signed)
    result = _observe(observer, call)
    if call.needs is not NOTHING and not call.log.has_run_an_op:
        observer.say_once("no ops", _NO_OPS.format(name_of(function)))
    return result


def _observe(observer: Observer, call: JittedCall | EagerCall) -> Any:
    order = call.order
    try:
        if getattr(order.previous(), "must_be_read_first", False):
            observer.settle()
        return observe(observer, call)
    except GraphdbgError:
        if order.give_back:
            order.give_back()
        raise
    finally:
        order.give_back = None


class JittedFunction:
    """The programs of one jitted function."""

    def __init__(self, jitted: Any) -> None:
        self.__setstate__(private.Definition(jitted))

    def __getstate__(self) -> private.Definition:
        """A diverted function holds this, and may be sent to a worker process."""
        return self.definition

    def __setstate__(self, definition: private.Definition) -> None:
        self.definition = definition
        self._programs: dict[Hashable, Program] = {}
        self._doubted: dict[Hashable, Program] = {}
        self._last: tuple[Hashable, Program | None] = (None, None)
        self._pace = Pace()

    def call(self, observer: Observer, jitted: Any, args: Any, kwargs: Any) -> Any:
        definition, proceed = self.definition, partial(jitted, *args, **kwargs)
        if jax.config.jax_disable_jit:
            return call_plain(observer, definition.function, args, kwargs)
        try:
            signature, leaves = definition.signature(args, kwargs)
        except Exception:
            signature = None
        if signature is None:  # if JAX refuses an argument too, it says so in its own words
            result = proceed()
            _say_unchecked(observer, definition.function, "its arguments could not be read")
            return result
        program, failed = self._known(jitted, signature), None
        if program is None:
            try:
                with integrations.naming():
                    traced = definition.trace(args, kwargs)
            except Exception as error:
                failed = UntraceableCall(observer, definition.function, args, kwargs, error)
            else:
                program = self._add(observer, signature, traced)
        if program is None:
            # Outside the handler, so that the error is not raised in its own context.
            return _observe(observer, failed) if failed else proceed()
        return _observe(
            observer, JittedCall(program, leaves, proceed, self._pace, order_of(observer))
        )

    def _known(self, jitted: Any, signature: Hashable) -> Program | None:
        if self._programs and not private.count_cached(jitted):
            # JAX's cache was cleared, so the function may be traced anew.
            doubted = [*self._doubted.items(), *self._programs.items()]
            self._doubted, self._programs = dict(doubted[-_MOST_PROGRAMS:]), {}
            self._last = (None, None)
        last, program = self._last
        # To compare hundreds of types is quicker than to hash them.
        if program is None or signature != last:
            program = self._programs.get(signature)
        self._last = (signature, program)
        return program

    def _add(
        self, observer: Observer, signature: Hashable, traced: private.TracedFunction
    ) -> Program | None:
        if len(self._programs) >= _MOST_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        program = self._doubted.pop(signature, None)
        if program is None or program.traced.jaxpr is not traced.jaxpr:
            program = _program(observer, self.definition.function, traced)
        if program is not None:
            self._programs[signature] = program
        return program


class CompiledFunction:
    """One that the program has lowered and compiled ahead of time."""

    def __init__(self, traced: private.TracedFunction, function: Any) -> None:
        self._traced, self._function = traced, function
        self._program: Program | None = None
        self._pace = Pace()

    def call(self, observer: Observer, compiled: Any, args: Any, kwargs: Any) -> Any:
        proceed = partial(compiled, *args, **kwargs)
        self._program = self._program or _program(observer, self._function, self._traced)
        if self._program is None:
            return proceed()
        leaves, order = jax.tree.leaves((args, kwargs)), order_of(observer)
        return _observe(observer, JittedCall(self._program, leaves, proceed, self._pace, order))


def _program(observer: Observer, function: Any, traced: private.TracedFunction) -> Program | None:
    try:
        return Program(traced, function)
    except Exception as error:
        _say_unchecked(observer, function, describe(error))
        return None


def _say_unchecked(observer: Observer, function: Any, reason: str) -> None:
    observer.say_once("unchecked", f"Calls of {name_of(function)} are not checked: {reason}.")
