"""What is looked at in a session's run or a function's call, and what is found there."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from graphdbg.backends.outcome import Role, Suspect, Update, suspects_from
from graphdbg.backends.tensorflow.check.handed_over import HandedOver
from graphdbg.backends.tensorflow.check.hidden_nans import HidingPlaces, IsVisible, Lookout
from graphdbg.backends.tensorflow.check.lost_updates import update_tests
from graphdbg.backends.tensorflow.graph.plan import Plan
from graphdbg.model.values import NonFinite

if TYPE_CHECKING:
    from graphdbg.backends.tensorflow.intercept.graph_call import GraphCall

_UNSEEN = (
    "{} lies where graphdbg cannot look while the program runs, such as under XLA or in a "
    "session's loop. {} would go unnoticed. `run -f has_inf_or_nan` replays each call, and sees it."
)


class Checklist:
    """What to look at in each call of a graph, besides its results and its variables."""

    def __init__(self, plan: Plan, is_visible: IsVisible) -> None:
        self.places = HidingPlaces(plan.program, plan.fetch_names, is_visible)
        self.tests = update_tests(plan, is_visible)
        self.handed_over = HandedOver(plan)
        self.verdicts = {name: good for x in self.tests for name, good in x.verdicts.items()}
        self.limits: dict[str, str] = {}
        """What a guard has to tell the user, by kind."""
        if self.places.unseen:
            node = self.places.unseen[0]
            self.limits["unseen decision"] = _UNSEEN.format(node, "A NaN that only this op takes")
        for test in (each for each in self.tests if each.is_blind):
            what = f"The program's test of {test.tested[0]}"
            self.limits["unseen test"] = _UNSEEN.format(what, "A NaN that it replaces")


class Findings:
    def __init__(self) -> None:
        self.results: Mapping[str, NonFinite] = {}
        self.state: Mapping[str, NonFinite] = {}
        self.sighted: Sequence[Lookout] = ()
        self.updates: list[Update] = []
        self._rejected: list[str] = []
        """The tensors that the program has tested, in an update that it then left out."""
        self._is_tested_later = False
        """Scaled gradients may be added up in variables, for a later call to test."""

    def add_updates(self, checklist: Checklist, call: "GraphCall") -> None:
        """Notes which updates were made or skipped. The results must have been looked at."""
        for test in (x for x in checklist.tests if not (x.is_a_search and self.results)):
            passes = test.passes(call.values_of) if test.tested else [not self.shows_a_fault]
            updates = list(test.updates(passes, call.earlier, call.variables))
            self.updates += updates
            if any(each.is_lost for each in updates):
                self._rejected += test.tested
                self._is_tested_later |= not test.tested
        if call.needs.check:
            self.updates += checklist.handed_over.updates(call)

    @property
    def shows_a_fault(self) -> bool:
        return bool(self.results or self.state)

    @property
    def is_clean(self) -> bool:
        return not (self.results or self.state or self.sighted or self._rejected)

    def suspects(self) -> list[Suspect]:
        if self.is_clean:
            return []
        return [
            *(Suspect(each.node, Role.HIDING_PLACE) for each in self.sighted),
            *suspects_from(self.results, Role.RESULT),
            *suspects_from(self.state, Role.GRADIENT if self._is_tested_later else Role.STATE),
        ]

    def dead_ends(self) -> list[str]:
        """The bad tensors that reach no result, which the diagnosis must treat as results."""
        hidden = [] if self.shows_a_fault else [x.shows_in for x in self.sighted if x.shows_in]
        return [*self._rejected, *hidden]
