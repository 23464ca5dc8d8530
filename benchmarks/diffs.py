"""Time and peak memory of `graphdbg diff` on forward runs of distilgpt2, 1x128 tokens.

Each comparison runs in a process of its own, so its figures include Python's start.

python benchmarks/diffs.py
"""

import multiprocessing
import tempfile
from pathlib import Path

from large_dumps import measured

CASES = {
    "float32 against itself": "float32",
    "against bfloat16": "bfloat16",
    "against its ONNX export": "onnx",
}


def record_all(folder):
    import onnxruntime
    import torch
    import transformers

    import graphdbg

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lm = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

        def forward(self, tokens):
            return self.lm(tokens, use_cache=False).logits

    torch.manual_seed(0)
    model, tokens = Logits().eval(), torch.randint(50_000, (1, 128))
    torch.onnx.export(model, (tokens,), folder / "model.onnx", verbose=False, external_data=False)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    graphdbg.record(session, folder / "onnx").run(None, {"tokens": tokens.numpy()})
    with torch.no_grad():
        graphdbg.record(model, folder / "float32")(tokens)
        graphdbg.record(model.bfloat16(), folder / "bfloat16")(tokens)


def main():
    with tempfile.TemporaryDirectory() as folder:
        # In a child, so that the frameworks' memory is not counted for the comparison.
        recorder = multiprocessing.Process(target=record_all, args=[Path(folder)])
        recorder.start()
        recorder.join()
        print("| | time and memory |\n|---|---|")
        for name, other in CASES.items():
            print(f"| {name} | {measured('diff', f'{folder}/float32', f'{folder}/{other}')} |")


if __name__ == "__main__":
    main()
