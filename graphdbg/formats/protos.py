"""TensorFlow's protocol buffers as arrays and nodes. No framework is needed."""

import importlib
import math
import sys
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from graphdbg.model.attributes import plain
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.graph import Kind, Node
from graphdbg.model.values import Array, dtype_named

MAX_TENSOR_BYTES = 1 << 31
"""Protobuf's own limit. One repeated value can claim any shape, so this bounds the memory."""

_MAX_RANK = 64
_REFERENCE_OFFSET = 100
_HOMES = {
    "Event": ("util", "event_pb2"),
    "GraphDef": ("framework", "graph_pb2"),
    "RunMetadata": ("protobuf", "config_pb2"),
    "Summary": ("framework", "summary_pb2"),
    "TensorProto": ("framework", "tensor_pb2"),
}
_DTYPES = (
    "invalid", "float32", "float64", "int32", "uint8", "int16", "int8", "string", "complex64",
    "int64", "bool", "qint8", "quint8", "qint32", "bfloat16", "qint16", "quint16", "uint16",
    "complex128", "float16", "resource", "variant", "uint32", "uint64", "float8_e5m2",
    "float8_e4m3fn", "float8_e4m3fnuz", "float8_e4m3b11fnuz", "float8_e5m2fnuz", "int4", "uint4",
    "int2", "uint2", "float4_e2m1fn",
)  # fmt: skip
_VALUE_FIELDS = {
    "float32": "float_val",
    "float64": "double_val",
    "int64": "int64_val",
    "uint32": "uint32_val",
    "uint64": "uint64_val",
    "bool": "bool_val",
}
_KINDS = {
    **dict.fromkeys(["Placeholder", "PlaceholderV2", "_Arg"], Kind.FEED),
    **dict.fromkeys(["Const", "HostConst"], Kind.CONSTANT),
    **dict.fromkeys(["VarHandleOp", "VariableV2", "Variable"], Kind.VARIABLE),
}


def message_class(name: str) -> Any:
    """`Event`, `GraphDef`, `RunMetadata`, `Summary` or `TensorProto`.

    TensorFlow's own class where it is already loaded, as only that compares equal to its messages.
    """
    package, module = _HOMES[name]
    if loaded := sys.modules.get(f"tensorflow.core.{package}.{module}"):
        return getattr(loaded, name)
    try:
        return getattr(importlib.import_module(f"tensorboard.compat.proto.{module}"), name)
    except ImportError:
        raise GraphdbgError(
            "TensorFlow's file formats need the `tensorboard` extra. "
            'In your clone of graphdbg, run: pip install ".[tensorboard]"'
        ) from None


def parse(name: str, data: bytes) -> Any:
    """Raises ValueError if the bytes are no such message."""
    kind = message_class(name)
    from google.protobuf.message import DecodeError

    try:
        return kind.FromString(data)
    except DecodeError:
        raise ValueError(f"it is no valid {name}") from None


def dtype_text(enum: int) -> str:
    """TensorFlow's name for a `DataType`."""
    if 0 <= enum < len(_DTYPES):
        return _DTYPES[enum]
    if 0 < enum - _REFERENCE_OFFSET < len(_DTYPES):
        return f"{_DTYPES[enum - _REFERENCE_OFFSET]}_ref"
    return f"dtype{enum}"


def dtype_enum(name: str) -> int:
    """0 for a dtype that TensorFlow lacks."""
    return _DTYPES.index(name) if name in _DTYPES else 0


def stored_dtype(enum: int) -> str:
    """The dtype of the array that holds such a tensor: a quantized one is its plain integers."""
    return dtype_text(enum).removesuffix("_ref").removeprefix("q")


def array_dtype(enum: int) -> np.dtype[Any] | None:
    """None for handles, variants and whatever else no array can hold."""
    name = stored_dtype(enum)
    try:
        return np.dtype(object) if name == "string" else dtype_named(name)
    except TypeError:
        return None


def shape_of(tensor: Any) -> tuple[int, ...]:
    shape = tuple(dimension.size for dimension in tensor.tensor_shape.dim)
    if len(shape) > _MAX_RANK or any(size < 0 for size in shape):
        raise ValueError(f"a shape has a negative size or over {_MAX_RANK} dimensions")
    return shape


