"""How a typed line is split into words, and the small languages inside them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import EllipsisType
from typing import NamedTuple

from graphdbg.model.errors import GraphdbgError

Index = tuple[int | slice | EllipsisType | None, ...]

_PASTED_PROMPT = re.compile(r"\s*(?:(?:tfdbg|graphdbg)>\s*)*")
_INTEGER = r"\s*([-+]?\d{1,30})?\s*"
_SLICE = re.compile(f"{_INTEGER}:{_INTEGER}(?::{_INTEGER})?")
_QUOTED = re.compile(r"""(?:"(?P<double>(?:\\["\\]|[^"])*)|'(?P<single>[^']*))(?P<closed>["']?)""")
_ESCAPED = re.compile(r'\\(["\\])')
_NEEDS_QUOTES = re.compile(r"""[\s"'`\[\]()>#]|^$""")


class Word(NamedTuple):
    text: str
    start: int
    end: int


def cleaned(typed: str) -> str:
    """The line without a byte order mark or a pasted prompt; empty if it is a comment."""
    text = _PASTED_PROMPT.sub("", typed.lstrip("\ufeff"), count=1).strip()
    return "" if text.startswith("#") else text


def bare_positions(text: str, start: int, quotes: str) -> Iterator[int]:
    """The positions of the characters that are outside brackets, and outside these `quotes`."""
    depth, quote = 0, ""
    characters = enumerate(text[start:], start)
    for position, character in characters:
        if quote:
            if character == "\\" and quote == '"':
                next(characters, None)
            quote = "" if character == quote else quote
        elif character in quotes:
            quote = character
        elif character in "[()]":
            depth = max(depth + (1 if character in "[(" else -1), 0)
        elif not depth:
            yield position


def split(text: str, lenient: bool = False) -> list[Word]:
    """Splits at whitespace, but not inside backticks, brackets or a quote that starts a word."""
    words, end = [], 0
    while (start := len(text) - len(text[end:].lstrip())) < len(text):
        inside, rest = "", start
        if quote := _QUOTED.match(text, start):
            mark = text[start]
            if not (quote["closed"] or lenient):
                raise GraphdbgError(f"The quote at column {start + 1} is not closed. Add a {mark}.")
            inside = _ESCAPED.sub(r"\1", quote["double"]) if mark == '"' else quote["single"]
            rest = quote.end()
        end = next((k for k in bare_positions(text, rest, "`") if text[k].isspace()), len(text))
        words.append(Word(inside + text[rest:end], start, end))
    return words


def quoted(word: str) -> str:
    """The word as it must be typed."""
    if not _NEEDS_QUOTES.search(word):
        return word
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"') + '"'


def unsplit(words: Sequence[str]) -> str:
    """A line that reads as these words."""
    if "--" in words and not any(word.startswith("-") for word in words[words.index("--") + 1 :]):
        words = [word for word in words if word != "--"]
    return " ".join(map(quoted, words))


def split_slice(text: str) -> tuple[str, str]:
    """`a:0[1, :]` gives `a:0` and `[1, :]`."""
    start = text.rfind("[")
    if start > 0 and "]" not in text[start:]:
        raise GraphdbgError(f"The slice in {text!r} lacks its closing bracket.")
    if start <= 0 or not text.endswith("]"):
        return text, ""
    return text[:start].rstrip(), text[start:]


def parse_index(text: str) -> Index:
    """NumPy's basic indexing: integers, slices, `...` and `None`."""
    inside = text.strip().removeprefix("[").removesuffix("]").strip().removesuffix(",")
    return tuple(_index_item(item.strip(), text) for item in inside.split(",")) if inside else ()


def _index_item(item: str, whole: str) -> int | slice | EllipsisType | None:
    if item in ("...", "None"):
        return Ellipsis if item == "..." else None
    if match := _SLICE.fullmatch(item):
        return slice(*(part and int(part) for part in match.groups()))
    if item and re.fullmatch(_INTEGER, item):
        return int(item)
    raise GraphdbgError(f"Cannot read the slice {whole}. Write it like [0, 2:-1, ::2, ...].")


def parse_ranges(text: str) -> list[tuple[float, float]]:
    """`[lo, hi]`, `lo,hi` or `[[lo, hi], [lo, hi]]`."""
    with suppress(ValueError):
        ends = [float(each) for each in re.sub(r"[\[\]]", "", text).split(",")]
        ranges = list(zip(ends[::2], ends[1::2], strict=True))
        if all(low <= high for low, high in ranges):
            return ranges
    raise GraphdbgError(
        f"Cannot read the ranges {text}. Write [low,high] or [[low,high],[low,high]], low first."
    )


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, RecursionError, OverflowError) as error:
        raise GraphdbgError(f"{text!r} is not a regular expression: {error}.") from None


def whole_number(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise GraphdbgError(f"{text[:40]!r} is not a whole number.") from None


def tolerance(text: str) -> float:
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise GraphdbgError(f"{text[:40]!r} is no tolerance. Give a number such as 1e-3, or 0.")


def positive(text: str) -> int:
    if (value := whole_number(text)) < 1:
        raise GraphdbgError(f"{text} is too small. Give 1 or more.")
    return value
