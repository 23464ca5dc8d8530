"""Spans, lines and pages."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, repeat
from typing import NamedTuple, Protocol, overload

from wcwidth import wcswidth

Link = tuple[str, ...]
"""A command as its words. It is never parsed, so a name in it cannot become another command."""

# Controls, and the invisible characters that reorder text or cannot be encoded.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class Span(NamedTuple):
    text: str
    style: str = ""
    """A key of `graphdbg.text.styles.STYLES`."""
    link: Link | None = None


Line = Sequence[Span]


def line(*parts: "Span | str | Iterable[Span]") -> list[Span]:
    spans: list[Span] = []
    for part in parts:
        if isinstance(part, str):
            spans.append(Span(part))
        elif isinstance(part, Span):
            spans.append(part)
        else:
            spans.extend(part)
    return spans


def paragraph(text: str, style: str = "") -> list[Line]:
    return [[Span(each.expandtabs(4), style)] for each in text.split("\n")]


def warning_lines(texts: Iterable[str]) -> list[Line]:
    return [each for text in texts for each in paragraph(text, "warning")]


def labelled(label: str, lines: Sequence[Line], width: int = 8) -> list[Line]:
    """Indents the lines that are not empty, and puts the label before the first."""
    leads = chain([Span(label.ljust(width), "strong")], repeat(Span(" " * width)))
    return list(map(line, leads, filter(None, lines)))


def joined(spans: Iterable[Span], separator: str = ", ") -> list[Span]:
    return [part for span in spans for part in (Span(separator), span)][1:]


def escaped(text: str) -> str:
    """The text with nothing in it that a terminal would act on."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def width_of(text: str) -> int:
    """The width in terminal cells of the escaped text."""
    if text.isascii() and text.isprintable():
        return len(text)
    return max(int(wcswidth(escaped(text))), 0)


def line_width(spans: Line) -> int:
    return sum(width_of(span.text) for span in spans)


def plain(spans: Line) -> str:
    return escaped("".join(span.text for span in spans)).rstrip()


class Lazy(Sequence[Line]):
    """Lines that are made when they are asked for."""

    def __init__(self, count: int, make: Callable[[int], Line]) -> None:
        self._count = count
        self._make = make

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, row: int) -> Line: ...
    @overload
    def __getitem__(self, row: slice) -> list[Line]: ...
    def __getitem__(self, row: int | slice) -> Line | list[Line]:
        rows = range(self._count)[row]
        return self._make(rows) if isinstance(rows, int) else list(map(self._make, rows))


def chained(*parts: Sequence[Line]) -> Lazy:
    starts = [0, *accumulate(map(len, parts))]

    def make(row: int) -> Line:
        part = bisect_right(starts, row) - 1
        return parts[part][row - starts[part]]

    return Lazy(starts[-1], make)


class Grid(Protocol):
    """Lets a front end move about in a printed tensor."""

    def row_of(self, index: Sequence[int]) -> int: ...

    def index_at(self, row: int) -> tuple[int, ...]: ...

    def next_bad(self, after: int) -> tuple[int, tuple[int, ...]] | None:
        """The flat position and index of the next non-finite element, going round at the end."""


class Details(NamedTuple):
    """What each line of a listing is about."""

    subject: Callable[[int], str]
    lines: Callable[[int, int], Sequence[Line]]
    """Takes the line's number and a width."""
    bad_lines: Sequence[int]


@dataclass
class Page:
    """The output of a command."""

    lines: Sequence[Line] = ()
    heading: Sequence[Line] = ()
    """Comes first, and stays in view while the lines scroll."""
    error: str | None = None
    """Why the command failed, if it did."""
    subject: str | None = None
    """The tensor or node in view."""
    start: int = 0
    """The line to show first, where there is scrolling."""
    grid: Grid | None = None
    details: Details | None = None
    redo: "Callable[[int, bool], Page] | None" = None
    """Lays the page out again for a width; with True, eliding nothing."""
    unfolded: Link | None = None
    """The command that also lists the rows which this page leaves out."""

    @property
    def failed(self) -> bool:
        return self.error is not None

    def __iter__(self) -> Iterator[Line]:
        yield from self.heading
        yield from self.lines

    def text(self) -> str:
        return "".join(plain(each) + "\n" for each in self)


def fitting(make: Callable[[int | None], Page], width: int | None) -> Page:
    """A page that is made again when its room changes, unless the width is None."""

    def redo(room: int, expand: bool = False) -> Page:
        return replace(make(room), redo=redo)

    return make(None) if width is None else redo(width)


def headed(preface: Sequence[Line], page: Page) -> Page:
    """The page with lines before its heading, which stay when it is laid out again."""
    redo = page.redo
    return replace(
        page,
        heading=[*preface, *page.heading],
        redo=redo and (lambda width, expand: headed(preface, redo(width, expand))),
    )


def error_page(message: str) -> Page:
    return Page(paragraph(f"Error: {message}", "error"), error=message)
