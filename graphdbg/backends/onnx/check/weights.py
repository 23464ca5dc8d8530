"""Lets a further session use the model's large weights without a second copy in memory.

The runtime copies and repacks whatever is an initializer, and only reads what is fed. So these
weights are fed, as arrays that are mapped from disk, and only some are mapped in at a time.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphdbg.backends.onnx.graph.model import Model
from graphdbg.backends.onnx.graph.outline import element_name
from graphdbg.backends.onnx.graph.source import ModelSource
from graphdbg.backends.onnx.replay.buffers import tensors_in
from graphdbg.backends.onnx.values import dtype_of, fits_an_array
from graphdbg.backends.rules.disk_copy import DiskCopy
from graphdbg.model.values import Array

_LARGEST_INITIALIZER = 1 << 14  # elements
_MAPPED_BYTES = 40 * 10**6
_MOST_PORTIONS = 20


def mapped_weights(
    model: Model, source: ModelSource, shared: Mapping[str, Any], copy: DiskCopy
) -> dict[str, Any]:
    """By tensor. The model, which was read without weights, gets the data of all the others.

    `shared` has the values that the program's options put in place of the model's, by ONNX name.
    """
    mapped = {}
    for node, weight in model.outline.top.all_weights().items():
        if math.prod(weight.dims) <= _LARGEST_INITIALIZER:
            continue
        tensor, element = f"{node}:0", element_name(weight.data_type)
        if weight.name in shared:
            mapped[tensor] = shared[weight.name]
            del weight.external_data[:]  # so that it is not read below
        elif (array := model.mapped(weight)) is not None:
            mapped[tensor] = array
        elif fits_an_array(element) and (data := source.take_left_out(weight)):
            # Not mapped from the model's own file, whose overwriting would crash the program.
            copy.put(tensor, np.frombuffer(data, dtype_of(element)).reshape(weight.dims))
    for _, weight in tensors_in(model.proto.graph):
        if data := source.take_left_out(weight):
            weight.raw_data = data
    return mapped | copy.take()


def portions_of(model: Model, mapped: Mapping[str, Any]) -> dict[str, list[Array]]:
    """The mapped weights of each portion of the model, by its last node. Empty if they are few."""
    arrays = {tensor: each for tensor, each in mapped.items() if isinstance(each, np.ndarray)}
    limit = max(_MAPPED_BYTES, sum(each.nbytes for each in arrays.values()) // _MOST_PORTIONS)
    portions, read = {}, []
    for instruction in (x for x in model.outline.top.all_instructions() if not x.bodies):
        read += [arrays[tensor] for tensor in instruction.reads if tensor in arrays]
        if sum(each.nbytes for each in read) > limit:
            portions[instruction.name], read = read, []
    return portions
