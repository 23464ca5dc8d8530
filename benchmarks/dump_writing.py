"""What the checksums cost a write, and what each shortcut of the writer saves.

Only the write is timed, into a folder in memory where there is one. That is the least favourable
case for the checksums, since a disk is slower.

python benchmarks/dump_writing.py
"""

import os
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import numpy as np
from timing import print_table, ratios

from graphdbg.model.graph import Graph, Kind, Node
from graphdbg.model.run import RunBuilder
from graphdbg.store import shards
from graphdbg.store.weights import Weights
from graphdbg.store.writer import DumpWriter


def run_of(count, elements, kind=Kind.OP):
    builder, random = RunBuilder(), np.random.default_rng(0)
    for number in range(count):
        builder.add(f"n{number}", 0, random.random(elements, np.float32))
    graph = Graph(Node(f"n{number}", "Op", kind=kind) for number in range(count))
    run = builder.build(graph, (), {})
    return replace(run, number=1, counted={})


def writing(folder, make_run, around=nullcontext):
    writer = DumpWriter(tempfile.mkdtemp(dir=folder), max_bytes=200_000_000)

    def write():
        writer.write(make_run())

    write.around = around
    return write


def measure(run):
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as to:
        no_checksums = lambda: patch.object(shards, "xxh3_64_hexdigest", lambda data: "")  # noqa: E731
        no_sharing = lambda: patch.object(Weights, "of", lambda self, run: {})  # noqa: E731
        variants = {
            "as it is": writing(to, lambda: replace(run)),
            "without checksums": writing(to, lambda: replace(run), no_checksums),
            "with new records each run": writing(to, lambda: replace(run, records=[*run.records])),
            "without sharing weights": writing(to, lambda: replace(run), no_sharing),
        }
        return ratios(variants, rounds=11)


if __name__ == "__main__":
    runs = {
        "1,000 values of 256 B": run_of(1000, 64),
        "40 of 1 MB": run_of(40, 250_000),
        "40 frozen weights of 1 MB": run_of(40, 250_000, Kind.VARIABLE),
    }
    print_table({name: measure(run) for name, run in runs.items()})
