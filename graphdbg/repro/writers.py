"""For each framework, how its ops are called. These write text, and so import no framework."""

from typing import Any

from graphdbg.backends.tensorflow.graph.op_types import plain_type
from graphdbg.backends.torch.ops import INDEXED_AXES
from graphdbg.model.errors import GraphdbgError
from graphdbg.repro.calls import Call, Row, Writer, literal

_F = "torch.nn.functional."
_CAUSAL = "is_causal={is_causal=False}, scale={scale=None})"
_CTC = "_ctc_loss _cudnn_ctc_loss"
_OPTIMIZERS = "Adadelta Adafactor Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD"
_SETTINGS = "lr weight_decay momentum alpha rho lr_decay amsgrad centered nesterov maximize"
_OPTIMIZER_STEP = """\
parameter = torch.nn.Parameter(torch.ones_like({0}))  # the dump lacks the weight before the update
parameter.grad = {0}
optimizer = torch.optim.NAME([parameter]%s)
optimizer.step()
state = [x for x in optimizer.state[parameter].values() if x.shape == parameter.shape]
torch.stack([parameter, *state])"""


def _optimizer_step(call: Call) -> str:
    attrs = call.operation.node.attrs
    options = [f", {x}={{{x}}}" for x in _SETTINGS.split() if attrs.get(x)]
    options += [f", eps={{{x}}}" for x in ("eps", "epsilon") if x in attrs]  # Keras's name
    return _OPTIMIZER_STEP % "".join(options)


def _convolution(call: Call) -> str:
    attrs = call.operation.node.attrs
    name, more = ("_transpose", ", {output_padding}") if attrs["transposed"] else ("", "")
    options = f"{{stride}}, {{padding}}{more}, dilation={{dilation}}, groups={{groups}}"
    return f"{_F}conv{name}{len(attrs['stride'])}d({{0}}, {{1}}, {{2=None}}, {options})"


def _loss(call: Call) -> str:
    attrs = call.operation.node.attrs
    more = [f", {x}={{{k}}}" for k, x in enumerate(["weight", "pos_weight"], 2) if call.given(k)]
    more += [", ignore_index={ignore_index}"] if "ignore_index" in attrs else []
    reduction = ("none", "mean", "sum")[attrs.get("reduction", 1)]
    return f'{_F}NAME({{0}}, {{1}}{"".join(more)}, reduction="{reduction}")'


def _index(call: Call) -> str:
    indices = list(map(call.name_of, call.given(1)))
    items = [indices.pop(0) if each else ":" for each in call.operation.node.attrs[INDEXED_AXES]]
    return f"{{0}}[{', '.join(items)}]"


