"""Interleaved timing: the variants take turns, so that a busy machine slows them alike."""

import contextlib
import itertools
import os
import random
import statistics
import time

# Under the cap of `record`, which would begin to delete runs.
MOST_BYTES_ON_DISK = 6 * 10**9


def _around(step):
    """A variant may have a context manager, `around`, for what must be set up for each turn."""
    return getattr(step, "around", contextlib.nullcontext)()


def ratios(variants, rounds=15, seconds_per_turn=0.1, is_enough=lambda: False, wait=lambda: None):
    """Each variant's median time against the first's in the same round, and the first's time.

    `wait` waits for a device. It is called only around a turn, so that steps can overlap.
    """

    def seconds(step, times):
        wait()
        started = time.perf_counter()
        for _ in range(times):
            step()
        wait()
        return (time.perf_counter() - started) / times

    repeats = {}
    for name, step in variants.items():
        with _around(step):
            warm = [seconds(step, 1) for _ in range(3)][-1]
            repeats[name] = max(1, round(seconds_per_turn / warm))
    order = random.Random(0)
    times = {name: [] for name in variants}
    for _ in range(rounds):
        # In a new order each round, or one variant would always pay for what another left behind.
        for name, step in order.sample(list(variants.items()), len(variants)):
            with _around(step):
                times[name].append(seconds(step, repeats[name]))
        if is_enough():
            break
    bare, *others = times
    against = {
        name: statistics.median(t / b for t, b in zip(times[name], times[bare], strict=True))
        for name in others
    }
    return statistics.median(times[bare]), against


def _bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def recording_ratios(bare, recorded, folder):
    """As `ratios`, for a step that records into `folder`, and for a bare write of as many bytes.

    Nothing is deleted meanwhile: a write into memory that a deleted file has just freed is much
    quicker than a user's. Time nothing else soon afterwards, since the disk stays busy.
    """
    recorded()  # which also writes the graph and the sources
    before = _bytes_in(folder)
    recorded()
    content = os.urandom(_bytes_in(folder) - before)
    numbers = itertools.count()

    def bare_with_a_write():
        bare()
        (folder / f"bare_write_{next(numbers)}").write_bytes(content)

    variants = {
        "bare": bare,
        "`record`, with its dumps kept": recorded,
        "the bare step and a bare write of the same bytes": bare_with_a_write,
    }
    return ratios(variants, rounds=25, is_enough=lambda: _bytes_in(folder) > MOST_BYTES_ON_DISK)


def print_table(columns):
    """`columns` maps a model's name to what `ratios` returned for it."""
    print("| Time against the bare step | " + " | ".join(columns) + " |")
    print("|---" * (len(columns) + 1) + "|")
    print("| bare step | " + " | ".join(f"{c[0] * 1e3:.1f} ms" for c in columns.values()) + " |")
    for name in next(iter(columns.values()))[1]:
        cells = (f"{c[1][name]:.2f}" if name in c[1] else "" for c in columns.values())
        print(f"| {name} | " + " | ".join(cells) + " |")
