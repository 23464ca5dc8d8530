"""A graph in tfdbg's terms: inputs as a GraphDef spells them, without the debug ops."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from graphdbg.formats.protos import message_class, split_name
from graphdbg.formats.tfdbg.plumbing import COPY, DEBUG
from graphdbg.model.graph import Node
from graphdbg.model.ordering import grouped


class Wiring:
    """Nodes by name, and the ways between them. Their inputs leave out slot 0."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.nodes = {node.name: node for node in nodes}
        known = self.nodes.values()
        self.recipients = grouped((split_name(x)[0], y.name) for y in known for x in y.inputs)
        self.control_recipients = grouped((x, y.name) for y in known for x in y.control_inputs)

    def walk(self, start: str, control: bool, reverse: bool) -> Iterator[list[str]]:
        """Depth first, the trail to each input. It changes as the walk goes on.

        The walk ends at a Merge, which keeps it from going round a loop.
        """
        visited: set[str] = set()

        def onward(name: str) -> Iterator[str]:
            node = self.nodes.get(name)
            if node and node.op_type == "Merge":
                return
            visited.add(name)
            if node:
                yield from node.inputs
            if node and control:
                yield from node.control_inputs
            if node and reverse:
                yield from self.recipients.get(name, ())

        trail, stack = [start], [onward(split_name(start)[0])]
        while stack:
            each = next(stack[-1], None)
            if each is None:
                stack.pop()
                trail.pop()
            elif (name := split_name(each)[0]) not in visited:
                trail.append(each)
                stack.append(onward(name))
                yield trail


def wiring_of_graph_def(graph_def: Any) -> Wiring:
    copied = {n.name: n.input[0] for n in graph_def.node if n.name.startswith(COPY) and n.input}
    nodes = []
    for node in graph_def.node:
        if not node.name.startswith((COPY, DEBUG)):
            inputs = [copied.get(each, each) for each in node.input if not each.startswith("^")]
            waits = [each[1:] for each in node.input if each.startswith("^")]
            waits = [each for each in waits if not each.startswith(DEBUG)]
            nodes.append(Node(node.name, node.op, tuple(inputs), tuple(waits), attrs=node.attr))
    return Wiring(nodes)


def wiring_of_nodes(nodes: Iterable[Node]) -> Wiring:
    return Wiring(
        node._replace(inputs=tuple(each.removesuffix(":0") for each in node.inputs))
        for node in nodes
    )


class Partition(NamedTuple):
    """One device's nodes."""

    device: str
    names: Mapping[str, object]
    wiring: Wiring
    graph_def: Any = None
    """As it ran. graphdbg's own format has none."""

    def plain_graph_def(self) -> Any:
        """The GraphDef without its debug ops."""
        originals = {node.name: node for node in self.graph_def.node} if self.graph_def else {}
        plain = type(self.graph_def)() if self.graph_def else message_class("GraphDef")()
        for name in self.names:
            node = self.wiring.nodes[name]
            node_def = plain.node.add(name=name, op=node.op_type, device=self.device)
            if name in originals:
                node_def.CopyFrom(originals[name])
            node_def.input[:] = [*node.inputs, *(f"^{each}" for each in node.control_inputs)]
        return plain