_TORCH_ROWS: list[Row] = [
    ("torch.NAME({0}, {1}, alpha={alpha})", "add sub rsub"),
    ("torch.div({0}, {1}, rounding_mode={rounding_mode})", "div"),
    ("{0} NAME {1}", "add:+ sub:- mul:* div:/ mm:@ bmm:@ eq:== ne:!= lt:< le:<= gt:> ge:>="),
    ("{1} - {0}", "rsub"),
    ("torch.NAME({0}, {1}, {2}, value={3})", "addcdiv addcmul"),
    ("torch.NAME({0}, {dim}, {keepdim=False})[{SLOT}]", "max min"),
    ("torch.NAME({*}{**})",
     "abs acos acosh addcdiv addcmul addmm addmv all amax amin angle any asin asinh atan atan2 "
     "atanh baddbmm bitwise_and bitwise_not bitwise_or ceil cholesky_solve clamp cos cosh cumprod "
     "cumsum digamma dot erf erfc erfinv exp exp2 expm1 flip floor floor_divide fmod hypot i0 "
     "isinf isnan lerp lgamma log log10 log1p log2 logaddexp logcumsumexp logical_and logical_not "
     "logical_or logit logsumexp masked_fill masked_select max maximum mean min minimum "
     "multinomial mv nan_to_num nansum neg polar pow prod reciprocal relu remainder round rsqrt "
     "sgn sigmoid sign sin sinh sqrt std sum tan tanh trace tril triu var view_as_complex "
     "view_as_real where xlogy special_entr:special.entr special_ndtri:special.ndtri "
     "linalg_vector_norm:linalg.vector_norm norm:linalg.vector_norm linalg_inv_ex:linalg.inv "
     "linalg_matrix_exp:linalg.matrix_exp linalg_solve_triangular:linalg.solve_triangular "
     "_linalg_solve_ex:linalg.solve _linalg_det:linalg.det"),
    ("torch.NAME({*}{**})[{SLOT}]",
     "sort topk std_mean var_mean _linalg_slogdet:linalg.slogdet _linalg_eigh:linalg.eigh "
     "linalg_eig:linalg.eig linalg_qr:linalg.qr"),
    (_F + "NAME({*}{**})", "elu gelu hardswish hardtanh leaky_relu mish silu softplus"),
    ("torch.NAME({0}, {dim})", "_softmax:softmax _safe_softmax:softmax _log_softmax:log_softmax"),
    ("torch.NAME({0}, {dim}, {2})", "gather index_select"),
    ("torch.NAME({PARTS}, {dim=0})", "cat stack"),
    ("torch.clamp({0}, NAME={1})", "clamp_min:min clamp_max:max"),
    ("torch.linalg.cholesky({0}, upper={upper=False})", "linalg_cholesky_ex"),
    ("torch.linalg.svd({0}, {full_matrices=False})[{SLOT}]", "_linalg_svd"),
    ("torch.cdist({0}, {1}, {p=2})", "_cdist_forward _euclidean_dist"),
    (_F + "embedding({1}, {0})", "embedding"),
    (_F + "layer_norm({0}, [{0}.shape[k] for k in {@axes}], {2=None}, {3=None}, {eps})",
     "native_layer_norm"),
    (_F + "rms_norm({0}, {normalized_shape}, {2=None}, {eps=None})", "_fused_rms_norm"),
    (_F + "group_norm({0}, {group}, {1=None}, {2=None}, {eps})", "native_group_norm"),
    (_F + "batch_norm({0}, {3=None}, {4=None}, {1=None}, {2=None}, {training}, eps={eps=1e-5})",
     "native_batch_norm cudnn_batch_norm"),
    (_F + "scaled_dot_product_attention({0}, {1}, {2}, {NAME=None}, " + _CAUSAL,
     "_scaled_dot_product_flash_attention_for_cpu:5 _scaled_dot_product_flash_attention:3 "
     "_scaled_dot_product_efficient_attention:3 _scaled_dot_product_cudnn_attention:3"),
    (_loss, "nll_loss_forward:nll_loss nll_loss2d_forward:nll_loss mse_loss binary_cross_entropy "
            "binary_cross_entropy_with_logits"),
    (_F + 'ctc_loss({0}, {1}, {2}, {3}, {blank=0}, "none")', _CTC),
    (_F + 'ctc_loss({0}, {1}, {input_lengths}, {target_lengths}, {blank=0}, "none")', _CTC),
    (_convolution, "convolution"),
    (_index, "index"),
    (_optimizer_step, _OPTIMIZERS),
    ("{0}.NAME({SHAPE})", "expand @reshape:reshape"),
    ("{1}.to(torch.{DTYPE}).expand({SHAPE})", "copy"),
    ("{0}.to(torch.{DTYPE})", "@cast"),
    ("{0}.t()", "t"),
    ("{0}.permute({@permutation})", "@transpose"),
    ("{0}[{INDEX}]", "@index"),
]  # fmt: skip
TORCH = Writer(
    _TORCH_ROWS,
    imports="import torch",
    tensor="torch.tensor({}, dtype=torch.{}{})",
    backward="{ops}\n{label}.backward({upstream})\nresults = [{grads}]",
    slope="{ops}\nslopes = torch.autograd.grad({label}.sum(), [{learnt}], create_graph=True)\n"
    "output = sum(map(torch.sum, slopes))",
    custom="output = start.clone()\noutput.register_hook(gradient)",
    ones="torch.ones_like({})",
    tests="torch",
    setting=('torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")', "cuda"),
    # By aten's convention, `add_` and `_foreach_add` do what `add` does.
    name_of=lambda op_type: op_type.removeprefix("_foreach_").removesuffix("_"),
)

