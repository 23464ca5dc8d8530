import numpy as np
import onnx
import onnxruntime

from graphdbg.backends.registry import stand_in_for
from tests.backends.kernels import MATRIX, Kernel
from tests.backends.onnx.models import model, node

CUBE = (3, 3, 3)
UNARY = """
    Abs Acos Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Flatten Floor Gelu HardSigmoid
    HardSwish Identity LeakyRelu Log Mish Neg Reciprocal Relu Round Selu Shape Sigmoid Sign Sin Sinh
    Size Softplus Softsign Sqrt Tan Tanh Transpose Trilu IsInf IsNaN
"""
WITHOUT_FLOAT_INPUTS = ["And"]
COMPARISONS = "Equal Greater GreaterOrEqual Less LessOrEqual"
REDUCTIONS = "Sum Mean Prod L1 L2 SumSquare Max Min LogSumExp"


def op(op_type, shapes, *fixed, opset=21, outputs=1, first=None, low=0.2, **attributes):
    """The op on float inputs of these shapes, then on fixed ones, of which None is left out."""
    inputs = [f"x{k}" for k in range(len(shapes))]
    weights = {f"w{k}": np.array(each) for k, each in enumerate(fixed) if each is not None}
    names = [*inputs, *("" if each is None else f"w{k}" for k, each in enumerate(fixed))]
    if first is not None:
        weights["first"], names = first, ["first", *names]
    results = [f"y{k}" for k in range(outputs)]
    made = node(op_type, " ".join(names), " ".join(results), **attributes)
    untyped = [onnx.ValueInfoProto(name=each) for each in results]

    def build():
        return model([made], inputs, untyped, opset=opset, **weights)

    return Kernel(op_type, build, tuple(shapes), {"low": low})


KERNELS = [
    *(op(name, [CUBE]) for name in UNARY.split()),
    *(op(n, [(3, 1), (4,)]) for n in ("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum")),
    *(op(name, [MATRIX, MATRIX]) for name in ("Mean", "PRelu", "CastLike")),
    *(op(f"Reduce{name}", [CUBE], [0, -1], keepdims=0) for name in REDUCTIONS.split()),
    *(op(f"Reduce{name}", [CUBE], opset=11, axes=[1], keepdims=0) for name in REDUCTIONS.split()),
    *(op(name, [CUBE], opset=opset) for name in ("Softmax", "LogSoftmax") for opset in (11, 13)),
    *(op(name, [(3, 1), (4,)]) for name in COMPARISONS.split()),
    *(op(name, [CUBE], axis=1, keepdims=0) for name in ("ArgMax", "ArgMin")),
    op("TopK", [(3, 5, 3)], [2], outputs=2, axis=1),
    op("Softmax", [CUBE], axis=1),
    op("ReduceSum", [CUBE], noop_with_empty_axes=1),
    op("Acosh", [MATRIX], low=2),
    op("Mod", [MATRIX, (4,)], fmod=1),
    op("Cast", [MATRIX], to=onnx.TensorProto.DOUBLE),
    op("Clip", [MATRIX], None, np.float32(0.5)),
    op("CumSum", [CUBE], 1),
    op("LayerNormalization", [CUBE, (3, 3), (3, 3)], axis=1),
    op("MatMul", [CUBE, (3, 3)]),
    op("MatMul", [(64, 48), (48, 32)]),
    op("Gemm", [(3, 3), (3, 3), (3,)], transA=1),
    op("Gemm", [(3, 3), (3, 3)], transB=1),
    op("Gemm", [(3, 3), (3, 3), (3,)], beta=0.0),
    op("Gemm", [(3, 3), (3, 3), (3,)], alpha=0.0),
    op("Expand", [(3, 1)], [2, 3, 4]),
    op("Where", [(3, 3), (3, 1)], first=np.array([True, False, True])),
    op("Reshape", [MATRIX], [2, 6]),
    op("Squeeze", [(3, 1, 4)], [1]),
    op("Unsqueeze", [MATRIX], [1]),
    op("Transpose", [CUBE], perm=[1, 2, 0]),
    op("Concat", [MATRIX, (3, 0), (3, 2)], axis=-1),
    op("Gather", [CUBE], [[2, -2], [0, 0]], axis=1),
    op("GatherElements", [(3, 3)], [[2, 0], [1, 1], [0, 2]], axis=1),
    op("GatherND", [CUBE], [[2, 2]]),
    op("Slice", [(4, 4)], [1], [4], None, [2]),
    op("Slice", [CUBE], [-1, 1], [-99, 3], [2, 0], [-1, 1]),
    op("Slice", [CUBE], opset=9, starts=[1], ends=[3], axes=[1]),
    op("Split", [(3, 5)], outputs=2, axis=1, num_outputs=2),
    op("Split", [MATRIX], [1, 2], outputs=2),
    op("Split", [MATRIX], outputs=2, opset=11, axis=-1),
    op("Tile", [MATRIX], [2, 1]),
]


def prepare(kernel, observer):
    session = stand_in_for(
        onnxruntime.InferenceSession(kernel.build().SerializeToString()), observer
    )
    return lambda arrays: session.run(None, {f"x{k}": each for k, each in enumerate(arrays)})
