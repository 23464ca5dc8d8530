"""A loss scaler's skipped steps: normal, or the sign of a fault that no scale cures."""

import math

import pytest
import torch
from torch import nn

import graphdbg
from tests.analysis.nan.support import code, raised
from tests.support import started


def train(loss_of, steps, scale=2.0**16, fused=False, optimizers=1, clips=False):
    torch.manual_seed(0)
    model, x = nn.Linear(4, 4), torch.randn(8, 4)
    weights = list(model.parameters())
    all_of = [torch.optim.Adam(weights[k::optimizers], fused=fused) for k in range(optimizers)]
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    for _ in range(steps):
        model.zero_grad()
        with torch.autocast("cpu", torch.float16):
            y = model(x)
        scaler.scale(loss_of(y.float())).backward()
        for optimizer in all_of:
            if clips:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(weights, 1.0)
            scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale(), model.weight


def healthy(y):
    return y.square().mean()


def singular(y):
    return y.relu().mul(0).sqrt().mean()


FORMS = [{}, {"fused": True}, {"optimizers": 2}, {"clips": True}, {"fused": True, "clips": True}]


@pytest.mark.parametrize("trace", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_a_fault_that_no_scale_cures(form, trace):
    def guarded():
        with graphdbg.guard(trace=trace):
            train(singular, 9, **form)

    error = raised(guarded)
    assert "skipped 8 steps in a row" in error.report and "sqrt" in code(error.details["origin"])


@pytest.mark.parametrize("form", FORMS)
def test_many_skips_that_a_lower_scale_cures_are_normal(form, capsys):
    scale, weight = train(healthy, 40, 2.0**50, **form)
    with graphdbg.guard():
        guarded_scale, guarded_weight = train(healthy, 40, 2.0**50, **form)
    assert guarded_scale == scale < 2**20 and guarded_weight.equal(weight)
    assert capsys.readouterr().err.count("graphdbg: The loss scaler skipped") == 1


def test_an_overflow_that_does_not_shrink_with_the_scale_is_found_in_the_end():
    class Spike(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, grad: grad * torch.full_like(grad, 99).exp())

    def guarded():
        with graphdbg.guard():
            train(lambda y: Spike.apply(y).mean(), 40)

    assert "exp()" in code(raised(guarded).details["origin"])


def test_a_skipped_step_is_labelled(capsys, tmp_path):
    with graphdbg.wrap(commands=["run -f has_inf_or_nan", "why"], dump_root=tmp_path):
        train(healthy, 2, 2.0**30)
    assert capsys.readouterr().out.count("A few skipped steps are normal") == 2
    assert graphdbg.open_dump(tmp_path).latest.skipped == (2.0**30, 1)


@pytest.mark.parametrize("is_singular", [True, False])
def test_a_sessions_scaler(tf, control_flow, is_singular):
    x, w = tf.placeholder(tf.float32, [2]), tf.Variable([1.0, 1])
    loss = (
        tf.sqrt(tf.reduce_sum(tf.square(w - x)))
        if is_singular
        else tf.reduce_sum(tf.cast(tf.cast(w, tf.half) * 9e3, tf.float32))
    )
    descent = tf.train.GradientDescentOptimizer(1e-9)
    step = tf.train.experimental.MixedPrecisionLossScaleOptimizer(descent, "dynamic").minimize(loss)
    session = graphdbg.guard(started(tf))

    def train():
        for _ in range(34):
            session.run(step, {x: [1, 1]})
        return session.run(w)

    if is_singular:
        assert "run #32\nThe loss scaler has skipped 32 steps in a row" in raised(train).report
    else:
        assert train()[0] < 1


def skipping(bad_batches, is_bad, **options):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with graphdbg.guard(**options):
        for number in range(20):
            loss = (model(torch.ones(1)).square() - 99 * (number in bad_batches) + 1).log()
            if is_bad(loss):
                continue
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


@pytest.mark.parametrize("is_bad", [torch.isnan, lambda loss: math.isnan(loss.item())])
def test_a_program_that_skips_bad_batches_itself(is_bad, capsys):
    skipping({3, 4, 5, 19}, is_bad)
    assert "8 times in a row" in raised(lambda: skipping(range(5, 20), is_bad)).report
    skipping({3, 4, 9}, is_bad, on_fault="warn")
    assert "3 runs (#4 to #10): log" in capsys.readouterr().err
