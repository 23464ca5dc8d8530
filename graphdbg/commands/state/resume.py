"""The ways in which a command lets the program go on."""

import re
from dataclasses import dataclass

from graphdbg.commands.state.condition import Condition
from graphdbg.model.run import EVERYTHING, Selection


@dataclass(frozen=True)
class Advance:
    """Go on for `times` runs, or with a filter until it passes and at most that many."""

    times: int | None = 1
    capture: bool = True
    profile: bool = False
    filter_name: str | None = None
    exclude: re.Pattern[str] | None = None
    selection: Selection = EVERYTHING
    condition: Condition | None = None
    """In place of a filter."""

    @property
    def goal(self) -> str | None:
        return self.condition.text if self.condition else self.filter_name


class Exit:
    """End the program."""


Resume = Advance | Exit
