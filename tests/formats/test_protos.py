import json

import numpy as np
import pytest

from graphdbg.formats import protos
from graphdbg.model.graph import Kind

DTYPES = (
    "float16 bfloat16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool "
    "complex64 complex128 float8_e5m2 float8_e4m3fn int4"
)


def tensor(dtype, shape, **fields):
    dimensions = {"dim": [{"size": size} for size in shape]}
    kind = protos.message_class("TensorProto")
    return kind(dtype=protos.dtype_enum(dtype), tensor_shape=dimensions, **fields)


@pytest.mark.parametrize("name", DTYPES.split())
@pytest.mark.parametrize("value", [3, [[1, 0], [2, 3]], []])
def test_values_survive(tf, name, value):
    array = np.array(value).astype(tf.as_dtype(name).as_numpy_dtype)
    read = protos.to_array(tf.make_tensor_proto(array))
    assert (read.dtype, read.shape, read.tobytes()) == (array.dtype, array.shape, array.tobytes())


def test_dtype_names_are_tensorflows(tf):
    for enum in [*range(1, 34), 101, 119]:
        assert protos.dtype_text(enum) == tf.as_dtype(enum).name


def test_the_last_value_repeats():
    assert protos.to_array(tensor("int32", [4], int_val=[1, 2])).tolist() == [1, 2, 2, 2]
    assert protos.to_array(tensor("string", [2], string_val=[b"a\0"])).tolist() == [b"a\0"] * 2


def test_packed_strings():
    packed = tensor("string", [2], tensor_content=b"\x01\x02abc")
    assert protos.to_array(packed).tolist() == [b"a", b"bc"]


@pytest.mark.parametrize(
    ("dtype", "shape", "problem"),
    [("float32", [1 << 40] * 2, "2 GiB"), ("float32", [-1], "negative"), ("resource", [], "hold")],
)
def test_what_is_refused(dtype, shape, problem):
    with pytest.raises(ValueError, match=problem):
        protos.to_array(tensor(dtype, shape, float_val=[1]))


def test_nodes(tf):
    x = tf.placeholder(tf.float32, [None, 2], name="x")
    variable = tf.Variable([1.0], name="v")
    with tf.control_dependencies([variable.initializer]):
        tf.nn.leaky_relu(x, np.inf, name="y")
    nodes = {node.name: node for node in protos.nodes_of(x.graph.as_graph_def(), "here")}
    assert nodes["x"].attrs == {"dtype": "float32", "shape": "(None, 2)"}
    assert nodes["y"][1:6] == ("LeakyRelu", ("x:0",), ("v/Assign",), Kind.OP, "here")
    kinds = [nodes[name].kind for name in ("x", "v", "v/Initializer/initial_value")]
    assert kinds == [Kind.FEED, Kind.VARIABLE, Kind.CONSTANT]
    assert '"alpha": "inf"' in json.dumps([n.attrs for n in nodes.values()], allow_nan=False)
