"""What PyTorch's ops mean.

Arguments that hold tensors, or numbers that stand for tensors, are a node's inputs. The others
are its attributes, under their names in the op's schema.
"""

from typing import Any

import numpy as np

from graphdbg.backends.shared.translation import (
    Entry,
    Row,
    Setting,
    along_axis,
    argument,
    at_axis,
    attribute,
    piece,
    rows,
    translated,
)
from graphdbg.model.graph import WRITE_ONLY, Node, Translation
from graphdbg.model.ops import Meaning, OpExecution, Shape, UnknownValue

POINTWISE = "pointwise"
INDEXED_AXES = "indexed_axes"
"""An attribute that says, for each item of a subscript, whether it is a tensor or a colon."""
IS_A_CUT = "is_a_cut"
"""The attribute of a `detach` that ends a gradient. Autograd makes others for itself."""
OPTIMIZER, GRADIENT, UNTRACED = "graphdbg.optimizer", "graphdbg.gradient", "graphdbg.untraced"
"""The namespaces of nodes that stand for a whole update, a weight's `.grad`, and a real value."""
_OWN_NAMESPACES = ("aten", "")  # dumps of format 1 have none
COLLECTIVE_NAMESPACES = (
    "c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd", "_dtensor",
    "symm_mem",
)  # fmt: skip


def _reduced_axes(execution: OpExecution) -> Any:
    axes = execution.attrs.get("dim")
    return None if axes == [] else axes


def _normalized_axes(execution: OpExecution) -> range:
    return range(-len(execution.attrs["normalized_shape"]), 0)


def _time_axis(execution: OpExecution) -> int:
    return 1 if execution.attrs.get("batch_first") else 0


def _swapped(execution: OpExecution) -> list[int]:
    axes = list(range(len(execution.shape())))
    first, second = execution.attrs["dim0"], execution.attrs["dim1"]
    axes[first], axes[second] = axes[second], axes[first]
    return axes


def _on_dim(execution: OpExecution, item: Any) -> tuple[Any, ...]:
    return at_axis(execution, execution.attrs.get("dim", 0), item)


def _sliced(execution: OpExecution) -> tuple[Any, ...]:
    return _on_dim(execution, slice(*map(execution.attrs.get, ("start", "end", "step"))))


def _split(execution: OpExecution) -> tuple[Any, ...]:
    sizes = execution.attrs.get("split_sizes", execution.attrs.get("split_size"))
    sizes = [sizes] * execution.slot if isinstance(sizes, int) else sizes
    return piece(execution, execution.attrs.get("dim", 0), sizes)


def _subscript(execution: OpExecution) -> tuple[Any, ...]:
    given = [execution.load(k) for k, each in enumerate(execution.positions) if each == 1]
    if any(each is None for each in given):
        raise UnknownValue(1)
    return tuple(given.pop(0) if each else slice(None) for each in execution.attrs[INDEXED_AXES])


def _mask_of(execution: OpExecution, shape: Shape) -> tuple[Any, ...]:
    return (np.broadcast_to(np.asarray(execution.argument(1), bool), shape),)


def _class_axis(execution: OpExecution) -> int:
    return min(len(execution.shape()) - 1, 1)


def _lengths(name: str, position: int) -> Setting:
    return lambda execution: execution.attrs.get(name) or argument(position)(execution)


def _if_axes_are_known(row: Row) -> Entry:
    """Dumps of format 1 do not have them."""
    return lambda node: row if INDEXED_AXES in node.attrs else _REARRANGE


def _index_put(node: Node) -> Row | None:
    return _OVERWRITE if INDEXED_AXES in node.attrs and not node.attrs.get("accumulate") else None


def _reduction(op: str) -> Row:
    return Row(op, axes=_reduced_axes)


def _unless_a_factor_is_zero(row: Row, otherwise: Row) -> Entry:
    """With a factor of zero the kernel may pass over a term, NaN and all."""
    factors = ("alpha", "beta", "value")
    return lambda node: otherwise if 0 in map(node.attrs.get, factors) else row


