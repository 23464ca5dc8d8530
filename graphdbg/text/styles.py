"""The styles that a span can have, in the terminal's own sixteen colours.

Text keeps the terminal's foreground and background, and the colours used read on light and dark
alike. Whatever must stand out also has an attribute, for terminals without colour.
"""

from typing import NamedTuple


class Style(NamedTuple):
    colour: str = ""
    bold: bool = False
    reverse: bool = False


STYLES = {
    "": Style(),
    "strong": Style(bold=True),
    "dim": Style("gray"),
    "name": Style("cyan"),
    "command": Style("cyan", bold=True),
    "bad": Style("red", bold=True, reverse=True),
    "error": Style("red", bold=True),
    "warning": Style("magenta", bold=True),
    "good": Style("green"),
    "marked": Style("green", bold=True, reverse=True),
    "series4": Style("blue"),
    "series5": Style("yellow"),
    "keyword": Style("magenta"),
    "string": Style("green"),
    "number": Style("cyan"),
}
