"""What is worked out once for all calls that run the same ops."""

from collections.abc import Iterable, Set
from functools import cached_property
from typing import Any

import numpy as np

from graphdbg.backends.tensorflow.graph import op_types, training
from graphdbg.backends.tensorflow.graph.describe import describe
from graphdbg.backends.tensorflow.graph.instructions import Instruction, OpRole
from graphdbg.backends.tensorflow.graph.outline import Outline
from graphdbg.backends.tensorflow.graph.program import Program
from graphdbg.backends.tensorflow.graph.variables import Variables
from graphdbg.model.graph import Graph
from graphdbg.model.history import LOSS
from graphdbg.model.values import all_finite


class Plan:
    outline: Outline | None = None
    """For what the program ran eagerly, and so has no graph of its own."""

    def __init__(self, program: Program, fetch_names: Iterable[str]) -> None:
        self.program = program
        self.fetch_names = tuple(fetch_names)
        self.variables = Variables(program, self.fetch_names)
        self.scales = [name for name in self.variables.declarations if training.is_a_scale(name)]
        """The variables of loss scalers."""

    @cached_property
    def graph(self) -> Graph:
        graph = self.outline.described(self.program) if self.outline else describe(self.program)
        facts = training.loss_facts(self.program, self.differentiated, 1 if self.scales else None)
        if not (loss := facts.get("loss")):
            return graph
        name, _, slot = training.loss_among(self.program, loss, self.fetch_names).rpartition(":")
        if LOSS in graph.nodes and name != LOSS:
            return graph
        return graph.with_nodes([graph.nodes[name]._replace(aliases=(*[""] * int(slot), LOSS))])

    @cached_property
    def differentiated(self) -> Any:
        return training.differentiated_in(self.program)

    @cached_property
    def constants_are_finite(self) -> bool:
        program = self.program
        values = (program.constant(each) for each in program if each.role is OpRole.CONSTANT)
        return all_finite(value for value in values if isinstance(value, np.ndarray))

    def external_after(self, tensors: Set[str]) -> list[Instruction]:
        """The ops that depend on these tensors, and whose results a replay cannot renew."""
        program = self.program
        after = program.following(program.users_of(tensors))
        return [
            each
            for each in program
            if each in after
            and each.role is OpRole.EXTERNAL
            and not op_types.DRAWS_FROM_A_SHAPE.match(each.type)
            and not program.opaque.issuperset(each.outputs)
        ]
