"""Hears the primitives that eager code runs, and notes them as the equations of a jaxpr."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import jax
import numpy as np

from graphdbg.backends.jax import arrays, private
from graphdbg.backends.jax.graph.flatten import CALLBACKS
from graphdbg.backends.jax.intercept import callbacks, tracing
from graphdbg.backends.protocol import Trouble
from graphdbg.backends.shared.patches import Installation, patch


class _Thread(threading.local):
    def __init__(self) -> None:
        self.log: EquationLog | None = None
        self.trace = (
            private.EagerInterceptor()
        )  # one for good, since it is part of JAX's cache keys


_thread = _Thread()


def _trace_jitted(original: Any, function: Any, options: Any, args: Any, kwargs: Any) -> Any:
    try:
        return original(function, options, args, kwargs)
    except Exception:
        if _thread.log and _thread.trace.is_current():
            _thread.log.find_the_failing_op(partial(function, *args, **kwargs))
        raise


def _patch(undoing: ExitStack) -> None:
    patch(undoing, *private.TRACE_STATE, private.note_trace_state)
    patch(undoing, *private.TRACE_JITTED, partial(_trace_jitted, getattr(*private.TRACE_JITTED)))


_patches = Installation(_patch)


class EquationLog:
    """It holds what came from outside, and only names what was computed."""

    def __init__(self, known: Mapping[int, str], is_dry: bool, explains_errors: bool) -> None:
        """On one that `is_dry`, nothing prints or calls back."""
        self.equations: list[Any] = []
        self.formal: list[Any] = []
        self.names: list[str] = []
        self.given: list[Any] = []
        self.answers: list[callbacks.Answer] = []
        self.trouble = Trouble()
        self._known, self._is_dry, self._explains_errors = known, is_dry, explains_errors
        self.failed: list[Any] = []
        """The equations of a last call that has raised."""
        self._variables: dict[Hashable, tuple[Callable[[], Any], Any]] = {}

    def add_argument(self, name: str, value: Any) -> Any:
        variable = private.new_variable(private.type_of(value))
        kept = value.copy() if isinstance(value, np.ndarray) else value
        self.formal.append(variable)
        self.names.append(name)
        self.given.append(kept)
        self._variables[_identity(value)] = (lambda: kept), variable
        return variable

    def atom(self, value: Any) -> Any:
        found, variable = self._variables.get(_identity(value), (lambda: None, None))
        if found() is value or _holds_the_same(found(), value):
            return variable
        if not isinstance(value, jax.Array) and not np.shape(value):
            return private.new_literal(value)
        return self.add_argument(self._known.get(id(value), "constant"), value)

    def alive(self) -> list[tuple[Any, Any]]:
        """What was computed and has outlived the call, each with its variable."""
        found = ((x(), y) for x, y in self._variables.values() if isinstance(x, weakref.ref))
        return [(x, y) for x, y in found if x is not None and not arrays.is_gone(x)]

    def on_primitive(self, primitive: Any, args: Sequence[Any], parameters: Any) -> Any:
        equation = None
        with self.trouble:
            if not any(private.is_reference(private.type_of(each)) for each in args):
                equation = private.new_equation(primitive, list(map(self.atom, args)), parameters)
                self._save_from_donation(args, parameters.get("donated_invars", ()))
        is_outside = primitive.name in CALLBACKS or (equation and equation.effects)
        if self._is_dry and is_outside and equation:
            made = [jax.numpy.zeros(x.aval.shape, x.aval.dtype) for x in equation.outvars]
        elif equation is None or primitive.ref_primitive:
            return private.run_eagerly(primitive, args, parameters)
        else:
            self.failed = [equation]
            made = self._run(primitive, args, parameters, equation)
            self.equations.append(equation)
            self.failed = []
        for value, variable in zip(made, equation.outvars, strict=False):
            if isinstance(value, jax.Array) and id(value) not in map(id, args):
                self._variables[id(value)] = weakref.ref(value), variable
        return made if primitive.multiple_results else made[0]

    def _run(self, primitive: Any, args: Any, parameters: Any, equation: Any) -> list[Any]:
        inner = private.equations_in(private.PlainJaxpr((), (), [equation]))
        with ExitStack() as block:
            if calls_back := any(each.primitive.name in CALLBACKS for each in inner):
                block.enter_context(callbacks.noted(self.answers))
            made = private.run_eagerly(primitive, args, parameters)
            if calls_back:
                jax.block_until_ready(made)
        return list(made) if primitive.multiple_results else [made]

    def find_the_failing_op(self, call: Callable[[], Any]) -> None:
        """Of a jitted function, such as any of jax.numpy, that has raised while it was traced."""
        if self._explains_errors and not self._is_dry:
            count, self._is_dry = len(self.equations), True
            with suppress(Exception), jax.disable_jit():
                call()
            self.failed, self._is_dry = [*self.equations[count:], *self.failed], False
            del self.equations[count:]

    def _save_from_donation(self, args: Sequence[Any], donated: Sequence[bool]) -> None:
        doomed = {id(each) for each, is_donated in zip(args, donated, strict=False) if is_donated}
        if places := [k for k, each in enumerate(self.given) if id(each) in doomed]:
            self.given = arrays.with_copies(self.given, places)

    @contextmanager
    def listening(self) -> Iterator[None]:
        trace, release = _thread.trace, _patches.acquire()
        trace.on_primitive, _thread.log = self.on_primitive, self
        try:
            with trace.as_current(), tracing.naming():
                yield
        finally:
            del trace.on_primitive
            _thread.log = None
            release()


def _identity(value: Any) -> Hashable:
    """JAX gives a primitive a view of the program's NumPy array."""
    return (value.ctypes.data, value.shape) if isinstance(value, np.ndarray) else id(value)


def _holds_the_same(kept: Any, value: Any) -> bool:
    are_numpy = isinstance(kept, np.ndarray) and isinstance(value, np.ndarray)
    return are_numpy and kept.dtype == value.dtype and kept.tobytes() == value.tobytes()
