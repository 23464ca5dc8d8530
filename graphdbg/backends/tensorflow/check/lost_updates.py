"""Finds where a graph tests for NaNs before it updates, and tells whether an update was lost.

That covers loss scalers, a branch that skips a bad batch, and `tf.where(is_finite(g), g, 0)`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphdbg.backends.outcome import Update
from graphdbg.backends.tensorflow.check.hidden_nans import IsVisible
from graphdbg.backends.tensorflow.graph.instructions import Instruction, OpRole, written_by
from graphdbg.backends.tensorflow.graph.plan import Plan
from graphdbg.backends.tensorflow.graph.program import Program
from graphdbg.backends.tensorflow.tensors import to_array
from graphdbg.model.ordering import reachable

_KEEP_ALL_TRUE = ("All", "Cast", "Identity", "LogicalAnd", "Pack", "Squeeze")
"""The output of each is all true exactly if its inputs are."""
_LOGIC = (
    *_KEEP_ALL_TRUE, "AddN", "AddV2", "Any", "Equal", "Greater", "LogicalNot", "LogicalOr",
    "NotEqual", "Reshape", "Sum",
)  # fmt: skip

ReadVariables = Callable[[tuple[str, ...]], Mapping[str, Any]]


@dataclass(eq=False)
class UpdateTest:
    """The tests that decide one update. With none, the scaled gradients go to a later call."""

    tested: list[str] = field(default_factory=list)
    verdicts: dict[str, bool] = field(default_factory=dict)
    """The tests' results, each with the value that all its elements have in a healthy step.
    It is empty if they cannot be seen, as under XLA."""
    scale: str | None = None
    """The variable of a loss scaler."""
    witnesses: list[str] = field(default_factory=list)
    """The variables that are written only if the tests pass, the smallest first."""
    is_trial: bool = False
    is_a_search: bool = False
    """The call tries many points in a loop, so that its results must be finite in the end."""

    @property
    def is_blind(self) -> bool:
        return not (self.verdicts or self.scale or self.witnesses)

    def passes(self, values_of: Callable[[str], Sequence[Any]]) -> list[bool] | None:
        """One entry for each step of the call, or None if the tests cannot be seen."""
        bad = [[np.asarray(x) != good for x in values_of(k)] for k, good in self.verdicts.items()]
        found = [
            list(_by_chain(each)) if self.is_trial else [not x.any() for x in each] for each in bad
        ]
        return max(found, key=lambda each: each.count(False), default=None)

    def updates(
        self,
        passes: Sequence[bool] | None,
        earlier: Callable[[], Mapping[str, Any]],
        read: ReadVariables,
    ) -> Iterator[Update]:
        """The updates behind this test. Without `passes`, the variables show what it decided."""
        owner = self.scale or next(iter(self.witnesses), None)
        if passes is not None and all(passes):
            yield Update(False, owner=owner)
            return
        scale, lowest, before = None, None, earlier()
        if self.scale is not None:
            lowest = float(read((self.scale,))[self.scale])
            scale = float(before.get(self.scale, lowest))
        if passes is None:
            has_fallen = scale is not None and lowest is not None and lowest < scale
            passes = [not (has_fallen or self._is_all_unchanged(before, read))]
        for is_passed in passes:
            yield Update(not is_passed, scale, owner, self.is_trial)
            if not is_passed and scale is not None and lowest is not None:
                scale = max(scale / 2, min(scale, lowest))

    def _is_all_unchanged(self, before: Mapping[str, Any], read: ReadVariables) -> bool:
        names = [name for name in self.witnesses if name in before]
        return bool(names) and all(
            np.array_equal(to_array(before[name]), read((name,))[name]) for name in names
        )


def _by_chain(steps: Sequence[Any]) -> Iterator[bool]:
    """Failures make a streak only while one element, such as a sampler's chain, is in each."""
    stuck = np.array(True)
    for bad in steps:
        stuck = bad & stuck if bad.shape == stuck.shape else bad
        if not stuck.any():
            yield True
            stuck = bad
        if stuck.any():
            yield False


