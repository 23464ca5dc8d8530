"""Finds the program that each call of a jitted or compiled function runs."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import jax

from graphdbg.backends.jax import integrations, private
from graphdbg.backends.jax.intercept.call import name_of
from graphdbg.backends.jax.intercept.eager_call import EagerCall, UntraceableCall
from graphdbg.backends.jax.intercept.jitted_call import JittedCall
from graphdbg.backends.jax.program import Program
from graphdbg.backends.protocol import Observer
from graphdbg.model.errors import describe

_MOST_PROGRAMS = 256


class JittedFunction:
    def __init__(self, definition: private.Definition) -> None:
        self.definition = definition
        self._programs: dict[Hashable, Program] = {}
        """By their signatures."""
        self._current: dict[Hashable, Program] = {}
        """Those that JAX is known to use still."""
        self._last: tuple[Hashable, Program | None] = (None, None)

    def __reduce__(self) -> Any:
        """A diverted function holds this, and may be sent to a worker process."""
        return JittedFunction, (self.definition,)

    def call(self, observer: Observer, jitted: Any, args: Any, kwargs: Any) -> Any:
        definition, proceed = self.definition, partial(jitted, *args, **kwargs)
        if jax.config.jax_disable_jit:
            return EagerCall(observer, definition.function, args, kwargs).observed()
        try:
            signature, leaves = definition.signature(args, kwargs, self._last[0])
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
                program = self._add(observer, signature, traced, leaves)
        if program is None:
            # Outside the handler, so that the error is not raised in its own context.
            return failed.observed() if failed else proceed()
        return JittedCall(observer, self, program, leaves, proceed).observed()

    def _known(self, jitted: Any, signature: Hashable) -> Program | None:
        if not private.count_cached(jitted):  # the function may be traced anew
            self._current, self._last = {}, (None, None)
        last, program = self._last
        # To compare hundreds of types is quicker than to hash them.
        if program is None or signature != last:
            program = self._current.get(signature)
        self._last = (signature, program)
        return program

    def _add(
        self, observer: Observer, signature: Hashable, traced: private.TracedFunction, leaves: Any
    ) -> Program | None:
        if len(self._programs) >= _MOST_PROGRAMS:
            self._programs, self._current = {}, {}
        program = self._programs.get(signature)
        if program is None or program.traced.jaxpr is not traced.jaxpr:
            program = _program(observer, self.definition.function, traced, leaves)
        if program is not None:
            self._programs[signature] = self._current[signature] = program
        return program


class CompiledFunction:
    """One that the program has lowered and compiled ahead of time."""

    def __init__(self, traced: private.TracedFunction, function: Any) -> None:
        self._traced, self._function = traced, function
        self._program: Program | None = None

    def call(self, observer: Observer, compiled: Any, args: Any, kwargs: Any) -> Any:
        proceed, leaves = partial(compiled, *args, **kwargs), jax.tree.leaves((args, kwargs))
        self._program = self._program or _program(observer, self._function, self._traced, leaves)
        if self._program is None:
            return proceed()
        return JittedCall(observer, self, self._program, leaves, proceed).observed()


def _program(
    observer: Observer, function: Any, traced: private.TracedFunction, leaves: Any
) -> Program | None:
    try:
        return Program(traced, function, leaves)
    except Exception as error:
        _say_unchecked(observer, function, describe(error))
        return None


def _say_unchecked(observer: Observer, function: Any, reason: str) -> None:
    observer.say_once("unchecked", f"Calls of {name_of(function)} are not checked: {reason}.")
