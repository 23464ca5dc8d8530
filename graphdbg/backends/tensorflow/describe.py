"""Instructions as the nodes of a framework-free graph."""

from itertools import dropwhile
from typing import Any

from graphdbg.backends.shared.stacks import graph_with_sources, stack_of
from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.ops import TRANSLATION
from graphdbg.backends.tensorflow.program import Instruction, Program, Role
from graphdbg.formats.protos import attributes_of
from graphdbg.model.graph import Forward, Graph, Kind, Node, Owner, Stack

_KINDS = {Role.FED: Kind.FEED, Role.CONSTANT: Kind.CONSTANT, Role.VARIABLE: Kind.VARIABLE}


def describe(program: Program) -> Graph:
    stacks: dict[Any, Stack] = {}
    distinct: dict[Stack, Stack] = {}

    def stack(op: Any) -> Stack:
        if op not in stacks:
            frames = stack_of(
                (each.filename, each.lineno, each.name) for each in op.traceback or ()
            )
            stacks[op] = distinct.setdefault(frames, frames)
        return stacks[op]

    unplaced = "(any)" * any(instruction.op.device for instruction in program)
    nodes = []
    for instruction in program:
        forward = None
        if instruction.forward and not _is_own_gradient(stack(instruction.op)):
            name, op = instruction.forward
            forward = Forward(name, op.type, stack(op))
        carried = instruction.role is Role.CARRIED
        nodes.append(
            Node(
                name=instruction.name,
                op_type=instruction.type if carried else instruction.op.type,
                inputs=_inputs(instruction),
                control_inputs=tuple(instruction.after),
                kind=_KINDS.get(instruction.role, Kind.OP),
                device=instruction.op.device or unplaced,
                attrs={} if carried else attributes_of(instruction.op.node_def),
                stack=stack(instruction.op),
                forward=forward,
                writes=tuple(instruction.variables.values())
                if instruction.role is Role.WRITE
                else (),
            )
        )
    return graph_with_sources(nodes, TRANSLATION)


def _is_own_gradient(stack: Stack) -> bool:
    """Whether the user wrote this gradient, so that its own line says more than the forward one."""
    in_gradient = dropwhile(lambda frame: frame.file not in private.GRADIENT_BUILDERS, stack)
    return any(frame.owner is Owner.USER for frame in in_gradient)


def _inputs(instruction: Instruction) -> tuple[str, ...]:
    """A handle that came a long way round is named as its variable."""
    return tuple(
        f"{instruction.variables[position]}:0" if position in instruction.variables else name
        for position, name in enumerate(instruction.inputs)
    )
