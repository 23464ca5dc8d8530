"""The peak memory of healthy programs under `guard`, beside the bare ones, over a long run.

python -m benchmarks.memory [--steps N] [--way NAME]... [--shape NAME]...

The programs are those of the contract suite. Each runs in a process of its own, for more than ten
times as many steps as there. Exits with 1 if a limit is missed.
"""

import argparse
import contextlib
import json
import resource
import subprocess
import sys
import time

import graphdbg
from tests.backends.ways import ALL, IN_PYTHON, Job, way_named
from tests.backends.ways.shapes import SHAPES

SIZE = 1 << 16
"""Elements. One such tensor kept at each step comes to 390 MB."""
MOST_RATIO, ALLOWANCE_MB = 1.10, 100


def measure(name, shape, steps, is_guarded):
    """The peak in MB, and the processor time of the last tenth against that of the second."""
    way = way_named(name)
    has_a_target = is_guarded and way.needs_a_target
    with graphdbg.guard() if is_guarded and not has_a_target else contextlib.nullcontext():
        step = SHAPES[shape](way, Job.guarded if has_a_target else lambda job: job, SIZE)
        seconds = []
        for _ in range(10):
            started = time.process_time()
            for _ in range(steps // 10):
                step()
            seconds.append(time.process_time() - started)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    return peak, seconds[-1] / seconds[1]


def in_a_new_process(*arguments):
    command = [sys.executable, "-m", __spec__.name, "--measure", json.dumps(arguments)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--way", action="append", choices=ALL)
    parser.add_argument("--shape", action="append", choices=SHAPES)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(*json.loads(options.measure))))
        return 0
    print("| way | program | bare | more under `guard` | a late step against an early one |")
    print("|---|---|---|---|---|")
    is_missed = False
    for name in options.way or ALL:
        for shape in options.shape or SHAPES:
            if shape == "no_step_at_all" and name not in IN_PYTHON:
                continue
            bare, _ = in_a_new_process(name, shape, options.steps, False)
            peak, slowing = in_a_new_process(name, shape, options.steps, True)
            is_missed |= peak > MOST_RATIO * bare + ALLOWANCE_MB
            cells = [name, shape, f"{bare:.0f} MB", f"{peak - bare:+.0f} MB", f"{slowing:.2f}"]
            print(f"| {' | '.join(cells)} |", flush=True)
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