def _extreme(node: Node) -> Row:
    read = [each for each in node.positions if each != WRITE_ONLY]
    return _CLAMP if len(read) > 1 else _EXTREME


def _view(node: Node) -> Row | None:
    return None if "dtype" in node.attrs else _RESHAPE  # with a dtype it reads the bits anew


def _mul(node: Node) -> Row:
    """`kl_div` is no op of its own. Its one product is that of the target and the input."""
    return _KL_PRODUCT if any(each.function == "kl_div" for each in node.stack[-6:]) else _MUL


def _epsilon(execution: OpExecution) -> Any:
    """Keras spells it out."""
    return execution.attrs.get("eps", execution.attrs.get("epsilon"))


def _dropping(execution: OpExecution) -> str:
    return "dropout" if execution.attrs.get("dropout_p") else ""


def _div(node: Node) -> Row:
    return _FLOOR_DIV if node.attrs.get("rounding_mode") else _DIV


_ELEMENTWISE, _CLAMP, _EXTREME = Row("elementwise"), Row("clamp"), _reduction("extreme")
_CONTRACTION, _RESHAPE = Row("contraction"), Row("reshape")
_REARRANGE, _OVERWRITE = Row("rearrange"), Row("overwrite", "x ? new", index=_subscript)
_DIV, _FLOOR_DIV, _COLLECTIVE = Row("div"), Row("floor_div"), Row("collective")
_MUL, _KL_PRODUCT = Row("mul"), Row("mul", takes="log-probabilities", scores_at=1)
_DRAW, _DRAW_AROUND = Row("unknown", "_", draws=True), Row("unknown", draws=True)
_LABEL_LOSS: dict[str, Any] = {"axes": _class_axis, "ignored": attribute("ignore_index", -100)}
_DYNAMIC_INT8 = Row("unknown", packing_error=0.03, levels=127)
_QUANTIZED = {
    **rows("linear_dynamic linear_relu_dynamic", _DYNAMIC_INT8),
    **rows("linear_dynamic_fp16 linear_relu_dynamic_fp16", Row("unknown", packing_error=5e-4)),
}
_SAME_NAME = (
    "abs acos acosh asin atanh erfinv exp log log1p logit neg pow reciprocal rsqrt sqrt square"
)
_FUSED_ATTENTION = [
    f"_scaled_dot_product_{kind}"
    for kind in (
        "flash_attention_for_cpu",
        "flash_attention",
        "efficient_attention",
        "cudnn_attention",
    )
]

