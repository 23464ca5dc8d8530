import torch

from graphdbg.backends.registry import stand_in_for
from tests.backends.kernels import MATRIX, Kernel

aten = torch.ops.aten
CUBE, SQUARE = (3, 3, 3), (3, 3)
MASK = torch.tensor([True, False, True])
WITHOUT_FLOAT_INPUTS = ["bitwise_and"]
UNARY = """
    abs acos alias asin atanh ceil clone cos cosh detach digamma elu erf erfinv exp exp2 expm1 floor
    gelu leaky_relu lgamma log log10 log1p log2 logit neg ones_like reciprocal relu round rsqrt
    sigmoid silu sin sinh softplus special_ndtri sqrt t tan tanh tril triu zeros_like zero_ max min
    log_ sign sum isinf isnan isneginf isposinf nan_to_num logical_not signbit
"""
BROADCASTING = """
    add atan2 clamp_max clamp_min div floor_divide fmod maximum minimum mul pow remainder rsub
    sub xlogy eq ge gt le lt ne logical_and logical_or logical_xor
"""
OF_EQUAL_SHAPES = """
    gelu_backward sigmoid_backward silu_backward tanh_backward copy copy_ mul_ div_ mm
"""
# These reach a dispatch mode whole only in inference mode.
COMPOSITE = {
    "flatten", "layer_norm", "linear", "log_softmax", "matmul", "reshape", "softmax", "square",
    "to", "argsort", "isfinite",
}  # fmt: skip


def op(name, shapes, *fixed, low=0.2, **keywords):
    def build(*inputs):
        return getattr(aten, name)(*inputs, *fixed, **keywords)

    return Kernel(name, build, tuple(shapes), {"low": low})


def fused_adam(name):
    def build(*tensors):
        getattr(aten, name)(
            *([each] for each in tensors), [], [torch.tensor(1.0)], lr=0.1, beta1=0.9, beta2=0.9,
            weight_decay=0.0, eps=1e-8, amsgrad=False, maximize=False,
        )  # fmt: skip

    return Kernel(name, build, (MATRIX,) * 4)


def written_through_a_view(x, row):
    made = x.clone()
    made[1].copy_(row)
    return made.clone()


def tagged_pointwise():
    """Every op of one or two tensors that has no row, and says of itself that it is pointwise."""
    from graphdbg.backends.torch.ops import ROWS

    for name in sorted(set(dir(torch)) - ROWS.keys()):
        packet = getattr(aten, name, None) if not name.endswith("_") else None
        overload = getattr(packet, "default", None)
        if overload and torch.Tag.pointwise in overload.tags and not overload._can_decompose():
            types = [str(each.type) for each in overload._schema.arguments]
            if types in (["Tensor"], ["Tensor"] * 2) and not name.startswith(
                ("bit", "gcd", "lcm", "equal")
            ):
                yield op(name, [MATRIX] * len(types))


