import re
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import graphdbg
from graphdbg.model.graph import Graph
from graphdbg.repro.writers import TORCH
from graphdbg.store.writer import DumpWriter
from tests.repro.support import Repro, dump_of, repro_of, untried_ops

UNARY = (
    "abs acos angle asin asinh atan atanh ceil cos cosh digamma erf erfc erfinv exp exp2 expm1 "
    "floor i0 isinf isnan lgamma log log10 log1p log2 logit max mean min nan_to_num nansum neg "
    "prod reciprocal relu round rsqrt sgn sigmoid sign sin sinh sqrt std sum t tan tanh trace "
    "tril triu var var_mean std_mean sort"
)
BINARY = (
    "add atan2 cdist cholesky_solve div eq floor_divide fmod ge gt hypot le logaddexp lt maximum "
    "minimum mm mul ne polar pow remainder rsub sub xlogy"
)
ALONG = "amax amin cumprod cumsum log_softmax logcumsumexp logsumexp max min softmax topk"
OF_MATRICES = "det eig eigh inv matrix_exp qr slogdet svd vector_norm"


def every_op(x, y):
    mask, ids, image = x > 0.5, torch.tensor([2, 0, 1]), x[None, None]
    made = [getattr(torch, name)(x) for name in UNARY.split()]
    made += [getattr(torch, name)(x, y) for name in BINARY.split()]
    made += [getattr(torch, name)(x, 1) for name in ALONG.split()]
    made += [getattr(torch.linalg, name)(x) for name in OF_MATRICES.split()]
    made += [f(x) for f in (F.elu, F.gelu, F.hardswish, F.hardtanh, F.leaky_relu, F.mish, F.silu)]
    made += [f(x, y) for f in (F.mse_loss, F.binary_cross_entropy, torch.linalg.solve)]
    made += [f(x, y, x) for f in (torch.addcdiv, torch.addcmul, torch.addmm, torch.lerp)]
    made += [f(mask, ~mask) for f in (torch.logical_and, torch.logical_or, torch.bitwise_and)]
    made += [f([x, y], 1) for f in (torch.cat, torch.stack)]
    return [
        *made, (x + 1).acosh(), mask.all(), mask.any(1), mask | mask, mask.logical_not(), 1 - x,
        x.add(y, alpha=2), x.div(y, rounding_mode="floor"), x.addcdiv(x, y, value=3), x.flip(0),
        x.clamp(max=0.4), x.clamp_min(0.4), x.clamp_max(0.4), x.where(mask, 0), x[0].dot(y[0]),
        x.masked_fill(mask, -1), x.masked_select(mask), x.mv(y[0]), x[0].addmv(x, y[0]), x.double(),
        image[0].bmm(image[0]), image[0].baddbmm(image[0], image[0]), x.expand(2, 3, 3), x[:, ids],
        x.gather(1, ids[:, None]), x.index_select(1, ids), F.embedding(ids, x), x[1:, ::2],
        x.unbind(1), x.split(2), image.transpose(1, 3), x.reshape(-1), y.double().copy_(x[0]),
        torch.view_as_complex(torch.view_as_real(torch.polar(x, y))),
        torch.special.entr(x), torch.special.ndtri(x), F.softplus(x, 2), torch._foreach_norm([x]),
        torch.linalg.cholesky(x @ x.T + torch.eye(3)), F.cross_entropy(x, ids, reduction="sum"),
        torch.linalg.solve_triangular(x, y, upper=True),
        F.nll_loss(image, ids.expand(1, 3, 3) * 0),
        F.binary_cross_entropy_with_logits(x, y, pos_weight=y[0], reduction="none"),
        F.layer_norm(x, [3], y[0], y[1]), F.group_norm(x, 1, y[0]), F.conv2d(image, image, None, 2),
        F.batch_norm(x, None, None, y[0], training=True),
        F.conv_transpose1d(image[0, :, :1], image[0, :, :1], stride=2),
        F.scaled_dot_product_attention(image, image, image, y), torch.cdist(x, y, 1),
        F.scaled_dot_product_attention(x, x, y), torch.cdist(x, y, 2, "use_mm_for_euclid_dist"),
        F.ctc_loss(x.log_softmax(1)[:, None], ids[None, :1], [3], [1]),
        F.ctc_loss(x.log_softmax(1)[:, None], ids[None, :1], torch.tensor([3]), torch.tensor([1])),
    ]  # fmt: skip


