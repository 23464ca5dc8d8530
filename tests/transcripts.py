"""Runs the `console` blocks of a page, and holds what they show against what is printed."""

import difflib
import math
import re
import shlex
import shutil
from dataclasses import dataclass, field

from tests.support import ROOT, python

PROMPT = "graphdbg> "
ELIDED = "..."
_NUMBER = re.compile(r"(-?\d+\.\d+(?:e[-+]\d+)?)")
_TIME = re.compile(r"^ *\d+\.\d{3} +")


@dataclass
class Transcript:
    """A shell command, and all that the page shows until the next one."""

    command: str
    lines: list[str] = field(default_factory=list)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def transcripts(page):
    found = []
    for line in "".join(blocks(page, "console")).splitlines():
        if line.startswith("$ "):
            found.append(Transcript(line.removeprefix("$ ")))
        else:
            found[-1].lines.append(line)
    return found


def copy_examples(folder):
    return shutil.copytree(ROOT / "examples", folder / "examples")


def check(transcript, folder, preload=None):
    program, *arguments = shlex.split(transcript.command)
    launcher = {"python": [], "graphdbg": ["-m", "graphdbg"]}[program]
    typed = [x.removeprefix(PROMPT) for x in transcript.lines if x.startswith(PROMPT)]
    if typed and typed[-1] != "exit":  # the program would go on, and print more
        transcript = Transcript(transcript.command, [*transcript.lines, f"{PROMPT}exit"])
        typed.append("exit")
    done = python(
        *launcher, *arguments, typed="".join(f"{x}\n" for x in typed), cwd=folder, preload=preload
    )
    printed = (done.stdout + done.stderr).splitlines()
    difference = "\n".join(difflib.ndiff(transcript.lines, printed))
    assert shows(transcript.lines, printed), f"$ {transcript.command}\n{difference}"


def shows(shown, printed, in_table=False):
    """Whether these lines are the printed ones. A line of dots stands for any number of them."""
    if not shown:
        return not printed
    line, *rest = shown
    if line == ELIDED:
        return any(shows(rest, printed[start:]) for start in range(len(printed) + 1))
    in_table = in_table or line.endswith("  Tensor")
    is_same = _is_same_row if in_table else _is_same_line
    return bool(printed) and is_same(line, printed[0]) and shows(rest, printed[1:], in_table)


def _is_same_line(shown, printed):
    """But for padding, a path that ends in dots, and the last digits, which vary by processor."""
    shown, printed = " ".join(shown.split()), " ".join(printed.split())
    if shown.endswith(f" {ELIDED}"):
        return printed.startswith(shown.removesuffix(ELIDED))
    ours, theirs = _NUMBER.split(shown), _NUMBER.split(printed)
    numbers = zip(map(float, ours[1::2]), map(float, theirs[1::2]), strict=True)
    return ours[::2] == theirs[::2] and all(math.isclose(*x, rel_tol=5e-3) for x in numbers)


def _is_same_row(shown, printed):
    """But for its time, and for columns that a narrower table drops."""
    cells = (re.split(r"  +", _TIME.sub("", each).strip()) for each in (shown, printed))
    fewer, more = sorted(cells, key=len)
    remaining = iter(more)
    return fewer[-1] == more[-1] and all(cell in remaining for cell in fewer)
