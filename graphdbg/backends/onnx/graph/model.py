"""A session's model, read without its external weights."""

import math
import os
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnx.inliner

from graphdbg.backends.onnx.graph.outline import Outline, element_name, subgraphs
from graphdbg.backends.onnx.replay.buffers import Copies, external_tensors
from graphdbg.backends.onnx.values import dtype_of, fits_an_array
from graphdbg.model.values import Array, all_finite, is_finite

_KEPT_EXTERNAL_BYTES = 16 << 20
_RANDOM = ("Random", "Multinomial", "Bernoulli")


class Model:
    def __init__(self, proto: Any, folder: str, copies: Copies | None, needs_types: bool) -> None:
        self.copies = copies
        if copies:
            copies.redirect(proto)
            folder = str(copies.folder)
        if proto.functions:
            proto = onnx.inliner.inline_local_functions(proto)
        if needs_types:
            _constants_to_weights(proto.graph)
        self.has_bodies = any(map(subgraphs, proto.graph.node))
        if needs_types or self.has_bodies:
            with suppress(Exception):  # the types are then taken from the values
                proto = onnx.shape_inference.infer_shapes(proto)
        self.proto = proto
        self.weights_folder = _resolve_external(proto, folder)
        self.outline = Outline(proto)
        nodes = self.outline.graph.nodes.values()
        self.random = [node.name for node in nodes if node.op_type.startswith(_RANDOM)]

    @cached_property
    def weights(self) -> dict[str, Array]:
        """The weights by node, without large external ones unless they may be to blame."""
        tensors, kept, room = self.outline.top.all_weights().items(), {}, _KEPT_EXTERNAL_BYTES
        for name, tensor in sorted(tensors, key=lambda item: math.prod(item[1].dims)):
            if not _is_external(tensor):
                kept[name] = onnx.numpy_helper.to_array(tensor)
            elif (mapped := self.mapped(tensor)) is not None:
                room -= mapped.nbytes
                if room >= 0 or not is_finite(mapped):
                    kept[name] = mapped
        return kept

    @cached_property
    def weights_are_finite(self) -> bool:
        return all_finite(self.weights.values())

    def mapped(self, tensor: Any) -> Array | None:
        """An external tensor, in its file. None for another, or if no array can hold it."""
        if not _is_external(tensor):
            return None
        element, shape = element_name(tensor.data_type), tuple(tensor.dims)
        entries = {each.key: each.value for each in tensor.external_data}
        path = os.path.join(self.weights_folder, entries["location"])
        if not fits_an_array(element) or not os.path.isfile(path):
            return None
        offset, size = int(entries.get("offset", 0)), math.prod(shape)
        if not size:
            return np.empty(shape, dtype_of(element))
        return np.asarray(np.memmap(path, dtype_of(element), "r", offset, (size,))).reshape(shape)


def _constants_to_weights(graph: Any) -> None:
    """Those whose data was left out, so that they can be fed as any large weight is."""
    for place, node in reversed(list(enumerate(graph.node))):
        for body in subgraphs(node):
            _constants_to_weights(body)
        if node.op_type == "Constant" and (value := node.attribute[0].t).external_data:
            value.name = node.output[0]
            graph.initializer.append(value)
            del graph.node[place]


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
