"""Puts inputs first. Debug ops run late and clocks differ, so timestamps alone do not."""

from collections.abc import Iterator, Mapping, Sequence

from graphdbg.model.graph import Node, node_of
from graphdbg.model.ordering import in_dependency_order, reachable

Execution = tuple[str, int]
"""A tensor's name and an iteration."""


def ordered_nodes(nodes: Mapping[str, Node]) -> list[Node]:
    def needs(name: str) -> Iterator[str]:
        for each in (*map(node_of, nodes[name].inputs), *nodes[name].control_inputs):
            if each in nodes and not nodes[each].op_type.endswith("NextIteration"):
                yield each

    return [nodes[name] for name in in_dependency_order(list(nodes), needs)]


def ordered_executions(by_time: Sequence[Execution], nodes: Mapping[str, Node]) -> list[Execution]:
    counts = {tensor: iteration + 1 for tensor, iteration in by_time}

    def needs(execution: Execution) -> Iterator[Execution]:
        tensor, iteration = execution
        count, node = counts.get(tensor, 1), nodes.get(node_of(tensor))
        if iteration:
            yield tensor, iteration - 1
        # Only the timestamps tell which input a Merge took in which iteration.
        if node is None or (node.op_type.endswith("Merge") and count > 1):
            return
        for each in node.inputs:
            if counts.get(each, 1) == 1:
                yield each, 0  # one that was not dumped still leads to its own inputs
            elif counts[each] == count:
                yield each, iteration

    not_dumped = sorted(reachable(by_time, needs) - set(by_time))
    ordered = in_dependency_order([*not_dumped, *by_time], needs)
    return [each for each in ordered if each[0] in counts]
