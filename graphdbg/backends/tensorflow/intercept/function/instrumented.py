"""A copy of a traced function that also gives what a check and a replay need.

All of it is done within the one call, since each further call into the runtime is slow.
"""

import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from graphdbg.backends.needs import Level, Needs
from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.check.screening import fused_away, telling
from graphdbg.backends.tensorflow.graph.instructions import Instruction, OpRole, written_by
from graphdbg.backends.tensorflow.graph.training import in_differentiated_loops
from graphdbg.backends.tensorflow.intercept import patches
from graphdbg.backends.tensorflow.intercept.function.editing import Editor, after
from graphdbg.backends.tensorflow.intercept.function.long_loops import CappedTaps
from graphdbg.backends.tensorflow.intercept.function.plan import FunctionPlan
from graphdbg.backends.tensorflow.intercept.function.taps import can_be_tapped, computed_inside

ALL, STATE, UPDATES = "(all)", "(state)", "(updates)"
"""The keys of the sums over every tensor, the written variables, and the spared ones' updates."""
_LARGEST_VERDICT = 1024


class Variant(NamedTuple):
    screens: bool
    """It adds up every tensor."""
    collects: bool
    """It keeps every tensor, which pays where a loop would have to be replayed op by op."""
    is_capped: bool
    keeps_slots: bool
    """It keeps the earlier values of an optimizer's large state too."""
    spares_weights: bool
    """Of very large weights it keeps an earlier value only if the update is not finite."""
    is_frugal: bool
    """It leaves the other very large weights to a copy on disk."""


def copy_for(plan: FunctionPlan, needs: Needs, arguments: Sequence[Any]) -> "Instrumented":
    # The one copy of a function with seeded draws must suit all that the user may yet ask.
    is_the_only = plan.has_seeded_draws
    key = None if is_the_only else (threading.get_ident(), needs)
    if (copy := plan.copies.get(key)) is None:
        program, is_exact = plan.program, needs.exact
        is_plain = not (is_exact or any(each.is_compiled for each in program))
        is_screen_wanted = needs.check is Level.ALL or is_the_only
        screens = is_plain and is_screen_wanted and plan.constants_are_finite
        may_collect = is_plain and needs.keep and not (needs.thorough or is_the_only)
        variant = Variant(
            screens,
            collects=may_collect and bool(program.in_loops) and not fused_away(program),
            is_capped=is_the_only or not needs.keep,
            keeps_slots=needs.waits or screens,
            spares_weights=is_exact and not (needs.waits or needs.keep or needs.gradient_norms),
            is_frugal=is_exact and not needs.keep,
        )
        alike = (threading.get_ident(), variant)
        copy = plan.copies.get(alike) or Instrumented(plan, variant, arguments)
        plan.copies[key] = plan.copies[alike] = copy
        if is_the_only and copy.name:
            weakref.finalize(copy, patches.install_for_functions())
            plan.state.copy = copy
    return copy


