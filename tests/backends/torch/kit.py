import torch

from tests.backends.kits import Kit, TrainingKit


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.tensor([2.0, 3.0]), requires_grad=False)

    def forward(self, x):
        product = x * self.weights  # the product
        logs = product.log()  # the log
        return logs.sum()


def kit():
    return Kit(Model(), lambda model, value: model(torch.tensor(value, dtype=torch.float32)))


def training_kit():
    torch.manual_seed(1)
    weights, calls = torch.nn.Parameter(torch.tensor([2.0, 3.0])), []
    optimizer = torch.optim.Adam([weights], 0.1)

    def step(x):
        calls.append(1)
        noise = torch.rand(2) + 1  # the noise
        hidden = x * weights * noise
        for _ in range(3):
            hidden = hidden * 0.5  # the half
        roots = hidden.sqrt()  # the root
        loss = roots.sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return TrainingKit(
        step,
        lambda target, value: target(torch.tensor(value, dtype=torch.float32)),
        lambda: weights.detach().numpy().copy(),
        lambda: len(calls),
    )
