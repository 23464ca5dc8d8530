"""Loads a million scalars, in turn with TensorBoard's Python readers, each in a fresh process.

python -m benchmarks.event_files [POINTS [ROUNDS]]
"""

import math
import statistics
import subprocess
import sys
import tempfile
from contextlib import closing

from graphdbg.formats.events.writer import EventWriter, scalar_summary

TENSORBOARD = """
import tensorflow  # with it, TensorBoard reads records in C++, which is its best case
from tensorboard.backend.event_processing import event_accumulator, event_file_loader
"""
READERS = {
    "graphdbg": (
        "from graphdbg.formats.events.reader import LogFolder; logs = LogFolder(path)",
        "logs.refresh()",
    ),
    "EventAccumulator": (TENSORBOARD, "event_accumulator.EventAccumulator(path).Reload()"),
    "EventFileLoader, keeping nothing": (
        TENSORBOARD,
        "for _ in event_file_loader.EventFileLoader(path).Load(): pass",
    ),
    "LegacyEventFileLoader, keeping nothing": (
        TENSORBOARD,
        "for _ in event_file_loader.LegacyEventFileLoader(path).Load(): pass",
    ),
}
PROGRAM = """
import resource, sys, time
path = sys.argv[1]
{}
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
before, started = peak(), time.process_time()
{}
print(time.process_time() - started, peak() - before)
"""


def measure(reader, path):
    command = [sys.executable, "-c", PROGRAM.format(*reader), path]
    printed = subprocess.run(command, capture_output=True, check=True).stdout
    return tuple(map(float, printed.split()))


def main(points=1_000_000, rounds=3):
    results = {name: [] for name in READERS}
    with tempfile.TemporaryDirectory() as folder:
        with closing(EventWriter(folder)) as writer:
            for k in range(points):
                writer.add_summary(scalar_summary(f"loss/{k % 10}", math.sin(k)), k // 10)
        for _ in range(rounds):
            for name, reader in READERS.items():
                results[name].append(measure(reader, writer.path))
    print(f"| {points:,} points | Processor time | Growth of peak memory |\n|---|---|---|")
    for name, measured in results.items():
        seconds, megabytes = map(statistics.median, zip(*measured, strict=True))
        print(f"| {name} | {seconds:.1f} s | {megabytes:.0f} MB |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
