"""Tells the overflow that a loss scaler expects from a fault that no scale cures."""

import math

from graphdbg.analysis.nan.causes.cause import Code
from graphdbg.analysis.nan.causes.facts import facts_of
from graphdbg.analysis.nan.causes.rules import cause_of
from graphdbg.analysis.nan.origin import Origin
from graphdbg.model.run import Skipped

_MOST_SKIPS = 64  # for a scaler that never goes below 1
_HOPELESS_SCALE = 2.0**-14
"""Below it, an ordinary gradient is lost in float16, so scaling cannot be the cure."""


def is_cured_by_scaling(origin: Origin, skipped: Skipped) -> bool:
    is_stuck = skipped.scale <= 1 and skipped.in_a_row >= _MOST_SKIPS
    if skipped.scale < _HOPELESS_SCALE or is_stuck or origin.leaked:
        return False
    facts = facts_of(origin)
    is_the_scale = any(each.value == skipped.scale for each in facts.operands)
    if not (origin.node.name in origin.run.graph.backward or is_the_scale):
        return origin.is_unreproduced  # another draw of a compiled dropout may not overflow
    # A kernel that is not elementwise may go from an overflow inside it to a NaN.
    cause = cause_of(facts)
    is_unknown = facts.operation.op == "unknown" and not facts.faults_given
    return (
        cause.overflows or is_unknown or (math.isnan(facts.result) and cause.code is Code.UNKNOWN)
    )
