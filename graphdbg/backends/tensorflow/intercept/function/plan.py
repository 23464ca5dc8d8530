"""What is worked out once for all calls of one traced function."""

import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import tensorflow as tf

from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.check.hidden_nans import Lookout, lookouts
from graphdbg.backends.tensorflow.graph import op_types
from graphdbg.backends.tensorflow.graph.instructions import OpRole
from graphdbg.backends.tensorflow.graph.outline import Outline, named_leaves, variable_names
from graphdbg.backends.tensorflow.graph.plan import Plan
from graphdbg.backends.tensorflow.intercept.function.instrumented import Instrumented, Written
from graphdbg.backends.tensorflow.intercept.function.taps import (
    can_be_tapped,
    computed_inside,
    telling_inside,
)
from graphdbg.backends.tensorflow.private import is_stateful
from graphdbg.backends.tensorflow.replay.kernels import value_of
from graphdbg.model.graph import Graph


class FunctionPlan(Plan):
    def __init__(self, function: Any, arguments: Sequence[Any]) -> None:
        traced, self._outline = function.graph, Outline()
        handles = [each for each in arguments if private.variable_type(each)]
        variables = variable_names(handles, private.variables_of(traced))
        own = len(arguments) - private.capture_count(traced)
        self.inputs = [
            self._outline.given(formal.op.name, each, variables.get(id(each)), k < own)
            for k, (formal, each) in enumerate(zip(traced.inputs, arguments, strict=True))
        ]
        call = private.call_in_graph(function, self.inputs, self._outline.graph)
        leaves = named_leaves("result", traced.structured_outputs)
        names = [name for name, x in leaves if tf.is_tensor(x) or isinstance(x, tf.TensorSpec)]
        # Under a gradient tape, a function also returns what its gradient will need.
        if not private.is_for_a_tape(function):
            names += [f"result.{k}" for k in range(len(names), len(call.outputs))]
        results = self._outline.results(zip(names, call.outputs, strict=False))
        super().__init__(
            self._outline.program(results, [call]), [x.name for x in results] or [call.name]
        )
        self.call = self.program.by_name[call.name]
        self.result_names = [each.name for each in results]
        self.places = {
            x.op.name: k for k, x in enumerate(self.inputs) if x.op.type == "VarHandleOp"
        }
        """Of the variables among the arguments."""
        self.dtypes = {name: self.inputs[k].op.get_attr("dtype") for name, k in self.places.items()}
        self.used = [name for name in self.places if name in self.variables.used]
        self.written = [name for name in self.variables.written if name in self.places]
        self._variants: dict[tuple[int, bool, bool, bool], Instrumented] = {}
        self.last_used = threading.local()

    @cached_property
    def graph(self) -> Graph:
        return self._outline.described(self.program)

    @property
    def constants(self) -> set[str]:
        return self._outline.constants

    @cached_property
    def lookouts(self) -> list[Lookout]:
        return lookouts(self.program, self.fetch_names, self.program.opaque, can_be_tapped)

    @cached_property
    def kept(self) -> list[str]:
        """What a replay could not compute, and what the lookouts want."""
        program = self.program
        external = [
            name
            for each in program
            if each.role in (OpRole.EXTERNAL, OpRole.ELEMENT) and can_be_tapped(each)
            for name in each.outputs
            if name not in program.opaque or "Optional" in each.type or each.role is OpRole.ELEMENT
        ]
        wanted = (x.tensor for x in self.lookouts if x.tensor and x.tensor not in program.fed)
        verdicts = [each.verdict for each in self.scalers if each.verdict]
        verdicts = [name for name in verdicts if can_be_tapped(program.producer(name))]
        return list(dict.fromkeys([*external, *wanted, *verdicts]))

    @cached_property
    def has_seeded_draws(self) -> bool:
        """Each copy of a function starts such a stream anew, so one copy must serve every call."""
        draws = (each.op for each in self.program if op_types.RANDOM.match(each.type))
        return any(
            is_stateful(op) and (op.get_attr("seed") or op.get_attr("seed2")) for op in draws
        )

    @cached_property
    def can_be_screened(self) -> bool:
        return self.constants_are_finite and not any(each.is_compiled for each in self.program)

    @cached_property
    def can_be_collected(self) -> bool:
        """That pays where a loop would have to be replayed op by op."""
        has_a_loop = any(each.role in (OpRole.LOOP, OpRole.FOLD) for each in self.program)
        return has_a_loop and not any(each.is_compiled for each in self.program)

    def variant(
        self, screens: bool, collects: bool, is_lean: bool, arguments: Sequence[Any]
    ) -> Instrumented:
        """One that `is_lean` spares the copy of an optimizer's large state."""
        screens, collects = screens and self.can_be_screened, collects and self.can_be_collected
        key = (threading.get_ident(), screens, collects, is_lean)
        if key not in self._variants:
            used = set(self.used) - (self.variables.large_optimizer_state if is_lean else set())
            # The call itself may be the one to give a variable its first value.
            ready = (
                x
                for x in self.written
                if value_of(arguments[self.places[x]], self.dtypes[x]) is not None
            )
            written = {x: Written(self.places[x], self.dtypes[x], x in used) for x in ready}
            kept = list(
                dict.fromkeys([*self.kept, *(computed_inside(self.program) if collects else ())])
            )
            checked = telling_inside(self.program) if screens else ()
            self._variants[key] = Instrumented(self.program, self.call, written, kept, checked)
        return self._variants[key]
