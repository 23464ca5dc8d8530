"""Follows a loss scaler, and counts the updates that it skips."""

from graphdbg.backends.tensorflow.instructions import Instruction, Role
from graphdbg.backends.tensorflow.program import Program
from graphdbg.model.ordering import reachable
from graphdbg.model.run import Run, Skipped

_SCALES = ("dynamic_scale", "current_loss_scale")
_ON_THE_WAY = ("All", "Cast", "Identity", "IsFinite", "LogicalAnd", "Pack", "Squeeze")


class Scaler:
    def __init__(self, scale: str, verdict: str | None) -> None:
        self.scale = scale
        """Its variable."""
        self.verdict = verdict
        """The tensor that says whether all gradients are finite. None if that is tested later."""
        self._in_a_row = 0

    def skipped(self, scale: float, are_finite: list[bool]) -> Skipped | None:
        """After a call, which may have made several steps."""
        for each in are_finite:
            self._in_a_row = 0 if each else self._in_a_row + 1
        return Skipped(scale, self._in_a_row) if self._in_a_row and are_finite else None


def scaler_in(program: Program) -> Scaler | None:
    variables = (each.name for each in program if each.role is Role.VARIABLE)
    scale = next((name for name in variables if name.endswith(_SCALES)), None)

    def users(instruction: Instruction) -> list[Instruction]:
        found = (x for name in instruction.outputs for x in program.consumers.get(name, ()))
        return [each for each in found if each.type in _ON_THE_WAY]

    tests = [each for each in program if each.type == "IsFinite"] if scale else []
    folds = (each for each in reachable(tests, users) if each.type == "All")
    verdicts = {name for each in reachable(folds, users) for name in each.outputs}
    for each in program if verdicts else ():
        condition = each.inputs[-1 if each.type == "Switch" else 0] if each.inputs else ""
        if scale and (each.role is Role.BRANCH or each.type == "Switch") and condition in verdicts:
            return Scaler(scale, condition)
    only_scales = scale and not tests and any(each.forward for each in program)
    return Scaler(scale, None) if scale and only_scales else None


def mark_skipped(run: Run, skipped: Skipped | None) -> None:
    """The gradients, which the scaler has tested, then count as results."""
    if skipped:
        graph = run.graph
        tests = (x for x in graph.nodes.values() if graph.meaning(x.name).op.name == "is_bad")
        tested = [name for node in tests for name in node.inputs if name in run.by_name]
        run.skipped, run.fetches = skipped, (*run.fetches, *tested)
