"""A model and its ONNX export, in which a converter has replaced an activation.

python examples/diff_hunt.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import onnxruntime
import torch

import graphdbg


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = torch.nn.LayerNorm(32), torch.nn.Linear(32, 32)

    def forward(self, x):
        return x + torch.tanh(self.linear(self.norm(x)))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(Block() for _ in range(6))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


torch.manual_seed(0)
model, x = Model().eval(), torch.randn(16, 32)
export = torch.onnx.export(model, (x,), verbose=False).model_proto
[node for node in export.graph.node if node.op_type == "Tanh"][3].op_type = "Softsign"

with tempfile.TemporaryDirectory() as folder:
    a, b = Path(folder, "torch"), Path(folder, "onnx")
    with torch.no_grad():
        graphdbg.record(model, a)(x)
    session = onnxruntime.InferenceSession(export.SerializeToString())
    graphdbg.record(session, b).run(None, {"x": x.numpy()})
    sys.exit(subprocess.run([sys.executable, "-m", "graphdbg", "diff", a, b]).returncode)
