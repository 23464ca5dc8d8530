"""What `run -f` waits for: a tensor that passes a filter, a spike, or a condition."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from graphdbg.analysis.filters import FilterError, FilterKind, TensorFilter, kind_of, matches
from graphdbg.backends.needs import Level, Needs
from graphdbg.backends.outcome import Outcome
from graphdbg.commands.state.resume import Advance
from graphdbg.model.run import Run
from graphdbg.session.spikes import NOTHING_TO_FOLLOW, Spikes
from graphdbg.session.turns import Turn
from graphdbg.text.spike import leap_text

Collect = Callable[[], Run | None]


class Goal(ABC):
    def __init__(self, advance: Advance) -> None:
        self._advance = advance

    @abstractmethod
    def needs(self) -> Needs | None:
        """For a run that is likely to be passed by. None if each has to be kept whole."""

    @abstractmethod
    def hit(self, turn: Turn, outcome: Outcome, collect: Collect) -> list[str] | None:
        """What to say of the hit, or None if this run is none."""

    @abstractmethod
    def miss(self, runs: str) -> str:
        """What to say after so many runs without a hit."""

    def _of_results(self) -> Needs:
        """Only the scalar results will show whether the run is wanted."""
        selection = self._advance.selection
        return Needs(
            replayable=True, selection=selection, exact=True, waits=True, gradient_norms=True
        )


class FilterGoal(Goal):
    def __init__(self, advance: Advance, tensor_filter: TensorFilter) -> None:
        super().__init__(advance)
        self._filter, self._kind = tensor_filter, kind_of(tensor_filter)

    def needs(self) -> Needs | None:
        if not self._kind.needs_non_finite:
            return None
        level = Level.SYMPTOMS if self._kind is FilterKind.HARMFUL else Level.ALL
        return Needs(level, selection=self._advance.selection, waits=True, gradient_norms=True)

    def hit(self, turn: Turn, outcome: Outcome, collect: Collect) -> list[str] | None:
        if turn.needs.check and self._is_clean(turn, outcome):
            return None
        run = collect()
        if run is None:
            raise FilterError("The filter could not be applied.")
        return [] if next(matches(run, self._filter, self._advance.exclude), None) else None

    def _is_clean(self, turn: Turn, outcome: Outcome) -> bool:
        try:
            reading = outcome.read()
        except Exception:  # this has been reported, and the run itself may still tell
            return False
        if self._kind is not FilterKind.HARMFUL:
            return reading.all_finite
        streak = turn.streak
        return not (reading.suspects or (streak and streak.needs_a_look))

    def miss(self, runs: str) -> str:
        return f"No tensor passed {self._advance.filter_name} in {runs}."


class SpikeGoal(Goal):
    def __init__(self, advance: Advance, spikes: Spikes) -> None:
        super().__init__(advance)
        self._spikes = spikes

    def needs(self) -> Needs:
        return self._of_results()

    def hit(self, turn: Turn, outcome: Outcome, collect: Collect) -> list[str] | None:
        exclude, leaps = self._advance.exclude, turn.spike.leaps if turn.spike else ()
        wanted = (each for each in leaps if not (exclude and exclude.match(each.name)))
        words = [f"{leap_text(each, f'run #{turn.number}')}." for each in wanted]
        return [*words, "`why` says which samples and layers are behind it."] if words else None

    def miss(self, runs: str) -> str:
        return NOTHING_TO_FOLLOW if self._spikes.is_blind else f"There was no spike in {runs}."
