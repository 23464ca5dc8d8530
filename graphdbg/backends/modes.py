"""The ways in which a call can be made."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from graphdbg.model.graph import node_of
from graphdbg.model.run import EVERYTHING, Run, Selection
from graphdbg.model.values import Array

Strategy = TypeVar("Strategy")


class Strategies(ABC, Generic[Strategy]):
    """An adapter's strategy for each mode. `capture` can serve for most, at a cost in speed."""

    @abstractmethod
    def skip(self) -> Strategy:
        """Runs as the bare program does; only an error is looked into."""

    @abstractmethod
    def capture(self, selection: Selection, thorough: bool) -> Strategy:
        """Keeps the selected tensors. With `thorough` the user waits for this one run, and
        completeness matters more than speed."""

    @abstractmethod
    def profile(self) -> Strategy:
        """Times each op, and keeps no tensor."""

    def screen(self, selection: Selection) -> Strategy:
        """Like `capture`, for a run that is likely to be all finite, and then of no interest."""
        return self.capture(selection, thorough=False)

    def screen_symptoms(self, selection: Selection) -> Strategy:
        """Like `screen`, for a run that is of interest only if its check has suspects."""
        return self.screen(selection)

    def screen_results(self) -> Strategy:
        """For a run that its scalar results may, once it is over, show to be of interest."""
        return self.guard()

    def guard_tracing(self) -> Strategy:
        """Like `guard`, keeping as it goes what `guard` would have to replay."""
        return self.guard()

    def guard(self) -> Strategy:
        """Gives the bare results to the bit, and keeps only what a replay needs."""
        return self.capture_exactly()

    def capture_exactly(self) -> Strategy:
        """Gives the bare results to the bit, for a run whose every tensor is wanted too."""
        return self.capture(EVERYTHING, thorough=True)


@dataclass(frozen=True)
class Mode(ABC):
    selection: Selection = EVERYTHING
    watch: tuple[re.Pattern[str], ...] = field(default=(), kw_only=True)
    """Tensors whose values are wanted, whatever the mode."""

    @abstractmethod
    def choose(self, strategies: Strategies[Strategy]) -> Strategy: ...

    @property
    def measures_all(self) -> bool:
        """Whether the gradient norm is worth a pass of its own over the gradients."""
        return True

    def watches(self, *names: str) -> bool:
        return any(pattern.match(name) for pattern in self.watch for name in names)

    def watched_in(self, run: Run) -> dict[str, Array]:
        """The last value of each watched tensor."""
        names = {name for name in run.by_name if self.watches(node_of(name), name)}
        names |= {name for alias, name in run.graph.aliases.items() if self.watches(alias)}
        last = (run.by_name[name][-1] for name in names if name in run.by_name)
        return {record.tensor_name: run.value(record) for record in last if not record.missing}


class Skip(Mode):
    def choose(self, strategies: Strategies[Strategy]) -> Strategy:
        return strategies.skip()


@dataclass(frozen=True)
class Capture(Mode):
    thorough: bool = False

    def choose(self, strategies: Strategies[Strategy]) -> Strategy:
        return strategies.capture(self.selection, self.thorough)


class Profile(Mode):
    def choose(self, strategies: Strategies[Strategy]) -> Strategy:
        return strategies.profile()


class Screen(Mode):
    def choose(self, strategies: Strategies[Strategy]) -> Strategy:
        return strategies.screen(self.selection)


class ScreenSymptoms(Mode):
    def choose(self, strategies: Strategies[Strategy]) -> Strategy:
        return strategies.screen_symptoms(self.selection)


class ScreenResults(Mode):
    def choose(self, strategies: Strategies[Strategy]) -> Strategy:
        return strategies.screen_results()


@dataclass(frozen=True)
class Guard(Mode):
    traces: bool = False
    warns: bool = False
    """The program will go on, so even a batch that it skips itself is worth a report."""
    spikes: bool = False
    """The observer wants to see the loss and the gradient norm before each update."""

    @property
    def measures_all(self) -> bool:
        return self.spikes

    def choose(self, strategies: Strategies[Strategy]) -> Strategy:
        return strategies.guard_tracing() if self.traces else strategies.guard()


class ExactCapture(Mode):
    def choose(self, strategies: Strategies[Strategy]) -> Strategy:
        return strategies.capture_exactly()


SKIP = Skip()


def serving_all(modes: Sequence[Mode]) -> Mode:
    """The mode in which to make a call that several observers share."""
    watch = tuple(pattern for mode in modes for pattern in mode.watch)
    wanted = {replace(mode, watch=()) for mode in modes} - {SKIP} or {SKIP}
    if len(wanted) == 1:
        return replace(wanted.pop(), watch=watch)
    if Profile() in wanted:
        return Profile(watch=watch)
    if any(isinstance(mode, Guard | ExactCapture) for mode in wanted):  # results must not change
        return ExactCapture(watch=watch)
    thorough = any(isinstance(mode, Capture) and mode.thorough for mode in wanted)
    return Capture(thorough=thorough, watch=watch)
