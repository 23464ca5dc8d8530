"""The cost of an AdamW step of a 2-layer encoder under graphdbg, beside detect_anomaly.

python benchmarks/torch_steps.py
"""

import contextlib
import io
import warnings

import torch
from timing import print_table, ratios
from torch import nn

import graphdbg


def main():
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True), 2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    x = torch.randn(8, 64, 128)

    def step():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    def with_anomaly_detection():
        with torch.autograd.detect_anomaly():
            step()

    variants = {
        "bare": step,
        "`guard`": graphdbg.guard(step),
        "`run -f has_inf_or_nan`": graphdbg.wrap(step, commands=["run -f has_inf_or_nan"]),
        "`detect_anomaly`": with_anomaly_detection,
    }
    with contextlib.redirect_stdout(io.StringIO()):
        measured = ratios(variants, rounds=20, seconds_per_turn=0.2)
    print_table({"encoder, 8x64x128": measured})


if __name__ == "__main__":
    main()
