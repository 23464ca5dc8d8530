"""A graph in tfdbg's terms: inputs as a GraphDef spells them, without the debug ops."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from graphdbg.formats.protos import message_class, split_name
from graphdbg.formats.tfdbg.plumbing import COPY, DEBUG
from graphdbg.model.graph import Node


class Entry(NamedTuple):
    op_type: str
    inputs: list[str]
    control_inputs: list[str]
    attributes: Mapping[str, Any]


class Wiring:
    """Nodes by name, and the ways between them."""

    def __init__(self, entries: dict[str, Entry]) -> None:
        self.entries = entries
        self.recipients: dict[str, list[str]] = {}
        self.control_recipients: dict[str, list[str]] = {}
        for name, entry in entries.items():
            for each in entry.inputs:
                self.recipients.setdefault(split_name(each)[0], []).append(name)
            for each in entry.control_inputs:
                self.control_recipients.setdefault(each, []).append(name)

    def walk(self, start: str, control: bool, reverse: bool) -> Iterator[list[str]]:
        """Depth first, the trail to each input. It changes as the walk goes on.

        The walk ends at a Merge, which keeps it from going round a loop.
        """
        visited: set[str] = set()

        def onward(name: str) -> Iterator[str]:
            entry = self.entries.get(name)
            if entry and entry.op_type == "Merge":
                return
            visited.add(name)
            if entry:
                yield from entry.inputs
                yield from entry.control_inputs if control else ()
                yield from self.recipients.get(name, ()) if reverse else ()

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
    entries = {}
    for node in graph_def.node:
        if not node.name.startswith((COPY, DEBUG)):
            inputs = [copied.get(each, each) for each in node.input if not each.startswith("^")]
            waits = [each[1:] for each in node.input if each.startswith("^")]
            waits = [each for each in waits if not each.startswith(DEBUG)]
            entries[node.name] = Entry(node.op, inputs, waits, node.attr)
    return Wiring(entries)


def wiring_of_nodes(nodes: Iterable[Node]) -> Wiring:
    entries = {}
    for node in nodes:
        inputs = [each.removesuffix(":0") for each in node.inputs]
        entries[node.name] = Entry(node.op_type, inputs, list(node.control_inputs), node.attrs)
    return Wiring(entries)


class Partition(NamedTuple):
    """One device's nodes."""

    device: str
    names: Mapping[str, object]
    wiring: Wiring
    graph_def: Any = None
    """As it ran. graphdbg's own format has none."""

    def plain_graph_def(self) -> Any:
        """Without debug ops."""
        originals = {node.name: node for node in self.graph_def.node} if self.graph_def else {}
        plain = type(self.graph_def)() if self.graph_def else message_class("GraphDef")()
        for name in self.names:
            entry = self.wiring.entries[name]
            node = plain.node.add(name=name, op=entry.op_type, device=self.device)
            if name in originals:
                node.CopyFrom(originals[name])
            node.input[:] = [*entry.inputs, *(f"^{each}" for each in entry.control_inputs)]
        return plain
