"""Counts the updates that a program loses in a row, and says when that is a fault.

A program may deal with a NaN itself: a loss scaler or `apply_if_finite` skips the update, a
sampler rejects the proposal. That is healthy for as long as the program recovers.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from graphdbg.backends.outcome import Update
from graphdbg.model.run import Run, Skipped

WORTH_A_LOOK = 8
"""From so many lost updates in a row, training may have stopped."""
HOPELESS = 32
"""After so many, the program is taken not to recover. A falling loss scale may take longer."""
_HOPELESS_FROM_THE_START = 3
"""For a program that ends without having made one good update."""


class Streak(NamedTuple):
    key: Hashable
    """The kind of call, and the scaler or optimizer."""
    length: int
    earlier_length: int
    """Before the latest call, which may have lost several updates."""
    latest: Update
    first_scale: float | None
    follows_a_good_update: bool

    @property
    def needs_a_look(self) -> bool:
        """A replay is slow, so there is one only each time the streak has doubled."""
        has_doubled = self.length.bit_length() > self.earlier_length.bit_length()
        return has_doubled and self.length >= WORTH_A_LOOK

    @property
    def is_hopeless(self) -> bool:
        return self.length >= HOPELESS

    @property
    def is_a_bad_ending(self) -> bool:
        """Whether a program that ends here has failed to recover."""
        enough = WORTH_A_LOOK if self.follows_a_good_update else _HOPELESS_FROM_THE_START
        return self.length >= enough

    def mark(self, run: Run) -> None:
        """Tells the analysis of a scaler that is at work, since it excuses an overflow then."""
        scale, first = self.latest.scale, self.first_scale
        if scale is not None and first is not None and (self.length == 1 or scale < first):
            run.skipped = Skipped(scale, self.length)
        elif not (self.latest.is_trial or (self.latest.is_presumed and self.length == 1)):
            run.notes = (*run.notes, self._in_words())

    def _in_words(self) -> str:
        scale = self.latest.scale
        who = "The program" if scale is None else f"The loss scaler, which stays at {scale:g},"
        count = f" It has done so {self.length:,} times in a row." if self.length > 1 else ""
        return f"{who} skipped this update.{count}"


class Streaks:
    def __init__(self) -> None:
        self.current: dict[Hashable, Streak] = {}
        self.trials: set[Hashable] = set()
        """The keys under which a trial was lost."""
        self._has_updated = False

    def count(self, kind: Hashable, updates: Sequence[Update]) -> Streak | None:
        """Takes one reading's updates. Gives the longest streak that any of them is part of."""
        found = []
        before = {key: each.length for key, each in self.current.items()}
        for update in updates:
            key = (kind, update.owner)
            streak = self.current.pop(key, None)
            if not update.is_lost:
                self._has_updated = True
                continue
            if update.is_trial:
                self.trials.add(key)
            streak = streak or Streak(key, 0, 0, update, update.scale, self._has_updated)
            earlier = min(streak.length, before.get(key, 0))
            streak = streak._replace(
                length=streak.length + 1, earlier_length=earlier, latest=update
            )
            self.current[key] = streak
            found.append(streak)
        return max(found, key=lambda each: each.length, default=None)
