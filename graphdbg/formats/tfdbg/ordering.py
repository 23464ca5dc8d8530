"""Puts inputs first. Debug ops run late and clocks differ, so timestamps alone do not."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from graphdbg.model.graph import Node, node_of

Item = TypeVar("Item", bound=Hashable)
Execution = tuple[str, int]
"""A tensor's name and an iteration."""


def _after_needs(items: Iterable[Item], needs: Callable[[Item], Iterator[Item]]) -> Iterator[Item]:
    """The items in their own order, but for those that an earlier one needs."""
    seen: set[Item] = set()
    for item in items:
        if item in seen:
            continue
        seen.add(item)
        stack = [(item, needs(item))]
        while stack:
            for need in stack[-1][1]:
                if need not in seen:
                    seen.add(need)
                    stack.append((need, needs(need)))
                    break
            else:
                yield stack.pop()[0]


def ordered_nodes(nodes: Mapping[str, Node]) -> list[Node]:
    def needs(name: str) -> Iterator[str]:
        for each in (*map(node_of, nodes[name].inputs), *nodes[name].control_inputs):
            if each in nodes and not nodes[each].op_type.endswith("NextIteration"):
                yield each

    return [nodes[name] for name in _after_needs(nodes, needs)]


def ordered_executions(by_time: Sequence[Execution], nodes: Mapping[str, Node]) -> list[Execution]:
    counts = {tensor: iteration + 1 for tensor, iteration in by_time}

    def needs(execution: Execution) -> Iterator[Execution]:
        tensor, iteration = execution
        count, node = counts.get(tensor, 1), nodes.get(node_of(tensor))
        if iteration:
            yield tensor, iteration - 1
        # Which input a Merge took in which iteration is told by the clock alone.
        if node is None or (node.op_type.endswith("Merge") and count > 1):
            return
        for each in node.inputs:
            if counts.get(each, 1) == 1:
                yield each, 0  # one that was not dumped still leads to its own inputs
            elif counts[each] == count:
                yield each, iteration

    return [each for each in _after_needs(by_time, needs) if each[0] in counts]
