"""The built-in engine's ops as the nodes of a framework-free graph."""

from functools import lru_cache
from typing import Any

from graphdbg.backends.mini.ops import TRANSLATION
from graphdbg.backends.shared.stacks import graph_with_sources, stack_of
from graphdbg.model.attributes import plain
from graphdbg.model.graph import Forward, Graph, Kind, Node
from graphdbg.model.ordering import reachable

_KINDS = {"Placeholder": Kind.FEED, "Const": Kind.CONSTANT, "VariableV2": Kind.VARIABLE}


def describe(targets: frozenset[Any], fed: frozenset[Any]) -> Graph:
    def needs(op: Any) -> list[Any]:
        return [] if op in fed else [tensor.op for tensor in op.inputs] + list(op.control_inputs)

    needed = reachable(targets | fed, needs)
    stack = lru_cache(None)(stack_of)
    nodes = []
    for op in next(iter(targets)).graph.get_operations():
        if op not in needed:
            continue
        forward = op.forward_op
        while forward and forward.forward_op:
            forward = forward.forward_op
        is_fed = op in fed
        nodes.append(
            Node(
                name=op.name,
                op_type=op.type,
                inputs=() if is_fed else tuple(tensor.name for tensor in op.inputs),
                control_inputs=() if is_fed else tuple(each.name for each in op.control_inputs),
                kind=Kind.FEED if is_fed else _KINDS.get(op.type, Kind.OP),
                attrs={key: plain(value, _part_of_index) for key, value in op.attrs.items()},
                stack=stack(op.traceback),
                forward=forward and Forward(forward.name, forward.type, stack(forward.traceback)),
                writes=tuple(each.name for each in op.updates),
            )
        )
    return graph_with_sources(nodes, TRANSLATION)


def _part_of_index(value: Any) -> Any:
    if isinstance(value, slice):
        return [value.start, value.stop, value.step]
    return "..." if value is ... else str(value)
