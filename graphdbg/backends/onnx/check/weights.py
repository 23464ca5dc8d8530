"""Lets a further session use the model's large weights without a second copy in memory.

The runtime copies and repacks whatever is an initializer, and only reads what is fed. So these
weights are fed, as arrays that are mapped from disk, and only some are mapped in at a time.
"""

import math
import os
import tempfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphdbg.backends.onnx.graph.model import Model
from graphdbg.backends.onnx.graph.outline import element_name
from graphdbg.backends.onnx.graph.source import ModelSource
from graphdbg.backends.onnx.replay.buffers import tensors_in
from graphdbg.backends.onnx.values import dtype_of, is_native
from graphdbg.model.values import Array

_LARGEST_INITIALIZER = 1 << 14  # elements
_ALIGNMENT = 64
_MAPPED_BYTES = 40 * 10**6
_MOST_PORTIONS = 20
_ON_DISK = "/var/tmp"  # unlike /tmp, which many systems keep in memory


def mapped_weights(model: Model, source: ModelSource, shared: Mapping[str, Any]) -> dict[str, Any]:
    """By tensor. The model, which was read without weights, gets the data of all the others.

    `shared` has the values that the program's options put in place of the model's, by ONNX name.
    """
    mapped, spans = {}, {}
    is_default = "TMPDIR" not in os.environ and os.access(_ON_DISK, os.W_OK)
    # Not the model's own file, whose overwriting would crash the program. This one has no name.
    with tempfile.TemporaryFile(dir=_ON_DISK if is_default else None) as file:
        for node, weight in model.outline.top.weights.items():
            if not weight or math.prod(weight.dims) <= _LARGEST_INITIALIZER:
                continue
            tensor, element = f"{node}:0", element_name(weight.data_type)
            if weight.name in shared:
                mapped[tensor] = shared[weight.name]
            elif (array := model.mapped(weight)) is not None:
                mapped[tensor] = array
            elif is_native(element) and (data := source.take_left_out(weight)):
                start = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
                spans[tensor] = (start, file.write(data), dtype_of(element), weight.dims)
        file.flush()
        whole = np.asarray(np.memmap(file, mode="r")) if spans else np.empty(0)
    for tensor, (start, size, dtype, shape) in spans.items():
        mapped[tensor] = whole[start : start + size].view(dtype).reshape(shape)
    for name, weight in tensors_in(model.proto.graph):
        is_fed = model.outline.graph.aliases.get(name) in mapped
        if not is_fed and (data := source.take_left_out(weight)):
            weight.raw_data = data
    return mapped


def portions_of(model: Model, mapped: Mapping[str, Any]) -> dict[str, list[Array]]:
    """The mapped weights of each portion of the model, by its last node. Empty if they are few."""
    arrays = {tensor: each for tensor, each in mapped.items() if isinstance(each, np.ndarray)}
    limit = max(_MAPPED_BYTES, sum(each.nbytes for each in arrays.values()) // _MOST_PORTIONS)
    portions, read = {}, []
    for instruction in model.outline.top.instructions:
        read += [arrays[tensor] for tensor in instruction.reads if tensor in arrays]
        if sum(each.nbytes for each in read) > limit:
            portions[instruction.name], read = read, []
    return portions
