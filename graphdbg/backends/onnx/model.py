"""A session's model, read without its external weights."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter

from graphdbg.backends.onnx.outline import Outline, element_name, subgraphs
from graphdbg.backends.onnx.values import dtype_of, is_native, is_small_float
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.values import Array, all_finite, is_finite

KEPT_EXTERNAL_BYTES = 16 << 20
_SEQUENCE_OPSET = 14  # the first in which If, Loop and Identity all pass sequences on
_RANDOM = ("Random", "Multinomial", "Bernoulli")


class Model:
    def __init__(self, source: str | bytes | None, folder: str) -> None:
        self.proto = _prepared(_parsed(source))
        self.weights_folder = _resolve_external(self.proto.graph, folder)
        self.outline = Outline(self.proto)
        nodes = self.outline.graph.nodes.values()
        self.random = [node.name for node in nodes if node.op_type.startswith(_RANDOM)]

    @cached_property
    def weights(self) -> dict[str, Array]:
        """By node. Large external ones are left out, unless they may be to blame."""
        scopes = self.outline.top.scopes()
        tensors = [item for scope in scopes for item in scope.weights.items() if item[1]]
        kept, room = {}, KEPT_EXTERNAL_BYTES
        for name, tensor in sorted(tensors, key=lambda item: math.prod(item[1].dims)):
            if not _is_external(tensor):
                kept[name] = onnx.numpy_helper.to_array(tensor)
            elif (mapped := self._mapped(tensor)) is not None:
                room -= mapped.nbytes
                if room >= 0 or not is_finite(mapped):
                    kept[name] = mapped
        return kept

    @cached_property
    def weights_are_finite(self) -> bool:
        return all_finite(self.weights.values())

    def _mapped(self, tensor: Any) -> Array | None:
        element, shape = element_name(tensor.data_type), tuple(tensor.dims)
        entries = {each.key: each.value for each in tensor.external_data}
        path = os.path.join(self.weights_folder, entries["location"])
        if not (is_native(element) or is_small_float(element)) or not os.path.isfile(path):
            return None
        offset, size = int(entries.get("offset", 0)), math.prod(shape)
        if not size:
            return np.empty(shape, dtype_of(element))
        return np.asarray(np.memmap(path, dtype_of(element), "r", offset, (size,))).reshape(shape)


def _parsed(source: str | bytes | None) -> Any:
    problem = "ONNX Runtime did not keep it"
    try:
        if isinstance(source, bytes):
            return onnx.load_model_from_string(source)
        if source:
            return onnx.load(source, format="protobuf", load_external_data=False)
    except Exception as error:
        problem = str(error)
    raise GraphdbgError(
        f"The session's model cannot be read: {problem}. Make the session from a .onnx file, "
        "not a .ort one, and leave the file in place."
    )


def _prepared(model: Any) -> Any:
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    if any(map(subgraphs, model.graph.node)):
        # Where either fails, the run says which values it lacks.
        if any(not each.domain and each.version < _SEQUENCE_OPSET for each in model.opset_import):
            with suppress(Exception):
                model = onnx.version_converter.convert_version(model, _SEQUENCE_OPSET)
        with suppress(Exception):
            model = onnx.shape_inference.infer_shapes(model)
    return model


def _is_external(tensor: Any) -> bool:
    return bool(tensor.data_location == onnx.TensorProto.EXTERNAL)


def _tensors(graph: Any) -> Iterator[Any]:
    yield from graph.initializer
    for node in graph.node:
        yield from (each.t for each in node.attribute if each.HasField("t"))
        for body in subgraphs(node):
            yield from _tensors(body)


def _resolve_external(graph: Any, folder: str) -> str:
    """Points at the real files, and gives a folder that holds them all.

    A model loaded from bytes may not follow links out of its folder, as a hub's cache has them.
    """
    external = filter(_is_external, _tensors(graph))
    entries = [each for t in external for each in t.external_data if each.key == "location"]
    paths = [os.path.realpath(os.path.join(folder, each.value)) for each in entries]
    if not paths:
        return ""
    common = os.path.commonpath([os.path.dirname(path) for path in paths])
    for entry, path in zip(entries, paths, strict=True):
        entry.value = os.path.relpath(path, common)
    return str(common)
