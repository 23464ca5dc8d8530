"""The cost of guard and `run -f` on all-MiniLM-L6-v2, 1x128 tokens, with Polygraphy as the peer.

Needs the `benchmarks` extra, and downloads the model (90 MB). Exits with 1 if a limit is missed.
"""

import sys
from contextlib import contextmanager

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from polygraphy.backend.onnx import BytesFromOnnx, ModifyOutputs, OnnxFromPath
from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
from polygraphy.comparator import Comparator, IterationResult, RunResults
from polygraphy.constants import MARK_ALL
from polygraphy.logger import G_LOGGER
from timing import print_table, ratios

import graphdbg

MODEL = "Xenova/all-MiniLM-L6-v2"
LIMITS = {"guard": 1.05, "run -f": 2.5}


def sentence():
    mask = np.int64([np.arange(128) < 100])
    tokens = np.random.default_rng(0).integers(1000, 20000, (1, 128))
    return {"input_ids": tokens * mask, "attention_mask": mask, "token_type_ids": mask * 0}


@contextmanager
def polygraphy_step(path, feeds):
    G_LOGGER.module_severity = G_LOGGER.CRITICAL
    exposed = BytesFromOnnx(ModifyOutputs(OnnxFromPath(path), outputs=MARK_ALL))
    runner = OnnxrtRunner(SessionFromOnnx(exposed))

    def step():
        results = RunResults()
        results.append((runner.name, [IterationResult(runner.infer(feeds))]))
        Comparator.validate(results, check_inf=True, check_nan=True)

    with runner, np.errstate(all="ignore"):
        yield step


def main():
    path, feeds = hf_hub_download(MODEL, "onnx/model.onnx"), sentence()
    bare = onnxruntime.InferenceSession(path)
    guarded = graphdbg.guard(bare)
    wrapped = graphdbg.wrap(bare, commands=["run -f has_inf_or_nan"])
    steps = {"bare": lambda: bare.run(None, feeds)}
    ours = {"guard": lambda: guarded.run(None, feeds), "run -f": lambda: wrapped.run(None, feeds)}
    seconds, against = ratios(steps | ours, rounds=21, seconds_per_turn=0.2)
    # Apart, since it takes seconds a step and its threads spin into the next variant's turn.
    with polygraphy_step(path, feeds) as peer:
        against |= ratios(steps | {"Polygraphy": peer}, rounds=3)[1]
    print_table({"MiniLM, 1x128": (seconds, against)})
    return int(any(against[name] > limit for name, limit in LIMITS.items()))


if __name__ == "__main__":
    sys.exit(main())
