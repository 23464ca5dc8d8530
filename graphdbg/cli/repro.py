"""Write a small program that shows a dump's fault."""

import argparse
import os
import shlex
import sys
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path

from graphdbg.cli.why import diagnosed
from graphdbg.model.errors import GraphdbgError
from graphdbg.repro.program import INPUTS, SCRIPT
from graphdbg.repro.trial import Trial, reproduce
from graphdbg.repro.writers import MODEL
from graphdbg.store.authorship import is_own
from graphdbg.store.writer import explaining_failures
from graphdbg.system.notices import notify, ticking
from graphdbg.system.terminal import is_terminal
from graphdbg.text.page import escaped
from graphdbg.ui.plain import write

_STATUSES = {True: 0, False: 1, None: 2}
_FOREIGN = "Nothing shows that you made this dump on this machine"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, folder = parser.add_argument, "where to write the program and its inputs (default: repro)"
    add("dir", metavar="DIR", help="a dump root, or one run in it")
    add("-o", "--output", metavar="FOLDER", type=Path, default=Path("repro"), help=folder)
    add("--trust", action="store_true", help="run the program even if someone else made the dump")


def run(arguments: argparse.Namespace) -> int:
    report, _ = diagnosed(arguments.dir)
    # The diagnosis has read any earlier run that it blames, and those have the same session.
    may_run = arguments.trust or is_own(report.diagnosis.run.session) or _is_allowed()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with ticking("Cutting the fault down"):
        trial = reproduce(report, may_run)
    if trial is None:
        notify(
            "Nothing was written: the op that `graphdbg why` blames has no public call that "
            "graphdbg knows, or the dump lacks its inputs. At the prompt, `pt -w` saves a tensor."
        )
        return 1
    _save(trial.program.files, arguments.output)
    write(f"{escaped(each)}\n" for each in _summary(trial, arguments.output / SCRIPT))
    return _STATUSES[trial.shows_the_fault]


def _is_allowed() -> bool:
    if not (is_terminal(sys.stdin) and is_terminal(sys.stderr)):
        return False
    notify(f"{_FOREIGN}. Run a program that is made from it? [y/N]")
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _save(files: Mapping[str, bytes], folder: Path) -> None:
    with explaining_failures(folder):
        for path in (folder / name for name in (SCRIPT, INPUTS, MODEL)):
            if path.exists() and path.read_bytes() != files.get(path.name):
                raise GraphdbgError(f"{path} may hold your edits. Delete it, or use -o FOLDER.")
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_bytes(content)


def _summary(trial: Trial, script: Path) -> Iterator[str]:
    program, command = trial.program, f"`python {shlex.quote(str(script))}`"
    yield f"Wrote {script} ({len(program.files[SCRIPT].splitlines())} lines). The folder holds:"
    yield from (f"  {each}" for each in program.inventory)
    quoted = f", and the source text of {', '.join(program.quoted)}" if program.quoted else ""
    yield f"  in comments: the report's cause, the names of ops{quoted}"
    if trial.output:
        yield "When run, it gave:"
        *values, verdict = trial.output.splitlines()
        yield from (f"  {x}" for x in (textwrap.shorten(" ".join(values), 300), verdict) if x)
    if trial.shows_the_fault:
        yield f"It shows the fault. Try a fix in it: {command} exits with 0 once that works."
    elif trial.shows_the_fault is False:
        yield "It does NOT show the fault, which may depend on the device or on compilation."
    elif trial.output:
        yield f"It is NOT checked. Run {command} where the framework is installed."
    else:
        yield f"It was NOT run. {_FOREIGN}. Read it and run {command}, or add --trust."
