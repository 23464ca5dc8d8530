"""One call of a plain function. It runs eagerly, as it would, and each primitive is logged."""

import gc
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from graphdbg.backends.execution import Trouble
from graphdbg.backends.jax import arrays, private
from graphdbg.backends.jax.check.eager import EagerLookouts
from graphdbg.backends.jax.check.results import holds_a_fault
from graphdbg.backends.jax.graph import paths
from graphdbg.backends.jax.graph.tracebacks import frames_on_the_way
from graphdbg.backends.jax.integrations import keras, wrappers
from graphdbg.backends.jax.intercept.call import JaxCall
from graphdbg.backends.jax.intercept.equation_log import EquationLog, Logged
from graphdbg.backends.jax.replay.logged_program import LoggedProgram
from graphdbg.backends.jax.replay.saved_call import SavedCall
from graphdbg.backends.outcome import Outcome, Reading, Recipe
from graphdbg.backends.protocol import Observer
from graphdbg.backends.shared.arguments import by_name, variables_in_reach
from graphdbg.backends.shared.callers import call_from
from graphdbg.model.values import Array

MOST_EQUATIONS = 10_000
MOST_NEW_BYTES = 1 << 25
"""Past either, a function that holds a whole training loop has its log begun anew."""
_LOOKS_FOR_A_CLEAN_MOMENT = 20
_BEGUN_ANEW = (
    "The call ran many more ops than these, which are its last. What the earlier ones made is "
    "shown as arguments."
)


