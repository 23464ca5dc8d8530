"""One call of a plain function. It runs eagerly, as it would, and each primitive is logged."""

import gc
import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from graphdbg.backends.jax import arrays, private
from graphdbg.backends.jax.check import probes
from graphdbg.backends.jax.graph import paths
from graphdbg.backends.jax.graph.instructions import holds_floats
from graphdbg.backends.jax.graph.outline import Outline
from graphdbg.backends.jax.integrations import keras
from graphdbg.backends.jax.intercept.equation_log import EquationLog
from graphdbg.backends.jax.replay.recipe import JaxRecipe
from graphdbg.backends.jax.strategies import strategy_for
from graphdbg.backends.modes import Guard, Mode
from graphdbg.backends.protocol import Faults, Outcome, Trouble
from graphdbg.backends.shared.arguments import by_name, variables_in_reach
from graphdbg.model.graph import Graph
from graphdbg.model.run import Failure, Run, RunBuilder
from graphdbg.model.values import Array, faults_in


class EagerCall:
    def __init__(self, function: Any, args: Any, kwargs: Any, signed: Any = None) -> None:
        """`signed` gives the arguments their names, if the function is only a wrapper."""
        self._function, self._args, self._kwargs = function, args, kwargs
        self._signed = signed or function
        self.arguments = (self.fetch_names(), args)
        self.ran_no_op = False

    def fetch_names(self) -> Sequence[str]:
        return ["result"]

    @cached_property
    def _leaves(self) -> list[tuple[str, Any]]:
        leaves = paths.named_leaves(by_name(self._signed, self._args, self._kwargs).items())
        return [(name, x) for name, x in leaves if isinstance(x, jax.Array | np.ndarray)]

    def feeds(self) -> Mapping[str, Array]:
        there = ((x, y) for x, y in self._leaves if not arrays.is_gone(y) and not arrays.is_key(y))
        return {f"{name}:0": arrays.own_part(each) for name, each in there}

    def run_bare(self) -> Any:
        return self._function(*self._args, **self._kwargs)

    def execute(self, mode: Mode, is_dry: bool = False) -> Outcome:
        in_reach = list(variables_in_reach(self._signed))
        known = {id(leaf): name for name, leaf in paths.named_leaves(in_reach)}
        owner = getattr(self._signed, "__self__", self._signed)
        models = keras.models_among([owner, *(each for _, each in in_reach)])
        with Trouble():  # while Keras trains, its variables have no values
            known |= {id(x.value): x.path for each in models for x in each.variables}
        log = EquationLog(known, is_dry, explains_errors=not isinstance(mode, Guard))
        with log.trouble:
            for name, leaf in self._leaves:
                log.add_argument(name, leaf)
        result, error = None, None
        try:
            with log.listening():
                result = self.run_bare()
        except Exception as raised:
            error = raised
        self.ran_no_op = not log.equations
        made = _MadeCall(log, mode, models)
        with log.trouble:
            made.finish(result, error)
        return Outcome(
            result,
            made,
            made.recipe(error),
            error,
            trouble=log.trouble.error,
            program=tuple(each.primitive for each in log.equations),
        )


class _MadeCall:
    def __init__(self, log: EquationLog, mode: Mode, keras_models: Sequence[Any]) -> None:
        self._log, self._mode, self._keras_models = log, mode, keras_models
        self._results: dict[str, tuple[Any, Any]] = {}
        self._returned = 0

    def finish(self, result: Any, error: Exception | None) -> None:
        log = self._log
        for name, leaf in paths.named_leaves([("result", result)]):
            if isinstance(leaf, jax.Array | np.ndarray | np.floating | float):
                self._results[name] = leaf, log.atom(leaf)
        self._returned = len(self._results)
        log.equations += log.failed if error else ()
        if error is None and self._left_behind():
            # Whatever outlives the call is state, unless it only waits for the collector.
            if any(_is_bad(value) for value, _ in self._left_behind()):
                gc.collect()
            left = enumerate(self._left_behind())
            self._results |= {f"state/{k}": each for k, each in left}

    def _left_behind(self) -> list[tuple[Any, Any]]:
        returned = {id(value) for value, _ in self._results.values()}
        return [each for each in self._log.alive() if id(each[0]) not in returned]

    @cached_property
    def _outline(self) -> Outline:
        log, outputs = self._log, [atom for _, atom in self._results.values()]
        jaxpr = private.PlainJaxpr(log.formal, outputs, log.equations)
        arguments = [(x, y.aval) for x, y in zip(log.names, log.formal, strict=True)]
        outline = Outline(jaxpr, arguments, list(self._results), set(), ())
        outline.layers = keras.layers_by_path(self._keras_models)
        return outline

    def recipe(self, error: Exception | None) -> JaxRecipe:
        results, log = [value for value, _ in self._results.values()], self._log
        recipe = JaxRecipe(
            lambda: self._outline,
            lambda: log.given,
            lambda: results,
            private.has_x64(),
            log.answers,
            error,
            strategy_for(self._mode).is_timed,
        )
        self._recipe = weakref.ref(recipe)
        return recipe

    def suspects(self) -> Faults:
        bad = ((name, x) for name, (x, _) in self._results.items() if _is_bad(x))
        return faults_in({f"{name}:0": arrays.own_part(each) for name, each in bad})

    def all_finite(self) -> bool:
        return False

    def watched(self) -> Mapping[str, Array]:
        returned = list(self._results.items())[: self._returned]
        scalars = ((x, y) for x, (y, _) in returned if private.is_one_number(private.type_of(y)))
        found = {f"{name}:0": arrays.own_part(each) for name, each in scalars}
        if self._mode.watch and (recipe := self._recipe()):
            found |= self._mode.watched_in(recipe.run(thorough=False))
        return found


def _is_bad(value: Any) -> bool:
    if not holds_floats(private.type_of(value)):
        return False
    is_on_a_device = isinstance(value, jax.Array) and private.is_on_own_devices(value)
    found = probes.of_arrays(value) if is_on_a_device else arrays.own_part(value)
    return not np.isfinite(jax.device_get(found)).all()


class UntraceableCall(EagerCall):
    """Of a jitted function that has raised while JAX traced it, so that there is no jaxpr."""

    def __init__(self, function: Any, args: Any, kwargs: Any, error: Exception) -> None:
        super().__init__(function, args, kwargs)
        self._error = error

    def run_bare(self) -> Any:
        raise self._error

    def execute(self, mode: Mode, is_dry: bool = False) -> Outcome:
        unjitted = EagerCall(self._function, self._args, self._kwargs)
        recipe = _UnjittedRecipe(None if isinstance(mode, Guard) else unjitted, mode, self._error)
        return Outcome(None, _MadeCall(EquationLog({}, True, False), mode, ()), recipe, self._error)


class _UnjittedRecipe:
    """Only a run without `jit` shows what the op that raised was given."""

    def __init__(self, call: EagerCall | None, mode: Mode, error: Exception) -> None:
        """There is no call for a guard, since no value can be the cause."""
        self._call, self._mode, self._error = call, mode, error

    @cached_property
    def _recipe(self) -> Any:
        with jax.disable_jit():
            return self._call and self._call.execute(self._mode, is_dry=True).recipe

    def run(self, thorough: bool) -> Run:
        run = self._recipe.run(thorough) if self._recipe else RunBuilder().build(Graph(()), (), {})
        node = run.error and run.error.node
        run.error = Failure(type(self._error).__name__, str(self._error), node)
        return run

    def replay(self, replaced: Any) -> Run:
        return self._recipe.replay(replaced)  # type: ignore[no-any-return]
