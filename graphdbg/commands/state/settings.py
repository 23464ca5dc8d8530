"""The user's settings, kept as JSON."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

from graphdbg.model.errors import GraphdbgError, describe, unknown_name
from graphdbg.store.layout import write_atomically

DEFAULTS: dict[str, int | bool] = {"graph_recursion_depth": 20, "mouse_mode": True}
_TRUTH = dict.fromkeys(["1", "true", "t", "yes", "y", "on"], True)
_TRUTH |= dict.fromkeys(["0", "false", "f", "no", "n", "off"], False)
_STRING = r"""("(?:[^"\\\n]|\\.)*")"""
_COMMENT = re.compile(rf"{_STRING}|(?://|#)[^\n]*|/\*.*?\*/", re.DOTALL)
_LAST_COMMA = re.compile(rf"{_STRING}|,(?=\s*[}}\]])")


def parse_switch(text: str) -> bool:
    if text.lower() not in _TRUTH:
        raise GraphdbgError(f"{text!r} is neither on nor off.")
    return _TRUTH[text.lower()]


def _parsed(key: str, like: object, text: str) -> int | bool:
    if isinstance(like, bool):
        return parse_switch(text)
    if text.isdecimal() and len(text) < 10:
        return int(text)
    raise GraphdbgError(f"{key} must be a whole number, not {text!r}.")


def _read(content: bytes) -> dict[str, Any]:
    """JSON as people write it: with comments, a last comma, or a number in quotes."""
    text = content.decode(json.detect_encoding(content))
    for extra in (_COMMENT, _LAST_COMMA):
        text = extra.sub(lambda match: match[1] or "\n" * match[0].count("\n"), text)
    try:
        stored = json.loads(text) if text.strip() else {}
    except json.JSONDecodeError as error:
        raise GraphdbgError(f"line {error.lineno}: {error.msg}") from None
    if not isinstance(stored, dict):
        raise GraphdbgError('it must look like {"mouse_mode": true}')
    for key, default in DEFAULTS.items():
        if isinstance(stored.get(key), str):
            with suppress(GraphdbgError):
                stored[key] = _parsed(key, default, stored[key].strip())
        if type(stored.get(key, default)) is not type(default):
            number = text[: max(text.rfind(f'"{key}"'), 0)].count("\n") + 1
            wanted = "true or false" if isinstance(default, bool) else "a whole number"
            raise GraphdbgError(f"line {number}: {key} must be {wanted}")
    return stored


class Settings:
    """A file that cannot be used gives the defaults, and is never overwritten unseen."""

    def __init__(self, path: str | Path | None = None) -> None:
        self.path = Path(path or Path(platformdirs.user_config_dir("graphdbg"), "settings.json"))
        self.problem: str | None = None
        self._stored: dict[str, Any] = {}
        try:
            self._stored = _read(self.path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, ValueError, GraphdbgError, RecursionError) as error:
            self.problem = (
                f"The settings in {self.path} cannot be used ({describe(error)}), so the defaults "
                "apply. Mend or delete the file."
            )

    def __getitem__(self, key: str) -> Any:
        if key not in DEFAULTS:
            raise unknown_name("setting", key, DEFAULTS, f"There are {', '.join(DEFAULTS)}.")
        return self._stored.get(key, DEFAULTS[key])

    def set(self, key: str, text: str) -> None:
        """Holds for this session even if it then raises OSError for the file."""
        self._stored[key] = _parsed(key, self[key], text)
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if self.problem:
            self.path.replace(self.path.with_name(f"{self.path.name}.damaged"))
            self.problem = None
        write_atomically(self.path, json.dumps(self._stored, indent=2).encode())
