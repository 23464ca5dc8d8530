import inspect

import numpy as np
import tensorflow.compat.v1 as tf

from graphdbg.backends.registry import stand_in_for
from graphdbg.backends.tensorflow import private
from tests.backends.kernels import MATRIX, Kernel

CUBE = (3, 3, 3)
MASK = np.arange(12).reshape(MATRIX) % 3 == 0
ASSIGNMENTS = {"Assign": "assign", "AssignAdd": "assign_add", "AssignSub": "assign_sub"}
WITHOUT_FLOAT_INPUTS = ["BroadcastGradientArgs", "LogicalAnd", "StringToNumber"]
OF_EQUAL_SHAPES = """
    Abs Acos Asin Asinh Atan Atanh Ceil ClipByValue Cos Cosh Digamma Elu EluGrad Erf Erfc Erfinv Exp
    Expm1 Floor Identity Inv L2Loss LeakyRelu LeakyReluGrad Lgamma Log Log1p LogSoftmax Ndtri Neg
    OnesLike PreventGradient Rank Reciprocal ReciprocalGrad Relu Relu6 Relu6Grad ReluGrad Rint Round
    Rsqrt RsqrtGrad Selu SeluGrad Shape Sigmoid SigmoidGrad Sign Sin Sinh Size Snapshot Softmax
    Softplus SoftplusGrad Softsign Sqrt SqrtGrad Square StopGradient Tan Tanh TanhGrad ZerosLike
    IsFinite IsInf IsNan
"""
BROADCASTING = """
    Add AddV2 Atan2 Div DivNoNan FloorDiv FloorMod Maximum Minimum Mod Mul MulNoNan Pow RealDiv
    SquaredDifference Sub TruncateMod Xdivy Xlog1py Xlogy Equal Greater GreaterEqual Less LessEqual
    NotEqual
"""


def raw(op_type, shapes, *fixed, options=None, **attributes):
    """The op on float inputs of these shapes, followed by fixed ones."""
    names = inspect.signature(getattr(tf.raw_ops, op_type)).parameters

    def build(*inputs):
        return getattr(tf.raw_ops, op_type)(
            **dict(zip(names, [*inputs, *fixed], strict=False)), **attributes
        )

    return Kernel(op_type, build, tuple(shapes), options or {})


def on_variable(op_type, build, *shapes):
    """The first input is the value of a variable."""
    is_resource = "Resource" in op_type or "Variable" in op_type
    return Kernel(op_type, build, (MATRIX, *shapes), {"variable": is_resource})


def scatter(op_type, indices=(2, 0), **names):
    def build(variable, rows):
        is_resource = op_type.startswith("Resource")
        key = "resource" if is_resource and "Nd" not in op_type else "ref"
        target = {key: variable.handle if is_resource else variable}
        return getattr(tf.raw_ops, op_type)(**target, indices=list(indices), updates=rows)

    return on_variable(op_type, build, (2, 4))


def descend(variable, gradient):
    return tf.train.GradientDescentOptimizer(0.1).apply_gradients([(gradient, variable)])


def old_loop(x):
    tf.disable_control_flow_v2()
    try:
        return tf.while_loop(lambda i, _: i < 1, lambda i, y: (i + 1, y), [0, x])[1]
    finally:
        tf.enable_control_flow_v2()


