"""What `run -f` waits for: a tensor that passes a filter, a spike, or a condition."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from graphdbg.analysis.filters import FilterError, FilterKind, TensorFilter, kind_of, matches
from graphdbg.analysis.spikes.detection import is_a_loss
from graphdbg.backends.needs import Level, Needs
from graphdbg.backends.outcome import Outcome
from graphdbg.commands.shell.references import referenced_in
from graphdbg.commands.state.resume import Advance
from graphdbg.model.errors import GraphdbgError, UnknownNameError, unknown_name
from graphdbg.model.history import LOSS
from graphdbg.model.run import Run
from graphdbg.model.values import Array
from graphdbg.session.spikes import NOTHING_TO_FOLLOW, Spikes, without_a_leap
from graphdbg.session.turns import Turn
from graphdbg.text.spike import leap_text

Collect = Callable[[], Run | None]
_PATIENCE = 10
"""Runs. A name may belong to only some of a program's runs, but a typing error is in none."""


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


class ConditionGoal(Goal):
    def __init__(self, advance: Advance, tags: Iterable[str], is_patient: bool) -> None:
        """`tags` are those with a history. If it `is_patient`, it waits for a name without end."""
        super().__init__(advance)
        assert advance.condition is not None
        self._condition, self._is_patient = advance.condition, is_patient
        self._tags = set(tags)
        self._meant: dict[str, str] = {}
        """For a name that is no tag itself, the result that it has turned out to stand for."""
        self._unseen = {name for name in self._condition.names if not self._is_a_tag(name)}
        self._tries = 0
        self._complaint = ""
        """About a name that no run has had so far."""

    def _is_a_tag(self, name: str) -> bool:
        return name in self._tags or f"{name}:0" in self._tags or name in self._meant

    def _result(self, name: str, results: Mapping[str, Array]) -> Array | None:
        tags = (name, f"{name}:0", self._meant.get(name, name))
        return next((results[x].copy() for x in tags if x in results), None)  # it is the program's

    def needs(self) -> Needs | None:
        return self._of_results() if all(map(self._is_a_tag, self._condition.names)) else None

    def miss(self, runs: str) -> str:
        return f"{self._advance.goal} did not hold in {runs}. {self._complaint}".strip()

    def hit(self, turn: Turn, outcome: Outcome, collect: Collect) -> list[str] | None:
        """A run that lacks one of the names is passed by."""
        number, results = turn.number, turn.values
        self._tags.update(results)
        self._tries += 1
        values, run, missed = {}, None, None
        for name in self._condition.names:
            if not self._is_a_tag(name):
                if (run := run or collect()) is None:
                    raise GraphdbgError(f"Run #{number} could not be captured.")
                try:
                    values[name] = referenced_in(run, name)
                    if (tag := run.graph.aliases.get(name, "")) in results:
                        self._meant[name] = tag
                    continue
                except UnknownNameError as error:
                    if name == LOSS and len(losses := list(filter(is_a_loss, results))) == 1:
                        self._meant[name] = losses[0]
                    elif name in self._unseen:
                        missed = missed or self._missing(name, run, error)
            if (value := self._result(name, results)) is not None:
                values[name] = value
        self._unseen -= values.keys()
        self._complaint = missed or ""
        if missed and self._tries >= _PATIENCE and not self._is_patient:
            raise UnknownNameError(
                f"{missed} None of the last {self._tries} runs had it. If a later one will, give "
                "the same command again."
            )
        if len(values) < len(self._condition.names) or not self._condition.holds(values):
            return None
        numbers = {self._meant.get(x, x): y.item() for x, y in values.items() if y.size == 1}
        shown = [
            f"{x} = {y:.6g}" if isinstance(y, float) else f"{x} = {y!r}" for x, y in numbers.items()
        ]
        where = f", where {', '.join(shown)}" if shown else ""
        with suppress(Exception):  # `why` can do without the gradients' sizes
            turn.spike = turn.spike or without_a_leap(outcome, results)
        return [f"{self._condition.text} holds in run #{number}{where}."]

    def _missing(self, name: str, run: Run, error: UnknownNameError) -> str:
        if name in run.graph.nodes or name.endswith("]"):
            return str(error)
        known = [*sorted(self._tags), *run.by_name, *run.graph.aliases]
        return str(unknown_name("tensor", name, known, "`lt` and `tags` list the names."))
