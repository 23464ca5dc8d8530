"""Tries the condition of `run -f` on one run after another."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

from graphdbg.analysis.spikes.detection import is_a_loss
from graphdbg.backends.needs import Needs
from graphdbg.backends.outcome import Outcome
from graphdbg.commands.shell.references import referenced_in
from graphdbg.commands.state.resume import Advance
from graphdbg.model.errors import GraphdbgError, UnknownNameError, unknown_name
from graphdbg.model.history import LOSS
from graphdbg.model.run import Run
from graphdbg.model.values import Array
from graphdbg.session.debugger.goals import Collect, Goal
from graphdbg.session.spikes import without_a_leap
from graphdbg.session.turns import Turn

_PATIENCE = 10
"""Runs. A name may belong to only some of a program's runs, but a typing error is in none."""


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
