"""What is worked out once for all calls of one traced function."""

import re
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import tensorflow as tf

from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.check.findings import Checklist
from graphdbg.backends.tensorflow.graph import op_types
from graphdbg.backends.tensorflow.graph.instructions import OpRole
from graphdbg.backends.tensorflow.graph.outline import Outline, named_leaves, variable_names
from graphdbg.backends.tensorflow.graph.plan import Plan
from graphdbg.backends.tensorflow.intercept.function.state import state_of


class FunctionPlan(Plan):
    outline: Outline

    def __init__(self, function: Any, arguments: Sequence[Any]) -> None:
        traced, outline = function.graph, Outline()
        handles = [each for each in arguments if private.variable_type(each)]
        variables = variable_names(handles, private.variables_of(traced))
        own = len(arguments) - private.capture_count(traced)
        self.inputs = [
            outline.given(name, each, variables.get(id(each)), k < own)
            for k, (name, each) in enumerate(zip(_input_names(traced), arguments, strict=True))
        ]
        call = private.call_in_graph(function, self.inputs, outline.graph)
        leaves = named_leaves("result", traced.structured_outputs)
        names = [name for name, x in leaves if tf.is_tensor(x) or isinstance(x, tf.TensorSpec)]
        # Under a gradient tape, a function also returns what its gradient will need.
        if not private.is_for_a_tape(function):
            names += [f"result.{k}" for k in range(len(names), len(call.outputs))]
        results = outline.results(zip(names, call.outputs, strict=False))
        super().__init__(outline.program(results, [call]), [x.name for x in results] or [call.name])
        self.outline, self.call = outline, self.program.by_name[call.name]
        self.result_names = [each.name for each in results]
        given = enumerate(each.op for each in self.inputs)
        self.places = {op.name: k for k, op in given if op.type == "VarHandleOp"}
        """Of the variables among the arguments."""
        self.used = [name for name in self.places if name in self.variables.used]
        self.written = [name for name in self.variables.written if name in self.places]
        self.copies: dict[Hashable, Any] = {}
        self.state = state_of(function)
        draws = (each for each in self.program if op_types.RANDOM.match(each.type))
        self.has_seeded_draws = any(_is_seeded(each.op) for each in draws if not each.is_compiled)

    @cached_property
    def can_be_copied(self) -> bool:
        """False if a copy would start a seeded stream anew. It is settled at the first capture."""
        return self.state.has_never_run or not self.has_seeded_draws

    @cached_property
    def checklist(self) -> Checklist:
        def is_visible(name: str) -> bool:
            each = self.program.producer(name)
            is_an_op = each.role not in (OpRole.CARRIED, OpRole.CONSTANT)
            can_be_probed = each.inner and is_an_op and not each.is_compiled and self.can_be_copied
            return name in self.program.fed or can_be_probed

        return Checklist(self, is_visible)


def _input_names(traced: Any) -> list[str]:
    """TensorFlow numbers the parts of an argument. Those in a dict go by their keys here."""
    names = [each.op.name for each in traced.inputs]
    leaves = private.flatten_with_paths(traced.structured_input_signature or ())
    specs = [(path[2:], x) for path, x in leaves if isinstance(x, tf.TensorSpec)]
    if len(specs) == len(names) - private.capture_count(traced):
        for place, (path, spec) in enumerate(specs):
            if (keys := [key for key in path if isinstance(key, str)]) and spec.name != keys[-1]:
                names[place] = ".".join([re.sub(r"_\d+$", "", names[place]), *keys])
    return names


def _is_seeded(op: Any) -> bool:
    return private.is_stateful(op) and bool(op.get_attr("seed") or op.get_attr("seed2"))
