"""Steps as the nodes of a framework-free graph."""

import math
from typing import Any

import tensorflow as tf

from graphdbg.backends.stacks import graph_with_sources, stack_of
from graphdbg.backends.tensorflow.steps import Role, Step, Steps
from graphdbg.model.graph import Forward, Graph, Kind, Node, Stack

_KINDS = {Role.FED: Kind.FEED, Role.CONSTANT: Kind.CONSTANT, Role.VARIABLE: Kind.VARIABLE}
_LONGEST_ATTRIBUTE = 200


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
                attrs={} if carried else _attributes(step.op),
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


def _attributes(op: Any) -> dict[str, Any]:
    return attributes_of(op.node_def)


def attributes_of(node_def: Any) -> dict[str, Any]:
    return {
        key: _attribute(value)
        for key, value in sorted(node_def.attr.items())
        if not key.startswith("_") and key != "config_proto"
    }


def _attribute(value: Any) -> Any:
    kind = value.WhichOneof("value")
    if kind == "list":
        fields = value.list.ListFields()
        return [_item(field.name, item) for field, items in fields for item in items]
    return _item(kind, getattr(value, kind)) if kind else None


def _item(kind: str, item: Any) -> Any:
    match kind:
        case "s":
            return item[:_LONGEST_ATTRIBUTE].decode("utf-8", "backslashreplace")
        case "f":
            return item if math.isfinite(item) else str(item)
        case "type":
            return tf.as_dtype(item).name
        case "shape":
            return str(tf.TensorShape(item))
        case "tensor":
            return f"{tf.as_dtype(item.dtype).name} {tf.TensorShape(item.tensor_shape)}"
        case "func":
            return item.name
    return item
