"""The arguments and results of one jitted call, held for as long as a replay may need them."""

import weakref
from collections.abc import Sequence
from typing import Any

import jax

from graphdbg.backends.jax import arrays
from graphdbg.backends.jax.keeping import Kept
from graphdbg.backends.jax.program import Program

_CALLS_ON_TRIAL = 3
"""In which it shows whether other functions donate what this one takes or gives."""


class Held:
    def __init__(self, program: Program, given: list[Any]) -> None:
        self._program, self._given = program, given
        self.kept: Kept | None = None
        self.results: list[Any] = []
        self.verdict: Any = None
        """Of the compiled check of the results."""
        self.is_late = False
        """Whether its check is still to be read, after the next call."""

    def keep(self, may_follow: bool) -> None:
        """Before the call. If it `may_follow` the one before, that one's copies can serve both."""
        program, given = self._program, self._given
        previous: Held | None = program.previous and program.previous()
        program.calls += 1
        if previous and program.calls <= _CALLS_ON_TRIAL and previous._has_lost_arrays():
            program.may_wait = program.keeper.can_rerun = False
        earlier = previous.kept if previous and may_follow else None
        self.kept = program.keeper.keep(given, earlier, previous.results if previous else ())
        self._given = []
        donates_its_results = program.keeper.donated and not self.kept.earlier
        if previous and previous.is_late and donates_its_results:
            copies = {id(given[k]): self.kept.own[k] for k in program.keeper.donated}
            previous.results = [copies.get(id(each), each) for each in previous.results]

    def _has_lost_arrays(self) -> bool:
        return arrays.any_gone([*(self.kept.own if self.kept else ()), *self.results])

    def note_results(self, result: Any, given: list[Any]) -> None:
        self.results = jax.tree.leaves(result) + [given[k][...] for k in self._program.references]

    def offer_to_next_call(self) -> None:
        program = self._program
        is_needed = program.calls < _CALLS_ON_TRIAL or program.keeper.can_rerun
        program.previous = (lambda: self) if is_needed else weakref.ref(self)

    def let_go(self) -> None:
        self._given, self.results = [], []

    def arguments(self) -> Sequence[Any]:
        return self.kept.values() if self.kept else self._given

    def real_results(self) -> Sequence[Any]:
        """With None for those that are gone for good."""
        if self.kept and self._program.keeper.can_rerun and arrays.any_gone(self.results):
            self.results = self.kept.results()
        return [None if arrays.is_gone(each) else each for each in self.results]
