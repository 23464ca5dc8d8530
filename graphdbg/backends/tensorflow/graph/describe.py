"""Instructions as the nodes of a framework-free graph."""

import re
from collections.abc import Mapping
from itertools import dropwhile
from typing import Any

from graphdbg.backends.shared.callers import DISGUISED
from graphdbg.backends.shared.stacks import frame, graph_with_sources, stack_of
from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.graph.instructions import Instruction, OpRole
from graphdbg.backends.tensorflow.graph.program import Program
from graphdbg.backends.tensorflow.ops import TRANSLATION
from graphdbg.formats.protos import attributes_of
from graphdbg.model.graph import (
    MAKES_A_MASK,
    SOURCE,
    Forward,
    Frame,
    Graph,
    Kind,
    Node,
    Owner,
    Stack,
)

_TRACED_NAME = re.compile(r"^__inference_|_\d+$")
_KINDS = {OpRole.FED: Kind.FEED, OpRole.CONSTANT: Kind.CONSTANT, OpRole.VARIABLE: Kind.VARIABLE}


def traced_stack(op: Any) -> Stack:
    frames = (each for each in op.traceback or () if each.name != DISGUISED)
    return stack_of((each.filename, each.lineno, each.name) for each in frames)


def python_function_of(op: Any) -> Frame | None:
    """The first line of the function that a py_func calls."""
    code = private.python_function(op) if "PyFunc" in op.type else None
    return code and frame(code.co_filename, code.co_firstlineno, code.co_name)


def describe(program: Program, given_stacks: Mapping[Any, Stack] | None = None) -> Graph:
    stacks: dict[Any, Stack] = dict(given_stacks or {})
    distinct: dict[Stack, Stack] = {}

    def stack(op: Any) -> Stack:
        if op not in stacks:
            frames: Stack = traced_stack(op) + tuple(filter(None, [python_function_of(op)]))
            stacks[op] = distinct.setdefault(frames, frames)
        return stacks[op]

    unplaced = "(any)" if any(instruction.op.device for instruction in program) else ""
    nodes = []
    for instruction in program:
        forward = None
        if instruction.forward and not _is_own_gradient(stack(instruction.op)):
            name, op = instruction.forward
            forward = Forward(name, op.type, stack(op))
        carried = instruction.role in (OpRole.CARRIED, OpRole.ELEMENT)
        nodes.append(
            Node(
                name=instruction.name,
                op_type=instruction.type if carried else instruction.op.type,
                inputs=_inputs(instruction),
                control_inputs=tuple(instruction.after),
                kind=_KINDS.get(instruction.role, Kind.OP),
                device=instruction.op.device or unplaced,
                attrs={} if carried else _attrs(instruction, stack(instruction.op)),
                stack=stack(instruction.op),
                forward=forward,
                writes=tuple(instruction.writes.values()),
            )
        )
    return graph_with_sources(nodes, TRANSLATION)


def _attrs(instruction: Instruction, stack: Stack) -> dict[str, Any]:
    attrs = dict(attributes_of(instruction.op.node_def))
    if called := python_function_of(instruction.op):
        attrs[SOURCE] = f"the Python function {called.function}"
    if instruction.type == "Log" and "ctc_loss_dense" in instruction.name:  # log(0) is meant
        attrs[MAKES_A_MASK] = True
    if instruction.function and not stack:  # a SavedModel has no source
        function = _TRACED_NAME.sub("", instruction.function)
        scope = instruction.op.name.rpartition("/")[0]
        attrs["scope"] = f"the function {function}" + (f", scope {scope}" if scope else "")
    return attrs


def _is_own_gradient(stack: Stack) -> bool:
    """Whether the user wrote this gradient, so that its own line says more than the forward one."""
    in_gradient = dropwhile(lambda frame: frame.file not in private.GRADIENT_BUILDERS, stack)
    return any(frame.owner is Owner.USER for frame in in_gradient)


def _inputs(instruction: Instruction) -> tuple[str, ...]:
    """A handle is named as its variable, whatever ops have passed it on."""
    # A dataset's values are those that its function has made.
    made = instruction.body_results if instruction.type == "ScanDataset" else []
    return tuple(
        f"{instruction.variables[position]}:0" if position in instruction.variables else name
        for position, name in enumerate([*instruction.inputs, *made, *instruction.from_peers])
    )
