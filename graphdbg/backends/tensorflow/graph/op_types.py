"""What capture and replay must know of TensorFlow's op types. ops.py has what they mean."""

import re
from typing import Any

VARIABLES = frozenset(["VarHandleOp", "VariableV2", "Variable"])
PLACEHOLDERS = frozenset(["Placeholder", "PlaceholderV2"])
CALLS = frozenset(["PartitionedCall", "StatefulPartitionedCall"])
BRANCHES = frozenset(["If", "StatelessIf", "Case", "StatelessCase"])
LOOPS = frozenset(["While", "StatelessWhile"])

ROUTES = frozenset(["Identity", "Enter", "Exit", "NextIteration", "LoopCond", "Switch", "Merge"])
"""Ops that hand their input on. Their `Ref` forms go by the same names here."""

READS = frozenset(
    [
        "ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape",
        "VarIsInitializedOp", "IsVariableInitialized",
    ]
)  # fmt: skip
INITIALIZED_CHECKS = frozenset(["VarIsInitializedOp", "IsVariableInitialized"])
OVERWRITES = frozenset(["Assign", "AssignVariableOp"])
WRITES = re.compile(
    r"Assign|(Resource)?(Sparse)?Apply|(Resource)?Scatter(?!Nd$|NdNonAliasing)|(Resource)?CountUpTo"
    r"|(Resource)?StridedSliceAssign|Rng(ReadAnd)?Skip|Stateful(Uniform|Standard|Truncated)"
)

HARMLESS_STATEFUL = re.compile(
    r"TensorArray.*V3|Stack.*V2|Assert$|CheckNumerics|Empty$|GuaranteeConst"
)
"""Marked stateful, yet safe to run again: their state ends with the run."""

CALLS_OUT = re.compile(
    r"PyFuncStateless|EagerPyFunc|.*Dataset|TemporaryVariable|Fractional(Avg|Max)Pool$"
)
"""Not marked stateful, yet not safe to run again, or sure to draw other random numbers."""

RAISE_ON_A_NAN = frozenset(["Assert", "CheckNumerics", "CheckNumericsV2", "HistogramSummary"])

RANDOM = re.compile(r"Random(?!Shuffle.*Queue)|(Parameterized)?TruncatedNormal|Multinomial")

DRAWS_FROM_A_SHAPE = re.compile(r"RandomUniform$|RandomStandardNormal|TruncatedNormal")

VIEWS = frozenset(
    [
        "AddN", "All", "Any", "Bitcast", "BroadcastTo", "Cast", "CheckNumerics", "Concat",
        "ConcatV2", "ConjugateTranspose", "DebugGradientIdentity", "EnsureShape", "ExpandDims",
        "GuaranteeConst", "IdentityN", "Max", "Mean", "Min", "MirrorPad", "Pack", "Pad", "PadV2",
        "PlaceholderWithDefault", "Pow", "PreventGradient", "Print", "Prod", "Reshape", "Reverse",
        "ReverseV2", "Select", "SelectV2", "Slice", "Split", "SplitV", "Squeeze", "StopGradient",
        "StridedSlice", "Sum", "Tile", "Transpose", "Unpack",
    ]
)  # fmt: skip
"""Ops whose output can share the memory of an input, if only once rewritten: x ** 1 becomes x."""

_READABLE_DTYPE = re.compile(r"bool|string|q?u?int(8|16|32|64)|b?float(16|32|64)|complex(64|128)")
_SCRATCH_OUTPUTS = {
    "FusedBatchNormV3": (5,),
    "FusedBatchNormGrad": (3, 4),
    "FusedBatchNormGradV2": (3, 4),
    "FusedBatchNormGradV3": (3, 4),
    **dict.fromkeys(["CudnnRNN", "CudnnRNNV2", "CudnnRNNV3"], (3, 4)),
    "Empty": (0,),
}
FLOW_CARRIERS = ROUTES | {"AddN", "Add", "AddV2", "ZerosLike", "StackPushV2"}


def plain_type(op_type: str) -> str:
    return op_type[3:] if op_type.startswith("Ref") and op_type[3:] in ROUTES else op_type


def functions_of(node: Any) -> dict[str, Any]:
    """By the key of each body of a loop, branch or call, the message that has its `name`."""
    if "branches" in node.attr:
        return {f"branch{k}": each for k, each in enumerate(node.attr["branches"].list.func)}
    keys = {"cond": "cond", "body": "body", "then_branch": "then", "else_branch": "else"}
    keys["f"] = "body" if "Dataset" in node.op else ""
    return {key: node.attr[name].func for name, key in keys.items() if name in node.attr}


def is_opaque(op: Any, slot: int, dtype: str) -> bool:
    """Whether an output has no value that means anything: a handle, or uninitialized memory."""
    return not _READABLE_DTYPE.fullmatch(dtype) or slot in _SCRATCH_OUTPUTS.get(op.type, ())


def is_flow(array_op: Any, slot: int) -> bool:
    return bool(array_op.op_def.output_arg[slot].name.startswith("flow"))
