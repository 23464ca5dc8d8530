"""Which names the `ignore` option exempts."""

import re
from collections.abc import Iterable


def name_matcher(patterns: Iterable[str]) -> re.Pattern[str]:
    """Each stands for a node or variable, or for a scope, as it is or as a regular expression."""
    choices = []
    for pattern in patterns:
        name = getattr(pattern, "name", pattern)
        if not isinstance(name, str):
            raise TypeError(f"ignore must hold names, not {pattern!r}.")
        if name == "Variable:0" and not isinstance(pattern, str) and not hasattr(pattern, "op"):
            raise ValueError("To ignore a variable, give it a name: all unnamed ones share theirs.")
        choices.append(re.escape(name.removesuffix(":0").rstrip("/")))
        try:
            choices.append(re.compile(f"(?:{name})").pattern)
        except re.error:
            continue  # then it is only a name
    return re.compile(f"(?:{'|'.join(choices)})(?:/.*|:\\d+)?" if choices else "(?!)")
