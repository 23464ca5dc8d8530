"""What dumps of format 1 lack, worked out from what they have."""

from typing import Any


def upgraded_graph(content: Any) -> Any:
    """A graph's JSON as format 2 has it: with its framework, and a schema for each node."""
    if "framework" in content:
        return content
    columns = content["nodes"]
    return {
        **content,
        "framework": _framework(columns),
        "schemas": [["", 0, [], []]],
        "nodes": {**columns, "schema": [0] * len(columns["name"])},
    }


def _framework(columns: Any) -> str:
    """Which of the four frameworks of format 1 wrote a graph, by the marks on its nodes."""
    pairs = zip(columns["attrs"], columns["aliases"], strict=True)
    if any("T" in attrs and not aliases for attrs, aliases in pairs):
        return "tensorflow"
    if any(columns["aliases"]):
        return "onnx"
    if any(str(op_type).islower() for op_type in columns["op_type"]):
        return "torch"
    return "mini"
