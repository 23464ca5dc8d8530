"""What a front end offers to commands."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from graphdbg.model.errors import GraphdbgError

Progress = Callable[[str], None]


class Screen(Protocol):
    """What commands can ask of the full-screen UI."""

    def walk(self, steps: int) -> None: ...

    def search(self, pattern: re.Pattern[str] | None) -> None: ...

    def go_to(self, index: Sequence[int]) -> None: ...

    def set_mouse(self, on: bool | None) -> None: ...


@dataclass(frozen=True)
class Display:
    """Given anew with each line, as the terminal may have been resized."""

    width: int = 100
    progress: Progress = lambda message: None
    screen: Screen | None = None
    on_terminal: bool = False
    """Whether the output is for a person at a terminal, and not for a pipe or a file."""

    @property
    def fit(self) -> int | None:
        """The width to fit tables to. None where scripts may read them, so that they stay whole."""
        return self.width if self.on_terminal else None

    def screen_for(self, what: str) -> Screen:
        if self.screen is None:
            raise GraphdbgError(f"{what} works only in the full-screen UI.")
        return self.screen
