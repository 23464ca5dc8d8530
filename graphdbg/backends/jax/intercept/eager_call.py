"""One call of a plain function. It runs eagerly, as it would, and each primitive is logged."""

import gc
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from graphdbg.backends.execution import Execution, Trouble
from graphdbg.backends.jax import arrays, private
from graphdbg.backends.jax.check import probes, recovery
from graphdbg.backends.jax.check.eager_lookouts import EagerLookouts
from graphdbg.backends.jax.check.inspection import Inspection, inspection_of, spoils_state
from graphdbg.backends.jax.graph import paths
from graphdbg.backends.jax.graph.instructions import Value, holds_floats
from graphdbg.backends.jax.integrations import keras
from graphdbg.backends.jax.intercept.call_order import CallOrder, LinkedExecution
from graphdbg.backends.jax.intercept.equation_log import EquationLog, Logged
from graphdbg.backends.jax.replay.logged_call import LoggedCall
from graphdbg.backends.jax.replay.recipe import JaxRecipe, can_replay
from graphdbg.backends.needs import Needs
from graphdbg.backends.outcome import Outcome, Reading, Role, Update
from graphdbg.backends.shared.arguments import by_name, variables_in_reach
from graphdbg.backends.shared.callers import call_from
from graphdbg.model.values import Array, NonFinite

MOST_EQUATIONS = 10_000
MOST_NEW_BYTES = 1 << 25
"""Past either, a function that holds a whole training loop has its log begun anew."""
_LOOKS_FOR_A_CLEAN_MOMENT = 20
_BEGUN_ANEW = (
    "The call ran many more ops than these, which are its last. What the earlier ones made is "
    "shown as arguments."
)


class EagerCall:
    def __init__(
        self, function: Any, args: Any, kwargs: Any, order: CallOrder, signed: Any = None
    ) -> None:
        """`signed` gives the arguments their names, if the function is only a wrapper."""
        self.function, self._args, self._kwargs, self.order = function, args, kwargs, order
        self.signed = signed or function
        self.checkpoint: Callable[[Outcome], None] = lambda outcome: None
        self.is_dry = self.ran_no_op = False

    def fetch_names(self) -> Sequence[str]:
        return ["result"]

    @cached_property
    def leaves(self) -> dict[str, Any]:
        leaves = paths.named_leaves(by_name(self.signed, self._args, self._kwargs).items())
        return {name: x for name, x in leaves if isinstance(x, jax.Array | jax.Ref | np.ndarray)}

    def feeds(self) -> Mapping[str, Array]:
        there = ((x, y) for x, y in self.leaves.items() if not isinstance(y, jax.Ref))
        there = ((x, y) for x, y in there if not arrays.is_gone(y) and not arrays.is_key(y))
        return {f"{name}:0": arrays.own_part(each) for name, each in there}

    def run_bare(self) -> Any:
        return call_from(sys._getframe(), self.function, *self._args, **self._kwargs)

    def execution(self, needs: Needs) -> Execution:
        return _Execution(self, needs)


