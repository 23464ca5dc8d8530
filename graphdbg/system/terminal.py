"""What the terminal can do."""

import os
import sys
from typing import TextIO


def is_terminal(stream: TextIO | None) -> bool:
    try:
        return stream is not None and stream.isatty() and os.isatty(stream.fileno())
    except (OSError, ValueError):  # an IDE's console may claim to be one, and have no descriptor
        return False


def is_dumb() -> bool:
    return os.name != "nt" and os.environ.get("TERM", "dumb") in ("", "dumb", "unknown")


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return bool(ipython and getattr(ipython.get_ipython(), "kernel", None))


def wants_colour() -> bool:
    return not os.environ.get("NO_COLOR")