_GATHER_MODES = {"FILL_OR_DROP": "fill", "CLIP": "clip", "PROMISE_IN_BOUNDS": "promise_in_bounds"}
_VJP = """\
def forward({learnt}):
{indented}
    return {label}

{label}, backward = jax.vjp(forward, {learnt})
results = backward({upstream})"""
_CUSTOM_VJP = """\
custom = jax.custom_vjp(lambda x: x)
custom.defvjp(lambda x: (x, None), lambda _, upstream: (gradient(upstream),))
output = custom(start)"""


def _gather(call: Call) -> str:
    attrs, shape = call.operation.node.attrs, call.shape_of(call.given(0)[0])
    sizes, mode = (
        literal(tuple(map(min, attrs["slice_sizes"], shape))),
        _GATHER_MODES[attrs["mode"]],
    )
    numbers = "jax.lax.GatherDimensionNumbers(*{dimension_numbers})"
    return f'jax.lax.gather({{0}}, {{1}}, {numbers}, {sizes}, mode="{mode}")'


def _product(call: Call) -> str:
    op, dtype = call.operation, call.given(0)[0].dtype
    is_turned = op.setting("transpose_a") or op.setting("transpose_b")
    if op.op == "matmul" and not is_turned and dtype == op.record.dtype:
        return "{0} @ {1}"
    return "jax.lax.dot_general({0}, {1}, {dimension_numbers}, None, jnp.{DTYPE})"


_JAX_ROWS: list[Row] = [
    ("{0} NAME {1}",
     "add:+ add_any:+ sub:- mul:* div:/ eq:== ne:!= lt:< le:<= gt:> ge:>= and:& or:|"),
    ("jnp.NAME({*})",
     "abs acos acosh asin asinh atan atan2 atanh cbrt ceil cos cosh exp exp2 expm1 floor imag "
     "is_finite:isfinite log log1p max:maximum min:minimum neg:negative not:logical_not pow:power "
     "real rem:fmod sign sin sinh sqrt square tan tanh cholesky:linalg.cholesky"),
    ("jax.lax.NAME({*})", "clamp complex digamma erf erf_inv erfc igamma lgamma logistic rsqrt"),
    ("jnp.NAME({0}, {axes})",
     "reduce_sum:sum reduce_prod:prod reduce_max:max reduce_min:min reduce_and:all reduce_or:any"),
    ("jax.lax.NAME({0}, {axis}, {reverse})", "cumlogsumexp cummax cumprod cumsum"),
    ("{0} ** {y}", "integer_pow"),
    (_product, "dot_general"),
    ("jax.lax.broadcast_in_dim({0}, {SHAPE}, {broadcast_dimensions})", "broadcast_in_dim"),
    ("jax.lax.conv_general_dilated({0}, {1}, {window_strides}, {padding}, {lhs_dilation}, "
     "{rhs_dilation}, jax.lax.ConvDimensionNumbers(*{dimension_numbers}), {feature_group_count})",
     "conv_general_dilated"),
    ("jax.lax.linalg.triangular_solve({*}{**})", "triangular_solve"),
    ("jax.lax.linalg.NAME({0})[{SLOT}]", "eigh lu"),
    ("jnp.linalg.svd({0}, {full_matrices})[(1, 0, 2)[{SLOT}]]", "svd"),
    ("jax.lax.top_k({0}, {k})[{SLOT}]", "top_k"),
    (_gather, "gather"),
    ("jnp.where({0}, {2}, {1})", "@select"),
    ("{0}.astype(jnp.{DTYPE})", "@cast"),
    ("{0}.reshape({SHAPE})", "@reshape"),
    ("{0}.transpose({permutation})", "@transpose"),
    ("jnp.NAME({PARTS}, {@axis})", "@concat:concatenate @stack:stack"),
    ("{0}[{INDEX}]", "@index"),
]  # fmt: skip
JAX = Writer(
    _JAX_ROWS,
    imports="import jax\nimport jax.numpy as jnp",
    tensor="jnp.array({}, jnp.{})",
    backward=_VJP,
    slope=_VJP + "\noutput = sum(map(jnp.sum, results))",
    custom=_CUSTOM_VJP,
    takes_numbers=True,
    ones="jnp.ones_like({})",
    setting=('jax.config.update("jax_enable_x64", True)', "float64 int64 complex128"),
)

