"""What can be told of a call on a TensorFlow session without a replay."""

import threading
from collections.abc import Callable, Mapping

from graphdbg.backends.modes import Mode
from graphdbg.backends.protocol import UNCERTAIN, Faults, Recipe
from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.intercept.session.captured import Captured
from graphdbg.backends.tensorflow.replay.kernels import to_array
from graphdbg.model.graph import node_of
from graphdbg.model.values import Array, faults_in


class SessionCheck:
    def __init__(self, captured: Captured, recipe: Recipe, mode: Mode) -> None:
        self._captured, self._recipe, self._mode = captured, recipe, mode

    def suspects(self) -> Faults:
        captured = self._captured
        faults = {**captured.result_faults, **captured.state_faults, **captured.row_faults}
        if captured.skipped and captured.skipped.needs_a_look:
            faults["LossScaleOptimizer"] = UNCERTAIN
        return {**captured.sightings, **faults}

    def all_finite(self) -> bool:
        return self._captured.is_all_finite

    def watched(self) -> Mapping[str, Array]:
        captured, mode, strategy = self._captured, self._mode, self._captured.strategy
        pairs = zip(captured.flat.fetches, captured.results, strict=True)
        found = {tensor.name: value for tensor, value in pairs if getattr(value, "size", 0) == 1}
        if strategy and mode.watch:
            before, feeds = captured.read_before, captured.flat.feeds()
            found |= {name: captured.values[k] for name, k in strategy.watched_fetches.items()}
            found |= {f"{n}:0": before[n] for n in strategy.watched_variables if n in before}
            found |= {name: feeds[name] for name in feeds if mode.watches(node_of(name), name)}
            if strategy.watches_a_body:
                found |= mode.watched_in(self._recipe.run(thorough=False))
        return {name: to_array(value) for name, value in found.items()}

    def late_check(self) -> Callable[[bool], Faults] | None:
        captured = self._captured
        if captured.strategy is None or captured.error is not None:
            return None
        if captured.state_check_waits or captured.plan.variables.schedule.leaves_some:
            return _LateCheck(captured)
        return None


class _LateCheck:
    """Checks the variables that the call wrote on the next call's copy of them, and at the end."""

    def __init__(self, captured: Captured) -> None:
        self._captured = captured
        self._is_due = captured.state_check_waits
        self._following: Captured | None = None
        if self._is_due:
            captured.runner.awaiting[threading.get_ident()] = self._follow

    def _follow(self, following: Captured) -> None:
        self._following = following if self._is_due else None

    def __call__(self, at_the_end: bool) -> Faults:
        captured, following = self._captured, self._following
        runner, schedule = captured.runner, captured.plan.variables.schedule
        if private.is_closed(runner.session):
            return {}
        if at_the_end:
            return captured.faults_of(schedule.written)
        if not self._is_due:
            return {}
        self._is_due, self._following = False, None
        is_alike = following and following.strategy is captured.strategy
        if is_alike and following and following.snapshot and following.snapshot.is_finite:
            return {}
        seen = following.state_before if following else {}
        unseen = tuple(name for name in schedule.each_run if name not in seen)
        state = seen | runner.read(captured.plan, unseen, lasting=False)[0]
        faults = faults_in({name: state[name] for name in schedule.each_run if name in state})
        if faults:
            captured.state_after = {name: to_array(value) for name, value in state.items()}
        return faults
