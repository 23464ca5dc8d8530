"""What ONNX's ops mean. A node's schema has its domain, and the opset version in force."""

from typing import Any

from graphdbg.backends.shared.translation import (
    Entry,
    Row,
    along_axis,
    argument,
    at_axis,
    attribute,
    piece,
    rows,
    translated,
)
from graphdbg.model.graph import Node, Translation, scope_in_name
from graphdbg.model.ops import Meaning, OpExecution

_SOFTMAX_ALONG_ONE_AXIS = 13  # before this opset it flattens all axes from `axis` on


def _setting(execution: OpExecution, name: str, position: int) -> Any:
    """Many attributes became inputs in a later opset."""
    return execution.attrs[name] if name in execution.attrs else argument(position)(execution)


def _reduced_axes(execution: OpExecution) -> Any:
    axes = _setting(execution, "axes", 1)
    return axes or ([] if execution.attrs.get("noop_with_empty_axes") else None)


def _from_axis_on(execution: OpExecution) -> range:
    rank = len(execution.shape())
    return range(execution.attrs.get("axis", -1) % rank, rank)


def _sliced(execution: OpExecution) -> tuple[Any, ...]:
    starts, ends = _setting(execution, "starts", 1), _setting(execution, "ends", 2)
    axes = _setting(execution, "axes", 3) or range(len(starts))
    strides = argument(4, [1] * len(starts))(execution)
    index = [slice(None)] * len(execution.shape())
    for axis, *bounds in zip(axes, starts, ends, strides, strict=True):
        index[axis] = slice(*bounds)
    return tuple(index)


