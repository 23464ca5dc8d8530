"""What can be told of a PyTorch step without a replay, in the session's terms."""

import math
from typing import Any

import numpy as np

from graphdbg.backends.execution import Trouble
from graphdbg.backends.outcome import Role, Suspect
from graphdbg.backends.torch.check.candidates import (
    STATE_PURPOSES,
    UNCERTAIN_PURPOSES,
    Candidate,
    Purpose,
)
from graphdbg.backends.torch.check.checker import Checker
from graphdbg.backends.torch.check.findings import Findings
from graphdbg.backends.torch.containers import leaves
from graphdbg.backends.torch.graph.names import Names
from graphdbg.backends.torch.replay.record import StepRecord
from graphdbg.model.graph import GRADIENT_SUFFIX
from graphdbg.model.history import GRADIENT_NORM, LOSS
from graphdbg.model.values import Array

_ROLES = {
    Purpose.GRADIENT: Role.GRADIENT,
    **dict.fromkeys(STATE_PURPOSES, Role.STATE),
    **dict.fromkeys(UNCERTAIN_PURPOSES, Role.HIDING_PLACE),
}


def name_of(candidate: Candidate, names: Names) -> str:
    if candidate.purpose is Purpose.GRADIENT:
        return names.of(candidate.weight) + GRADIENT_SUFFIX
    return candidate.name or names.of(candidate.tensor)


def suspects_in(findings: Findings, record: StepRecord) -> list[Suspect]:
    found: dict[str, Suspect] = {}
    if findings.suspects:
        names = Names((), (), (), ())
        with Trouble():  # a fault must be reported even if its tensor cannot be named
            names = record.names(findings)
        for each in findings.suspects:
            name, role = name_of(each, names), _ROLES.get(each.purpose, Role.RESULT)
            found[name] = Suspect(name, role, None if role is Role.HIDING_PLACE else each.faults)
    if findings.returned_a_fault or findings.is_undecided:
        found.setdefault("result", Suspect("result", Role.RESULT))
    return list(found.values())


def scalars_of(checker: Checker, result: Any, sums_losses: bool) -> dict[str, Array]:
    """The results, the losses that the step went backward from, and the gradient norm.

    With `sums_losses`, its backward passes are micro-batches, whose losses make one.
    """
    findings = checker.findings
    known = {each.name: each.number for each in findings.results}
    numbers: dict[str, Any] = {}
    for name, each in leaves("result", result):
        if isinstance(each, float):
            numbers[name] = each
        elif known.get(name) is not None:
            numbers[name] = known[name]
    losses = [*checker.earlier_losses, *(x.number for x in findings.losses if x.number is not None)]
    if losses and sums_losses:
        numbers[LOSS] = sum(losses)
    else:
        numbers |= {f"{LOSS}{k or ''}": each for k, each in enumerate(losses)}
    if checker.scaling.has_skipped:
        numbers[GRADIENT_NORM] = math.inf
    elif checker.norms.total is not None:
        numbers[GRADIENT_NORM] = checker.norms.total
    return {name: np.array(each) for name, each in numbers.items()}
