"""How long `lt` and `health` take on one training step of SmolLM2-135M, with a dead layer planted.

Each command runs in a process of its own, so its figures include Python's start and the opening
of the dump. The dump takes 10 GB of temporary space.

python benchmarks/large_steps.py
"""

import multiprocessing
import subprocess
import sys
import tempfile

from large_dumps import measured

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def record_a_step(root):
    import torch
    import transformers

    import graphdbg

    torch.manual_seed(0)
    options = {"dtype": torch.float32, "use_cache": False}
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, **options).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def step(tokens):
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        return loss.detach()

    step(torch.randint(40_000, (2, 32)))
    model.model.layers[7].mlp.up_proj.weight.data.zero_()
    graphdbg.record(step, root, max_bytes=20e9)(torch.randint(40_000, (2, 32)))


def main():
    with tempfile.TemporaryDirectory() as root:
        # In a child, so that the framework's memory is not counted for the commands.
        recorder = multiprocessing.Process(target=record_a_step, args=[root])
        recorder.start()
        recorder.join()
        subprocess.run([sys.executable, "-m", "graphdbg", "open", root, "-c", "health"], check=True)
        print("\n| | time and memory |\n|---|---|")
        for typed in ("ri", "lt", "health", "graph"):
            print(f"| `{typed}` | {measured('open', root, '-c', typed)} |")


if __name__ == "__main__":
    main()