def test_each_call_gives_what_its_op_gave(tmp_path):
    torch.manual_seed(0)
    graphdbg.record(every_op, tmp_path)(*torch.rand(2, 3, 3) * 0.8 + 0.1)
    untried = untried_ops(TORCH, graphdbg.open_dump(tmp_path).latest)
    is_for_a_gpu = {x for x in untried if "cudnn" in x or x.endswith(("attention", "rms_norm"))}
    assert {x for x in untried - is_for_a_gpu if x.islower()} == {"multinomial"}


def step_of(weight, loss, optimizer=torch.optim.SGD, **settings):
    optimizer = optimizer([weight], lr=0.1, **settings)

    def step(*batch):
        loss(*batch).backward()
        optimizer.step()

    return step


def zero_in_row(row, *shape):
    x = torch.arange(1.0, 1 + torch.Size(shape).numel()).reshape(shape)
    x[row] = 0
    return x


def test_a_gradient_is_shown_by_the_backward_pass_on_the_guilty_sample():
    weight = nn.Parameter(torch.ones(40))
    step = step_of(weight, lambda x: (weight * x).square().sum(1).sqrt().mean())
    repro = repro_of(step, zero_in_row(5, 8, 40))
    assert "sqrt.backward(upstream)" in repro.code and repro.files == ["repro.py"]
    assert re.search(r"x: 2 of 320 values, \S+\[5, ", repro.said), repro.said
    assert "fed data; in repro.py" in repro.said
    assert repro.is_mended_by("torch.sqrt(", "torch.sqrt(1e-6 + ")


def test_it_holds_the_ops_that_the_links_name_each_with_its_line():
    def loss(scores):
        chances = scores.softmax(-1)
        return -chances.log().mean()

    scores = torch.zeros(4, 100)
    scores[2, 7] = 200
    repro = repro_of(loss, scores)
    line = loss.__code__.co_firstlineno + 1
    assert f"# test_torch.py:{line}  chances = scores.softmax(-1)\n" in repro.text
    assert f"torch.softmax(scores, -1)  # test_torch.py:{line}\n" in repro.text
    assert "[[0.0, 200.0]]" in repro.code
    assert repro.is_mended_by("torch.log(softmax)", "torch.log_softmax(scores, -1)")


def test_a_nan_that_a_mask_hides_is_shown_in_the_gradient():
    weight = nn.Parameter(torch.tensor([4.0, -1.0]))
    repro = repro_of(step_of(weight, lambda: torch.where(weight > 0, weight.sqrt(), 0).sum()))
    assert "torch.where(" in repro.code and ".backward(" in repro.code
    assert repro.is_mended_by("torch.sqrt(", "torch.sqrt(2 + ")


def test_an_input_that_got_no_gradient_gets_none_in_the_program():
    weight = nn.Parameter(torch.tensor([1.0, 0.0]))
    repro = repro_of(step_of(weight, lambda power: weight.pow(power).sum()), torch.full([2], 0.5))
    assert repro.code.count("requires_grad") == 1


def test_a_second_derivative_is_shown_by_two_backward_passes():
    weight = nn.Parameter(torch.tensor([1.0, 0.0]))

    def penalty():
        (slope,) = torch.autograd.grad(weight.pow(1.5).sum(), weight, create_graph=True)
        return (slope - 1).square().sum()

    repro = repro_of(step_of(weight, penalty))
    assert "create_graph=True" in repro.code and "output.backward(" in repro.code
    assert repro.is_mended_by("torch.pow(", "torch.pow(1e-6 + ")


