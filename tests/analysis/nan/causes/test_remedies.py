"""Each remedy fits its fault: once it is applied, the fault is gone, gradients included."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import graphdbg
from tests.analysis.nan.support import INF, NAN, fault, raised, trained, weight

HALF = torch.float16
EYE, HIDDEN = torch.eye(2), torch.tensor([True, True])
NOISE = torch.tensor([[1e-3, 0], [0, -1e-3]])


def vectors(matrix):
    return torch.linalg.svd(matrix).U[0, 1] + torch.linalg.svd(matrix).Vh[0, 0]


def ctc(w, **options):
    scores = w.expand(2, 1, 2).log_softmax(-1)
    return functional.ctc_loss(scores, torch.tensor([[1, 1]]), [2], [2], **options)


# The remedy's words: the weights, the faulty loss, and the loss with the remedy applied.
CASES = {
    "keep the input positive": ([-1.0], lambda w: w.log(), lambda w: w.sigmoid().log()),
    "keep the input at 1e-12 or more": ([0.0], lambda w: w.log(), lambda w: w.clamp(1e-12).log()),
    "use log_softmax": ([0.0, 200], lambda w: w.softmax(0).log(), lambda w: w.log_softmax(0)),
    "log-sigmoid": ([30.0], lambda w: (1 - w.sigmoid()).log(), lambda w: functional.logsigmoid(-w)),
    "clip the input at 1e-12, and not at zero": (
        [-1.0, 0],
        lambda w: w.sqrt(),
        lambda w: w.clamp(1e-12).sqrt(),
    ),
    "clip the base at 1e-12": ([-1.0, 0], lambda w: w**0.3, lambda w: w.clamp(1e-12) ** 0.3),
    "add an epsilon inside the log": (
        [12.0],
        lambda w: (1 - w.tanh() ** 2).log(),
        lambda w: (1 - w.tanh() ** 2 + 1e-6).log(),
    ),
    "subtract first and square afterwards": (
        [10000.0, 10000.001],
        lambda w: (w[0] * w[0] - w[0] * w[1] + 1).sqrt(),
        lambda w: ((w[0] - w[1]).square() + 1).sqrt(),
    ),
    "add a small epsilon to the divisor": ([0.0], lambda w: 1 / w, lambda w: 1 / (w + 1e-6)),
    "add a small epsilon to the base": ([0.0], lambda w: w**-1.5, lambda w: (w + 1e-6) ** -1.5),
    "just inside the domain": ([1.5], lambda w: w.acos(), lambda w: w.clamp(-0.999, 0.999).acos()),
    "keep its input away from that point": ([0.0], lambda w: w.sqrt(), lambda w: (w + 1e-8).sqrt()),
    "move the epsilon inside": (
        [0.0],
        lambda w: 1 / (w.square().sqrt() + 1e-3),
        lambda w: 1 / (w.square() + 1e-3).sqrt(),
    ),
    "raise the epsilon to 1e-4": (
        [0.0],
        lambda w: (w.to(HALF) + 1e-8).log(),
        lambda w: (w.to(HALF) + 1e-4).log(),
    ),
    "add the epsilon after the subtraction": (
        [1.0],
        lambda w: (1 + 1e-8 - w).log(),
        lambda w: (1 - w + 1e-8).log(),
    ),
    "divide a sum by max(count, 1)": (
        [1.0],
        lambda w: w[w > 5].mean(),
        lambda w: w[w > 5].sum() / (w > 5).sum().clamp(1),
    ),
    "leave one position of each row unmasked, or mask with a large finite number": (
        [1.0, 2],
        lambda w: w.masked_fill(HIDDEN, -INF).softmax(0),
        lambda w: w.masked_fill(HIDDEN, -1e9).softmax(0),
    ),
    "select with `where` in place of arithmetic": (
        [1.0],
        lambda w: w + (w > 5) * -INF,
        lambda w: torch.where(w > 5, -INF, w),
    ),
    "softplus or logsumexp": ([99.0], lambda w: w.exp().log1p(), functional.softplus),
    "scale or clip the values first": ([1e5], lambda w: w.to(HALF), lambda w: (w / 9).to(HALF)),
    "scale the inputs down": ([1e30], lambda w: w.square(), lambda w: (w / 1e30).square()),
    "turn off the correction": ([1.0], lambda w: w.var(), lambda w: w.var(correction=0)),
    "add a little noise to the matrix": (
        [1.0, 1],
        lambda w: vectors(w * EYE),
        lambda w: vectors(w * EYE + NOISE),
    ),
    "identity matrix": (
        [1.0, 0],
        lambda w: (w * EYE).logdet(),
        lambda w: (w * EYE + 1e-3 * EYE).logdet(),
    ),
    "count them as zero": ([1.0, 2], ctc, lambda w: ctc(w, zero_infinity=True)),
}


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize("words", CASES)
def test_a_remedy_cures(words):
    values, faulty, cured = CASES[words]
    w = weight(*values)
    assert words in raised(lambda: trained(lambda: faulty(w).sum(), [w])).details["remedy"]
    w = weight(*values)
    assert trained(lambda: cured(w).sum(), [w], lr=1e-9)[0].isfinite() and w.grad.isfinite().all()


def test_a_lower_learning_rate():
    def train(rate):
        w = weight(1.0)
        return trained(lambda: w.square().sum(), [w], 99, lr=rate)

    assert raised(lambda: train(9)).details["remedy"].startswith("lower the learning rate")
    assert train(0.1)[-1] < 1


def test_the_optimizers_epsilon():
    def train(epsilon):
        w = weight(1.0, 1.0, dtype=HALF)
        return trained(lambda: w[0] * 2, [w], 2, torch.optim.Adam, eps=epsilon)

    assert "raise epsilon to 1e-4" in raised(lambda: train(1e-8)).details["remedy"]
    assert train(1e-4)[-1] < 2


def test_zeros_in_place_of_a_masked_feed():
    w, x = weight(1.0), torch.tensor([1.0, NAN])
    step = graphdbg.guard(lambda x: (w * x)[0].backward())
    assert "replace them with zeros" in raised(lambda: step(x)).details["remedy"]
    w.grad = None
    step(x.nan_to_num())
    assert w.grad == 1


@pytest.mark.parametrize("trace", [False, True])
def test_zeros_in_place_of_empty(trace):
    def step(allocate, leftover):
        memory = allocate(2)
        memory.numpy()[:] = leftover  # unseen by PyTorch, and so by the replay
        memory[0] = 1
        return memory * 2

    step = graphdbg.guard(step, trace=trace)
    error = raised(lambda: step(lambda size: torch.empty(size), NAN))
    assert "uninitialised memory" in error.details["cause"]
    assert "zeros in place of empty" in error.details["remedy"]
    assert step(torch.zeros, 0).tolist() == [2, 0]


def test_inference_is_not_told_to_change_its_training():
    remedy = fault(lambda x: x.half() * 1000, [100.0]).details["remedy"]
    assert remedy == "scale the inputs down, or compute this part in float32 or bfloat16"
    assert graphdbg.guard(lambda x: x.bfloat16() * 1000)(torch.tensor(100.0)).isfinite()


def test_a_gradient_is_not_looked_for_in_a_checkpoint():
    model = nn.Linear(1, 1)
    model.weight.grad = torch.full((1, 1), NAN)
    step = graphdbg.guard(lambda: model(torch.ones(1)).sum().backward(), trace=True)
    details = raised(step).details
    assert "accumulated gradient" in details["cause"] and "checkpoint" not in details["remedy"]
    model.zero_grad()
    assert step() is None


def test_run_f_is_not_advised_after_run_f(capsys):
    def reshape(x):
        return x.view(3)

    for name in ("has_inf_or_nan", "harmful_inf_or_nan"):
        step = graphdbg.wrap(reshape, commands=[f"run -f {name}", "why", "lt"])
        with pytest.raises(RuntimeError):
            step(torch.ones(2))
        _, answers = capsys.readouterr().out.split(f"graphdbg> run -f {name}")
        assert "RuntimeError" in answers and "run -f" not in answers
