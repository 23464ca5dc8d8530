"""Tries the condition of `run -f` on one run after another."""

from collections.abc import Callable, Iterable, Mapping

from graphdbg.analysis.spikes.detection import is_a_loss
from graphdbg.commands.shell.references import referenced_in
from graphdbg.commands.state.condition import Condition
from graphdbg.model.errors import GraphdbgError, UnknownNameError, unknown_name
from graphdbg.model.history import LOSS
from graphdbg.model.run import Run
from graphdbg.model.values import Array
from graphdbg.text.words import number as number_text

_PATIENCE = 10
"""Runs. A name may belong to only some of a program's runs, but a typing error is in none."""


def _short(item: object) -> str:
    return number_text(item) if isinstance(item, float) else repr(item)


class Search:
    def __init__(self, condition: Condition, tags: Iterable[str], is_patient: bool) -> None:
        """`tags` are those with a history. If it `is_patient`, it waits for a name without end."""
        self._condition, self._is_patient = condition, is_patient
        self._tags = set(tags)
        self._meant: dict[str, str] = {}
        """For a name that is no tag itself, the result that it has turned out to stand for."""
        self._unseen = {name for name in condition.names if not self._is_a_tag(name)}
        self._tries = 0
        self.complaint = ""
        """About a name that no run has had so far."""

    def _is_a_tag(self, name: str) -> bool:
        return name in self._tags or f"{name}:0" in self._tags or name in self._meant

    def _result(self, name: str, results: Mapping[str, Array]) -> Array | None:
        tags = (name, f"{name}:0", self._meant.get(name, name))
        return next((results[x].copy() for x in tags if x in results), None)  # it is the program's

    @property
    def needs_tensors(self) -> bool:
        return not all(map(self._is_a_tag, self._condition.names))

    def hit(
        self, number: int, results: Mapping[str, Array], collect: Callable[[], Run | None]
    ) -> str | None:
        """In words. A run that lacks one of the names is passed by."""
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
        self.complaint = missed or ""
        if missed and self._tries >= _PATIENCE and not self._is_patient:
            raise UnknownNameError(
                f"{missed} None of the last {self._tries} runs had it. If a later one will, give "
                "the same command again."
            )
        if len(values) < len(self._condition.names) or not self._condition.holds(values):
            return None
        numbers = {self._meant.get(x, x): y.item() for x, y in values.items() if y.size == 1}
        shown = [f"{name} = {_short(each)}" for name, each in numbers.items()]
        where = f", where {', '.join(shown)}" if shown else ""
        return f"{self._condition.text} holds in run #{number}{where}."

    def _missing(self, name: str, run: Run, error: UnknownNameError) -> str:
        if name in run.graph.nodes or name.endswith("]"):
            return str(error)
        known = [*sorted(self._tags), *run.by_name, *run.graph.aliases]
        return str(unknown_name("tensor", name, known, "`lt` and `tags` list the names."))
