"""Shortens names in the middle, since it is their two ends that tell them apart."""

from collections.abc import Iterable, Sequence

from graphdbg.text.page import Line, Span, escaped, line_width, width_of

_READABLE = 12


def shortened(text: str, width: int) -> str:
    if width_of(text) <= width:
        return text
    if width < 1:
        return ""
    text = escaped(text)

    def digits_lost(head: int) -> int:
        return sum(map(str.isdigit, text[head : len(text) - (width - 1 - head)]))

    head = middle = (width - 1) // 2
    if text.isascii() and digits_lost(middle):  # only its number tells one layer from the next
        heads = range(width // 8, width - width // 3)
        head = min(heads, key=lambda each: (digits_lost(each), abs(each - middle)))
    start = text[: _fitting(text, head)]
    end = text[len(text) - _fitting(reversed(text), width - 1 - width_of(start)) :]
    return f"{start}…{end}"


def shortened_line(spans: Line, width: int) -> list[Span]:
    """The longest spans give way first. Each keeps its style and its link."""
    if line_width(spans) <= width:
        return list(spans)
    wanted = [width_of(span.text) for span in spans]
    shares = shared_out(wanted, width)
    # A few whole parts read better than many cut ones.
    if len(spans) > 1 and max(shares) < _READABLE:
        return shortened_line(spans[:-1], width)
    return [
        span._replace(text=shortened(span.text, share))
        for span, share in zip(spans, shares, strict=True)
    ]


def shared_out(wanted: Sequence[int], room: int) -> list[int]:
    """Small wishes are met in full, and the large ones get equal parts of the rest."""
    shares = [0] * len(wanted)
    for served, position in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        shares[position] = min(wanted[position], max(room, 0) // (len(wanted) - served))
        room -= shares[position]
    return shares


def _fitting(characters: Iterable[str], width: int) -> int:
    count = 0
    for character in characters:
        width -= width_of(character)
        if width < 0:
            break
        count += 1
    return count
