"""Trains a classifier with a hand-written cross entropy: `graphdbg run --guard train.py`."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
features = torch.randn(100, 32, 4)
labels = features[..., :3].argmax(-1, keepdim=True)
features[40, 5] = -999  # how this data set marks a missing sample

for x, y in zip(features, labels, strict=True):
    chances = model(x).softmax(-1)
    loss = -chances.gather(1, y).log().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"loss = {loss:.3f}")
