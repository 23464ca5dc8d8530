"""What is worked out once for all calls that have the same fetches and feeds."""

from collections.abc import Iterable, Set
from functools import cached_property

import numpy as np

from graphdbg.backends.modes import Mode
from graphdbg.backends.shared.heap import expect_copies
from graphdbg.backends.tensorflow.check.scaling import scalers_in
from graphdbg.backends.tensorflow.check.shadow import Shadow
from graphdbg.backends.tensorflow.graph import op_types
from graphdbg.backends.tensorflow.graph.describe import describe
from graphdbg.backends.tensorflow.graph.instructions import Instruction, OpRole
from graphdbg.backends.tensorflow.graph.program import Program
from graphdbg.backends.tensorflow.graph.variables import Variables
from graphdbg.backends.tensorflow.intercept.session.fetch_plan import FetchPlan, Planner
from graphdbg.backends.tensorflow.replay.kernels import Kernels
from graphdbg.model.graph import Graph
from graphdbg.model.ordering import reachable
from graphdbg.model.values import all_finite


class Plan:
    def __init__(self, program: Program, fetch_names: Iterable[str]) -> None:
        self.program = program
        self.fetch_names = tuple(fetch_names)
        self.variables = Variables(program, self.fetch_names)
        self.scalers = scalers_in(program)
        self.shadows: dict[FetchPlan, Shadow | None] = {}
        self.kernels = Kernels()
        self._strategies: dict[Mode, FetchPlan] = {}
        expect_copies(sum(map(self.variables.bytes_of, self.variables.written)))

    @cached_property
    def graph(self) -> Graph:
        return describe(self.program)

    @cached_property
    def constants_are_finite(self) -> bool:
        program = self.program
        values = (program.constant(each) for each in program if each.role is OpRole.CONSTANT)
        return all_finite(value for value in values if isinstance(value, np.ndarray))

    @cached_property
    def external(self) -> set[str]:
        """The tensors that a replay cannot compute."""
        roles = (OpRole.EXTERNAL, OpRole.ELEMENT)
        return {name for each in self.program if each.role in roles for name in each.outputs}

    def strategy(self, mode: Mode) -> FetchPlan:
        if mode not in self._strategies:
            planner = Planner(self.program, self.variables, self.fetch_names, mode)
            self._strategies[mode] = planner.with_watched(mode.choose(planner))
        return self._strategies[mode]

    def external_after(self, tensors: Set[str]) -> list[Instruction]:
        """The ops that depend on these tensors, and whose results a replay cannot renew."""
        program = self.program

        def users(names: Iterable[str]) -> list[Instruction]:
            return [each for name in names for each in program.consumers.get(name, ())]

        after = reachable(users(tensors), lambda each: users(each.outputs))
        return [
            each
            for each in program
            if each in after
            and each.role is OpRole.EXTERNAL
            and not op_types.DRAWS_FROM_A_SHAPE.match(each.type)
            and not program.opaque.issuperset(each.outputs)
        ]
