"""Follows a loss scaler, and counts the updates that it skips."""

import re
from collections.abc import Iterable

from graphdbg.backends.shared.scaling import Streak, count_as_results
from graphdbg.backends.tensorflow.graph.instructions import Instruction, OpRole, instructions_in
from graphdbg.backends.tensorflow.graph.program import Program
from graphdbg.model.ordering import reachable
from graphdbg.model.run import Run, Skipped

_SCALE = re.compile(r"(dynamic_scale|current_loss_scale)(_\d+)*(:0)?$")
_ON_THE_WAY = ("All", "Cast", "Identity", "IsFinite", "LogicalAnd", "Pack", "Squeeze")


class Scaler(Streak):
    def __init__(self, scale: str, verdict: str | None) -> None:
        super().__init__()
        self.scale = scale
        """Its variable."""
        self.verdict = verdict
        """The tensor that says whether all gradients are finite. None if that is tested later."""


def is_a_scale(variable: str) -> bool:
    return bool(_SCALE.search(variable))


def worst(skips: Iterable[Skipped | None]) -> Skipped | None:
    """Among the scalers of one call, as a GAN has two."""
    return max(filter(None, skips), key=lambda x: (x.needs_a_look, x.in_a_row), default=None)


def scalers_in(program: Program) -> list[Scaler]:
    scales = [x.name for x in program if x.role is OpRole.VARIABLE and is_a_scale(x.name)]

    def users(instruction: Instruction) -> list[Instruction]:
        found = (x for name in instruction.outputs for x in program.consumers.get(name, ()))
        return [each for each in found if each.type in _ON_THE_WAY]

    tests = [each for each in program if each.type == "IsFinite"] if scales else []
    if not tests:
        only_scales = scales and any(each.forward for each in program)
        return [Scaler(each, None) for each in scales] if only_scales else []
    folds = (each for each in reachable(tests, users) if each.type == "All")
    verdicts = {name for each in reachable(folds, users) for name in each.outputs}
    found: dict[str, str] = {}
    first = None
    for each in program if verdicts else ():
        condition = each.inputs[-1 if each.type == "Switch" else 0] if each.inputs else ""
        if (each.role is OpRole.BRANCH or each.type == "Switch") and condition in verdicts:
            first = first or condition
            writes = (x for x in instructions_in([each]) if x.role is OpRole.WRITE)
            for name in {name for x in writes for name in x.variables.values()} & set(scales):
                found.setdefault(name, condition)
    if first and not found:  # TensorFlow 1's own branches have no bodies
        found[scales[0]] = first
    return [Scaler(scale, verdict) for scale, verdict in found.items()]


def mark_skipped(run: Run, skipped: Skipped | None) -> None:
    if skipped:
        graph = run.graph
        tests = (x for x in graph.nodes.values() if graph.meaning(x.name).op.name == "is_bad")
        count_as_results(run, skipped, (name for node in tests for name in node.inputs))
