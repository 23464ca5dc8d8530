"""The cost of PyTorch steps on a CUDA device: time, waits, launches and peak memory.

PYTHONPATH=. python benchmarks/torch_gpu.py [MODEL...]

The bare steps never wait for the device, which makes a wait as costly as it can be.
"""

import contextlib
import io
import sys
import tempfile
import time
import warnings

import torch
import transformers
from timing import print_table, ratios
from torch_models import encoder
from torch_steps import variants_of

import graphdbg
from tests.backends.torch.device.counting import costs

STEPS = 4


def training(model, compiled=False, **batch):
    forward = torch.compile(model) if compiled else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

    def step(gain=1):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = (forward(**batch).loss * gain).sqrt()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        return loss.detach()

    return step


def language_model(model, shape, compiled=False):
    tokens = torch.randint(1000, shape)
    return training(model, compiled, input_ids=tokens, labels=tokens)


def gpt2(layers=12):
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=layers, use_cache=False))


def llama():
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
    config = transformers.LlamaConfig(**sizes, num_key_value_heads=4, use_cache=False)
    return transformers.LlamaForCausalLM(config)


def resnet50():
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    images = torch.randn(256, 3, 224, 224).to(memory_format=torch.channels_last)
    model.to(memory_format=torch.channels_last)
    return training(model, pixel_values=images, labels=torch.randint(1000, (256,)))


def generate():
    model, prompt = gpt2().eval(), torch.arange(100, 116)[None]
    options = {"min_new_tokens": 16, "max_new_tokens": 16, "use_cache": True, "pad_token_id": 0}
    return lambda: model.generate(prompt, **options)


MODELS = {
    "encoder": encoder,
    "gpt2": lambda: language_model(gpt2(), (16, 1024)),
    "resnet50": resnet50,
    "llama-1B": lambda: language_model(llama(), (4, 2048)),
    "compiled": lambda: language_model(gpt2(layers=4), (32, 1024), compiled=True),
    "generate": generate,
}


def usage(step, watch):
    """The waits and launches of a step, and the peak of the device's memory."""
    torch.cuda.reset_peak_memory_stats()
    with watch():
        counts = costs(lambda count: [(count(), step()) for _ in range(STEPS)], STEPS)
    return *counts, torch.cuda.max_memory_allocated()


def time_to_explain(step):
    """A fault in the gradients, for which the whole step is replayed."""
    started = time.perf_counter()
    try:
        with tempfile.TemporaryDirectory() as folder, graphdbg.guard(dump_root=folder):
            step(gain=0)
    except graphdbg.NumericsError as error:
        assert "sqrt" in error.details["origin"]["node"], error.report
    return f"{time.perf_counter() - started:.1f} s"


def main():
    warnings.simplefilter("ignore")
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    columns, usages, faults = {}, {}, []
    for name in sys.argv[1:] or MODELS:
        with torch.device("cuda"):
            step = MODELS[name]()
        variants = variants_of(step, name != "generate", name == "compiled")
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            columns[name] = ratios(variants, 5, seconds_per_turn=0.4, wait=torch.cuda.synchronize)
            usages[name] = usage(step, contextlib.nullcontext), usage(step, graphdbg.guard)
            faults.append("" if name in ("encoder", "generate") else time_to_explain(step))
    print_table(columns)
    rows = {
        "waits, launches: bare": lambda bare, _: f"{bare[0]}, {bare[1]}",
        "`guard()` adds": lambda bare, ours: f"{ours[0] - bare[0]}, {ours[1] - bare[1]}",
        "peak memory under `guard()`": lambda bare, ours: f"{ours[2] / bare[2]:.2f}",
    }
    for row, cell in rows.items():
        print(f"| {row} | " + " | ".join(cell(*each) for each in usages.values()) + " |")
    print("| to explain a fault | " + " | ".join(faults) + " |")


if __name__ == "__main__":
    main()
