"""Fits styled lines to the cells of a screen, and paints them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import urwid

from graphdbg.text.page import Line, Link, escaped
from graphdbg.text.styles import STYLES

_COLOURS = {
    "": "default", "red": "dark red", "green": "dark green", "yellow": "brown",
    "blue": "light blue", "magenta": "dark magenta", "cyan": "dark cyan", "gray": "dark gray",
}  # fmt: skip
_BARS = {
    "bar": ("default,standout", "default"),
    "bar-start": ("white,bold", "dark blue"),
    "bar-end": ("black", "dark cyan"),
    "bar-alarm": ("white,bold", "dark red"),
}
_MARGIN = re.compile(r" *(\S+ {2,})?")  # an indent, and a label such as "Line    "


class Piece(NamedTuple):
    """A span, or part of one, that is safe to draw."""

    text: str
    attribute: str = ""
    link: Link | None = None


def palette(colour: bool) -> list[Any]:
    """The last item of an entry is for terminals that urwid treats as monochrome."""
    entries: list[Any] = []
    for name, style in STYLES.items():
        bold = ["bold"] if style.bold else []
        reverse = ["standout"] if style.reverse else []
        variants = {
            name: bold + reverse,
            f"{name} link": [*bold, *reverse, "underline"],
            f"{name} chosen": [*bold, "standout", "underline"],
        }
        for key, settings in variants.items():
            foreground = ",".join([_COLOURS[style.colour if colour else ""], *settings])
            entries.append((key, foreground, "default", ",".join(settings) or None))
    for name, colours in _BARS.items():
        entries.append((name, *(colours if colour else _BARS["bar"]), "standout"))
    return entries


def pieces(
    spans: Line, chosen: int | None = None, marked: re.Pattern[str] | None = None
) -> list[Piece]:
    """`chosen` counts among the line's links."""
    result: list[Piece] = []
    links = 0
    for span in spans:
        attribute = span.style
        if span.link:
            attribute += " chosen" if links == chosen else " link"
            links += 1
        text = escaped(span.text)
        if result and not attribute and not result[-1].attribute:  # fewer pieces paint faster
            text = result.pop().text + text
        result.append(Piece(text, attribute, span.link))
    return list(_with_matches(result, marked)) if marked else result


def _with_matches(whole: Sequence[Piece], pattern: re.Pattern[str]) -> Iterator[Piece]:
    text = "".join(piece.text for piece in whole)
    edges = [edge for match in pattern.finditer(text) if match[0] for edge in match.span()]
    for k, (start, end) in enumerate(pairwise([0, *edges, len(text)])):
        for piece in _part(whole, start, end):
            yield piece._replace(attribute="marked") if k % 2 else piece


def width_of(text: str) -> int:
    return len(text) if text.isascii() else int(urwid.str_util.calc_width(text, 0, len(text)))


def wrapped(whole: Sequence[Piece], width: int) -> list[list[Piece]]:
    """Breaks between words. The further rows are indented as the line's text is."""
    text, width = "".join(piece.text for piece in whole).rstrip(" "), max(width, 2)
    if width_of(text) <= width:
        return [list(whole)]
    margin = _MARGIN.match(text[: width // 4])
    hanging = width_of(margin[0]) if margin else 0
    rows: list[list[Piece]] = []
    start = indent = 0
    while start < len(text):
        end = start + _row_length(text[start : start + 4 * width], width - indent, width)
        rows.append([Piece(" " * indent), *_part(whole, start, end)])
        start = end
        while text[start : start + 1] == " ":
            start += 1
        word = text[start : start + width + 1].partition(" ")[0]
        indent = min(hanging, width - width_of(word)) if width_of(word) <= width else hanging
    return rows


def _row_length(text: str, room: int, width: int) -> int:
    """Only a word that is longer than a row is broken: after a slash or a dot, if it has one."""
    end = int(urwid.str_util.calc_text_pos(text, 0, len(text), room)[0])
    if end == len(text):
        return end
    space = text.rfind(" ", 0, end + 1)
    if text[: max(space, 0)].strip() and width_of(text[space + 1 :].partition(" ")[0]) <= width:
        return space
    joint = max(text.rfind(each, space + 1, end) for each in "/.") + 1
    return joint or max(end, 1)


def _part(whole: Iterable[Piece], start: int, end: int) -> Iterator[Piece]:
    for piece in whole:
        if start < len(piece.text) and end > 0:
            yield piece._replace(text=piece.text[max(start, 0) : end])
        start, end = start - len(piece.text), end - len(piece.text)


def fitted(row: Iterable[Piece], width: int, fill: str = "") -> list[Piece]:
    """Cut or padded to exactly that width."""
    result = []
    for piece in row:
        if len(piece.text) <= width and piece.text.isascii():
            result.append(piece)
            width -= len(piece.text)
            continue
        end, used = urwid.str_util.calc_text_pos(piece.text, 0, len(piece.text), width)
        result.append(piece._replace(text=piece.text[:end]))
        width -= used
        if end < len(piece.text):
            break
    return [*result, Piece(" " * width, fill)]


def link_at(row: Iterable[Piece], column: int) -> Link | None:
    for piece in row:
        column -= width_of(piece.text)
        if column < 0:
            return piece.link
    return None


def painted(rows: Sequence[Sequence[Piece]], width: int) -> urwid.Canvas:
    markup: list[Any] = []
    for row in rows:
        markup += [(piece.attribute, piece.text) for piece in row if piece.text] + ["\n"]
    return urwid.Text(markup[:-1] or "", wrap="clip").render((width,))