def test_a_hand_written_gradient_is_called_by_the_backward_pass():
    class Root(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(root := x.sqrt())
            return root

        @staticmethod
        def backward(context, upstream):
            return upstream / (2 * context.saved_tensors[0])

    weight = nn.Parameter(torch.tensor([1.0, 0.0]))
    repro = repro_of(step_of(weight, lambda: Root.apply(weight).mean()))
    assert "def gradient(upstream)" in repro.code and "output.backward(upstream)" in repro.code
    assert repro.is_mended_by("upstream / mul", "upstream / (mul + 1e-6)")


def test_a_fed_nan_comes_with_the_op_that_takes_it():
    images = torch.ones(6, 3, 8, 8)
    images[4, 1, 2, 2] = torch.nan
    repro = repro_of(nn.Conv2d(3, 2, 3), images)
    assert "conv2d" in repro.code and repro.files == ["inputs.npz", "repro.py"]
    assert "192 of 1,152 values, input[4, :, :, :], fed data; in inputs.npz" in repro.said
    assert repro.is_mended_by('data["input_1"]', 'np.nan_to_num(data["input_1"])')


@pytest.mark.parametrize("name", ["Adam", "AdamW", "RMSprop", "Adagrad"])
def test_a_fault_in_the_update_is_shown_by_the_optimizer(name):
    weight = nn.Parameter(torch.ones(4, 3).half())
    step = step_of(weight, lambda x: (weight * x).sum(), getattr(torch.optim, name), eps=1e-10)
    repro = repro_of(step, zero_in_row(2, 4, 3).half())
    assert f"torch.optim.{name}(" in repro.code
    assert repro.is_mended_by("eps=1e-10", "eps=1e-4")


def test_a_program_that_lacks_the_fault_is_not_called_a_success():
    weight = nn.Parameter(torch.full([2], 65504.0).half())  # which the dump does not keep
    repro = Repro(
        dump_of(step_of(weight, lambda: -(weight - weight.detach()).sum() * 1e3)), status=1
    )
    assert "does NOT show the fault" in repro.said and repro.status() == 0


def test_a_cut_that_loses_the_fault_is_not_taken():
    repro = repro_of(lambda x: x.sum(1), torch.full((3, 100), 1e3).half())
    assert "100 of 300 values" in repro.said


def test_a_cut_that_makes_a_fault_of_its_own_is_not_taken():
    def gap(x):
        return 1 / (x.sum(1) - 32).log()

    repro = repro_of(gap, torch.ones(2, 33))
    assert "- 32" not in repro.code  # of two elements it is negative, and its log is NaN


def test_a_link_far_from_the_origin_is_shown_by_itself():
    def chain(x):
        x = x.sigmoid()
        for _ in range(30):
            x = x * 1.5
        return x.log()

    repro = repro_of(chain, torch.tensor([0.0, -200]))
    assert "torch.sigmoid(" in repro.code and "are left out" in repro.text
    assert "sigmoid: tensor([0.])" in repro.said


def test_an_op_that_raises():
    ids = torch.ones(6, 7).long()
    ids[3, 2] = 20
    repro = repro_of(nn.Embedding(20, 64), ids, raises=IndexError)
    assert "Found an error: IndexError" in repro.said and " of 1,280 values" in repro.said
    assert repro.is_mended_by(", 20]", ", 19]")


def test_a_zero_that_a_distribution_refuses():
    def policy(spread):
        # Once anything has been compiled, distributions no longer validate by default.
        return torch.distributions.Normal(0, F.softplus(spread), validate_args=True).sample()

    repro = repro_of(policy, torch.tensor([1.0, -200]), raises=ValueError)
    assert "Found a zero" in repro.said
    assert repro.is_mended_by(
        "= torch.nn.functional.softplus", "= 1 + torch.nn.functional.softplus"
    )


def test_a_gpus_dump_runs_on_whatever_device_there_is(tmp_path):
    run = graphdbg.open_dump(dump_of(torch.log, torch.zeros(2).half())).latest
    nodes = [each._replace(device="cuda:1") for each in run.graph.nodes.values()]
    graph = Graph(nodes, run.graph.sources, run.graph.translation)
    DumpWriter(tmp_path / "moved").write(replace(run, graph=graph), fault=True)
    try:
        repro = Repro(tmp_path / "moved")
        assert "torch.cuda.is_available()" in repro.code
        assert repro.is_mended_by("torch.log(", "torch.log1p(")
    finally:
        torch.set_default_device(None)


def test_bfloat16_needs_no_other_package():
    repro = repro_of(lambda x: (1 - x.sigmoid()).log(), torch.tensor([1, 9.0]).bfloat16())
    assert repro.is_mended_by("torch.bfloat16", "torch.float32")
