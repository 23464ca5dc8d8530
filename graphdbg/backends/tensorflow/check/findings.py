"""What the check of a session's run and the check of a function's call have in common."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from graphdbg.backends.outcome import Role, Suspect, Update, suspects_from
from graphdbg.backends.tensorflow.check.hidden_nans import HidingPlaces, IsVisible, Lookout
from graphdbg.backends.tensorflow.check.lost_updates import UpdateTest, update_tests
from graphdbg.backends.tensorflow.graph.plan import Plan
from graphdbg.model.values import NonFinite

SayOnce = Callable[[str, str], None]

_UNSEEN = (
    "{} lies where graphdbg cannot look while the program runs, such as under XLA or in a "
    "session's loop. {} would go unnoticed. `run -f has_inf_or_nan` replays each call, and sees it."
)


class Checklist:
    """What to look at in each call of a graph, besides its results and its variables."""

    def __init__(self, plan: Plan, is_visible: IsVisible) -> None:
        self.places = HidingPlaces(plan.program, plan.fetch_names, is_visible)
        self.tests = update_tests(plan, is_visible)
        self._limits = list(self._limits_in_words())

    def _limits_in_words(self) -> Iterator[tuple[str, str]]:
        for node in self.places.unseen[:1]:
            yield "unseen decision", _UNSEEN.format(node, "A NaN that only this op takes")
        for test in self.tests:
            if test.is_blind:
                what = f"The program's test of {test.tested[0]}"
                yield "unseen test", _UNSEEN.format(what, "A NaN that it replaces")

    def say_limits(self, say_once: SayOnce) -> None:
        for kind, message in self._limits:
            say_once(kind, message)


@dataclass
class Findings:
    """What the check of one call has found."""

    results: Mapping[str, NonFinite] = field(default_factory=dict)
    state: Mapping[str, NonFinite] = field(default_factory=dict)
    sighted: Sequence[Lookout] = ()
    updates: list[Update] = field(default_factory=list)
    _failed: list[UpdateTest] = field(default_factory=list)

    def add_updates(self, test: UpdateTest, updates: Sequence[Update]) -> None:
        self.updates += updates
        if any(each.is_lost for each in updates):
            self._failed.append(test)

    @property
    def is_clean(self) -> bool:
        return not (self.results or self.state or self.sighted or self._failed)

    def suspects(self) -> list[Suspect]:
        # Scaled gradients may be added up in variables, for a later call to test.
        is_tested_later = any(not each.tested for each in self._failed)
        return [
            *(Suspect(each.node, Role.HIDING_PLACE) for each in self.sighted),
            *suspects_from(self.results, Role.RESULT),
            *suspects_from(self.state, Role.GRADIENT if is_tested_later else Role.STATE),
        ]

    def dead_ends(self) -> list[str]:
        """The bad tensors that reach no result, which the diagnosis must treat as results."""
        tested = [name for each in self._failed for name in each.tested]
        if self.results or self.state:
            return tested
        return [*tested, *(each.shows_in for each in self.sighted if each.shows_in)]