KERNELS = [
    *(raw(n, [MATRIX] * len(private.op_definition(n).input_arg)) for n in OF_EQUAL_SHAPES.split()),
    *(raw(name, [(3, 1), (4,)]) for name in BROADCASTING.split()),
    *(raw(n, [CUBE], [0, -1]) for n in ("Sum", "Mean", "Prod", "Max", "Min", "EuclideanNorm")),
    *(
        raw(name, [CUBE], 1)
        for name in ("Sum", "Cumsum", "Cumprod", "ExpandDims", "ArgMax", "ArgMin")
    ),
    *(raw(name, [CUBE, CUBE], adj_x=True) for name in ("BatchMatMul", "BatchMatMulV2")),
    *(raw("BiasAdd", [(3, 3, 3, 3), (3,)], data_format=each) for each in ("NHWC", "NCHW")),
    *(raw("BiasAddGrad", [(3, 3, 3, 3)], data_format=each) for each in ("NHWC", "NCHW")),
    *(Kernel(name, old_loop) for name in ("Enter", "Exit", "NextIteration", "Switch")),
    raw("TopKV2", [MATRIX], 2),
    raw("Acosh", [MATRIX], options={"low": 2}),
    raw("Cast", [MATRIX], DstT=tf.float16),
    raw("MatMul", [(3, 3), (3, 3)]),
    raw("MatMul", [(3, 3), (3, 3)], transpose_a=True, transpose_b=True),
    raw("MatMul", [(64, 48), (48, 32)]),
    raw("BatchMatMulV3", [CUBE, (3, 3)], Tout=tf.float32, adj_y=True),
    raw("BroadcastTo", [(3, 1)], [2, 3, 4]),
    raw("EnsureShape", [MATRIX], shape=MATRIX),
    raw("PlaceholderWithDefault", [MATRIX], shape=MATRIX),
    raw("Reshape", [MATRIX], [2, 6]),
    raw("Squeeze", [(3, 1, 4)]),
    raw("Transpose", [CUBE], [1, 2, 0]),
    raw("Gather", [CUBE], [2, 1, 1]),
    raw("GatherV2", [CUBE], [[2, 1], [0, 0]], 1),
    raw("GatherV2", [CUBE], [[2], [1], [0]], 1, batch_dims=1),
    raw("GatherNd", [CUBE], [[2, 2]]),
    raw("Slice", [CUBE], [1, 0, 1], [2, -1, 2]),
    raw("SplitV", [CUBE], [1, -1, 1], 2, num_split=3),
    raw("Unpack", [CUBE], num=3, axis=-1),
    raw("Pad", [MATRIX], [[1, 0], [0, 1]]),
    raw("MirrorPad", [MATRIX], [[1, 0], [0, 1]], mode="REFLECT"),
    raw("ReverseV2", [MATRIX], [1]),
    raw("Tile", [MATRIX], [2, 1]),
    raw("MaxPool", [(1, 3, 3, 1)], ksize=[1, 2, 2, 1], strides=[1, 1, 1, 1], padding="SAME"),
    Kernel("PadV2", lambda x, y: tf.pad(x, [[1, 0], [0, 1]], constant_values=y), (MATRIX, ())),
    Kernel("Fill", lambda x: tf.fill([2], x), ((),)),
    Kernel("ShapeN", lambda x: tf.shape_n([x, x])),
    Kernel("Print", lambda x: tf.raw_ops.Print(input=x, data=[0], first_n=0)),
    Kernel("ComplexAbs", lambda x: tf.abs(tf.cast(x, tf.complex64))),
    Kernel("AddN", lambda *xs: tf.add_n(xs), (MATRIX,) * 3),
    Kernel("Select", lambda x, y: tf.where(MASK[0, :3], x, y), ((3, 3), (3, 3))),
    Kernel("Select", lambda x, y: tf.where(MASK, x, y), (MATRIX, MATRIX)),
    Kernel("SelectV2", lambda x, y: tf.where_v2(MASK[0, :3], x, y), ((3, 3), (3, 1))),
    Kernel("ConcatV2", lambda *xs: tf.concat(xs, -1), (MATRIX, (3, 0), (3, 2))),
    Kernel("Pack", lambda *xs: tf.stack(xs, 1), (MATRIX, MATRIX)),
    Kernel("Split", lambda x: tf.split(x, 2, -1)),
    Kernel("StridedSlice", lambda x: x[::-2, None, ..., 1], (CUBE,)),
    on_variable("ReadVariableOp", lambda variable: variable.read_value()),
    on_variable("ResourceGather", lambda variable: variable.sparse_read([2, 0])),
    *(
        on_variable(name + ending, lambda v, x, method=method: getattr(v, method)(x).op, MATRIX)
        for name, method in ASSIGNMENTS.items()
        for ending in ("", "VariableOp")
    ),
    *(
        scatter(f"{kind}Scatter{name}", [[2], [0]] if "Nd" in name else [2, 0])
        for kind in ("", "Resource")
        for name in ("Update", "NdUpdate", "Min", "Max")
    ),
    on_variable("ApplyGradientDescent", descend, MATRIX),
    on_variable("ResourceApplyGradientDescent", descend, MATRIX),
]


def prepare(kernel, observer):
    with tf.Graph().as_default():
        fed = inputs = [tf.placeholder(tf.float32, shape) for shape in kernel.shapes]
        setup = tf.no_op()
        if "variable" in kernel.options:
            variable = tf.Variable(fed[0], use_resource=kernel.options["variable"])
            setup, inputs = variable.initializer, [variable, *fed[1:]]
        output, bare = kernel.build(*inputs), tf.Session()
    session = stand_in_for(bare, observer)

    def call(arrays):
        feeds = dict(zip(fed, arrays, strict=True))
        bare.run(setup, feeds)
        session.run(output, feeds)

    return call
