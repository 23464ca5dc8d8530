"""`> FILE` after a command."""

import re
from dataclasses import replace
from pathlib import Path

from graphdbg.commands.shell import syntax
from graphdbg.model.errors import GraphdbgError
from graphdbg.text.page import Page, Span, chained, line, plain

_AMOUNT = re.compile(r"=?\s*[-+]?[\d.]+(e[-+]?\d+)?(us|ms|s)?")


def split_redirection(text: str) -> tuple[str, str | None]:
    """The command, and the file that its output goes to.

    A > is no redirection inside quotes, backticks or brackets, nor before a number or a tensor.
    """
    arrows = [k for k in syntax.bare_positions(text, 0, "\"'`") if text[k] == ">"]
    if not arrows:
        return text, None
    command, rest = text[: arrows[-1]], text[arrows[-1] + 1 :].strip()
    if _AMOUNT.fullmatch(rest.split()[0] if rest else "") or rest.startswith(("`", "=", "np.")):
        return text, None
    words = syntax.split(rest)
    if len(words) > 1:
        return text, None
    if not words or command.endswith(">"):
        raise GraphdbgError("Write `> FILE` to send the output to a file, which is overwritten.")
    return command, words[0].text


def written_to(name: str, page: Page) -> Page:
    """Writes the page's text, and gives it back to be shown as well."""
    path = Path(name).expanduser()
    with path.open("w", encoding="utf-8") as file:
        file.writelines(plain(each) + "\n" for each in page)
    note = line(Span(f"Wrote this output to {path}", "good"))
    return replace(page, lines=chained(page.lines, [note]), grid=None, details=None, redo=None)