KERNELS = [
    *(op(name, [MATRIX]) for name in UNARY.split()),
    *(op(name, [(3, 1), (4,)]) for name in BROADCASTING.split()),
    *(op(name, [SQUARE, SQUARE]) for name in OF_EQUAL_SHAPES.split()),
    *(op(n, [CUBE], [0, -1]) for n in ("sum", "mean", "amax", "amin", "logsumexp")),
    *(op(n, [CUBE], [1]) for n in ("roll", "std", "std_mean", "var", "var_mean", "flip")),
    *(op(name, [CUBE], 1) for name in ("prod", "max", "cumsum", "cumprod", "unbind", "unsqueeze")),
    *(op(name, [CUBE], 1) for name in ("_safe_softmax", "softmax", "log_softmax", "flatten")),
    *(op(name, [CUBE], 1, False) for name in ("_softmax", "_log_softmax")),
    *(op(name, [CUBE], 2, [1]) for name in ("linalg_vector_norm", "norm")),
    *(op(name, [MATRIX], [2, 6]) for name in ("view", "_unsafe_view", "reshape")),
    *(op(name, [MATRIX], [2]) for name in ("new_ones", "new_zeros")),
    *(op(name, [MATRIX, (4,), (3, 1)]) for name in ("addcmul", "addcdiv", "lerp", "clamp")),
    *(op(name, [MATRIX] * 3, value=0) for name in ("addcmul", "addcdiv")),
    *(op(name, [MATRIX] * 2, alpha=0) for name in ("add", "sub", "rsub")),
    *(op("lerp", [MATRIX] * 2, weight) for weight in (0, 1)),
    *(op("addmm", [(3,), SQUARE, SQUARE], **k) for k in ({}, {"alpha": 0}, {"beta": 0})),
    *map(fused_adam, ("_fused_adam_", "_fused_adamw_")),
    *tagged_pointwise(),
    op("bernoulli_", [MATRIX], 0.5),
    *(op(name, [CUBE], 1) for name in ("argmax", "argmin", "sort", "argsort")),
    *(op(n, [SQUARE], [MASK], torch.tensor(1.0)) for n in ("index_put", "_index_put_impl_")),
    op("topk", [(3, 5, 3)], 2, 1),
    op("isfinite", [MATRIX]),
    op("masked_select", [SQUARE], MASK),
    op("index", [CUBE], [MASK]),
    Kernel("index_put", lambda x, y: aten.index_put(x, [None, MASK], y), (SQUARE, (3, 2))),
    op("acosh", [MATRIX], low=2),
    op("square", [MATRIX]),
    op("mul", [MATRIX], 0),
    op("div", [MATRIX, MATRIX], rounding_mode="floor"),
    op("threshold_backward", [MATRIX, MATRIX], 0),
    op("_to_copy", [MATRIX], dtype=torch.float16),
    op("to", [MATRIX], torch.float16),
    op("fill", [MATRIX, ()]),
    op("mm", [(64, 48), (48, 32)]),
    op("bmm", [CUBE, CUBE]),
    op("baddbmm", [SQUARE, CUBE, CUBE]),
    op("matmul", [CUBE, SQUARE]),
    op("linear", [CUBE, SQUARE, (3,)]),
    op("expand", [(3, 1)], [2, 3, 4]),
    op("squeeze", [(3, 1, 4)]),
    op("transpose", [CUBE], 0, -1),
    op("permute", [CUBE], [1, 2, 0]),
    op("embedding", [MATRIX], torch.tensor([[2, 0], [1, 1]])),
    op("index_select", [CUBE], 1, torch.tensor([2, 1, 1])),
    op("index", [CUBE], [None, torch.tensor([2, 1])]),
    op("gather", [SQUARE], 1, torch.tensor([[2, 0], [1, 1]])),
    op("select", [CUBE], -1, 1),
    op("slice", [CUBE], 1, 1, 2**62, 1),
    op("split", [(3, 5)], 2, 1),
    op("split_with_sizes", [MATRIX], [1, 2]),
    op("select_backward", [(4,)], [3, 4], 0, 1),
    op("slice_backward", [MATRIX], [4, 4], 0, 1, 4, 1),
    op("constant_pad_nd", [MATRIX], [1, 0]),
    op("reflection_pad2d", [CUBE], [1, 1, 1, 1]),
    op("repeat", [MATRIX], [2, 1]),
    Kernel("add", lambda x, y, out: torch.add(x, y, out=out), (MATRIX,) * 3),
    Kernel("max", lambda x, out: torch.max(x, out=out), (MATRIX, ())),
    Kernel("_foreach_div_", lambda x, y: torch._foreach_div_([x], [y]), (MATRIX, MATRIX)),
    Kernel("updated", written_through_a_view, (MATRIX, (4,))),
    Kernel("where", lambda x, y: torch.where(MASK, x, y), (SQUARE, (3, 1))),
    Kernel("masked_fill", lambda x, y: x.masked_fill(MASK, y), (SQUARE, ())),
    Kernel("cat", lambda *xs: torch.cat(xs, -2), ((0,), MATRIX, (2, 4))),
    Kernel("stack", lambda *xs: torch.stack(xs, 1), (MATRIX, MATRIX)),
    Kernel("layer_norm", lambda x, b: aten.layer_norm(x, [3], None, b), (CUBE, (3,))),
    Kernel(
        "native_layer_norm",
        lambda x, w, b: aten.native_layer_norm(x, [3, 3], w, b, 1e-5),
        (CUBE, SQUARE, SQUARE),
    ),
]


def prepare(kernel, observer):
    step = stand_in_for(lambda *inputs: kernel.build(*inputs), observer)

    def call(arrays):
        with torch.inference_mode(kernel.op_type in COMPOSITE):
            step(*map(torch.from_numpy, arrays))

    return call
