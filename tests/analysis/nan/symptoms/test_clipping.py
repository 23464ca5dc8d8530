"""An infinite norm, by which clipping makes the gradients zero."""

import pytest
import torch
from torch import nn

import graphdbg
from tests.analysis.nan.support import code, raised, weight
from tests.support import ask, started


def built_in(w):
    nn.utils.clip_grad_norm_([w], 1.0)


def by_hand(w):
    w.grad.mul_(1 / w.grad.square().sum().sqrt().clamp(min=1))


def in_python(w):
    w.grad.mul_(min(1, 1 / w.grad.norm().item()))


def far_from_the_gradient(w):
    scaled = w.grad
    for _ in range(10):
        scaled = scaled * 1
    w.grad.mul_(1 / scaled.norm().clamp(min=1))


def row_by_row(w):
    w.grad.div_(w.grad.expand(2, 2).norm(dim=1).clamp(min=1))


def only_logged(w):
    print(w.grad.norm().item())


def train(clip, size, micro_batches=1, **options):
    w = weight(1.0, 1.0)
    optimizer = torch.optim.SGD([w], lr=1e-30)
    with graphdbg.guard(**options):
        for _ in range(3):
            optimizer.zero_grad()
            for scale in [size, *[1] * (micro_batches - 1)]:
                (w * scale).sum().backward()
            clip(w)
            optimizer.step()


@pytest.mark.parametrize("options", [{}, {"trace": True}, {"micro_batches": 3}])
@pytest.mark.parametrize("clip", [built_in, by_hand, in_python])
def test_it_is_blamed_on_the_clipping(clip, options):
    train(clip, 1e15, **options)
    error = raised(lambda: train(clip, 1e22, **options))
    assert "grad" in code(error.details["origin"]) and "overflow" in error.details["cause"]
    assert error.report.startswith("Clipping made the gradients zero") or clip is in_python


@pytest.mark.parametrize("clip", [far_from_the_gradient, row_by_row])
def test_any_norm_of_the_gradients_counts(clip, tmp_path):
    w = weight(1.0, 1.0)

    def step(x):
        (w * x).sum().backward()
        clip(w)

    graphdbg.record(step, tmp_path)(torch.tensor(1e22))
    assert ask(graphdbg.open_dump(tmp_path).latest, "why").startswith("Clipping made")


def test_a_norm_that_is_only_logged_does_no_harm(capsys):
    train(only_logged, 1e22)
    assert capsys.readouterr().out == "inf\n" * 3


def test_on_tensorflow(tf):
    w, x = tf.Variable([1.0, 1.0]), tf.placeholder(tf.float32, [2])
    (gradient,) = tf.gradients(tf.reduce_sum(w * x), w)
    clipped = tf.clip_by_norm(gradient, 1.0)
    step = tf.train.GradientDescentOptimizer(0.1).apply_gradients([(clipped, w)])
    guarded = graphdbg.guard(started(tf))
    guarded.run(step, {x: [1e15, 1]})
    error = raised(lambda: guarded.run(step, {x: [1e22, 1]}))
    assert code(error.details["origin"]).startswith("clipped =")
    assert error.report.startswith("Clipping made the gradients zero")
