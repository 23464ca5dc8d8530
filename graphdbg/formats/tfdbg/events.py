"""The content of tfdbg's files, each of which is one `Event` message."""

import json
import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from graphdbg.formats import careful, protos
from graphdbg.model.run import Missing
from graphdbg.model.values import Array

_HEAD_BYTES = 1 << 14
_WAY_TO_TENSOR = (5, 1, 8)  # the field numbers of Event.summary, Summary.value, Value.tensor
_CONTENT = 4
_STRINGS = 8


class CoreMetadata(NamedTuple):
    global_step: int
    session_run_index: int
    executor_step_index: int
    input_names: list[str]
    output_names: list[str]
    target_nodes: list[str]


class Head(NamedTuple):
    """What is known of a tensor before its elements are read."""

    dtype: str
    shape: tuple[int, ...] | None
    missing: str | None


def read_event(root: Path, path: Path) -> Any:
    with careful.reading(path), careful.open_inside(root, path) as file:
        if os.fstat(file.fileno()).st_size > protos.MAX_TENSOR_BYTES:
            raise ValueError("it is over the limit of 2 GiB for a message")
        return protos.parse("Event", file.read())


def read_message(root: Path, path: Path) -> str:
    return str(read_event(root, path).log_message.message)


def read_metadata(root: Path, path: Path) -> CoreMetadata:
    with careful.reading(path):
        fields = json.loads(read_message(root, path))
        return careful.checked(CoreMetadata, [fields[key] for key in CoreMetadata._fields])


def read_graph_def(root: Path, path: Path) -> Any:
    with careful.reading(path):
        data = read_event(root, path).graph_def
        if not data:
            raise ValueError("it holds no graph")
        graph_def = protos.parse("GraphDef", data)
    # Scopes become folders, so the names of tensor files have lost their doubled slashes.
    for node in graph_def.node:
        node.name = single_slashes(node.name)
        node.input[:] = map(single_slashes, list(node.input))
    return graph_def


def single_slashes(name: str) -> str:
    return re.sub("//+", "/", name) if "//" in name else name


def read_value(root: Path, path: Path) -> Array:
    with careful.reading(path):
        return protos.to_array(read_event(root, path).summary.value[0].tensor)


def why_missing(tensor: Any, has_elements: bool) -> str | None:
    if not has_elements and 0 not in protos.shape_of(tensor):
        return Missing.UNINITIALIZED
    return Missing.HANDLE if protos.array_dtype(tensor.dtype) is None else None


def read_head(root: Path, path: Path) -> Head:
    """Reads only the start of the file, so that listing a run does not load its values."""
    with careful.reading(path), careful.open_inside(root, path) as file:
        data = file.read(_HEAD_BYTES)
        start, end = 0, os.fstat(file.fileno()).st_size
        for wanted in _WAY_TO_TENSOR:
            found = _find(data, start, end, wanted)
            if found is None:
                raise ValueError("it holds no tensor")
            _, start, end = found
        elements = _find(data, start, end, _CONTENT, _STRINGS)
        tensor = protos.parse("TensorProto", data[start : elements[0] if elements else end])
        missing = why_missing(tensor, elements is not None)
        dtype, shape = protos.array_dtype(tensor.dtype), protos.shape_of(tensor)
        if dtype is None or missing:
            return Head(protos.stored_dtype(tensor.dtype), None, missing)
        size = elements[2] - elements[1] if elements else 0
        if dtype.kind != "O" and size != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"its {size} bytes do not fit the shape {shape}")
        return Head(protos.stored_dtype(tensor.dtype), shape, None)


def _find(data: bytes, position: int, end: int, *wanted: int) -> tuple[int, int, int] | None:
    """Where the first such field begins, and where its content begins and ends."""
    return next((x[1:] for x in protos.fields_of(data, position, end) if x[0] in wanted), None)
