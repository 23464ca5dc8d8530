"""The peak memory of a healthy job under `guard()`, and what a fault costs a 135M model.

python benchmarks/torch_memory.py
"""

import contextlib
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch_models import llama_model, pretrained, training

import graphdbg


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def healthy(is_guarded):
    """Batches of changing size, from 1 by 16 tokens to 16 by 256."""
    torch.manual_seed(0)
    model, shapes = llama_model(), iter([(1, 16), (16, 256), (3, 100), (16, 200), (8, 256)] * 2)

    def loss():
        tokens = torch.randint(1000, next(shapes))
        return model(input_ids=tokens, labels=tokens).loss

    step = training(model, loss)
    with graphdbg.guard() if is_guarded else contextlib.nullcontext():
        for _ in range(10):
            step()
    return peak_bytes()


def faulty(where):
    """`where` is the loss, or only the gradients, which need a replay of the backward pass too."""
    model = pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").train()
    tokens, size = torch.randint(1000, (2, 128)), torch.ones(())

    def loss():
        outputs = model(input_ids=tokens, labels=tokens)
        penalty = outputs.logits.square().mean() * size
        return outputs.loss + (penalty.log() if where == "loss" else penalty.sqrt())

    step = training(model, loss)
    for _ in range(3):
        started = time.perf_counter()
        step()
    seconds, peak = time.perf_counter() - started, peak_bytes()
    with tempfile.TemporaryDirectory() as root, graphdbg.guard(dump_root=root):
        step()
        size.zero_()
        started = time.perf_counter()
        with contextlib.suppress(graphdbg.NumericsError):
            step()
        steps = (time.perf_counter() - started) / seconds
        dumped = sum(each.stat().st_size for each in Path(root).rglob("*") if each.is_file())
    return steps, peak_bytes() - peak, dumped


def in_a_new_process(function, argument):
    command = [sys.executable, __file__, function.__name__, json.dumps(argument)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def main():
    bare, guarded = (in_a_new_process(healthy, each) for each in (False, True))
    print(f"healthy peak: {bare / 2**20:.0f} MiB bare, {guarded / bare:.2f} times that guarded")
    for where in ("loss", "gradient"):
        steps, memory, dumped = in_a_new_process(faulty, where)
        print(
            f"bad {where}: {steps:.1f} steps' time, {memory / 2**20:.0f} MiB more memory, "
            f"a dump of {dumped / 1e6:.0f} MB"
        )


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(globals()[sys.argv[1]](json.loads(sys.argv[2]))))
    else:
        main()
