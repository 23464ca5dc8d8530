"""Write a dump as TensorBoard event files."""

import argparse
import shlex
from pathlib import Path

from graphdbg.analysis.dumps import open_dump
from graphdbg.export import export_dump
from graphdbg.store.writer import explaining_failures
from graphdbg.system.notices import Progress, first_problems, notify
from graphdbg.text.words import counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", metavar="DIR", help="a dump root, or one run in it")
    parser.add_argument("logdir", metavar="LOGDIR", help="the folder to write to")


def run(arguments: argparse.Namespace) -> int:
    dump = open_dump(arguments.dir)
    folder = Path(arguments.logdir).expanduser()
    problems = [dump.verdict] if dump.verdict else []
    try:
        with Progress() as update, explaining_failures(folder):
            exported = export_dump(
                dump,
                folder,
                problems.append,
                lambda done, total: update(f"Exporting run {done + 1:,} of {total:,}"),
            )
    finally:
        for problem in first_problems(problems):
            notify(problem)
    print(
        f"Wrote {counted(exported.tags, 'tag')} and {counted(exported.nodes, 'node')} "
        f"from {counted(exported.runs, 'run')} to {', '.join(map(str, exported.folders))}."
    )
    # TensorBoard's fast loader leaves out float64 scalars.
    flags = " --load_fast false" if exported.has_float64 else ""
    print(f"To look: tensorboard --logdir {shlex.quote(str(folder))}{flags}")
    return 0