class _Execution(LinkedExecution):
    def __init__(self, call: EagerCall, needs: Needs) -> None:
        super().__init__(call.order)
        self._call, self._needs = call, needs
        self._known: dict[int, str] = {}
        self._keras_models: list[Any] = []
        self._log = EquationLog(
            self._known, call.is_dry, explains_errors=not is_only_guarded(needs)
        )
        self._logged: LoggedCall | None = None
        self._faults: dict[int, NonFinite] = {}
        self._objects: list[Any] = []
        """The results as the program got them."""
        self._model: object = None
        self._tested: list[Value] = []
        self._notes: list[str] = []
        self._limits = (MOST_EQUATIONS, MOST_NEW_BYTES)
        self._unclean_looks = 0

    def prepare(self) -> None:
        self.follow_the_previous()
        signed, log = self._call.signed, self._log
        in_reach = list(variables_in_reach(signed))
        self._known |= {id(leaf): name for name, leaf in paths.named_leaves(in_reach)}
        owner = getattr(signed, "__self__", signed)
        self._keras_models = keras.models_among([owner, *(each for _, each in in_reach)])
        with Trouble():  # while Keras trains, its variables have no values
            self._known |= {id(x.value): x.path for y in self._keras_models for x in y.variables}
        for name, leaf in self._call.leaves.items():
            log.add_argument(name, leaf)
        self._limits = (MOST_EQUATIONS, log.given_bytes + MOST_NEW_BYTES)
        if self._needs.may_ask_for_the_run:
            log.lookouts = EagerLookouts()

    def run(self) -> Any:
        if not self._needs.waits:
            self._log.after_each = self._keep_the_log_short
        try:
            return self._log.listen_to(self._call.run_bare)
        finally:
            self._call.ran_no_op = not self._log.has_run_an_op

    def _keep_the_log_short(self) -> None:
        """It is begun anew at a moment when all is finite, so that no fault loses its origin."""
        log, (most_equations, most_bytes) = self._log, self._limits
        if len(log.equations) < most_equations and log.given_bytes < most_bytes:
            return
        with private.untraced():
            alive = log.alive()
            is_clean = not any(_is_bad(value) for value, _ in alive)
            if not is_clean and self._unclean_looks < _LOOKS_FOR_A_CLEAN_MOMENT:
                self._unclean_looks += 1
                pause = MOST_EQUATIONS // _LOOKS_FOR_A_CLEAN_MOMENT + 1
                self._limits = (len(log.equations) + pause, log.given_bytes + MOST_NEW_BYTES)
                return
            if (lookouts := log.lookouts) and (lookouts.has_seen_a_fault or not is_clean):
                # Any other array may be one that the function has yet to mask.
                self._judge_so_far(
                    [x for x in alive if lookouts.is_of_the_update(x[1]) or not _is_bad(x[0])]
                )
        held = sum(getattr(value, "nbytes", 0) for value, _ in alive)
        named = sum(getattr(x, "nbytes", 0) for x in log.given if id(x) in self._known)
        log.begin_anew()
        self._notes, self._tested, self._unclean_looks = [_BEGUN_ANEW], [], 0
        self._limits = (MOST_EQUATIONS, held + named + MOST_NEW_BYTES)

    def _judge_so_far(self, state: Sequence[Logged]) -> None:
        self._note_the_end({}, state)
        self._call.checkpoint(Outcome(self.read, self.recipe(None)))
        self._logged, self._objects = None, []

    def finish(self, result: Any) -> None:
        log = self._log
        leaves = paths.named_leaves([("result", result)], opens_objects=True)
        returned = {
            x: y for x, y in leaves if isinstance(y, jax.Array | np.ndarray | np.floating | float)
        }
        identities = set(map(id, returned.values()))

        def left_behind() -> list[Logged]:
            return [each for each in log.alive() if id(each[0]) not in identities]

        # Whatever outlives the call is state, unless it only waits for the collector.
        if any(_is_bad(value) for value, _ in left_behind()):
            gc.collect()
        logged = self._note_the_end(returned, left_behind())
        if self._needs.gradient_norms:
            signed = self._call.signed
            self._model = self.model_of(getattr(signed, "__code__", type(signed)), logged.results)
        self.program = tuple(each.primitive for each in log.equations)
        if self._faults and self.has_gradients and not self._needs.waits:
            self.ready = not recovery.loop_tests_for_nans(sys._getframe())
            if not self.ready:
                logged.move_to_the_host()
        if log.trouble.error:
            raise log.trouble.error

    def _note_the_end(self, returned: Mapping[str, Any], state: Sequence[Logged]) -> LoggedCall:
        passed = list(self._call.leaves)
        logged = self._logged = LoggedCall(self._log, returned, state, passed, self._keras_models)
        self._objects = logged.results
        if self._needs.check:
            self._faults = arrays.faults_by_place(
                [x if _is_bad(x) else None for x in logged.results]
            )
        return logged

    def read(self, is_last: bool) -> Reading:
        if (logged := self._logged) is None:
            return Reading()
        returned = zip(logged.names[: logged.returned_count], logged.results, strict=False)
        scalars = ((x, y) for x, y in returned if private.is_one_number(private.type_of(y)))
        values = {f"{name}:0": arrays.own_part(each) for name, each in scalars}
        found = self._inspect(logged)
        self._tested += found.tested
        updates = found.updates or ([Update(False)] if self.has_gradients else [])
        if self.is_accounted_for:
            found, updates = Inspection([], [], []), []
        return Reading(
            found.suspects, False, values, bool(self._needs.watch), updates, model=self._model
        )

    def _inspect(self, logged: LoggedCall) -> Inspection:
        lookouts = self._log.lookouts
        if not (self._faults or (lookouts and lookouts.has_seen_a_fault)):
            return Inspection([], [], [])
        sightings = lookouts.sightings_in(logged.outline) if lookouts else {}
        found = inspection_of(logged.outline, self._faults, sightings, lambda: logged.given)
        if found.updates or not self.has_gradients or self.was_given_a_nan():
            return found
        only_the_loss = self._faults and all(each.role is Role.RESULT for each in found.suspects)
        if only_the_loss and recovery.function_tests_for_nans(self._call.function):
            return found._replace(updates=[Update(True)])
        return found if self.ready else self.with_recovery(found, self._objects, self._faults)

    @property
    def has_gradients(self) -> bool:
        return bool(self._log.lookouts and self._log.lookouts.has_gradients)

    def arrays_given(self) -> Sequence[Any]:
        return list(self._call.leaves.values())

    def was_given_a_nan(self) -> bool:
        logged = self._logged
        return bool(logged and recovery.holds_a_nan(logged.outline.weights_among(logged.given)))

    def spoilt_its_state(self) -> bool:
        return bool(self._logged and spoils_state(self._logged.outline, self._faults))

    def recipe(self, error: Exception | None) -> JaxRecipe:
        log = self._log
        if error:
            log.equations += log.failed
        logged = self._logged or LoggedCall(log, {}, (), self._call.leaves, self._keras_models)
        return JaxRecipe(
            lambda: logged.outline,
            lambda: logged.given,
            lambda: logged.results,
            lambda: logged.has_x64,
            self._needs,
            logged.answers,
            error,
            tested=self._tested,
            notes=self._notes,
            is_eager=True,
        )

    def can_replay(self, error: Exception) -> bool:
        return super().can_replay(error) and can_replay(error)


def is_only_guarded(needs: Needs) -> bool:
    """A guard looks into an error only if a NaN may have caused it."""
    return bool(needs.check) and not needs.waits


def _is_bad(value: Any) -> bool:
    if not holds_floats(private.type_of(value)):
        return False
    if not (isinstance(value, jax.Array) and private.is_on_own_devices(value)):
        return not arrays.is_finite(value)
    with private.apart_from_options(private.has_x64() or value.dtype in ("float64", "complex128")):
        return not arrays.own_part(probes.are_finite(value))
