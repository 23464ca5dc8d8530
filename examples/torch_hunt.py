"""A contrastive loss is finite, while its gradient is not. Type `run -f harmful_inf_or_nan`."""

import torch
from torch import nn

import graphdbg

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
optimizer = torch.optim.Adam(model.parameters())
loader = [(torch.randn(8, 4), torch.randn(8, 4)) for _ in range(50)]
loader[30][1][5] = loader[30][0][5]  # one pair holds the same sample twice

for left, right in graphdbg.steps(loader):
    distance = (model(left) - model(right)).square().sum(1).sqrt()
    loss = (1 - distance).relu().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"loss = {loss:.4f}")
