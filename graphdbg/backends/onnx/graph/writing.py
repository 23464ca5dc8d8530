"""Makes a model file of some of a dump's nodes."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from graphdbg.model.run import TensorRecord
from graphdbg.model.values import dtype_named


def model_of(calls: Iterable[Any], names: Mapping[Any, str], result: TensorRecord) -> bytes:
    """The calls are a reproducer's. The named records that they do not make are the inputs."""
    nodes, shapes, opsets, fed = [], [], {"": 18}, dict(names)
    for call in calls:
        node, record = call.operation.node, call.operation.record
        name, domain = fed.pop(record), node.schema.namespace
        given = dict(zip(node.positions, call.operation.inputs, strict=True))
        inputs = [names.get(given.get(k), "") for k in range(max(given) + 1)]
        if node.op_type in ("Expand", "Reshape"):
            inputs[1] = f"{name}/shape"
            shapes.append(numpy_helper.from_array(np.array(call.shape_of(record), "i8"), inputs[1]))
        outputs = [f"{name}/{k}" for k in range(len(node.aliases) or 1)]
        outputs[record.output_slot], opsets[domain] = name, node.schema.version or opsets[""]
        # A dump has a number that is not finite as text.
        attrs = {k: float(v) if v in ("inf", "-inf", "nan") else v for k, v in node.attrs.items()}
        attrs.pop("scope", None)
        nodes.append(helper.make_node(node.op_type, inputs, outputs, name, domain=domain, **attrs))
    ends = [_info(*each) for each in fed.items()], [_info(result, names[result])]
    graph = helper.make_graph(nodes, "repro", *ends, shapes)
    imports = [helper.make_opsetid(*each) for each in opsets.items()]
    # The newest version of the format may be too new for the runtime.
    version = max(helper.find_min_ir_version_for(imports, ignore_unknown=True), 4)
    model = helper.make_model(graph, opset_imports=imports, ir_version=version)
    return bytes(model.SerializeToString())


def _info(record: TensorRecord, name: str) -> Any:
    if record.shape is None:  # of an op that failed
        return helper.make_empty_tensor_value_info(name)
    element = helper.np_dtype_to_tensor_dtype(dtype_named(record.dtype))
    return helper.make_tensor_value_info(name, element, [None] * len(record.shape))
