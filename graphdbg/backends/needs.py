"""What the observers want of one call. Each adapter finds the cheapest way to give it."""

import re
from dataclasses import dataclass, fields
from enum import IntEnum

from graphdbg.model.run import EVERYTHING, Selection


class Level(IntEnum):
    """How much of a call is checked for NaNs and infinities. Each level includes those below."""

    NONE = 0
    SYMPTOMS = 1
    """The results, the written state, and the ops in which a NaN can hide."""
    ALL = 2
    """Every selected tensor."""


@dataclass(frozen=True, slots=True)
class Needs:
    """With no field set, the call runs as it would bare, and only an error is looked into."""

    check: Level = Level.NONE
    """Above NONE, the call must be replayable whenever its reading is not clean."""
    replayable: bool = False
    """Its run may be asked for after its end, even if its reading is clean."""
    keep: bool = False
    """Its run will be asked for, so the selected tensors are best kept as they are made."""
    thorough: bool = False
    """The user waits for this one run, so completeness matters more than speed."""
    selection: Selection = EVERYTHING
    """The tensors that `keep` and `Level.ALL` are about."""
    exact: bool = False
    """The results must be the bare call's, to the bit."""
    waits: bool = False
    """The call is judged whole, before the program goes on. Otherwise its outcome need not be
    ready, and what a checkpoint has shown may be forgotten."""
    trace: bool = False
    """Where ops can be seen as they run, the user prefers that to a replay."""
    timings: bool = False
    """Its run is to hold the time of each op, and no tensor."""
    gradient_norms: bool = False
    """The gradient norm is worth a pass of its own, and a checkpoint before each update."""
    watch: tuple[re.Pattern[str], ...] = ()
    """Tensors whose values the reading must give."""

    @property
    def may_ask_for_the_run(self) -> bool:
        return bool(self.check or self.replayable or self.keep or self.timings)

    def watches(self, *names: str) -> bool:
        return any(pattern.match(name) for pattern in self.watch for name in names)

    def __or__(self, other: "Needs") -> "Needs":
        """The needs that satisfy both."""
        flags = {
            each.name: getattr(self, each.name) or getattr(other, each.name)
            for each in fields(self)
            if each.type is bool
        }
        selections = {each.selection for each in (self, other) if each.may_ask_for_the_run}
        return Needs(
            check=max(self.check, other.check),
            selection=selections.pop() if len(selections) == 1 else EVERYTHING,
            watch=(*self.watch, *other.watch),
            **flags,
        )


NOTHING = Needs()
