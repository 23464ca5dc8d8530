"""The peak memory and the time of `guard` on ONNX models, two of which it must run twice.

Needs the `benchmarks` extra, and downloads all-MiniLM-L6-v2. Exits with 1 if a limit is missed.
"""

import multiprocessing
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from timing import ratios

import graphdbg

MODEL = "Xenova/all-MiniLM-L6-v2"
MOST_RATIO, ALLOWANCE_MB = 1.10, 100
LAYERS, WIDTH = 24, 2048


def save_classifier(path):
    """It has 400 MB of weights, and returns only an ArgMax."""
    from onnx import TensorProto, helper, numpy_helper

    nodes, weights = [], []
    for k in range(LAYERS):
        weights.append(numpy_helper.from_array(np.full((WIDTH, WIDTH), k / 1e3, "f"), f"w{k}"))
        nodes.append(helper.make_node("MatMul", [f"h{k}", f"w{k}"], [f"z{k}"]))
        nodes.append(helper.make_node("Tanh", [f"z{k}"], [f"h{k + 1}"]))
    nodes.append(helper.make_node("ArgMax", [f"h{LAYERS}"], ["y"], axis=1))
    x = helper.make_tensor_value_info("h0", TensorProto.FLOAT, None)
    y = helper.make_tensor_value_info("y", TensorProto.INT64, None)
    graph = helper.make_graph(nodes, "classifier", [x], [y], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    path.write_bytes(model.SerializeToString())


def peak_mb():
    """Pages that are mapped from files count too."""
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def measure(path, feeds):
    bare = onnxruntime.InferenceSession(path)
    for _ in range(3):
        bare.run(None, feeds)
    before, guarded = peak_mb(), graphdbg.guard(bare)
    steps = {"bare": lambda: bare.run(None, feeds), "guard": lambda: guarded.run(None, feeds)}
    slowing = ratios(steps, rounds=9)[1]["guard"]
    return before, peak_mb(), slowing


def main():
    from huggingface_hub import hf_hub_download

    mask = np.int64([np.arange(128) < 100])
    sentence = {"input_ids": mask * 1234, "attention_mask": mask, "token_type_ids": mask * 0}
    is_missed = False
    with tempfile.TemporaryDirectory() as folder:
        save_classifier(classifier := Path(folder, "classifier.onnx"))
        cases = {
            "MiniLM": (hf_hub_download(MODEL, "onnx/model.onnx"), sentence),
            "quantized MiniLM": (hf_hub_download(MODEL, "onnx/model_quantized.onnx"), sentence),
            "classifier": (classifier, {"h0": np.ones((32, WIDTH), "f")}),
        }
        print("| Model | bare peak | under `guard` | time |\n|---|---|---|---|")
        for name, arguments in cases.items():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                bare, peak, slowing = pool.apply(measure, arguments)
            is_missed |= peak > MOST_RATIO * bare + ALLOWANCE_MB
            print(f"| {name} | {bare:.0f} MB | {peak:.0f} MB | {slowing:.2f} |")
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
