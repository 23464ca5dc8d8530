"""Memory and open files over 10,000 runs in each mode, on TensorFlow.

python benchmarks/long_jobs.py
"""

import contextlib
import os
import tempfile
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow_models import dense

import graphdbg


def usage():
    resident, from_files = map(int, Path("/proc/self/statm").read_text().split()[1:3])
    pages = resident - from_files  # the system drops and reloads the libraries' pages at will
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6, len(os.listdir("/proc/self/fd"))


def growth(around):
    x = tf.placeholder(tf.float32, [32, 64])
    loss = tf.reduce_mean(tf.square(dense(tf.nn.dropout(dense(x, 64), rate=0.1), 1)))
    fetches = [loss, tf.train.AdamOptimizer().minimize(loss)]
    session = tf.Session()
    session.run(tf.global_variables_initializer())
    with around(session) as session:
        for count in (1000, 9000):
            start = usage()
            for _ in range(count):
                session.run(fetches, {x: np.ones((32, 64))})
        return [now - then for now, then in zip(usage(), start, strict=True)]


def main():
    print("| From run 1,000 to run 10,000 | memory | open files |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as root:
        modes = {
            "bare": lambda session: session,
            "`guard`": graphdbg.guard,
            "`run -f`": lambda session: graphdbg.wrap(session, commands=["run -f has_inf_or_nan"]),
            "`run`, again and again": lambda session: graphdbg.wrap(
                session, commands=["run"] * 10_001
            ),
            "`record`": lambda session: graphdbg.record(session, root),
        }
        for name, around in modes.items():
            with (
                tf.Graph().as_default(),
                open(os.devnull, "w") as nowhere,
                contextlib.redirect_stdout(nowhere),
            ):
                memory, files = growth(around)
            print(f"| {name} | {memory:+.1f} MB | {files:+d} |")


if __name__ == "__main__":
    main()
