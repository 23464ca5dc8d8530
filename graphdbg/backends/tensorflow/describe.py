"""Steps as the nodes of a framework-free graph."""

from typing import Any

from graphdbg.backends.stacks import graph_with_sources, stack_of
from graphdbg.backends.tensorflow.steps import Role, Step, Steps
from graphdbg.model.graph import Forward, Graph, Kind, Node, Stack
from graphdbg.store.protos import attributes_of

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

    nodes = []
    for step in steps:
        forward = None
        if step.forward:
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
                device=step.op.device,
                attrs={} if carried else attributes_of(step.op.node_def),
                stack=stack(step.op),
                forward=forward,
                writes=tuple(step.variables.values()) if step.role is Role.WRITE else (),
            )
        )
    return graph_with_sources(nodes)


def _inputs(step: Step) -> tuple[str, ...]:
    """A handle that came a long way round is named as its variable."""
    return tuple(
        f"{step.variables[position]}:0" if position in step.variables else name
        for position, name in enumerate(step.inputs)
    )
