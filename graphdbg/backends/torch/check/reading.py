"""What can be told of a PyTorch step without a replay."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphdbg.backends.modes import Mode
from graphdbg.backends.protocol import UNCERTAIN, Faults, Recipe
from graphdbg.backends.torch.check.candidates import UNCERTAIN_ROLES, Candidate, Role
from graphdbg.backends.torch.check.every_op import EveryOpCheck
from graphdbg.backends.torch.containers import leaves
from graphdbg.backends.torch.evidence import Evidence
from graphdbg.backends.torch.graph.names import Names
from graphdbg.model.graph import GRADIENT_SUFFIX
from graphdbg.model.history import GRADIENT_NORM
from graphdbg.model.spike import Leap
from graphdbg.model.values import Array, NonFinite


def name_of(candidate: Candidate, names: Names) -> str:
    if candidate.role is Role.GRADIENT:
        return names.of(candidate.weight) + GRADIENT_SUFFIX
    return candidate.name or names.of(candidate.tensor)


class StepCheck:
    def __init__(
        self,
        evidence: Evidence,
        recipe: Recipe,
        mode: Mode,
        result: Any,
        screen: EveryOpCheck | None,
    ) -> None:
        self._evidence, self._recipe, self._mode = evidence, recipe, mode
        self._result, self._screen = result, screen

    def suspects(self) -> Faults:
        evidence = self._evidence
        found = {"result": NonFinite(1, 0, 0, 0)} if evidence.returned_a_fault else {}
        if evidence.suspects:
            names = evidence.names()
            found |= {
                name_of(each, names): UNCERTAIN if each.role in UNCERTAIN_ROLES else each.faults
                for each in evidence.suspects
                if each.faults
            }
        if evidence.is_undecided:
            found.setdefault("result", UNCERTAIN)
        if evidence.scaling.is_suspicious:
            found["GradScaler"] = UNCERTAIN
        return found

    def all_finite(self) -> bool:
        is_screened = self._screen is not None and not self._evidence.live
        return is_screened and not (
            self._evidence.suspects or (self._screen and self._screen.is_dirty())
        )

    def gradient_norms(self) -> Sequence[Leap]:
        return self._evidence.gradient_norms()

    def watched(self) -> Mapping[str, Array]:
        """With the losses that the step went backward from, and the norm of their gradients."""
        evidence = self._evidence
        known = {x.name: x.number for x in evidence.felt if x.role is Role.RESULT}
        numbers: dict[str, Any] = {}
        for name, each in leaves("result", self._result):
            if isinstance(each, float):
                numbers[name] = each
            elif known.get(name) is not None:
                numbers[name] = known[name]
        if losses := [*evidence.earlier_losses, *evidence.losses()]:
            numbers["loss"] = sum(losses) if len(losses) > 1 and evidence.sums_losses else losses[0]
            if not evidence.sums_losses:
                numbers |= {f"loss{k}": each for k, each in enumerate(losses) if k}
        if evidence.scaling.skipped:
            numbers[GRADIENT_NORM] = math.inf
        elif evidence.gradient_norm is not None:
            numbers[GRADIENT_NORM] = evidence.gradient_norm
        found = {name: np.array(each) for name, each in numbers.items()}
        if self._mode.watch:
            found |= self._mode.watched_in(self._recipe.run(thorough=False))
        return found
