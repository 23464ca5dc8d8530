"""Programs that deal with a NaN themselves: not stopped if they recover, and stopped if not."""

import math

import pytest
import torch
from torch import nn

import graphdbg
from tests.backends.torch.support import assert_blames_the_mark, distance, fault_of, state_of


def root(outputs, spoil):
    return (outputs.square().mean() - 99 * spoil).sqrt()  # origin


def skips_the_backward_pass(loss, model, optimizer):
    if math.isfinite(loss.item()):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def skips_the_update(loss, model, optimizer):
    optimizer.zero_grad()
    loss.backward()
    if loss.isfinite():
        optimizer.step()


def skips_by_the_norm(loss, model, optimizer):
    loss.backward()
    if nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite():
        optimizer.step()
    model.zero_grad()


def skips_and_keeps_the_gradients_memory(loss, model, optimizer):
    loss.backward()
    if not any(each.grad.isnan().any() for each in model.parameters()):
        optimizer.step()
    model.zero_grad(set_to_none=False)


def cleans(loss, model, optimizer):
    optimizer.zero_grad()
    loss.backward()
    for each in model.parameters():
        torch.nan_to_num(each.grad, out=each.grad)
    optimizer.step()


def cleans_with_a_mask(loss, model, optimizer):
    optimizer.zero_grad()
    loss.backward()
    for each in model.parameters():
        each.grad[each.grad.isnan()] = 0
    optimizer.step()


def cleans_in_a_hook(loss, model, optimizer):
    if not hasattr(model, "hooks"):
        model.hooks = [each.register_hook(torch.nan_to_num) for each in model.parameters()]
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def cleans_what_grad_gives(loss, model, optimizer):
    weights = list(model.parameters())
    for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
        weight.grad = gradient.nan_to_num()
    optimizer.step()


def scales(loss, model, optimizer):
    scaler = vars(model).setdefault("scaler", torch.amp.GradScaler("cpu", 128.0))
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update(128.0)


OF_GRADIENTS = [
    skips_by_the_norm, skips_and_keeps_the_gradients_memory, cleans, cleans_with_a_mask,
    cleans_in_a_hook, cleans_what_grad_gives, scales,
]  # fmt: skip
CASES = [(x, root) for x in (skips_the_backward_pass, skips_the_update)]
CASES += [(x, loss_of) for x in OF_GRADIENTS for loss_of in (root, distance)]


def train(finish, loss_of, bad, steps, around=lambda step: step):
    torch.manual_seed(0)
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    @around
    def step(x, spoil):
        loss = loss_of(model(x), spoil)
        finish(loss, model, optimizer)
        return loss.detach()

    for number in range(steps):
        step(torch.randn(3, 4), number in bad)
    return state_of(model)


@pytest.mark.parametrize("form", ["found", "traced", "marked"])
@pytest.mark.parametrize(("finish", "loss_of"), CASES)
def test_a_training_loop(finish, loss_of, form, capsys):
    def guarded(bad, steps):
        if form == "marked":
            return train(finish, loss_of, bad, steps, graphdbg.guard)
        with graphdbg.guard(trace=form == "traced"):
            return train(finish, loss_of, bad, steps)

    assert guarded({2, 3, 6}, 9) == train(finish, loss_of, {2, 3, 6}, 9)
    assert capsys.readouterr().err.count("skipped the update") == 1
    steps = 2 + (32 if form == "marked" else 8)  # only a block tells of the program's end
    with pytest.raises(graphdbg.NumericsError) as raised:
        guarded(range(2, steps), steps)
    assert_blames_the_mark(raised.value)


def test_a_bad_loss_that_is_only_printed_is_a_fault_at_once():
    def prints(loss, model, optimizer):
        optimizer.zero_grad()
        loss.backward()
        print(loss.item(), loss.isnan())
        optimizer.step()

    assert fault_of(lambda: train(prints, root, {2}, 4)).details["run"] == 3


def test_clearing_gradients_without_a_look_deals_with_nothing():
    def only_measures(loss, model, optimizer):
        loss.backward()
        model.zero_grad()

    with pytest.raises(graphdbg.NumericsError) as raised:
        train(only_measures, root, {2}, 4, graphdbg.guard)
    assert raised.value.details["run"] == 3