class Instrumented:
    def __init__(self, plan: FunctionPlan, variant: Variant, arguments: Sequence[Any]) -> None:
        self.name, self._copy = "", None
        """No name if the function itself will do."""
        self.variant = variant
        # The call itself may be the one to give a variable its first value.
        handles = ((name, arguments[plan.places[name]]) for name in plan.written)
        self.written = [x for x, y in handles if tf.raw_ops.VarIsInitializedOp(resource=y)]
        unkept = set() if variant.keeps_slots else plan.variables.large_optimizer_state
        used = [name for name in self.written if name in plan.variables.used - unkept]
        self.spared = _spared(plan, used) if variant.spares_weights else []
        copied = [name for name in used if name not in self.spared]
        copied = copied if plan.can_be_copied else self.written
        self.on_disk = plan.variables.too_large(copied) if variant.is_frugal else []
        self.snapshot = [name for name in copied if name not in self.on_disk]
        self.kept, sums = _kept(plan, variant), _sums(plan, variant, self.spared)
        if not plan.can_be_copied:
            self.written, self.spared, self.snapshot, self.kept, sums = [], [], [], [], {}
        verdicts = plan.checklist.verdicts
        unbounded = plan.program.in_loops - in_differentiated_loops(plan.program)
        capped = {name for each in unbounded for name in each.outputs} - verdicts.keys()
        self.taps = CappedTaps(
            plan.program,
            [*self.kept, *(f"{name}:0" for name in self.spared)],
            sums,
            inverted={name for name, good in verdicts.items() if good},
            capped=capped.intersection(self.kept) if variant.is_capped else set(),
        )
        if self.written or self.kept or sums:
            self.name = self._edited(plan).register()

    def _edited(self, plan: FunctionPlan) -> Editor:
        call, schedule = plan.call.op, plan.call.bodies[""].schedule
        definition = private.function_definition(call.get_attr("f").name)
        is_compiled = private.must_compile(call)
        editor = (Editor.compiling if is_compiled else Editor)(definition, self.taps.made)
        writers: dict[str, list[Any]] = {name: [] for name in self.written}
        for each in (x for x in schedule if isinstance(x, Instruction)):
            for name in written_by([each]) & writers.keys():
                node = editor.definition.node_def[0] if is_compiled else editor.node_of(each)
                writers[name].append(node)
        sums = self.taps.add_to(editor, schedule)
        new_values = {}
        for name, nodes in writers.items():
            handle, dtype = editor.argument(plan.places[name]), plan.variables.dtype_of(name)
            if name in self.snapshot:
                # The runtime copies a variable's memory only when it is written.
                editor.give(editor.add("ReadVariableOp", handle, dtype=dtype), dtype)
                for node in nodes:
                    node.input.append(editor.last())
            # A dataset's function runs later than its own node, so then all effects are waited for.
            is_lazy = any("Dataset" in node.op for node in nodes)
            waits = editor.definition.control_ret.values() if is_lazy else [x.name for x in nodes]
            if not (name in self.spared and _is_by_row(plan, name)):  # its read would be a copy
                read = editor.add("ReadVariableOp", handle, *map(after, waits), dtype=dtype)
                new_values[read] = dtype
        editor.give(editor.probe_floats(new_values), tf.float32)
        if self.taps.sums:
            editor.give(sums, tf.float32)
        return editor

    def call(
        self, function: Any, call: Callable[[Any], Sequence[Any]]
    ) -> tuple[Any, Sequence[Any], dict[str, float]]:
        """Gives the function's own results, the snapshot and the sums. `call` calls a function."""
        if not self.name:
            return call(function), (), {STATE: 0.0}
        count = len(self.snapshot) + (2 if self.taps.sums else 1)
        self._copy = self._copy or private.renamed(function, self.name, count)
        outputs = call(self._copy)
        further = outputs[-count:]
        sums = further[-1].numpy().tolist() if self.taps.sums else []
        found = dict(zip(self.taps.sums, sums, strict=True))
        found[STATE] = float(further[len(self.snapshot)]) + found.get(UPDATES, 0)
        return outputs[:-count] or None, further, found


def _kept(plan: FunctionPlan, variant: Variant) -> list[str]:
    """What a replay could not compute, and what the check needs whole."""
    program, checklist = plan.program, plan.checklist
    external = [
        name
        for each in program
        if each.role in (OpRole.EXTERNAL, OpRole.ELEMENT) and can_be_tapped(each)
        for name in each.outputs
        if name not in program.opaque or "Optional" in each.type or each.role is OpRole.ELEMENT
    ]
    looked_at = [x.tensor for x in checklist.places.lookouts if x.tensor and x.through]
    sizes = ((name, program.tensor(name).shape.num_elements()) for name in checklist.verdicts)
    small = (name for name, size in sizes if size and size <= _LARGEST_VERDICT)
    in_loops = [name for name in small if program.producer(name) in program.in_loops]
    collected = computed_inside(program) if variant.collects else []
    names = dict.fromkeys([*external, *looked_at, *in_loops, *collected])
    return [name for name in names if name not in program.fed]


def _sums(plan: FunctionPlan, variant: Variant, spared: list[str]) -> dict[str, Collection[str]]:
    program, checklist = plan.program, plan.checklist
    looked_at = [x.tensor for x in checklist.places.lookouts if x.tensor and not x.through]
    names = (name for name in (*looked_at, *checklist.verdicts) if name not in program.fed)
    sums: dict[str, Collection[str]] = {name: [name] for name in names}
    if variant.screens:
        sums[ALL] = telling(program, set(computed_inside(program)) - fused_away(program))
    if spared:
        sums[UPDATES] = [f"{name}:0" for name in spared]
    return sums


def _spared(plan: FunctionPlan, used: Sequence[str]) -> list[str]:
    """The largest weights whose one update can be tapped, until the copies of the rest fit."""
    tappable = (x for x in plan.program if can_be_tapped(x) and x not in plan.program.in_loops)
    written = {name for each in tappable for name in each.writes.values()}
    return plan.variables.too_large(used, written & plan.variables.written_once)


def _is_by_row(plan: FunctionPlan, variable: str) -> bool:
    users = (each for each in plan.program if variable in each.variables.values())
    return any("Scatter" in each.type or "Sparse" in each.type for each in users)
