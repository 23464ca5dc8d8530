import torch

from tests.backends.kits import Kit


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
