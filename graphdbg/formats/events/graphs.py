"""Graphs as TensorBoard's `GraphDef`, and the reverse."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from graphdbg.formats import protos
from graphdbg.model.graph import Graph, Kind, Node, node_of
from graphdbg.model.run import TensorRecord

_UNDRAWABLE = re.compile(r"[^\w.\-/>\[\]]")
# TensorBoard's page keeps nodes in JavaScript objects, which have members of these names.
_RESERVED = re.compile(
    r"constructor|toString|toLocaleString|valueOf|hasOwnProperty|isPrototypeOf"
    r"|propertyIsEnumerable|__proto__|__root__"
)


def _completed(nodes: Iterable[Node]) -> dict[str, Node]:
    """The nodes by name, with a placeholder for each input that is not among them."""
    known = {node.name: node for node in nodes}
    absent = {
        name: Node(name, "Placeholder", kind=Kind.FEED)
        for node in known.values()
        for name in (*map(node_of, node.inputs), *node.control_inputs)
        if name not in known
    }
    return absent | known


def _drawable(name: str) -> str:
    """TensorBoard reads `:` and `^` in an input as syntax, and cannot draw a nameless scope."""
    parts = filter(None, _UNDRAWABLE.sub("_", name).split("/"))
    return "/".join(f"{part}_" if _RESERVED.fullmatch(part) else part for part in parts) or "_"


def _drawable_names(names: Iterable[str]) -> dict[str, str]:
    cleaned = {name: _drawable(name) for name in names}
    taken = {name for name, clean in cleaned.items() if name == clean}
    for name, clean in cleaned.items():
        if name != clean:
            suffix = 0
            while cleaned[name] in taken:
                suffix += 1
                cleaned[name] = f"{clean}_{suffix}"
            taken.add(cleaned[name])
    return cleaned


def encode_graph(nodes: Iterable[Node], outputs: Mapping[str, TensorRecord]) -> bytes:
    """`outputs`, by tensor name, gives the shapes with which TensorBoard labels edges."""
    complete = _completed(nodes)
    names = _drawable_names(complete)
    graph_def = protos.message_class("GraphDef")()
    for node in complete.values():
        op = "Const" if node.kind is Kind.CONSTANT else node.op_type  # then drawn small
        node_def = graph_def.node.add(name=names[node.name], op=op, device=node.device)
        for tensor in node.inputs:
            producer, _, slot = tensor.rpartition(":")
            node_def.input.append(names[producer] + ("" if slot == "0" else f":{slot}"))
        node_def.input.extend(f"^{names[name]}" for name in node.control_inputs)
        for key, text in _attributes(node, names[node.name]).items():
            node_def.attr[key].s = text.encode(errors="backslashreplace")
        _add_shapes(node_def, node.name, outputs)
    return bytes(graph_def.SerializeToString())


def _attributes(node: Node, drawn_as: str) -> dict[str, str]:
    texts = {key: str(value) for key, value in node.attrs.items()}
    if drawn_as != node.name:
        texts["original_name"] = node.name
    if frame := node.location:
        texts["source"] = f"{frame.file}:{frame.line}"
    return texts


def _add_shapes(node_def: Any, name: str, outputs: Mapping[str, TensorRecord]) -> None:
    slot = 0
    while record := outputs.get(f"{name}:{slot}"):
        sizes = [{"size": size} for size in record.shape or ()]
        shapes = node_def.attr["_output_shapes"].list.shape
        shapes.add(dim=sizes, unknown_rank=record.shape is None)
        slot += 1


def decode_graph(data: bytes) -> Graph:
    """Raises ValueError if the bytes are no `GraphDef`."""
    return Graph(_completed(protos.nodes_of(protos.parse("GraphDef", data))).values())


def traced_graph(value: Any) -> bytes | None:
    """The `GraphDef` in a summary value that TensorFlow 2's `trace_export` wrote."""
    plugin = value.metadata.plugin_data.plugin_name
    if not plugin.startswith("graph_run_metadata") or not value.tensor.string_val:
        return None
    functions = protos.parse("RunMetadata", value.tensor.string_val[0]).function_graphs
    graphs = (each.pre_optimization_graph.SerializeToString() for each in functions)
    return max(graphs, key=len, default=None)
