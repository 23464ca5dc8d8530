"""What the built-in engine's ops mean. Most are TensorFlow's, by name and by argument."""

from typing import Any

from graphdbg.backends.shared.translation import Entry, Row, attribute, translated
from graphdbg.backends.tensorflow import ops as tensorflow
from graphdbg.model.graph import Node, Translation
from graphdbg.model.ops import Meaning, OpExecution


def _subscript(execution: OpExecution) -> tuple[Any, ...]:
    """The attribute has each slice as `[start, stop, step]`."""
    items = execution.attrs["index"]
    return tuple(slice(*k) if isinstance(k, list) else ... if k == "..." else k for k in items)


def _broadcast_axes(execution: OpExecution) -> list[int]:
    given, made = execution.shape(), execution.out_shape
    added = len(given) - len(made)
    return [k for k, size in enumerate(given) if k < added or size != made[k - added]]


def _rows_by_vector(execution: OpExecution) -> dict[int, int]:
    return {0: 0} if len(execution.shape()) == 1 else {}


ROWS: dict[str, Entry] = {
    "Select": Row("select", aligned=_rows_by_vector),
    "StridedSlice": Row("index", index=_subscript),
    "SumToShape": Row("sum", axes=_broadcast_axes),
    "Transpose": Row("transpose", permutation=attribute("perm")),
}


def meaning_of(node: Node) -> Meaning:
    return translated(node, ROWS.get(node.op_type) or tensorflow.entry_for(node.op_type))


TRANSLATION = Translation("mini", meaning_of)
