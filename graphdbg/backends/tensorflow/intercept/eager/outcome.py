"""What comes of an eager step, and what a replay of it starts from."""

from functools import partial

from graphdbg.backends.outcome import Outcome
from graphdbg.backends.tensorflow.check.eager import AcrossSteps, EagerCheck
from graphdbg.backends.tensorflow.integrations import tf_data
from graphdbg.backends.tensorflow.intercept.eager.step import EagerStep, as_feeds
from graphdbg.backends.tensorflow.intercept.graph_call import ENDS_THE_DATA, NOT_ABOUT_VALUES
from graphdbg.backends.tensorflow.private import handle_of, is_eager_tensor, serial_of
from graphdbg.backends.tensorflow.replay.kept import KeptValues
from graphdbg.backends.tensorflow.replay.recipe import TensorFlowRecipe
from graphdbg.backends.tensorflow.tensors import to_array
from graphdbg.model.values import faults_in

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
        TensorFlowRecipe(step.needs, error, lambda _: _gather(step, check)),
        result=result,
        error=error,
        trouble=step.trouble.error,
        is_routine=isinstance(error, ENDS_THE_DATA),
        can_replay=not isinstance(error, NOT_ABOUT_VALUES),
    )


def _gather(step: EagerStep, check: EagerCheck) -> KeptValues:
    plan, log, names = step.plan, step.log, step.plan.variable_names
    feeds = {name: x for name, x in as_feeds(step.arguments).items() if name in plan.known}
    before = {names[k]: to_array(x) for k, x in log.before.items() if k in names and x is not None}
    kept = KeptValues(plan, feeds, plan.known, before, first_scale=check.scale)
    kept.after = {names[key]: each for key, each in step.state_after() if key in names}
    spared = [key for key in log.spared if key in names]
    kept.before |= {names[k]: x for k, x in step.values_of(set(spared) - log.written.keys())}
    kept.start_from_updated(names[key] for key in spared)
    kept.only_after |= kept.after.keys() & plan.variables.written_once - before.keys()
    kept.dead_ends = [x.name for x in map(plan.symbol_of, check.dead_ends) if x is not None]
    kept.facts["step"], kept.facts["position"] = step.position
    asked = map(serial_of, filter(is_eager_tensor, map(handle_of, step.weights)))
    kept.facts["trainable"] = frozenset(names[key] for key in asked if key in names)
    kept.pipelines = partial(tf_data.sources_of, plan.outside, step.batch)
    # A scalar, or -inf alone, is more likely a real constant.
    given = set(map(serial_of, step.arguments.values()))
    others = {k: x for k, x in plan.outside.items() if serial_of(x) not in given and x.shape.rank}
    faults = faults_in(as_feeds(others))
    if bad := [name for name, each in faults.items() if each.total > each.negative_inf]:
        kept.notes_on_a_fault.append(_FROM_OUTSIDE.format(", ".join(bad[:_MOST_NAMES])))
    return kept
