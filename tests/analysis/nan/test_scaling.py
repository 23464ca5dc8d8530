"""A loss scaler's skipped steps: normal, or the sign of a fault that no scale cures."""

import pytest
import torch
from torch import nn

import graphdbg
from tests.analysis.nan.support import code, raised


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
            train(singular, 12, **form)

    error = raised(guarded)
    assert "skipped 8 steps in a row" in error.report and "sqrt" in code(error.details["origin"])


@pytest.mark.parametrize("form", FORMS)
def test_many_skips_that_a_lower_scale_cures_are_normal(form, capsys):
    scale, weight = train(healthy, 40, 2.0**50, **form)
    with graphdbg.guard():
        guarded_scale, guarded_weight = train(healthy, 40, 2.0**50, **form)
    assert guarded_scale == scale < 2**20 and guarded_weight.equal(weight)
    assert capsys.readouterr().err == ""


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
