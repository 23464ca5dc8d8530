"""Op types of every framework, reduced to one spelling."""

import re
from functools import cache

_DECORATION = re.compile(r"^_*(foreach_|fused_|mkl|resource|ref(?=[a-z]{4}))?|(v\d|variableop|_+)$")
_COLLECTIVE = re.compile(
    r"allreduce|allgather|alltoall|reducescatter|^collective|^(broadcast|recv)$"
)
_SAME = {
    "realdiv": "div", "truedivide": "div", "divide": "div", "floormod": "mod", "remainder": "mod",
    "fmod": "mod", "inv": "reciprocal", "tocopy": "cast", "castlike": "cast", "where": "select",
    "mm": "matmul", "bmm": "matmul", "batchmatmul": "matmul", "cat": "concat", "stack": "pack",
    "permute": "transpose", "t": "transpose", "safesoftmax": "softmax", "biasadd": "add",
    "reducesum": "sum", "reducemean": "mean", "reducemax": "max", "reducemin": "min",
    "reduceprod": "prod", "amax": "max", "amin": "min", "reducelogsumexp": "logsumexp",
    "indexselect": "gather", "embedding": "gather", "view": "reshape", "unsafeview": "reshape",
    "flatten": "reshape", "squeeze": "reshape", "unsqueeze": "reshape", "expanddims": "reshape",
    "copy": "assign", "fill": "assign", "detach": "identity", "alias": "identity",
    "sparsesoftmaxcrossentropywithlogits": "softmaxcrossentropywithlogits",
}  # fmt: skip


@cache
def common_name(op_type: str) -> str:
    """`RealDiv`, `Div`, `div_` and `_foreach_div` are all `div`."""
    if op_type in ("select", "gather"):  # lower-case, these index a tensor in ways of their own
        return f"index{op_type}op"
    name = _DECORATION.sub("", op_type.lower()).replace("_", "")
    return _SAME.get(name, name)


def is_collective(op_type: str) -> bool:
    """Whether the op's result comes from other processes too."""
    return bool(_COLLECTIVE.search(common_name(op_type)))
