"""What is worked out once for all calls of one traced function."""

import threading
import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import tensorflow as tf

from graphdbg.backends.needs import Level, Needs
from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.check.findings import Checklist
from graphdbg.backends.tensorflow.check.screening import fused_away
from graphdbg.backends.tensorflow.graph import op_types
from graphdbg.backends.tensorflow.graph.instructions import OpRole, instructions_in
from graphdbg.backends.tensorflow.graph.outline import Outline, named_leaves, variable_names
from graphdbg.backends.tensorflow.graph.plan import Plan
from graphdbg.backends.tensorflow.graph.training import in_differentiated_loops
from graphdbg.backends.tensorflow.intercept import patches
from graphdbg.backends.tensorflow.intercept.function.instrumented import (
    Instrumented,
    Probes,
    Written,
)
from graphdbg.backends.tensorflow.intercept.function.state import state_of
from graphdbg.backends.tensorflow.intercept.function.taps import (
    can_be_tapped,
    computed_inside,
    telling_inside,
)
from graphdbg.backends.tensorflow.replay.kernels import value_of
from graphdbg.model.graph import Graph

_LOOPS = (OpRole.LOOP, OpRole.FOLD)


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
        self._copies: dict[tuple[int, bool, bool, bool], Instrumented] = {}
        self._state = state_of(function)
        draws = (each for each in self.program if op_types.RANDOM.match(each.type))
        self._has_seeded_draws = any(_is_seeded(each.op) for each in draws if not each.is_compiled)

    @cached_property
    def can_be_copied(self) -> bool:
        """False if a copy would start a seeded stream anew. It is settled at the first capture."""
        return self._state.has_never_run or not self._has_seeded_draws

    @cached_property
    def graph(self) -> Graph:
        return self._outline.described(self.program)

    @property
    def constants(self) -> set[str]:
        return self._outline.constants

    @cached_property
    def checklist(self) -> Checklist:
        program = self.program

        def is_visible(name: str) -> bool:
            each = program.producer(name)
            is_an_op = each.role not in (OpRole.CARRIED, OpRole.CONSTANT)
            can_be_probed = each.inner and is_an_op and not each.is_compiled and self.can_be_copied
            return name in program.fed or can_be_probed

        return Checklist(self, is_visible)

    def instrumented(self, needs: Needs, arguments: Sequence[Any]) -> Instrumented:
        program = self.program
        if self._has_seeded_draws and self._copies:
            return next(iter(self._copies.values()))
        # The one copy of a function with seeded draws must suit all that the user may yet ask.
        may_screen = needs.check is Level.ALL or self._has_seeded_draws
        screens = may_screen and not needs.exact and self._can_be_screened
        may_collect = needs.keep and not (needs.thorough or needs.exact or self._has_seeded_draws)
        collects = may_collect and self._can_be_collected
        is_lean = not (needs.waits or screens)
        key = (threading.get_ident(), screens, collects, is_lean)
        if key not in self._copies:
            if self.can_be_copied:
                kept = [*self._kept, *(computed_inside(program) if collects else ())]
                probes = self._probes(screens)
                capped = set() if needs.keep and not self._has_seeded_draws else self._capped
                written = self._written(is_lean, arguments)
                made = Instrumented(program, self.call, written, kept, probes, capped)
            else:
                made = Instrumented(program, self.call, {}, (), Probes(), set())
            writes_once = not (
                self.variables.any_written_twice or self.variables.any_written_in_a_loop
            )
            made.keeps_all = collects and writes_once
            if self._has_seeded_draws and made.is_a_copy:
                weakref.finalize(made, patches.install_for_functions())
                self._state.diversion = made.call_for_results
            self._copies[key] = made
        return self._copies[key]

    def _written(self, is_lean: bool, arguments: Sequence[Any]) -> dict[str, Written]:
        """`is_lean` spares the copy of an optimizer's large state."""
        used = set(self.used) - (self.variables.large_optimizer_state if is_lean else set())
        return {
            name: Written(self.places[name], self.dtypes[name], name in used)
            for name in self.written
            # The call itself may be the one to give a variable its first value.
            if value_of(arguments[self.places[name]], self.dtypes[name]) is not None
        }

    def _probes(self, screens: bool) -> Probes:
        checklist, fed = self.checklist, self.program.fed
        looked_at = [x.tensor for x in checklist.places.lookouts if x.tensor and not x.through]
        verdicts = {name: good for x in checklist.tests for name, good in x.verdicts.items()}
        return Probes(
            each=list(dict.fromkeys(x for x in (*looked_at, *verdicts) if x not in fed)),
            inverted={name for name, good in verdicts.items() if good},
            together=telling_inside(self.program) - fused_away(self.program) if screens else None,
        )

    @cached_property
    def _kept(self) -> list[str]:
        """What a replay could not compute, and what the check needs whole."""
        program, checklist = self.program, self.checklist
        external = [
            name
            for each in program
            if each.role in (OpRole.EXTERNAL, OpRole.ELEMENT) and can_be_tapped(each)
            for name in each.outputs
            if name not in program.opaque or "Optional" in each.type or each.role is OpRole.ELEMENT
        ]
        looked_at = [x.tensor for x in checklist.places.lookouts if x.tensor and x.through]
        verdicts = [name for test in checklist.tests for name in test.verdicts]
        scalars = [name for name in verdicts if program.tensor(name).shape.rank == 0]
        in_loops = [name for name in scalars if name in self._in_loops]
        return [name for name in (*external, *looked_at, *in_loops) if name not in program.fed]

    @cached_property
    def _in_loops(self) -> set[str]:
        loops = (each for each in self.program if each.role in _LOOPS)
        return {name for each in instructions_in(loops) if not each.bodies for name in each.outputs}

    @property
    def _capped(self) -> set[str]:
        """What a loop, such as one over a dataset, may make far more of than the call holds."""
        held = {name for each in in_differentiated_loops(self.program) for name in each.outputs}
        verdicts = {name for test in self.checklist.tests for name in test.verdicts}
        return self._in_loops.intersection(self._kept) - held - verdicts

    @cached_property
    def _can_be_screened(self) -> bool:
        return self.constants_are_finite and not any(each.is_compiled for each in self.program)

    @cached_property
    def _can_be_collected(self) -> bool:
        """That pays where a loop would have to be replayed op by op."""
        is_compiled = any(each.is_compiled for each in self.program)
        return bool(self._in_loops) and not (is_compiled or fused_away(self.program))


def _is_seeded(op: Any) -> bool:
    return private.is_stateful(op) and bool(op.get_attr("seed") or op.get_attr("seed2"))
