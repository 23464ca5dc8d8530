"""Healthy steps of the usual shapes. Each function makes one, of a model with so many layers."""

import torch
from torch import nn


class Gate(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y * (y > 0)


class Descent(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.add_(weight.grad, alpha=-1e-3)


def network(layers):
    model = nn.Sequential(*[x for _ in range(layers) for x in (Gate(4, 4), nn.BatchNorm1d(4))])
    for each in model[::2]:
        each.register_buffer("mask", torch.tensor([0, -torch.inf]))
    return model


def training(model, before=None, after=None, optimizers=None):
    optimizers = optimizers or [torch.optim.AdamW(model.parameters(), foreach=True)]

    def step(x):
        model.zero_grad()
        output = model(x)
        loss = output.square().mean()
        loss.backward()
        early = before and before()
        for each in optimizers:
            each.step()
        return loss.detach(), early, after and after(output)

    return step


def plain(layers):
    return training(network(layers))


def clipping(layers):
    model = network(layers)
    return training(model, lambda: nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True))


def cleaning(layers):
    model = network(layers)
    return training(model, lambda: len([each.grad.nan_to_num_() for each in model.parameters()]))


def metric_after_the_update(layers):
    return training(network(layers), after=lambda y: (y.argmax(1) == 0).float().mean())


def two_optimizers(layers):
    model = network(layers)
    parts = (model[:1], model[1:])
    return training(
        model, optimizers=[torch.optim.SGD(x.parameters(), foreach=True) for x in parts]
    )


def own_optimizer(layers):
    model = network(layers)
    return training(model, optimizers=[Descent(model.parameters(), {})])


def moving_average(layers):
    model, average = network(layers), network(layers)

    @torch.no_grad()
    def follow(_):
        for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
            slow.lerp_(fast, 0.1)

    return training(model, after=follow)


def average_of_state_dicts(layers):
    model, average = network(layers), network(layers)

    @torch.no_grad()
    def follow(_):
        slow = average.state_dict()
        for name, fast in model.state_dict().items():
            if "weight" in name or "running" in name:
                slow[name].mul_(0.9).add_(fast, alpha=0.1)

    return training(model, after=follow)


def update_by_hand(layers):
    model = network(layers)

    def step(x):
        model(x).square().mean().backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 1e-3 * weight.grad
                weight.grad = None

    return step


def loss_scaler(layers, **options):
    model = network(layers)
    optimizer = torch.optim.AdamW(model.parameters(), **options or {"foreach": True})
    scaler = torch.amp.GradScaler(torch.get_default_device().type, 4.0)

    def step(x):
        optimizer.zero_grad()
        scaler.scale(loss := model(x).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return step


def fused_loss_scaler(layers):
    return loss_scaler(layers, fused=True)


def inference(layers):
    model = network(layers).eval()
    return torch.no_grad()(lambda x: model(x).softmax(1).argmax(1))


LOOPS = [
    plain, clipping, cleaning, metric_after_the_update, two_optimizers, own_optimizer,
    moving_average, average_of_state_dicts, update_by_hand, loss_scaler, fused_loss_scaler,
    inference,
]  # fmt: skip
