"""Tries the condition of `run -f` on one run after another."""

from collections.abc import Callable, Iterable, Mapping

from graphdbg.commands.handlers.printing import referenced_in
from graphdbg.commands.state.condition import Condition
from graphdbg.model.errors import GraphdbgError, UnknownNameError, unknown_name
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
        self._unseen = {name for name in condition.names if not self._is_a_tag(name)}
        self._tries = 0
        self.complaint = ""
        """About a name that no run has had so far."""

    def _is_a_tag(self, name: str) -> bool:
        return name in self._tags or f"{name}:0" in self._tags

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
                except UnknownNameError as error:
                    missed = missed or (name in self._unseen and self._missing(name, run, error))
            elif (value := results.get(name, results.get(f"{name}:0"))) is not None:
                values[name] = value.copy()  # it may be the program's own
        self._unseen -= values.keys()
        self.complaint = missed or ""
        if missed and self._tries >= _PATIENCE and not self._is_patient:
            raise UnknownNameError(
                f"{missed} None of the last {self._tries} runs had it. If a later one will, give "
                "the same command again."
            )
        if len(values) < len(self._condition.names) or not self._condition.holds(values):
            return None
        shown = [f"{x} = {_short(y.item())}" for x, y in values.items() if y.size == 1]
        where = f", where {', '.join(shown)}" * bool(shown)
        return f"{self._condition.text} holds in run #{number}{where}."

    def _missing(self, name: str, run: Run, error: UnknownNameError) -> str:
        if name in run.graph.nodes or name.endswith("]"):
            return str(error)
        known = [*sorted(self._tags), *run.by_name, *run.graph.aliases]
        return str(unknown_name("tensor", name, known, "`lt` and `tags` list the names."))
