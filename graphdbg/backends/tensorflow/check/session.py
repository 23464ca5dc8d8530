"""What can be told of a call on a TensorFlow session without a replay."""

import threading
from functools import cached_property
from typing import Any

import numpy as np

from graphdbg.backends.needs import Level
from graphdbg.backends.outcome import Reading
from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.check.findings import Findings
from graphdbg.backends.tensorflow.check.hidden_nans import Lookout
from graphdbg.backends.tensorflow.check.lost_updates import UpdateTest
from graphdbg.backends.tensorflow.check.shadow import Shadow
from graphdbg.backends.tensorflow.intercept.session.captured import Captured
from graphdbg.backends.tensorflow.intercept.session.fetch_plan import may_wait
from graphdbg.backends.tensorflow.replay.kernels import to_array
from graphdbg.model.graph import node_of
from graphdbg.model.values import Array, NonFinite, all_finite, faults_in


class SessionCheck:
    """Some variables are cheaper to check in the copy that the next call makes of them."""

    def __init__(self, captured: Captured) -> None:
        self._captured = captured
        self.findings = Findings()
        self.state_after: dict[str, Array] = {}
        """The variables as the call left them, if the next call has changed them since."""
        self._model = captured.runner.model
        self._is_deferred = False
        self._following: Captured | None = None

    def defer(self) -> bool:
        """Right after the call. Returns whether the rest of the check waits for the next call."""
        captured, findings = self._captured, self.findings
        if captured.needs.check:
            findings.results = self.result_faults
        if captured.fetching is None or captured.fetching.is_timed:
            return False
        self._look_at_the_fetches()
        if not captured.needs.check:
            return False
        schedule = captured.plan.variables.schedule
        is_guarded = not captured.needs.waits
        if schedule.count_run() or (is_guarded and not may_wait(captured.needs)):
            findings.state = self._faults_of(schedule.written)
            return False
        if not (self._state_waits and findings.is_clean):
            findings.state = {**self._faults_of(schedule.each_run), **self.row_faults}
        elif self.row_faults:
            findings.state = self._faults_of(schedule.written)
        is_left = self._state_waits or schedule.leaves_some
        self._is_deferred = is_guarded and is_left and findings.is_clean
        if self._is_deferred:
            # The program may refill its arrays, or change those that it got, before the reading.
            captured.flat.values = [np.array(value) for value in captured.flat.values]
            captured.results = [np.array(x) if _is_scalar(x) else None for x in captured.results]
            vars(captured).pop("known", None)
            captured.runner.awaiting[threading.get_ident()] = self._follow
        return self._is_deferred

    @property
    def _state_waits(self) -> bool:
        """The files of debug watches would not outlast the next call."""
        return self._captured.snapshot is not None and self._captured.debug_watches is None

    def _follow(self, following: Captured) -> None:
        self._following = following if self._is_deferred else None

    def read(self, is_last: bool) -> Reading:
        captured, findings = self._captured, self.findings
        if self._is_deferred:
            following, self._following, self._is_deferred = self._following, None, False
            if not private.is_closed(captured.runner.session):
                findings.state = self._late_faults(following, is_last)
        return Reading(
            suspects=findings.suspects(),
            all_finite=captured.needs.check is Level.ALL and self.is_all_finite,
            values=self._values(),
            lacks_watched=bool(captured.fetching and captured.fetching.watches_a_body),
            updates=findings.updates,
            model=self._model,
        )

    def _late_faults(self, following: Captured | None, is_last: bool) -> dict[str, NonFinite]:
        captured = self._captured
        schedule = captured.plan.variables.schedule
        # An evaluation or a checkpoint may mean that training is over.
        if is_last or (following and not following.plan.variables.written):
            return self._faults_of(schedule.written)
        if not self._state_waits:
            return {}
        is_alike = following and following.fetching is captured.fetching
        if is_alike and following and following.snapshot and following.snapshot.is_finite:
            return {}
        seen = following.state_before if following else {}
        state = seen | captured.state_now(tuple(x for x in schedule.each_run if x not in seen))
        faults = faults_in({name: state[name] for name in schedule.each_run if name in state})
        if faults:
            self.state_after = {name: to_array(value) for name, value in state.items()}
        return faults

    def _faults_of(self, variables: tuple[str, ...]) -> dict[str, NonFinite]:
        return faults_in(self._captured.state_now(variables))

    def _look_at_the_fetches(self) -> None:
        captured = self._captured
        if not captured.needs.may_ask_for_the_run:
            return
        checklist = captured.plan.checklist
        if captured.fetching and captured.fetching.has_lookouts:
            self.findings.sighted = checklist.places.sighted(
                self._finds_a_fault, captured.state_now
            )
        for test in checklist.tests:
            updates = test.updates(self._passes(test), captured.state_before, captured.state_now)
            self.findings.add_updates(test, list(updates))

    def _finds_a_fault(self, lookout: Lookout) -> bool:
        return lookout.finds_a_fault_in([self._captured.known[lookout.tensor or ""]])

    def _passes(self, test: UpdateTest) -> list[bool] | None:
        if not test.tested:
            return [not self.result_faults]
        known, verdicts = self._captured.known, test.verdicts.items()
        return [all(np.all(known[name] == good) for name, good in verdicts)] if verdicts else None

    @cached_property
    def result_faults(self) -> dict[str, NonFinite]:
        pairs = zip(self._captured.flat.fetches, self._captured.results, strict=False)
        return faults_in({tensor.name: to_array(value) for tensor, value in pairs})

    @cached_property
    def row_faults(self) -> dict[str, NonFinite]:
        """Of the rows that the call updated in large tables."""
        captured, found = self._captured, dict[str, NonFinite]()
        if captured.fetching and captured.fetching.checks_rows:
            for each in captured.plan.variables.schedule.lookups:
                rows = captured.runner.look_up(each, captured.known[each.inputs[1]])
                found |= faults_in({each.variables[0]: to_array(rows)})
        return found

    @cached_property
    def is_all_finite(self) -> bool:
        captured, fetching = self._captured, self._captured.fetching
        if not (fetching and fetching.quick_look and captured.plan.constants_are_finite):
            return False
        given = [*captured.flat.feeds().values(), *captured.read_before.values()]
        if not fetching.quick_look.all_finite(captured.values, given) or self.findings.state:
            return False
        if not captured.needs.check and self._faults_of(captured.plan.variables.schedule.each_run):
            return False
        if not fetching.has_bodies:
            return True
        if fetching.screens:
            return bool(captured.in_shadow(Shadow.all_finite))
        inner = captured.inner_values
        return inner is not None and all_finite(x for each in inner.values() for x in each)

    def _values(self) -> dict[str, Array]:
        captured, needs, fetching = self._captured, self._captured.needs, self._captured.fetching
        pairs = zip(captured.flat.fetches, captured.results, strict=True)
        found = {tensor.name: value for tensor, value in pairs if _is_scalar(value)}
        if fetching and needs.watch:
            before, feeds = captured.read_before, captured.flat.feeds()
            found |= {name: captured.values[k] for name, k in fetching.watched_fetches.items()}
            found |= {f"{x}:0": before[x] for x in fetching.watched_variables if x in before}
            found |= {name: feeds[name] for name in feeds if needs.watches(node_of(name), name)}
        return {name: to_array(value) for name, value in found.items()}


def _is_scalar(value: Any) -> bool:
    return getattr(value, "size", 0) == 1
