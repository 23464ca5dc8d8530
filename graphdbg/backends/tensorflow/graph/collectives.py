"""What the devices of one process hand to each other through collective ops."""

import re
from collections.abc import Sequence
from typing import Any

from graphdbg.backends.tensorflow import private
from graphdbg.model.ordering import grouped

_POOLS = re.compile(r"Collective(Reduce|Gather)(V2)?$")


def is_collective(op: Any) -> bool:
    return bool(_POOLS.match(op.type))


def from_peers(ops: Sequence[Any]) -> dict[Any, list[Any]]:
    """For each op that pools values, what the other devices give to it.

    Each device runs such ops in the same order.
    """
    if not any(map(is_collective, ops)):
        return {}
    by_device = grouped((x.device, x) for x in ops if is_collective(x) or _gathers_in_a_branch(x))
    if len({len(each) for each in by_device.values()}) != 1:
        return {}
    return {
        op: [tensor for peer in group if peer is not op for tensor in _given_to(peer)]
        for group in zip(*by_device.values(), strict=True)
        for op in group
    }


def _gathers_in_a_branch(op: Any) -> bool:
    """Sparse gradients are gathered in one branch op on each device, which pads them if need be."""
    if op.type != "If":
        return False
    body = private.function_graph(op.graph, op.get_attr("then_branch").name, len(op.inputs) - 1)
    inside = body.get_operations() if body else []
    return {each.device for each in inside if is_collective(each)} == {op.device}


def _given_to(op: Any) -> list[Any]:
    if is_collective(op):
        return [op.inputs[0]]
    return [each for each in op.inputs if each.dtype.is_floating or each.dtype.is_complex]
