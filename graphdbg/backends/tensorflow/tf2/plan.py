"""What is worked out once for all calls of one traced function."""

import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import tensorflow as tf

from graphdbg.backends.shared.screening import screening
from graphdbg.backends.tensorflow import op_types
from graphdbg.backends.tensorflow.lookouts import Lookout, lookouts
from graphdbg.backends.tensorflow.plan import Plan
from graphdbg.backends.tensorflow.private import is_stateful
from graphdbg.backends.tensorflow.program import Role
from graphdbg.backends.tensorflow.screening import removable
from graphdbg.backends.tensorflow.tf2 import private
from graphdbg.backends.tensorflow.tf2.outline import Outline, named_leaves, variable_names
from graphdbg.backends.tensorflow.tf2.state import After, Before
from graphdbg.backends.tensorflow.tf2.taps import Tapped, can_be_tapped
from graphdbg.model.graph import Graph

_COMPUTED = (Role.PURE, Role.READ, Role.EXTERNAL, Role.ELEMENT)


class Variant(NamedTuple):
    """One way to make the call."""

    tapped: Tapped | None
    before: Before
    after: After
    screens: bool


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
        self.checked = [name for name in self.variables.schedule.written if name in self.places]
        self._variants: dict[tuple[int, bool], Variant] = {}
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
            if each.role in (Role.EXTERNAL, Role.ELEMENT) and can_be_tapped(each)
            for name in each.outputs
            if name not in program.opaque or "Optional" in each.type or each.role is Role.ELEMENT
        ]
        wanted = (x.tensor for x in self.lookouts if x.tensor and x.tensor not in program.fed)
        verdicts = [self.scaler.verdict] if self.scaler else []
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

    def _to_check(self) -> set[str]:
        """A write is covered by the check of its variable, unless another write follows."""
        program, dropped = self.program, removable(self.program)
        floats = program.float_tensors - program.opaque
        computed = [x for x in program if x.role in _COMPUTED and can_be_tapped(x) and x.outputs]
        visible = {name for each in computed for name in each.outputs if name in floats}
        # Only an op of the same body is sure to run, and only a known shape is sure not to be empty.
        ops = [
            (
                each.meaning,
                [x if _in_graph_of(program, x, each) else "" for x in each.inputs],
                each.outputs[0],
            )
            for each in computed
            if each.role is Role.PURE
            and each not in dropped
            and _is_never_empty(each.op.outputs[0])
        ]
        covered = screening(ops, visible).covered
        passing = {
            name
            for each in computed
            if each.role is Role.PURE and not each.meaning.op.makes_faults
            if covered.isdisjoint(each.inputs)
            for name in each.outputs
        }
        return visible - covered - passing

    def variant(self, screens: bool) -> Variant:
        screens = screens and self.can_be_screened
        key = (threading.get_ident(), screens)
        if key not in self._variants:
            checked = self._to_check() if screens else set()
            tapped = (
                Tapped(self.program, self.call, self.kept, checked)
                if self.kept or checked
                else None
            )
            before = Before([self.dtypes[name] for name in self.used], tapped)
            after = After([self.dtypes[name] for name in self.checked], tapped)
            self._variants[key] = Variant(tapped, before, after, screens)
        return self._variants[key]


def _in_graph_of(program: Any, name: str, user: Any) -> bool:
    return bool(program.producer(name).op.graph is user.op.graph)


def _is_never_empty(tensor: Any) -> bool:
    return bool(tensor.shape.is_fully_defined() and tensor.shape.num_elements())
