"""Why a weight does not learn. `health` asks that of one run, and `check` of many steps."""

import math
from collections.abc import Hashable, Sequence
from enum import Enum, auto

from graphdbg.analysis.elements import Operation, value_if_kept
from graphdbg.analysis.health.measures import Weight
from graphdbg.model.ops import Trait
from graphdbg.model.probe import WeightFacts
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import magnitude

NEGLIGIBLE = 1e-5
"""Of the largest gradient in a module. A bias before a norm or a softmax gets only rounding."""


class Stuck(Enum):
    NO_GRADIENT = auto()
    CLEARED = auto()
    NO_OPTIMIZER = auto()
    NOT_STEPPED = auto()
    """An optimizer has it, and has not stepped."""
    DROPPED = auto()
    HELD = auto()
    """Its rate is zero, which may well be meant."""
    ROUNDED = auto()


def why_stuck(
    unchanged: Sequence[WeightFacts], every: Sequence[WeightFacts]
) -> dict[Hashable, Stuck]:
    """Why each weight is unchanged, by key. One whose gradient is negligible is left out."""
    largest: dict[str, float] = {}
    for each in every:
        largest[_module_of(each)] = max(largest.get(_module_of(each), 0), each.gradient or 0)
    found = ((x.key, _reason(x, NEGLIGIBLE * largest[_module_of(x)])) for x in unchanged)
    return {key: reason for key, reason in found if reason}


def _module_of(weight: WeightFacts) -> str:
    return weight.name.replace(".", "/").rpartition("/")[0]


def _reason(weight: WeightFacts, negligible: float) -> Stuck | None:
    if not weight.is_declared:
        return None
    if not weight.gradient:
        return Stuck.NO_GRADIENT
    if not math.isfinite(weight.gradient) or weight.gradient < negligible:
        return None
    if not weight.has_optimizer:
        return Stuck.NO_OPTIMIZER
    if not weight.is_updated:
        return Stuck.NOT_STEPPED
    if weight.cleared_at is not None:
        return Stuck.CLEARED
    if weight.is_dropped:
        return Stuck.DROPPED
    return Stuck.HELD if weight.rate == 0 else Stuck.ROUNDED


def facts_of(run: Run, weight: Weight) -> WeightFacts:
    """The facts that one run shows of a weight, which include no fingerprint."""
    write = run.writes[weight.name][-1] if weight.is_written else None
    is_sparse = weight.is_reached and not weight.has_gradient and weight.is_written
    return WeightFacts(
        weight.name,
        weight.name,
        weight.record.dtype,
        weight.record.shape or (),
        object,
        math.nan if is_sparse else weight.gradient,
        has_optimizer=weight.is_written or (False if weight.has_gradient else None),
        is_updated=weight.is_written,
        rate=_step_size(run, write) if write and weight.update == 0 else None,
        is_dropped=bool(weight.update),
        updated_at=run.graph.nodes[write.node_name].stack if write else (),
        given_at=run.graph.nodes[weight.name].stack,
    )


def _step_size(run: Run, write: TensorRecord) -> float | None:
    """Of what an update adds to the weight. It is 0 if that is not known to be anything."""
    operation = Operation(run, write)
    while operation.has(Trait.COPIES) and operation.given:
        operation = Operation(run, operation.given[-1])
    if operation.has(Trait.UPDATES):
        return None
    added = value_if_kept(run, operation.given[-1]) if operation.op in ("add", "sub") else None
    return 0.0 if added is None else magnitude(added).rms
