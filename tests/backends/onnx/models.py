"""Small ONNX models for tests."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

FLOAT, HALF, INT, BOOL = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.INT64, TensorProto.BOOL


def node(op_type, inputs, outputs, name=None, **attributes):
    return helper.make_node(
        op_type, inputs.split(" ") if inputs else [], outputs.split(), name, **attributes
    )


def info(value):
    """A name stands for a float tensor, and a pair for a name with its element type."""
    if isinstance(value, str):
        value = (value, FLOAT)
    return helper.make_tensor_value_info(*value, None) if isinstance(value, tuple) else value


def graph(nodes, inputs=("x",), outputs=("y",), **weights):
    arrays = {k: v if hasattr(v, "dtype") else np.float32(v) for k, v in weights.items()}
    tensors = [numpy_helper.from_array(np.asarray(v), k) for k, v in arrays.items()]
    return helper.make_graph(nodes, "g", [*map(info, inputs)], [*map(info, outputs)], tensors)


def loop_body(nodes, inputs, outputs, **weights):
    first = [helper.make_tensor_value_info(*each, []) for each in (("i", INT), ("go", BOOL))]
    nodes = [node("Identity", "go", "again"), *nodes]
    return graph(nodes, [*first, *inputs], [("again", BOOL), *outputs], **weights)


def model(nodes, *arguments, opset=21, functions=(), **weights):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    main = graph(nodes, *arguments, **weights)
    return helper.make_model(main, opset_imports=opsets, ir_version=10, functions=functions)


def session(*arguments, **keywords):
    return onnxruntime.InferenceSession(model(*arguments, **keywords).SerializeToString())


def feed(*values):
    return {"x": np.float32(values)}
