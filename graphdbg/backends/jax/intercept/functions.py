"""Takes each call of a jitted, compiled or plain function to an observer."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import jax

from graphdbg.backends.jax import private
from graphdbg.backends.jax.intercept import tracing
from graphdbg.backends.jax.intercept.eager_call import EagerCall, UntraceableCall
from graphdbg.backends.jax.intercept.jitted_call import JittedCall
from graphdbg.backends.jax.program import Program
from graphdbg.backends.protocol import Observer, observe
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
    call = EagerCall(function, args, kwargs, signed)
    result = observe(observer, call)
    if call.ran_no_op:
        observer.say_once("no ops", _NO_OPS.format(name_of(function)))
    return result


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

    def call(self, observer: Observer, jitted: Any, args: Any, kwargs: Any) -> Any:
        definition, proceed = self.definition, partial(jitted, *args, **kwargs)
        if jax.config.jax_disable_jit:
            return call_plain(observer, definition.function, args, kwargs)
        if self._programs and not private.count_cached(jitted):  # it may be traced anew
            self._doubted = dict(
                [*self._doubted.items(), *self._programs.items()][-_MOST_PROGRAMS:]
            )
            self._programs, self._last = {}, (None, None)
        try:
            signature, leaves = definition.signature(args, kwargs)
            last, program = self._last
            if program is None or signature != last:  # to hash hundreds of types is slower
                program = self._programs.get(signature)
            self._last = (signature, program)
        except Exception:  # an argument that JAX refuses, in its own words
            result = proceed()
            _say_unchecked(observer, definition.function, "its arguments could not be read")
            return result
        if program is None:
            try:
                with tracing.naming():
                    traced = definition.trace(args, kwargs)
            except Exception as error:
                return observe(observer, UntraceableCall(definition.function, args, kwargs, error))
            if len(self._programs) >= _MOST_PROGRAMS:
                del self._programs[next(iter(self._programs))]
            program = self._doubted.pop(signature, None)
            if program is None or program.traced.jaxpr is not traced.jaxpr:
                program = _program(observer, definition.function, partial(Program, traced))
            if program is None:
                return proceed()
            self._programs[signature] = program
        try:
            return observe(observer, JittedCall(program, leaves, proceed))
        except GraphdbgError:
            program.give_back_weights()
            raise


class CompiledFunction:
    """One that the program has lowered and compiled ahead of time."""

    def __init__(self, traced: private.Traced, function: Any) -> None:
        self._traced, self._function = traced, function
        self._program: Program | None = None

    def call(self, observer: Observer, compiled: Any, args: Any, kwargs: Any) -> Any:
        proceed = partial(compiled, *args, **kwargs)
        make = partial(Program, self._traced)
        self._program = self._program or _program(observer, self._function, make)
        if self._program is None:
            return proceed()
        leaves = jax.tree.leaves((args, kwargs))
        return observe(observer, JittedCall(self._program, leaves, proceed))


def _program(observer: Observer, function: Any, make: Callable[[Any], Program]) -> Program | None:
    try:
        return make(function)
    except Exception as error:
        _say_unchecked(observer, function, describe(error))
        return None


def _say_unchecked(observer: Observer, function: Any, reason: str) -> None:
    observer.say_once("unchecked", f"Calls of {name_of(function)} are not checked: {reason}.")