def test_clearing_some_gradients_skips_nothing():
    def freezes_the_bias(loss, model, optimizer):
        optimizer.zero_grad()
        loss.backward()
        model.bias.grad = None
        optimizer.step()

    error = fault_of(lambda: train(freezes_the_bias, root, {2}, 4))
    assert error.details["run"] == 3 and "was left" not in error.report


def barrier(x):
    return (x - 3 * x.log()).sum() * 10  # origin


def sample(start, with_a_test=True, proposals=6):
    """Hamiltonian Monte Carlo, whose long trajectories leave the support and stay outside."""
    torch.manual_seed(0)
    position, rejected = torch.tensor([start]), 0
    for number in range(proposals):
        x, speed = position, torch.tensor([-99.0 if number == 2 else 0.1])
        for _ in range(40 if number == 2 else 2):
            x = (x + 0.1 * speed).detach().requires_grad_()
            energy = barrier(x)
            speed = speed - 0.01 * torch.autograd.grad(energy, x)[0]
        if not with_a_test or torch.rand(()) < (barrier(position) - energy).exp():
            position = x.detach()
        else:
            rejected += 1
    return position.item(), rejected


def test_a_sampler_may_reject_a_proposal(capsys):
    with graphdbg.guard():
        guarded = sample(3.0)
    assert guarded == sample(3.0) and guarded[1] and not capsys.readouterr().err


@pytest.mark.parametrize(
    "options", [{"start": -9.0, "proposals": 9}, {"start": 3.0, "with_a_test": False}]
)
def test_a_sampler_that_does_not_recover(options):
    assert_blames_the_mark(fault_of(lambda: sample(**options)))


def test_an_attack_may_clean_its_gradient(capsys):
    model, x = nn.Linear(2, 2).requires_grad_(False), torch.ones(2, 2)
    with graphdbg.guard():
        for number in range(5):
            (gradient,) = torch.autograd.grad(distance(model(x.requires_grad_()), number == 2), x)
            x = (x + gradient.nan_to_num()).detach()
    assert x.isfinite().all() and not capsys.readouterr().err


def test_a_sampler_that_tests_what_a_model_gives(capsys):
    class Density(nn.Linear):
        def forward(self, x):
            return super().forward(x) * x.log()  # origin

    def walk(proposals):
        model = Density(1, 1)
        with torch.no_grad():
            return [bool(model(torch.tensor([each])).isnan()) for each in proposals]

    with graphdbg.guard():
        assert walk([1.0, -1.0, 2.0]) == [False, True, False]
    assert not capsys.readouterr().err
    assert_blames_the_mark(fault_of(lambda: walk([1.0] + [-1.0] * 40)))


class Backtracking(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {"line_search": True})

    def step(self, closure):
        (weight,), before = self.param_groups[0]["params"], closure()
        start, direction = weight.detach().clone(), -weight.grad
        for size in (10, 1, 0.1, 0.01, 0):
            weight.data = start + size * direction
            if closure() <= before:
                return


def minimize(make, loss_of, start):
    x, losses = nn.Parameter(torch.tensor([start])), []
    optimizer = make([x])

    def closure():
        optimizer.zero_grad()
        loss = loss_of(x)
        loss.backward()
        losses.extend([loss.item(), x.grad.item()])
        return loss

    for _ in range(3):
        optimizer.step(closure)
    return x.item(), not all(map(math.isfinite, losses))


def wolfe(weights):
    return torch.optim.LBFGS(weights, lr=30, line_search_fn="strong_wolfe")


def leaky(x):
    """Below -15 its gradient is NaN."""
    return (x.square() + torch.where(x > -15, (x + 15).sqrt(), 0)).sum()


@pytest.mark.parametrize(("make", "loss_of"), [(Backtracking, barrier), (wolfe, leaky)])
def test_a_line_search_may_try_a_bad_point(make, loss_of, capsys):
    with graphdbg.guard():
        end, has_met_one = minimize(make, loss_of, 9.0)
    assert has_met_one and end == minimize(make, loss_of, 9.0)[0] and math.isfinite(end)
    assert not capsys.readouterr().err


def test_a_line_search_that_spoils_the_weights_is_blamed_on_its_first_bad_point():
    def ledge(x):
        return x.sqrt().sum()  # origin

    error = fault_of(lambda: minimize(wolfe, ledge, 9.0))
    assert_blames_the_mark(error)
    assert "negative number" in error.details["cause"]