def update_tests(plan: Plan, is_visible: IsVisible) -> list[UpdateTest]:
    program = plan.program
    scales = plan.scales
    groups: dict[Instruction | None, list[Instruction]] = {}
    """By the first branch that they decide."""
    sides: dict[Instruction | None, list[list[set[str]]]] = {None: []}
    tests = [x for x in program if x.meaning.op.name == "is_bad" and x.inputs and not x.forward]
    of_gradients = set() if scales else program.following(x for x in program if x.forward)
    for test in tests:
        branches = {x: _written_by_side(program, x) for x in _branches_decided_by(program, test)}
        # A scaler also tests its new scale, which decides no update.
        writing = (x for x, written in branches.items() if set().union(*written).difference(scales))
        first = next(writing, None)
        if first is not None:
            sides[first] = list(branches.values())
        if first is not None or test in of_gradients:
            groups.setdefault(first, []).append(test)
    if not groups and any(each.forward for each in program):
        return [UpdateTest(scale=name) for name in scales]

    is_a_sampler = not plan.variables.written and any("Random" in x.type for x in program)
    found = []
    for branch, group in groups.items():
        verdicts = _verdicts(program, group)
        is_a_search = not plan.variables.written and not program.in_loops.isdisjoint(group)
        written = {name for each in sides[branch] for side in each for name in side}
        witnesses = {name for each in sides[branch] for name in _only_on_the_larger_side(each)}
        found.append(
            UpdateTest(
                tested=[each.inputs[0] for each in group],
                verdicts=verdicts if all(map(is_visible, verdicts)) else {},
                scale=next((name for name in scales if name in written), None),
                witnesses=sorted(witnesses, key=lambda x: (plan.variables.bytes_of(x), x)),
                is_trial=is_a_sampler or is_a_search,
                is_a_search=is_a_search,
            )
        )
    return found


def _branches_decided_by(program: Program, test: Instruction) -> list[Instruction]:
    def made_of(name: str) -> Iterator[str]:
        for user in program.users_of([name]):
            if user.type in _LOGIC:
                yield from user.outputs
            elif user.role is OpRole.CALL:
                pairs = zip(user.bodies[""].results, user.outputs, strict=False)
                yield from (output for result, output in pairs if result == name)

    conditions = reachable(test.outputs, made_of)
    branches = [each for each in program.users_of(conditions) if _condition_of(each) in conditions]
    # A v1 branch has a Switch for each tensor that it uses, and one of them stands for all.
    ordered = sorted(branches, key=lambda each: each.name)
    return list({x if x.bodies else x.inputs[1]: x for x in ordered}.values())


def _condition_of(instruction: Instruction) -> str | None:
    if instruction.role is OpRole.BRANCH:
        return instruction.inputs[0]
    return instruction.inputs[1] if instruction.type == "Switch" else None


def _written_by_side(program: Program, branch: Instruction) -> list[set[str]]:
    if branch.bodies:
        return [written_by(body.schedule) for body in branch.bodies.values()]
    conditions = ((branch.inputs[1], side) for side in (0, 1))
    return [written_by(x for x in program if each in x.conditions) for each in conditions]


def _only_on_the_larger_side(sides: Sequence[set[str]]) -> set[str]:
    """The side that writes the most variables is taken for the one that updates."""
    *others, largest = sorted(sides, key=len)
    return largest.difference(*others)


def _verdicts(program: Program, tests: Sequence[Instruction]) -> dict[str, bool]:
    """Where the program folds many tests into one, that one is enough."""
    verdicts = {test.outputs[0]: test.type == "IsFinite" for test in tests}
    for each in program:
        if each.type not in _KEEP_ALL_TRUE or not each.inputs:
            continue
        given = each.inputs[:1] if each.type == "All" else each.inputs
        if all(verdicts.get(name) and _runs_with(program.producer(name), each) for name in given):
            for name in set(given):
                del verdicts[name]
            verdicts[each.outputs[0]] = True
    return verdicts


def _runs_with(one: Instruction, other: Instruction) -> bool:
    return one.op.graph is other.op.graph and one.inner == other.inner
