"""Source lines and stacks."""

import os
from collections.abc import Sequence
from functools import cache
from itertools import groupby
from typing import Any

from graphdbg.model.graph import Frame, Graph, Node, Owner, Stack, user_frame
from graphdbg.text.page import Line, Span, line
from graphdbg.text.words import counted

_LONGEST_HIGHLIGHTED = 2000
_TOKEN_STYLES = {
    "Token.Keyword": "keyword",
    "Token.Operator.Word": "keyword",
    "Token.Literal.String": "string",
    "Token.Literal.Number": "number",
    "Token.Comment": "dim",
}


@cache
def _lexer() -> Any:
    from pygments.lexers.python import PythonLexer  # slow to import, and often not needed

    return PythonLexer(stripnl=False, ensurenl=False)


@cache
def _style(token_type: str) -> str:
    return next((style for key, style in _TOKEN_STYLES.items() if token_type.startswith(key)), "")


def highlighted(text: str) -> list[Span]:
    text = text.expandtabs(4)
    if len(text) > _LONGEST_HIGHLIGHTED:
        return [Span(text)]
    return [
        Span(part, _style(str(kind))) for _, kind, part in _lexer().get_tokens_unprocessed(text)
    ]


def place_link(frame: Frame, full: bool = False) -> Span:
    file = frame.file if full else os.path.basename(frame.file)
    return Span(f"{file}:{frame.line}", "name", ("ps", "-b", str(frame.line), "--", frame.file))


def numbered_line(number: int, text: str) -> list[Span]:
    return line(Span(f"{number:>6}  ", "dim"), highlighted(text))


def quoted_line(graph: Graph, node: Node) -> list[Span]:
    """`gan.py:58   loss = ...`, or nothing if the node's line is not known."""
    return quoted_frame(graph, node.location) if node.location else []


def quoted_frame(graph: Graph, frame: Frame) -> list[Span]:
    return line(place_link(frame), "   ", highlighted(graph.source_line(frame)))


def stack_lines(graph: Graph, stack: Stack, unfold: bool = False) -> Sequence[Line]:
    """Outermost frame first, with the line to blame marked and the framework's frames folded."""
    blamed = user_frame(stack)
    blamed_at = max((k for k, frame in enumerate(stack) if frame == blamed), default=-1)

    def is_folded(entry: tuple[int, Frame]) -> bool:
        return entry[1].owner == Owner.FRAMEWORK and blamed is not None and not unfold

    lines: list[Line] = []
    for folded, group in groupby(enumerate(stack), is_folded):
        entries = list(group)
        if folded:
            lines.append([Span(f"    ... {counted(len(entries), 'framework frame')}", "dim")])
            continue
        for position, frame in entries:
            mark = Span("  > " if position == blamed_at else "    ", "strong")
            lines.append(line(mark, place_link(frame, full=True), f" in {frame.function}"))
            if text := graph.source_line(frame):
                lines.append(line("        ", highlighted(text)))
    return lines
