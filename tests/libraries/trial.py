"""Runs a small program on someone else's library under the guard, as its user would.

The program is a string. It reads the name `FAULTY` to decide whether to plant its fault, and its
last line of output shows its result. These comments say what the report must hold:

    # origin: WORDS    the line to blame, and optionally some words of the cause
    # because          a line that a `Because` link must name
    # traced           the guard may say that, because of this line, it traces every step
"""

import json
import re
import textwrap
from pathlib import Path

import pytest

from tests.support import python, script, shell


def _write(source, faulty):
    return script(Path.cwd(), f"FAULTY = {faulty}\n{textwrap.dedent(source)}")


def _marks(program, word):
    """The number of each line that ends in the comment, with the words that follow it."""
    lines = enumerate(program.read_text().splitlines(), 1)
    found = ((number, re.search(rf"# {word}(?:: (.*))?$", text)) for number, text in lines)
    return [(number, mark[1] or "") for number, mark in found if mark]


def _skip_if_not_installed(done):
    if missing := re.search(r"^ModuleNotFoundError: No module named '(\w+)'", done.stderr, re.M):
        pytest.skip(f'{missing[1]} is missing. Run: pip install -e ".[test,libraries]"')


def assert_silent(source, preload=None):
    """The healthy program prints what it does without the guard, and the guard says nothing."""
    program = _write(source, faulty=False)
    bare = python(program, preload=preload)
    _skip_if_not_installed(bare)
    assert bare.returncode == 0 and bare.stdout, bare.stderr
    guarded = shell("run", "--guard", "--dump-root", "dump", program, preload=preload)
    assert guarded.returncode == 0, guarded.stderr
    assert guarded.stdout.splitlines()[-1] == bare.stdout.splitlines()[-1]
    said = re.findall(r"^graphdbg.*", guarded.stderr, re.M)
    if _marks(program, "traced"):
        said = [each for each in said if "each is traced" not in each]
    assert not said, guarded.stderr
    assert not list(Path("dump").rglob("run_*"))


def assert_blamed(source, preload=None):
    """The guard stops the program and blames the marked line alone. Returns `why --json`."""
    program = _write(source, faulty=True)
    guarded = shell("run", "--guard", "--dump-root", "dump", program, preload=preload)
    _skip_if_not_installed(guarded)
    assert guarded.returncode != 0 and list(Path("dump").rglob("run_*")), guarded.stderr
    answer = json.loads(shell("why", "dump", "--json", preload="graphdbg").stdout)
    [(line, words)] = _marks(program, "origin")
    origin = answer["origin"] or {}
    assert (origin.get("file"), origin.get("line")) == (str(program), line), guarded.stderr
    assert words in answer["cause"] and not answer["other_origins"], guarded.stderr
    linked = {link["line"] for link in answer["because"]}
    assert {number for number, _ in _marks(program, "because")} <= linked, guarded.stderr
    return answer