def to_array(tensor: Any) -> Array:
    """A TensorProto's value, perhaps read-only. Raises ValueError if it has none."""
    dtype, shape = array_dtype(tensor.dtype), shape_of(tensor)
    if dtype is None:
        raise ValueError(f"no array can hold the dtype {dtype_text(tensor.dtype)}")
    count = math.prod(shape)
    if count * dtype.itemsize > MAX_TENSOR_BYTES:
        raise ValueError(f"the shape {shape} is over the limit of 2 GiB for a tensor")
    if content := tensor.tensor_content:
        is_text = dtype.kind == "O"
        flat = _packed_strings(content, count) if is_text else np.frombuffer(content, dtype)
        return flat.reshape(shape)
    listed = _listed(tensor, dtype)
    if listed.size >= count:
        return listed.reshape(shape)
    # The format leaves out repeats of the last value.
    flat = np.empty(count, dtype)
    flat[: listed.size] = listed
    flat[listed.size :] = listed[-1] if listed.size else b"" if dtype.kind == "O" else 0
    return flat.reshape(shape)


def _listed(tensor: Any, dtype: np.dtype[Any]) -> Array:
    name = dtype.name
    if dtype.kind == "O":
        return np.array(list(tensor.string_val), object)
    if name in ("float16", "bfloat16"):
        return np.array(tensor.half_val, np.int32).astype(np.uint16).view(dtype)
    if name.startswith(("float8", "float4")):
        return np.frombuffer(getattr(tensor, "float8_val", b""), dtype)
    if name == "complex64":
        return np.array(tensor.scomplex_val, np.float32).view(dtype)
    if name == "complex128":
        return np.array(tensor.dcomplex_val, np.float64).view(dtype)
    if name in _VALUE_FIELDS:
        return np.array(getattr(tensor, _VALUE_FIELDS[name]), dtype)
    return np.array(tensor.int_val, np.int32).astype(dtype)


def _packed_strings(content: bytes, count: int) -> Array:
    """Every length comes first, then all the bytes."""
    lengths, position = [], 0
    for _ in range(count):
        length, position = read_varint(content, position)
        lengths.append(length)
    edges = list(accumulate(lengths, initial=position))
    if edges[-1] != len(content):
        raise ValueError("the lengths of its strings do not add up")
    return np.array([content[start:end] for start, end in pairwise(edges)], object)


def read_varint(data: bytes, position: int) -> tuple[int, int]:
    """A number in protobuf's encoding, and the position after it."""
    number = 0
    for index, byte in enumerate(data[position : position + 10]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, position + index + 1
    raise ValueError("a number has no end")


def fields_of(data: bytes, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field of an encoded message: its number, its start, its content's start, and its end."""
    while position < end:
        key, content = read_varint(data, position)
        match key & 7:
            case 0:
                size = read_varint(data, content)[1] - content
            case 2:
                size, content = read_varint(data, content)
            case 1 | 5:
                size = 8 if key & 7 == 1 else 4
            case _:
                raise ValueError("it is no protocol buffer")
        if content + size > end:
            raise ValueError("a field runs past its end")
        yield key >> 3, position, content, content + size
        position = content + size


def split_name(name: str) -> tuple[str, int]:
    """The node and slot of an input, which leaves out slot 0."""
    node, colon, slot = name.rpartition(":")
    return (node, int(slot)) if colon and slot.isdecimal() else (name, 0)


def nodes_of(graph_def: Any, device: str = "") -> list[Node]:
    """The nodes in the file's order. `device` is for those that name none."""
    return [_node_from(node_def, device) for node_def in graph_def.node]


def _node_from(node_def: Any, device: str) -> Node:
    data = (split_name(name) for name in node_def.input if not name.startswith("^"))
    return Node(
        name=node_def.name,
        op_type=node_def.op,
        inputs=tuple(f"{node}:{slot}" for node, slot in data),
        control_inputs=tuple(name[1:] for name in node_def.input if name.startswith("^")),
        kind=_KINDS.get(node_def.op, Kind.OP),
        device=node_def.device or device,
        attrs=attributes_of(node_def),
    )


def attributes_of(node_def: Any) -> dict[str, Any]:
    """The attributes that mean something to a user, fit for JSON."""
    return {
        key: plain(_attribute(value))
        for key, value in sorted(node_def.attr.items())
        if not key.startswith("_") and key != "config_proto"
    }


def _attribute(value: Any) -> Any:
    kind = value.WhichOneof("value")
    if kind == "list":
        fields = value.list.ListFields()
        return [_item(field.name, item) for field, items in fields for item in items]
    return _item(kind, getattr(value, kind)) if kind else None


def _item(kind: str, item: Any) -> Any:
    match kind:
        case "type":
            return dtype_text(item)
        case "shape":
            return _shape_text(item)
        case "tensor":
            return f"{dtype_text(item.dtype)} {_shape_text(item.tensor_shape)}"
        case "func":
            return item.name
    return item


def _shape_text(shape: Any) -> str:
    if shape.unknown_rank:
        return "<unknown>"
    return str(tuple(None if each.size < 0 else each.size for each in shape.dim))
