"""Time and memory on large dumps, at a tenth of the size and at full size.

Each command runs in a process of its own, so its figures include Python's start.

python benchmarks/large_dumps.py
"""

import os
import subprocess
import sys
import tempfile
import time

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


CASES = {
    "`why`, 100,000 tensors, a short path": (lambda r, s: many_tensors(r, s, None), ["why"]),
    "`why`, 100,000 tensors, all on the path": (lambda r, s: many_tensors(r, s, 1), ["why"]),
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
