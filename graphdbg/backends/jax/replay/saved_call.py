"""The arguments and results of one jitted call, saved for as long as a replay may need them."""

import weakref
from collections.abc import Sequence
from typing import Any

import jax

from graphdbg.backends.jax import arrays
from graphdbg.backends.jax.program import Program
from graphdbg.model.errors import GraphdbgError

_CALLS_ON_TRIAL = 3
"""In which it shows whether other functions donate what this one takes or gives."""


class SavedCall:
    def __init__(self, program: Program, given: list[Any]) -> None:
        self._program, self._given = program, given
        self.results: list[Any] = []
        self.verdict: Any = None
        self.is_late = False

    def keep(self) -> None:
        program, given = self._program, self._given
        previous: SavedCall | None = program.previous and program.previous()
        program.calls += 1
        if previous and program.calls <= _CALLS_ON_TRIAL:
            program.may_wait &= not arrays.any_gone([*previous._given, *previous.results])
        self._given = arrays.with_copies(given, program.donated)
        for k in program.references:
            self._given[k] = given[k][...]
        if previous and previous.is_late and program.donated:
            copies = {id(given[k]): self._given[k] for k in program.donated}
            previous.results = [copies.get(id(each), each) for each in previous.results]

    def note_results(self, result: Any, given: list[Any]) -> None:
        self.results = jax.tree.leaves(result) + [given[k][...] for k in self._program.references]

    def offer_to_next_call(self) -> None:
        is_needed = self._program.calls < _CALLS_ON_TRIAL
        self._program.previous = (lambda: self) if is_needed else weakref.ref(self)

    def let_go(self) -> None:
        self._given, self.results = [], []

    def arguments(self) -> Sequence[Any]:
        if arrays.any_gone(self._given):
            raise GraphdbgError("the program has deleted or donated an argument since the call")
        return self._given

    def real_results(self) -> Sequence[Any]:
        """With None for those that are gone for good."""
        return [None if arrays.is_gone(each) else each for each in self.results]
