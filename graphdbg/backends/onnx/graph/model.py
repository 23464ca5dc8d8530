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

from graphdbg.backends.onnx.graph.outline import Outline, element_name, subgraphs
from graphdbg.backends.onnx.replay.buffers import Copies, external_tensors
from graphdbg.backends.onnx.values import dtype_of, is_native, is_small_float
from graphdbg.model.values import Array, all_finite, is_finite

KEPT_EXTERNAL_BYTES = 16 << 20
_BATCHED_SCAN_OPSET = 8
_RANDOM = ("Random", "Multinomial", "Bernoulli")


class Model:
    def __init__(self, proto: Any, folder: str, copies: Copies | None, needs_types: bool) -> None:
        self.copies = copies
        if copies:
            copies.redirect(proto)
            folder = str(copies.folder)
        self.proto = _prepared(proto, needs_types)
        self.weights_folder = _resolve_external(self.proto, folder)
        versions = {each.domain: each.version for each in self.proto.opset_import}
        self.opset: int = versions.get("", versions.get("ai.onnx", 0))
        self.has_batched_scans = self.opset == _BATCHED_SCAN_OPSET
        self.outline = self._outlined()
        nodes = self.outline.graph.nodes.values()
        self.random = [node.name for node in nodes if node.op_type.startswith(_RANDOM)]

    def _outlined(self) -> Outline:
        """A batched Scan is outlined with its lengths last, so its inputs match its body's."""
        nodes = _nodes_in(self.proto.graph) if self.has_batched_scans else ()
        scans = [node for node in nodes if node.op_type == "Scan"]
        for node in scans:
            node.input.append(node.input.pop(0))
        outline = Outline(self.proto)
        for node in scans:
            node.input.insert(0, node.input.pop())
        return outline

    @cached_property
    def weights(self) -> dict[str, Array]:
        """By node. Large external ones are left out, unless they may be to blame."""
        blocks = self.outline.top.blocks()
        tensors = [item for block in blocks for item in block.weights.items() if item[1]]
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


def _nodes_in(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for body in subgraphs(node):
            yield from _nodes_in(body)


def _prepared(model: Any, needs_types: bool) -> Any:
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    if needs_types or any(map(subgraphs, model.graph.node)):
        with suppress(Exception):  # the run then says which values it lacks
            model = onnx.shape_inference.infer_shapes(model)
    return model


def _is_external(tensor: Any) -> bool:
    return bool(tensor.data_location == onnx.TensorProto.EXTERNAL)


def _resolve_external(model: Any, folder: str) -> str:
    """Points at the real files, and gives a folder that holds them all.

    A model loaded from bytes may not follow links out of its folder, as a hub's cache has them.
    """
    external = (tensor for _, tensor in external_tensors(model.graph))
    entries = [each for t in external for each in t.external_data if each.key == "location"]
    paths = [os.path.realpath(os.path.join(folder, each.value)) for each in entries]
    if not paths:
        return ""
    common = os.path.commonpath([os.path.dirname(path) for path in paths])
    for entry, path in zip(entries, paths, strict=True):
        entry.value = os.path.relpath(path, common)
    return str(common)
