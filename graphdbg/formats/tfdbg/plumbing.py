"""Undoes what the runtime did to a graph: partitions, debug ops and rewritten names."""

import re
from collections import Counter
from collections.abc import Iterable

from graphdbg.formats.protos import split_name
from graphdbg.formats.tfdbg.events import single_slashes
from graphdbg.model.graph import Kind, Node, node_of

COPY = "__copy_"
DEBUG = "__dbg_"

_SENDS = ("_Send", "_HostSend")
_RECEIVES = ("_Recv", "_HostRecv")
_PACE_LOOP = "_cloop"  # marks nodes that make a device follow another device's loop
_GENERATED = re.compile(r"/_\d+$")
_ARGUMENT = re.compile(r"_arg_(.+)_(\d{1,9})_\d+")
_BODY = re.compile(r"(.+?)/(?:body|cond|then|else|branch\d+)/_\d+/(.+)")
_RESULT_CLASH = re.compile(r"[a-z0-9_]+_0")


class Plumbing:
    """The partitions' nodes as one graph, under the user's names."""

    def __init__(self, nodes: Iterable[Node], dumped: Iterable[tuple[str, str]]) -> None:
        """`dumped` gives the name and device of each node that left a file."""
        self._raw = raw = {node.name: node for node in nodes}
        for name, device in dumped:
            if name not in raw:
                kind = Kind.FEED if _ARGUMENT.fullmatch(name) else Kind.OP
                raw[name] = Node(name, "?", kind=kind, device=device)
        self._fed: dict[str, str] = {}
        self._relays: dict[str, str] = {}
        """The nodes that only hand a tensor on, with that tensor."""
        self._signals: dict[str, str] = {}
        """The stand-in constants that carry a control edge across devices, with its source."""
        self._hidden: set[str] = set()
        self._classify()
        self._kept = [node for node in raw.values() if node.name not in self._hidden]
        self._names = self._body_names()

    def _classify(self) -> None:
        raw = self._raw
        sent = {
            str(node.attrs.get("tensor_name")): node.inputs[0]
            for node in raw.values()
            if node.op_type in _SENDS and node.inputs
        }
        for name, node in raw.items():
            key = str(node.attrs.get("tensor_name"))
            is_inlined = name.startswith("Func/") and node.op_type == "Identity"
            if node.kind == Kind.FEED and (match := _ARGUMENT.fullmatch(name)):
                self._fed[name] = f"{match[1]}:{int(match[2])}"
            elif node.op_type in _RECEIVES and node.attrs.get("client_terminated"):
                self._fed[name] = "{}:{}".format(*split_name(single_slashes(key)))
            elif node.op_type in _RECEIVES and key in sent:
                self._relays[name] = sent[key]
            elif node.inputs and (name.startswith(COPY) or is_inlined):
                self._relays[name] = node.inputs[0]
            elif node.op_type in (*_SENDS, "_Retval") or name.startswith((DEBUG, _PACE_LOOP)):
                self._hidden.add(name)
        for tensor in sent.values():
            source = raw.get(node_of(self._source(tensor)))
            if source and _is_generated(source, "Const") and source.control_inputs:
                self._signals[source.name] = source.control_inputs[0]
        for name, node in raw.items():
            source = raw.get(node_of(self._source(node.inputs[0]))) if node.inputs else None
            if source and _is_generated(node, "Identity") and source.name in self._signals:
                self._relays[name] = node.inputs[0]
            elif source and name.startswith(_PACE_LOOP) and _is_generated(source, "Const"):
                self._hidden.add(source.name)
        self._hidden.update(self._relays, self._signals)

    def _source(self, tensor: str) -> str:
        seen = set()
        while (name := node_of(tensor)) in self._relays and name not in seen:
            seen.add(name)
            tensor = self._relays[name]
        return tensor

    def _body_names(self) -> dict[str, str]:
        """A name is shortened only if no other node has or wants the short one."""
        results = {
            node_of(self._source(tensor))
            for node in self._kept
            if node.op_type in ("NextIteration", "Merge", "LoopCond")
            for tensor in node.inputs
        }
        wishes = {node.name: _short_name(node.name, node.name in results) for node in self._kept}
        claims = Counter([*wishes.values(), *map(node_of, self._fed.values())])
        return {name: wish for name, wish in wishes.items() if claims[wish] == 1}

    def shown(self, node: str, slot: int) -> tuple[str, int] | None:
        """The user's name for a dumped tensor; None if it is the runtime's own."""
        if node in self._hidden:
            return None
        if node in self._fed:
            return split_name(self._fed[node])
        return self._names.get(node, node), slot

    def feeds(self) -> list[str]:
        return list(self._fed.values())

    def nodes(self) -> dict[str, Node]:
        nodes: dict[str, Node] = {}
        for node in self._kept:
            if node.name not in self._fed:
                name = self._names.get(node.name, node.name)
                waits = dict.fromkeys(filter(None, map(self._control_input, node.control_inputs)))
                inputs = tuple(map(self._input, node.inputs))
                nodes[name] = node._replace(name=name, inputs=inputs, control_inputs=tuple(waits))
        for argument, tensor in self._fed.items():
            # A node can have one output fed and still run for the others.
            name = node_of(tensor)
            if name not in nodes or nodes[name].kind == Kind.FEED:
                fed = self._raw[argument]
                nodes[name] = Node(name, fed.op_type, (), (), Kind.FEED, fed.device, fed.attrs)
        return nodes

    def _input(self, tensor: str) -> str:
        tensor = self._source(tensor)
        shown = self.shown(*split_name(tensor))
        return "{}:{}".format(*shown) if shown else tensor

    def _control_input(self, name: str) -> str | None:
        name = node_of(self._source(f"{name}:0"))
        if name in self._signals:
            name = node_of(self._source(f"{self._signals[name]}:0"))
        shown = self.shown(name, 0)
        return shown[0] if shown else None


def _is_generated(node: Node, op_type: str) -> bool:
    return node.op_type == op_type and bool(_GENERATED.search(node.name))


def _short_name(name: str, is_result: bool) -> str:
    while match := _BODY.fullmatch(name):
        scope, inner = match.groups()
        # A body's result takes the lower-case name of its node, which then gets a suffix.
        if is_result and _RESULT_CLASH.fullmatch(inner):
            inner = inner.removesuffix("_0")
        name = inner if inner.startswith(f"{scope}/") else f"{scope}/{inner}"
    return name
