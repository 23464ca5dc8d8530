"""What is worked out once for all calls that run the same ops."""

from collections.abc import Iterable, Set
from functools import cached_property
from typing import Any

import numpy as np

from graphdbg.backends.tensorflow.graph import op_types
from graphdbg.backends.tensorflow.graph.describe import describe
from graphdbg.backends.tensorflow.graph.instructions import Instruction, OpRole
from graphdbg.backends.tensorflow.graph.program import Program
from graphdbg.backends.tensorflow.graph.training import differentiated_in, scales_in
from graphdbg.backends.tensorflow.graph.variables import Variables
from graphdbg.model.graph import Graph
from graphdbg.model.ordering import reachable
from graphdbg.model.values import all_finite


class Plan:
    def __init__(self, program: Program, fetch_names: Iterable[str]) -> None:
        self.program = program
        self.fetch_names = tuple(fetch_names)
        self.variables = Variables(program, self.fetch_names)

    @cached_property
    def graph(self) -> Graph:
        return describe(self.program)

    @cached_property
    def differentiated(self) -> Any:
        return differentiated_in(self.program)

    @cached_property
    def scales(self) -> list[str]:
        """The variables of loss scalers."""
        return scales_in(self.program)

    @cached_property
    def constants_are_finite(self) -> bool:
        program = self.program
        values = (program.constant(each) for each in program if each.role is OpRole.CONSTANT)
        return all_finite(value for value in values if isinstance(value, np.ndarray))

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