ROWS: dict[str, Entry] = {
    **{name: Row(name) for name in _SAME_NAME.split()},
    # These lack the tag that the other pointwise ops have, or had in no dump of format 1.
    **rows(
        "atan2 cos digamma elu gelu gelu_backward leaky_relu lgamma sigmoid_backward silu "
        "silu_backward sin tan tanh_backward xlogy",
        _ELEMENTWISE,
    ),
    "sigmoid": Row("elementwise", saturates=(0, 1)),
    "softplus": Row("elementwise", saturates=(0,)),
    "tanh": Row("elementwise", saturates=(-1, 1)),
    **rows("erf threshold_backward", Row("bounded")),
    **rows("ceil floor round", Row("bounded", stops_gradient=True)),
    "sign": Row("elementwise", stops_gradient=True),
    **rows("clamp clamp_max clamp_min maximum minimum relu", _CLAMP),
    **rows("_to_copy to", Row("cast")),
    **rows("exp2 expm1 sinh cosh", Row("exp")),
    **rows("log2 log10", Row("log")),
    "special_ndtri": Row("ndtri"),
    "add": _unless_a_factor_is_zero(Row("add", "x x"), _ELEMENTWISE),
    "sub": _unless_a_factor_is_zero(Row("sub"), _ELEMENTWISE),
    "rsub": _unless_a_factor_is_zero(Row("sub", "y x"), _ELEMENTWISE),
    "mul": _mul,
    "div": _div,
    "floor_divide": _FLOOR_DIV,
    **rows("fmod remainder", Row("mod")),
    "addcmul": _unless_a_factor_is_zero(Row("add_product"), _ELEMENTWISE),
    "addcdiv": _unless_a_factor_is_zero(Row("add_quotient"), _ELEMENTWISE),
    "lerp": Row("interpolate"),
    "sum": _reduction("sum"),
    "mean": _reduction("mean"),
    "prod": _reduction("prod"),
    **rows("linalg_vector_norm norm", _reduction("norm")),
    **rows("amax amin", _EXTREME),
    **rows("max min", _extreme),
    "logsumexp": _reduction("logsumexp"),
    **rows("std std_mean var var_mean", _reduction("variance")),
    **rows("cumsum cumprod", Row("accumulate", axes=attribute("dim"))),
    **rows("_softmax _safe_softmax softmax", Row("softmax", axes=attribute("dim"))),
    **rows("_log_softmax log_softmax", Row("softmax", axes=attribute("dim"), gives_logs=True)),
    **rows(
        "native_layer_norm layer_norm", Row("layer_norm", "x ? scale bias", axes=_normalized_axes)
    ),
    **rows(
        "batch_norm native_batch_norm _native_batch_norm_legit cudnn_batch_norm native_group_norm "
        "_native_batch_norm_legit_no_training _batch_norm_no_update",
        Row("unknown", normalizes=True),
    ),
    "mkldnn_rnn_layer": Row("unknown", time_axis=0),
    **rows("_cudnn_rnn miopen_rnn", Row("unknown", time_axis=_time_axis)),
    **rows("quantized_gru quantized_lstm", _DYNAMIC_INT8),
    **rows(
        "nll_loss nll_loss2d nll_loss_nd nll_loss_forward nll_loss2d_forward",
        Row("label_loss", takes="log-probabilities", **_LABEL_LOSS),
    ),
    "cross_entropy_loss": Row("label_loss", **_LABEL_LOSS),
    **rows("binary_cross_entropy_with_logits log_sigmoid_forward", Row("unknown", takes="logits")),
    **rows("huber_loss mse_loss smooth_l1_loss", Row("unknown", compares_elements=True)),
    **rows(
        "ctc_loss _ctc_loss _cudnn_ctc_loss",
        Row("ctc_loss", frames=_lengths("input_lengths", 2), lengths=_lengths("target_lengths", 3)),
    ),
    "_native_multi_head_attention": Row("attention", "x x x ? ? ? ? ? ? mask"),
    "_transformer_encoder_layer_fwd": Row("attention", f"x {'? ' * 17}mask"),
    **rows(_FUSED_ATTENTION, Row("attention", "x x x", draws=_dropping)),
    "_masked_softmax": Row("attention", "x mask"),
    **rows("argmax argmin", _reduction("argmax")),
    **rows("argsort sort topk", Row("sort", axes=attribute("dim", -1))),
    **rows("bucketize histc kthvalue multinomial nonzero searchsorted", Row("choose")),
    **rows("all any count_nonzero cummax cummin median mode", Row("choose")),
    **rows("logical_not logical_or logical_xor signbit", Row("truth")),
    **rows("eq ge gt le lt ne", Row("compare")),
    **rows("bitwise_and logical_and", Row("both")),
    **rows("isfinite isinf isnan isneginf isposinf", Row("is_bad")),
    "nan_to_num": Row("replace_bad"),
    **rows("_assert_async _linalg_check_errors", Row("assert")),
    **rows("bmm matmul mm", Row("matmul", "a b")),
    **rows("addmm baddbmm", _unless_a_factor_is_zero(Row("matmul", "bias a b"), _CONTRACTION)),
    "linear": Row("matmul", transpose_b=True),
    **rows("addmv dot einsum mv", _CONTRACTION),
    **rows("conv1d conv2d conv3d convolution convolution_backward", Row("convolution")),
    **rows("cholesky linalg_cholesky linalg_cholesky_ex", Row("cholesky")),
    **rows("linalg_inv linalg_inv_ex linalg_solve _linalg_solve_ex", Row("invert")),
    "_linalg_svd": Row("spectrum", values=1),
    **rows("_linalg_eigh linalg_eig", Row("spectrum", values=0)),
    "_linalg_slogdet": Row("log_determinant"),
    **rows("alias clone expand", Row("identity")),
    "detach": Row("identity", stops_gradient=attribute(IS_A_CUT)),
    **rows("copy fill", Row("assign", "_ x")),
    "where": Row("select"),
    "masked_fill": Row("select", "otherwise condition then"),
    "view": _view,
    **rows("_unsafe_view flatten reshape squeeze unsqueeze", _RESHAPE),
    "t": Row("transpose"),
    "transpose": Row("transpose", permutation=_swapped),
    "permute": Row("transpose", permutation=attribute("dims")),
    "cat": Row("concat", axis=attribute("dim", 0)),
    "stack": Row("stack", axis=attribute("dim", 0)),
    "embedding": Row(
        "index", index=lambda each: (each.argument(1),), padding_index=attribute("padding_idx")
    ),
    # Dumps of format 1 number the inputs without the gap that `dim` leaves.
    "index_select": Row(
        "index", index=lambda each: _on_dim(each, each.argument(each.positions[1]))
    ),
    "gather": Row(
        "index", index=lambda each: along_axis(each.argument(each.positions[1]), each.attrs["dim"])
    ),
    "select": Row("index", index=lambda each: _on_dim(each, each.attrs["index"])),
    "slice": Row("index", index=_sliced),
    **rows("split split_with_sizes", Row("index", index=_split)),
    "unbind": Row("index", index=lambda each: _on_dim(each, each.slot)),
    "index": _if_axes_are_known(Row("index", index=_subscript)),
    **rows("index_put _index_put_impl", _index_put),
    "masked_select": Row("index", index=lambda each: _mask_of(each, each.shape())),
    **rows(
        "constant_pad_nd flip reflection_pad2d repeat roll select_backward slice_backward tril "
        "triu updated",
        _REARRANGE,
    ),
    **rows(
        "empty empty_like empty_permuted empty_strided new_empty new_empty_strided",
        Row("allocate", "_"),
    ),
    **rows("full_like new_full", Row("unknown", "_")),
    "bernoulli": Row("shape", "_", draws="mask"),
    "native_dropout": Row("unknown", draws="dropout"),
    **rows("exponential rand rand_like randint randint_like randn randn_like uniform", _DRAW),
    "normal": _DRAW_AROUND,
    **rows("new_ones new_zeros ones_like zero zeros_like", Row("shape", "_")),
    **rows("_fused_adam _fused_adamw", Row("update", epsilon=attribute("eps"))),
}
_RECEIVING = {
    **rows(
        "_allgather_base_ _reduce_scatter_base_ allgather_ allgather_coalesced_ "
        "allgather_into_tensor_coalesced_ alltoall_ alltoall_base_ gather_ recv_ recv_any_source_ "
        "reduce_scatter_ reduce_scatter_tensor_coalesced_ scatter_",
        Row("collective", "_ x*"),
    ),
    "wait_tensor": Row("route"),
}
_STAND_FOR = {OPTIMIZER: Row("update", "?", epsilon=_epsilon), GRADIENT: Row("identity")}


def entry_for(node: Node) -> Entry | None:
    namespace, name = node.schema.namespace, node.op_type
    if namespace in COLLECTIVE_NAMESPACES:
        return _RECEIVING.get(name, _COLLECTIVE)
    if namespace == "quantized":
        return _QUANTIZED.get(name)
    if namespace in _STAND_FOR:
        return _STAND_FOR[namespace]
    if namespace in _OWN_NAMESPACES:
        # By aten's convention, `add_` and `_foreach_add` do what `add` does.
        if entry := ROWS.get(name.removeprefix("_foreach_").removesuffix("_")):
            return entry
        if not namespace and name in (*_RECEIVING, "allreduce_", "broadcast_", "reduce_"):
            return _COLLECTIVE
    return _ELEMENTWISE if POINTWISE in node.schema.tags else None


def meaning_of(node: Node) -> Meaning:
    return translated(node, entry_for(node))


TRANSLATION = Translation("torch", meaning_of)
