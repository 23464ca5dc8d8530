"""The user's settings, kept as JSON."""

import json
from pathlib import Path
from typing import Any

import platformdirs

from graphdbg.model.errors import GraphdbgError, describe, unknown_name
from graphdbg.store.layout import write_atomically

DEFAULTS: dict[str, int | bool] = {"graph_recursion_depth": 20, "mouse_mode": True}
_TRUTH = dict.fromkeys(["1", "true", "t", "yes", "y", "on"], True)
_TRUTH |= dict.fromkeys(["0", "false", "f", "no", "n", "off"], False)


def parse_switch(text: str) -> bool:
    if text.lower() not in _TRUTH:
        raise GraphdbgError(f"{text!r} is neither on nor off.")
    return _TRUTH[text.lower()]


class Settings:
    """A file that cannot be used gives the defaults, and is never overwritten unseen."""

    def __init__(self, path: str | Path | None = None) -> None:
        self.path = Path(path or Path(platformdirs.user_config_dir("graphdbg"), "settings.json"))
        self.problem: str | None = None
        self._stored: dict[str, Any] = {}
        try:
            stored = json.loads(self.path.read_bytes())
            for key, default in DEFAULTS.items():
                if type(stored.get(key, default)) is not type(default):
                    raise ValueError(f"{key} is not of the type {type(default).__name__}")
            self._stored = stored
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, ValueError, AttributeError, RecursionError) as error:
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
        if isinstance(self[key], bool):
            self._stored[key] = parse_switch(text)
        elif text.isdecimal() and len(text) < 10:
            self._stored[key] = int(text)
        else:
            raise GraphdbgError(f"{key} must be a whole number, not {text!r}.")
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if self.problem:
            self.path.replace(self.path.with_name(f"{self.path.name}.damaged"))
            self.problem = None
        write_atomically(self.path, json.dumps(self._stored, indent=2).encode())
