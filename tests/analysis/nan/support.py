import linecache

import pytest
import torch

import graphdbg

NAN, INF = float("nan"), float("inf")


def tensors(*values):
    return [each if torch.is_tensor(each) else torch.tensor(each) for each in values]


def raised(call):
    with pytest.raises(graphdbg.NumericsError) as caught:
        call()
    return caught.value


def fault(step, *values):
    """The error that guarding a PyTorch function gives."""
    return raised(lambda: graphdbg.guard(step)(*tensors(*values)))


def code(place):
    """The source line of an origin or a link."""
    return linecache.getline(place["file"], place["line"]).strip()


def trained(loss_of, weights, steps=1, optimizer=torch.optim.SGD, watch=graphdbg.guard, **options):
    optimizer = optimizer(weights, **{"lr": 0.01, **options})

    def step():
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        optimizer.step()
        return loss.detach()

    step = watch(step)
    return [step() for _ in range(steps)]


def weight(*values, dtype=None):
    return torch.nn.Parameter(torch.tensor(values, dtype=dtype))


class RootThen(torch.nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.scale, self.ending = torch.nn.Parameter(torch.ones(())), ending

    def forward(self, x):
        y = (x * self.scale).sqrt()
        return self.ending(y)
