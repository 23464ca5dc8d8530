"""Time and memory on large dumps, at a tenth of the size and at full size.

Each command runs in a process of its own, so its figures include Python's start.

python benchmarks/large_dumps.py
"""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np
from large_runs import chain_run

from graphdbg.store.writer import DumpWriter


def measured(*arguments):
    started = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, "-m", "graphdbg", *arguments], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0
    return f"{time.perf_counter() - started:.2f} s, {usage.ru_maxrss / 1000:.0f} MB"


def many_tensors(root, scale, bad_from):
    DumpWriter(root).write(chain_run(int(100_000 * scale), bad_from=bad_from))


def many_runs(root, scale):
    writer, run = DumpWriter(root), chain_run(10)
    for run.number in range(1, int(10_000 * scale) + 1):
        writer.write(run)


def huge_tensor(root, scale):
    DumpWriter(root).write(chain_run(1, np.ones((int(31_250 * scale), 32_000), np.float32)))


def pt(text):
    return ["open", "-c", f"pt layer_0/op_0{text}"]


CASES = {
    "open a run of 100,000 tensors": (lambda r, s: many_tensors(r, s, None), pt("")),
    "`why` on it, with a short path": (lambda r, s: many_tensors(r, s, None), ["why"]),
    "`why` on it, all on the path": (lambda r, s: many_tensors(r, s, 1), ["why"]),
    "open a root of 10,000 runs": (many_runs, pt("")),
    "a row of a 4 GB tensor": (huge_tensor, pt("[7]")),
    "a column of it": (huge_tensor, pt("[:, 7]")),
    "its statistics": (huge_tensor, pt(" -s")),
}


def main():
    print("| | a tenth | full size |\n|---|---|---|")
    for name, (write, (verb, *rest)) in CASES.items():
        figures = []
        for scale in (0.1, 1):
            with tempfile.TemporaryDirectory() as root:
                if os.fork() == 0:  # so that the writer's memory is not counted for the reader
                    write(root, scale)
                    os._exit(0)
                os.wait()
                figures.append(measured(verb, root, *rest))
        print(f"| {name} | {' | '.join(figures)} |")


if __name__ == "__main__":
    main()