class EagerCall(JaxCall):
    may_donate = True
    leaves_residuals = False
    """What it leaves serves a derivative, and is a fault only if that turns out to be one."""

    def __init__(
        self,
        observer: Observer,
        function: Any,
        args: Any,
        kwargs: Any,
        signed: Any = None,
        forward: EquationLog | None = None,
    ) -> None:
        """`signed` gives the arguments their names, if the function is only a wrapper. `forward`
        is the log of the `vjp` or `linearize` that has returned the function."""
        self._signed, self._forward = signed or function, forward
        super().__init__(observer, getattr(self._signed, "__code__", type(self._signed)))
        self._function, self._args, self._kwargs = function, args, kwargs
        self.log = EquationLog()
        self.is_a_step: Callable[[], bool] = lambda: True
        """Or else its ops are loose ones, whose NaN the program may be about to mask."""
        self._keras_models: list[Any] = []
        self._limits, self._unclean_looks = (MOST_EQUATIONS, MOST_NEW_BYTES), 0
        self._notes: list[str] = []
        self._save({}, ())

    def fetch_names(self) -> Sequence[str]:
        return ["result"]

    @cached_property
    def _leaves(self) -> dict[str, Any]:
        leaves = paths.named_leaves(by_name(self._signed, self._args, self._kwargs).items())
        found = [(x, y) for x, y in leaves if isinstance(y, jax.Array | jax.Ref | np.ndarray)]
        wrapper = wrappers.call_in(frames_on_the_way(sys._getframe()), [x for _, x in found])
        names = wrapper.names if wrapper else {}
        return {names.get(k, name): value for k, (name, value) in enumerate(found)}

    def feeds(self) -> Mapping[str, Array]:
        there = ((x, y) for x, y in self._leaves.items() if not isinstance(y, jax.Ref))
        there = ((x, y) for x, y in there if not arrays.is_gone(y) and not arrays.is_key(y))
        return {f"{name}:0": arrays.own_part(each) for name, each in there}

    def run_bare(self) -> Any:
        return call_from(sys._getframe(), self._function, *self._args, **self._kwargs)

    def prepare(self) -> None:
        log, in_reach = self.log, list(variables_in_reach(self._signed))
        log.known = {id(leaf): name for name, leaf in paths.named_leaves(in_reach)}
        owner = getattr(self._signed, "__self__", self._signed)
        self._keras_models = keras.models_among([owner, *(each for _, each in in_reach)])
        with Trouble():  # while Keras trains, its variables have no values
            log.known |= {id(x.value): x.path for y in self._keras_models for x in y.variables}
        if self._forward:
            log.go_on_from(self._forward)
        for name, leaf in self._leaves.items():
            if not self._forward or log.variable_of(leaf) is None:
                log.add_argument(name, leaf)
        self._limits = (MOST_EQUATIONS, log.given_bytes + MOST_NEW_BYTES)
        # A guard looks into an error only if a NaN may have caused it.
        log.explains_errors = not self.is_only_guarded
        log.lookouts = (
            EagerLookouts(self.observer.say_once) if self.needs.may_ask_for_the_run else None
        )

    def run(self) -> Any:
        return self.log.listen_to(self.run_bare, None if self.needs.waits else self._keep_it_short)

    def _keep_it_short(self) -> None:
        """The log begins anew at a moment when all is finite, so that no fault loses its origin."""
        log, (most_equations, most_bytes) = self.log, self._limits
        if len(log.equations) < most_equations and log.given_bytes < most_bytes:
            return
        with private.untraced():
            alive = log.alive()
            bad = {variable for value, variable in alive if holds_a_fault(value)}
            if bad and self._unclean_looks < _LOOKS_FOR_A_CLEAN_MOMENT:
                self._unclean_looks += 1
                pause = MOST_EQUATIONS // _LOOKS_FOR_A_CLEAN_MOMENT + 1
                self._limits = (len(log.equations) + pause, log.given_bytes + MOST_NEW_BYTES)
                return
            if log.lookouts and (bad or log.lookouts.sightings):
                # Any but a loss, a gradient or a weight may be one that is yet to be masked.
                bad -= log.lookouts.of_the_update
                self._save({}, [each for each in alive if each[1] not in bad])
                self.observer.checkpoint(Outcome(self.read, super().recipe(None)))
        lasting = [*(x for x, _ in alive), *(x for x in log.given if id(x) in log.known)]
        self._limits = (MOST_EQUATIONS, sum(each.nbytes for each in lasting) + MOST_NEW_BYTES)
        self._notes, self._unclean_looks = [_BEGUN_ANEW], 0
        log.begin_anew()
        self._save({}, ())

    def finish(self, result: Any) -> None:
        log, leaves = self.log, paths.named_leaves([("result", result)], opens_objects=True)
        numbers = jax.Array | np.ndarray | np.floating | float
        returned = {name: each for name, each in leaves if isinstance(each, numbers)}
        identities = set(map(id, returned.values()))

        def left_behind() -> list[Logged]:
            alive = [] if self._forward or self.leaves_residuals else log.alive()
            return [each for each in alive if id(each[0]) not in identities]

        # Whatever outlives the call is state, unless it only waits for the collector.
        if any(holds_a_fault(value) for value, _ in left_behind()):
            gc.collect()
        self._save(returned, left_behind())
        self._note_results()
        self.program = tuple(each.primitive for each in log.equations)
        if log.trouble.error:
            raise log.trouble.error

    def _save(self, returned: Mapping[str, Any], left_behind: Sequence[Logged]) -> None:
        program = LoggedProgram(self.log, returned, left_behind, self._keras_models)
        self.saved = SavedCall(program.outline, list(self.log.given), self.log.answers, self._notes)
        self.saved.results, self._returned = program.results, returned
        if self.needs.check:
            bad = [each if holds_a_fault(each) else None for each in program.results]
            self.faults = arrays.faults_by_place(bad)

    def read(self, is_last: bool) -> Reading:
        if not self.is_a_step():
            return Reading()
        lookouts, pairs = self.log.lookouts, zip(self._returned, self.saved.results, strict=False)
        return self._reading(
            list(lookouts.sightings.values()) if lookouts else [],
            can_lose_an_update=bool(lookouts and lookouts.of_the_update),
            values={f"{x}:0": y for x, y in pairs if private.is_one_number(private.type_of(y))},
            lacks_watched=bool(self.needs.watch),
        )

    def recipe(self, error: Exception | None) -> Recipe:
        if error:
            self.log.equations += self.log.failed
            self._save({}, ())
        return super().recipe(error)


class LinearizingCall(EagerCall):
    """Of `vjp` or `linearize`, whose second result is a function."""

    leaves_residuals = True

    def finish(self, result: Any) -> None:
        super().finish(result[::2] if len(result) > 2 else result[0])


class UntraceableCall(EagerCall):
    """Of a jitted function that has raised while JAX traced it, so that there is no jaxpr."""

    def __init__(
        self, observer: Observer, function: Any, args: Any, kwargs: Any, error: Exception
    ) -> None:
        super().__init__(observer, function, args, kwargs)
        self._errors = [error]

    def run_bare(self) -> Any:
        # Its traceback will hold this object, which must not hold it in turn.
        raise self._errors.pop()

    def run(self) -> Any:
        log, unjitted = self.log, super().run_bare
        log.listen_to(lambda: log.find_the_failing_op(unjitted), None)
        return self.run_bare()

    def can_replay(self, error: Exception) -> bool:
        """No value can be the cause, and a guard looks for nothing else."""
        return not self.is_only_guarded