_TAPE = """\
with tf.GradientTape() as tape:
    tape.watch([{learnt}])
{indented}
results = tape.gradient({label}, [{learnt}], {upstream})"""
_APPLY_KERNELS = {
    "GradientDescent": ("var", "alpha delta"),
    "Momentum": ("var accum", "lr grad momentum"),
    "Adagrad": ("var accum", "lr grad"),
    "Adadelta": ("var accum accum_update", "lr rho epsilon grad"),
    "Adam": ("var m v", "beta1_power beta2_power lr beta1 beta2 epsilon grad"),
    "RMSProp": ("var ms mom", "lr rho momentum epsilon grad"),
}
"""The names of each kernel's variables, and of its other arguments."""


def _apply_kernel(call: Call) -> str:
    name = call.operation.node.op_type.partition("Apply")[2]
    variables, others = map(str.split, _APPLY_KERNELS[name])
    given = ", ".join(f"{{{k}}}" for k in range(len(variables)))
    arguments = [f"{each}=state[{k}].handle" for k, each in enumerate(variables)]
    arguments += [f"{each}={{{k}}}" for k, each in enumerate(others, len(variables))]
    update = f"tf.raw_ops.ResourceApply{name}({', '.join(arguments)})"
    return f"state = list(map(tf.Variable, [{given}]))\n{update}\ntf.stack(state)"


