"""What a replay of an eager step starts from."""

import sys
from collections.abc import Mapping, Sequence

from graphdbg.backends.outcome import Outcome
from graphdbg.backends.shared import keras
from graphdbg.backends.tensorflow.check.eager import AcrossSteps, EagerCheck
from graphdbg.backends.tensorflow.graph.step_plan import StepPlan
from graphdbg.backends.tensorflow.graph.training import loss_facts
from graphdbg.backends.tensorflow.integrations import tf_data
from graphdbg.backends.tensorflow.intercept import errors
from graphdbg.backends.tensorflow.intercept.eager.step import EagerStep, as_feeds
from graphdbg.backends.tensorflow.private import serial_of
from graphdbg.backends.tensorflow.replay.kernels import to_array
from graphdbg.backends.tensorflow.replay.ledger import KeptValues
from graphdbg.backends.tensorflow.replay.recipe import EagerRecipe
from graphdbg.model.run import RunFacts
from graphdbg.model.values import Array, faults_in

_MOST_NAMES = 3
_FROM_OUTSIDE = (
    "The step took {} from outside: from NumPy, from another thread, or from ops that ran before "
    "it began. To see those ops, put them in one function with the step, and pass that through "
    "graphdbg.guard()."
)


def outcome_of(
    step: EagerStep, across: AcrossSteps, result: object, error: Exception | None
) -> Outcome:
    with step.trouble:
        step.finish(result, has_failed=error is not None)
    check = EagerCheck(step, across)
    return Outcome(
        check.read,
        _StepRecipe(step, check, error),
        result=result,
        error=error,
        trouble=step.trouble.error,
        is_routine=error is not None and errors.ends_the_data(error),
        can_replay=error is None or errors.can_replay(error),
    )


class _StepRecipe(EagerRecipe):
    def __init__(self, step: EagerStep, check: EagerCheck, error: Exception | None) -> None:
        super().__init__(step.needs, error)
        self._step, self._check = step, check

    @property
    def _plan(self) -> StepPlan:
        return self._step.plan

    def _feeds(self) -> Mapping[str, Array]:
        feeds = as_feeds(self._step.arguments)
        return {name: each for name, each in feeds.items() if name in self._plan.known}

    def _dead_ends(self) -> Sequence[str]:
        symbols = map(self._plan.symbol_of, self._check.dead_ends)
        return [each.name for each in symbols if each is not None]

    def _position(self) -> keras.Position:
        return self._step.position

    def _facts(self) -> RunFacts:
        losses = self._step.losses
        is_single = len(losses) == 1 and not losses[0].shape.rank
        loss = self._plan.symbol_of(losses[0]) if is_single else None
        return super()._facts() | loss_facts(self._plan.program, loss, self._check.scale)

    def _notes_on_a_fault(self) -> Sequence[str]:
        """A scalar, or -inf alone, is more likely a real constant."""
        given, outside = set(map(serial_of, self._step.arguments.values())), self._plan.outside
        others = {k: x for k, x in outside.items() if serial_of(x) not in given and x.shape.rank}
        faults = faults_in(as_feeds(others))
        names = [name for name, each in faults.items() if each.total > each.negative_inf]
        return [_FROM_OUTSIDE.format(", ".join(names[:_MOST_NAMES]))] if names else []

    def _sources(self) -> Mapping[str, tf_data.Source]:
        return tf_data.sources_of(self._plan.outside, sys._getframe(), self._step.batch)

    def _gather(self) -> KeptValues:
        names, log = self._plan.variable_names, self._step.log
        before = {names[k]: x for k, x in log.before.items() if k in names and x is not None}
        after = {names[key]: each for key, each in self._step.state_after() if key in names}
        return KeptValues(
            known=self._plan.known,
            before={name: to_array(each) for name, each in before.items()},
            after=after,
            only_after=after.keys() & self._plan.variables.written_once - before.keys(),
        )
