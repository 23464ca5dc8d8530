"""Errors whose message is written for the user and is shown without a traceback."""

import difflib
from collections.abc import Iterable

_MOST_COMPARED = 5000
_MOST_SUGGESTED = 4


class GraphdbgError(Exception):
    """Something that the user can put right; the message says how."""


class DumpError(GraphdbgError):
    """A dump cannot be read or written."""


class UnknownNameError(GraphdbgError, LookupError):
    """No node, tensor, filter or run goes by that name."""


def suggest(name: str, known: Iterable[str]) -> list[str]:
    """The known names that were most likely meant."""
    wanted = name.casefold()
    names = list(known)
    containing = sorted((each for each in names if wanted in each.casefold()), key=len)
    # difflib is slow, so in a large graph it sees only the names of the nearest length.
    near = sorted(names, key=lambda each: abs(len(each) - len(name)))[:_MOST_COMPARED]
    close = difflib.get_close_matches(name[:200], near, _MOST_SUGGESTED)
    return list(dict.fromkeys(containing[:2] + close))[:_MOST_SUGGESTED]


def unknown_name(what: str, name: str, known: Iterable[str], hint: str = "") -> UnknownNameError:
    guesses = suggest(name, known)
    advice = f"Did you mean {', '.join(guesses)}?" if guesses else hint
    return UnknownNameError(f"There is no {what} named {name!r}. {advice}".strip())


def describe(error: BaseException) -> str:
    """One error in words, with its type where the message alone would not do."""
    if isinstance(error, GraphdbgError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    return f"{type(error).__name__}: {error}"