_TENSORFLOW_ROWS: list[Row] = [
    ("{0} NAME {1}",
     "Add:+ AddV2:+ AssignAdd:+ AssignAddVariableOp:+ Sub:- AssignSub:- AssignSubVariableOp:- "
     "Mul:* Div:/ RealDiv:/ Equal:== NotEqual:!= Less:< LessEqual:<= Greater:> GreaterEqual:>= "
     "LogicalAnd:& LogicalOr:|"),
    ("tf.NAME({*})",
     "Abs:abs Acos:acos Acosh:acosh Asin:asin Asinh:asinh Atan:atan Atan2:atan2 Atanh:atanh "
     "ClipByValue:clip_by_value ComplexAbs:abs Cos:cos Cosh:cosh Exp:exp Floor:floor "
     "GatherNd:gather_nd LogicalNot:logical_not Maximum:maximum Minimum:minimum Neg:negative "
     "Pow:pow Select:compat.v1.where SelectV2:where Sigmoid:sigmoid Sign:sign Sin:sin Sinh:sinh "
     "Sqrt:sqrt Square:square Tan:tan Tanh:tanh Elu:nn.elu L2Loss:nn.l2_loss Relu:nn.relu "
     "LogSoftmax:nn.log_softmax Selu:nn.selu Softmax:nn.softmax Cholesky:linalg.cholesky "
     "MatrixDeterminant:linalg.det MatrixInverse:linalg.inv MatrixSolve:linalg.solve"),
    ("tf.math.NAME({*})",
     "Digamma:digamma DivNoNan:divide_no_nan Erf:erf Erfinv:erfinv Expm1:expm1 FloorDiv:floordiv "
     "FloorMod:floormod IsFinite:is_finite IsNan:is_nan Lgamma:lgamma Log:log Log1p:log1p "
     "Ndtri:ndtri Reciprocal:reciprocal Rsqrt:rsqrt Softplus:softplus Xdivy:xdivy Xlogy:xlogy "
     "SquaredDifference:squared_difference"),
    ("tf.linalg.NAME({0})[{SLOT}]",
     "LogMatrixDeterminant:slogdet Qr:qr SelfAdjointEigV2:eigh Svd:svd"),
    ("tf.math.reduce_NAME({0}, {#1}, keepdims={keep_dims=False})",
     "Sum:sum Mean:mean Prod:prod Max:max Min:min All:all Any:any EuclideanNorm:euclidean_norm"),
    ("tf.math.NAME({0}, {#1}, {exclusive}, {reverse})", "Cumsum:cumsum Cumprod:cumprod"),
    ("tf.nn.NAME_cross_entropy_with_logits({1}, {0})",
     "SoftmaxCrossEntropyWithLogits:softmax SparseSoftmaxCrossEntropyWithLogits:sparse_softmax"),
    ("tf.gather({0}, {1}, axis={#2=0}, batch_dims={batch_dims=0})", "GatherV2 ResourceGather"),
    ("tf.add_n({PARTS})", "AddN"),
    ("tf.nn.bias_add({0}, {1}, {data_format=None})", "BiasAdd"),
    ("tf.nn.conv2d({0}, {1}, {strides}, {padding}, {data_format}, {dilations})", "Conv2D"),
    ("tf.einsum({equation}, {*})", "Einsum"),
    ("tf.compat.v1.nn.fused_batch_norm({*}, {epsilon}, {data_format}, {is_training})[{SLOT}]",
     "FusedBatchNormV3"),
    ("tf.nn.leaky_relu({0}, {alpha})", "LeakyRelu"),
    ("tf.matmul({0}, {1}, {@transpose_a=False}, {@transpose_b=False})", "@matmul"),
    (_apply_kernel, "@update"),
    ("tf.cast({0}, tf.{DTYPE})", "@cast"),
    ("tf.NAME({0}, {SHAPE})", "BroadcastTo:broadcast_to @reshape:reshape"),
    ("tf.transpose({0}, {@permutation=None})", "@transpose"),
    ("tf.NAME({PARTS}, {@axis})", "@concat:concat @stack:stack"),
    ("{0}[{INDEX}]", "@index"),
]  # fmt: skip
TENSORFLOW = Writer(  # its calls run eagerly, whether or not the real ones did
    _TENSORFLOW_ROWS,
    imports="import tensorflow as tf",
    tensor="tf.constant({}, tf.{})",
    backward=_TAPE,
    slope=_TAPE.replace("tape", "inner") + "\noutput = sum(map(tf.reduce_sum, results))",
    custom="output = tf.custom_gradient(lambda x: (x, gradient))(start)",
    takes_numbers=True,
    name_of=plain_type,
)

MODEL = "model.onnx"
_SESSION_RUN = """\
# model.onnx holds these ops:
{commented}
session = onnxruntime.InferenceSession(Path(__file__).with_name("model.onnx"))
results = session.run(None, {{{feeds}}})"""


def _onnx_node(call: Call) -> str:
    node = call.operation.node
    has_a_body = node.op_type.removesuffix("Input") in ("If", "Loop", "Scan")
    is_known = node.schema.namespace in ("", "com.microsoft") and node.op_type.isalnum()
    if has_a_body or not is_known:
        raise LookupError(node.op_type)
    arguments = "{0}, {SHAPE}" if node.op_type in ("Expand", "Reshape") else "{*}"
    return f"{node.op_type}({arguments})"


def _model(*parts: Any) -> dict[str, bytes]:
    try:
        from graphdbg.backends.onnx.graph.writing import model_of
    except ImportError:
        raise GraphdbgError("Writing a model file needs ONNX: pip install onnx") from None
    return {MODEL: model_of(*parts)}


ONNX = Writer(
    [(_onnx_node, "*")],
    "import onnxruntime",
    'np.array({}, "{}")',
    forward=_SESSION_RUN,
    model=_model,
)
# The built-in engine has TensorFlow's ops.
WRITERS = {"torch": TORCH, "jax": JAX, "tensorflow": TENSORFLOW, "mini": TENSORFLOW, "onnx": ONNX}