def _split(execution: OpExecution) -> tuple[Any, ...]:
    axis, sizes = execution.attrs.get("axis", 0), _setting(execution, "split", 1)
    if sizes is None:  # equal parts, of which the last may be shorter
        count = execution.attrs.get("num_outputs")
        size = -(-execution.shape()[axis] // count) if count else execution.out_shape[axis]
        sizes = [size] * execution.slot
    return piece(execution, axis, sizes)


def _gathered(execution: OpExecution) -> tuple[Any, ...]:
    return at_axis(execution, execution.attrs.get("axis", 0), execution.argument(1))


def _softmax(node: Node) -> Row:
    return _SOFTMAX if node.schema.version >= _SOFTMAX_ALONG_ONE_AXIS else _FLAT_SOFTMAX


def _gemm(node: Node) -> Row:
    """With a factor of zero the kernel may pass over a term, NaN and all."""
    is_partial = 0 in (node.attrs.get("alpha"), node.attrs.get("beta"))
    return _CONTRACTION if is_partial else _GEMM


def _reduction(op: str) -> Row:
    return Row(op, axes=_reduced_axes)


_SOFTMAX = Row("softmax", axes=attribute("axis", -1))
_FLAT_SOFTMAX = Row("softmax", axes=_from_axis_on)
_CONTRACTION, _REQUANTIZE = Row("contraction"), Row("requantize")
_GEMM = Row("matmul", transpose_a=attribute("transA"), transpose_b=attribute("transB"))
_SAME_NAME = "Abs Acos Acosh Asin Atanh Div Exp Log Mod Mul Neg Pow Reciprocal Sqrt Sub"

ROWS: dict[str, Entry] = {
    **{name: Row(name.lower()) for name in _SAME_NAME.split()},
    **rows(
        "Asinh Atan Celu Cos Elu Gelu HardSigmoid HardSwish LeakyRelu Mean Mish PRelu Selu "
        "Sin Softsign Tan",
        Row("elementwise"),
    ),
    **rows("Ceil Erf Floor Round Sign", Row("bounded")),
    "Sigmoid": Row("bounded", saturates=(0, 1)),
    "Softplus": Row("elementwise", saturates=(0,)),
    "Tanh": Row("bounded", saturates=(-1, 1)),
    **rows("Clip Max Min Relu", Row("clamp")),
    "Cast": Row("cast"),
    **rows("DequantizeLinear QuantizeLinear", _REQUANTIZE),
    "DynamicQuantizeLinear": Row("requantize", drops_nan=True),  # its scale stays finite too
    "CastLike": Row("cast", "x _"),
    **rows("Sinh Cosh", Row("exp")),
    **rows("Add Sum", Row("add")),
    "ReduceSum": _reduction("sum"),
    "ReduceMean": _reduction("mean"),
    "ReduceProd": _reduction("prod"),
    **rows("ReduceL1 ReduceL2 ReduceSumSquare", _reduction("norm")),
    **rows("ReduceMax ReduceMin", Row("extreme", axes=_reduced_axes, drops_nan=True)),
    **rows("GlobalMaxPool MaxPool", Row("unknown", drops_nan=True)),
    "ReduceLogSumExp": _reduction("logsumexp"),
    "CumSum": Row("accumulate", axes=argument(1)),
    **rows("Softmax LogSoftmax", _softmax),
    "LayerNormalization": Row("layer_norm", axes=_from_axis_on),
    **rows(
        "BatchNormalization GroupNormalization InstanceNormalization",
        Row("unknown", normalizes=True),
    ),
    "SoftmaxCrossEntropyLoss": Row("softmax_loss", axes=1, ignored=attribute("ignore_index")),
    "NegativeLogLikelihoodLoss": Row("label_loss", axes=1, ignored=attribute("ignore_index")),
    **rows("ArgMax ArgMin", Row("argmax", axes=attribute("axis", 0))),
    "TopK": Row("sort", axes=attribute("axis", -1)),
    **rows("Bernoulli Hardmax Multinomial NonMaxSuppression NonZero", Row("choose")),
    **rows("Equal Greater GreaterOrEqual Less LessOrEqual", Row("compare")),
    "And": Row("both"),
    **rows("IsInf IsNaN", Row("is_bad")),
    "MatMul": Row("matmul"),
    "Gemm": _gemm,
    "Einsum": _CONTRACTION,
    **rows("Conv ConvTranspose", Row("convolution")),
    **rows("Expand Identity", Row("identity")),
    "Where": Row("select"),
    **rows("Flatten Reshape Squeeze Unsqueeze", Row("reshape")),
    "Transpose": Row("transpose", permutation=attribute("perm")),
    "Concat": Row("concat", axis=attribute("axis")),
    "Gather": Row("index", index=_gathered),
    "GatherElements": Row(
        "index", index=lambda each: along_axis(each.argument(1), each.attrs.get("axis", 0))
    ),
    "Slice": Row("index", index=_sliced),
    "Split": Row("index", index=_split),
    **rows("GatherND Tile Trilu", Row("rearrange")),
    **rows("Shape Size", Row("shape", "_")),
}
_DOMAINS: dict[str, dict[str, Entry]] = {
    "": ROWS,
    "com.microsoft": {
        "MatMulNBits": lambda node: Row(
            "unknown", packing_error=0.64 / 2 ** node.attrs.get("bits", 4)
        ),
        **rows("AllGather AllReduce AllToAll", Row("collective")),
        **rows("DequantizeLinear QuantizeLinear", _REQUANTIZE),
    },
}


def meaning_of(node: Node) -> Meaning:
    return translated(node, _DOMAINS.get(node.schema.namespace, {}).get(node.op_type))


def scope_of(node: Node) -> str:
    """PyTorch's exporter writes `path: Class` for each module, and then the op."""
    if not isinstance(namespace := node.attrs.get("scope"), str):
        return scope_in_name(node).strip("/")
    scope, outer = [], ""
    for path in (each.partition(": ")[0] for each in namespace.split("/")[:-1]):
        if path != outer:
            scope.append(path.removeprefix(f"{outer}."))
        outer = path
    return "/".join(scope)


TRANSLATION = Translation("onnx", meaning_of, scope_of)
