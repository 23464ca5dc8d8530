"""Steps as the nodes of a framework-free graph."""

from itertools import dropwhile
from typing import Any

from graphdbg.backends.stacks import graph_with_sources, stack_of
from graphdbg.backends.tensorflow.steps import Role, Step, Steps
from graphdbg.model.graph import Forward, Graph, Kind, Node, Owner, Stack
from graphdbg.store.protos import attributes_of

_GRADIENT_BUILDERS = ("gradients_util.py", "imperative_grad.py")
_KINDS = {Role.FED: Kind.FEED, Role.CONSTANT: Kind.CONSTANT, Role.VARIABLE: Kind.VARIABLE}


def describe(steps: Steps) -> Graph:
    stacks: dict[Any, Stack] = {}
    distinct: dict[Stack, Stack] = {}

    def stack(op: Any) -> Stack:
        if op not in stacks:
            frames = stack_of(
                (each.filename, each.lineno, each.name) for each in op.traceback or ()
            )
            stacks[op] = distinct.setdefault(frames, frames)
        return stacks[op]

    unplaced = "(any)" * any(step.op.device for step in steps)
    nodes = []
    for step in steps:
        forward = None
        if step.forward and not _is_own_gradient(stack(step.op)):
            name, op = step.forward
            forward = Forward(name, op.type, stack(op))
        carried = step.role is Role.CARRIED
        nodes.append(
            Node(
                name=step.name,
                op_type=step.type if carried else step.op.type,
                inputs=_inputs(step),
                control_inputs=tuple(step.after),
                kind=_KINDS.get(step.role, Kind.OP),
                device=step.op.device or unplaced,
                attrs={} if carried else attributes_of(step.op.node_def),
                stack=stack(step.op),
                forward=forward,
                writes=tuple(step.variables.values()) if step.role is Role.WRITE else (),
            )
        )
    return graph_with_sources(nodes)


def _is_own_gradient(stack: Stack) -> bool:
    """Whether the user wrote this gradient, so that its own line says more than the forward one."""
    in_gradient = dropwhile(lambda frame: not frame.file.endswith(_GRADIENT_BUILDERS), stack)
    return any(frame.owner is Owner.USER for frame in in_gradient)


def _inputs(step: Step) -> tuple[str, ...]:
    """A handle that came a long way round is named as its variable."""
    return tuple(
        f"{step.variables[position]}:0" if position in step.variables else name
        for position, name in enumerate(step.inputs)
    )
