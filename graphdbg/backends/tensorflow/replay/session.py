"""Makes the run of a call on a TensorFlow session."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from graphdbg.backends.tensorflow.check.session import SessionCheck
from graphdbg.backends.tensorflow.graph.plan import Plan
from graphdbg.backends.tensorflow.graph.variables import FULL_CHECK_EVERY
from graphdbg.backends.tensorflow.intercept.session import profile
from graphdbg.backends.tensorflow.intercept.session.captured import Captured
from graphdbg.backends.tensorflow.replay.layout import laid_out
from graphdbg.backends.tensorflow.replay.ledger import KeptValues
from graphdbg.backends.tensorflow.replay.recipe import READ_AFTER_A_FAILURE, BaseRecipe
from graphdbg.model.run import Run, RunBuilder, RunFacts
from graphdbg.model.values import Array, all_finite, faults_in

_LATE = (
    f"The optimizer's own state and large tables are checked every {FULL_CHECK_EVERY} runs, so a "
    "fault that shows only there may be a few runs older."
)
_RECOMPUTED = "A failed run returns nothing, so these values were recomputed from its inputs."


class SessionRecipe(BaseRecipe):
    def __init__(self, captured: Captured, check: SessionCheck, error: Exception | None) -> None:
        super().__init__(captured.needs, error)
        self._captured, self._check = captured, check

    @property
    def _plan(self) -> Plan:
        return self._captured.plan

    def _feeds(self) -> Mapping[str, Array]:
        return self._captured.flat.feeds()

    def _dead_ends(self) -> Sequence[str]:
        return self._check.findings.dead_ends()

    def _facts(self) -> RunFacts:
        facts, before = super()._facts(), self._kept.before
        if "global_step" in self._plan.variables.written and "global_step" in before:
            facts["step"] = int(before["global_step"]) + 1
        return facts

    def _gather(self) -> KeptValues:
        captured, fetching = self._captured, self._captured.fetching
        kept = KeptValues(
            known=captured.known,
            before=captured.state_before,
            uninitialized=captured.uninitialized,
            executions=captured.logged,
            suspects=set(self._check.result_faults),
            failed=self._error is not None or fetching is None,
            may_redraw=bool(fetching and fetching.checks_rows),
        )
        if kept.failed:
            values, uninitialized = captured.runner.read(captured.plan, self._unread)
            kept.before = values | kept.before
            kept.uninitialized = kept.uninitialized | uninitialized
        return kept

    @property
    def _unread(self) -> tuple[str, ...]:
        declared, before = self._plan.variables.declarations, self._captured.state_before
        return tuple(name for name in declared if name not in before)

    def run(self, thorough: bool) -> Run:
        captured, fetching, kept = self._captured, self._captured.fetching, self._kept
        if self._error is not None or fetching is None:
            return self._failed_run()
        program, variables, check = self._plan.program, self._plan.variables, self._check
        if fetching.is_timed:
            return self._built(RunBuilder(), None, timings=profile.timings(program, captured.trace))
        kept.after = check.state_after or kept.after
        if (thorough or variables.are_small or check.findings.state) and not kept.after:
            kept.after = captured.runner.read(captured.plan, variables.written)[0]
        inner, builder, replay = captured.inner_values, None, None
        if inner is not None or not fetching.recomputes:
            builder = laid_out(fetching, program, replace(kept, executions=inner or {}))
        if builder is None:
            replay = self._replay
            builder = replay.with_state()
        is_clean = not self._needs.exact and check.is_all_finite and all_finite(kept.after.values())
        facts = RunFacts(counted={}) if is_clean else RunFacts()
        return self._built(builder, replay, [_LATE] if self._may_be_late() else [], **facts)

    def _may_be_late(self) -> bool:
        kept = self._kept
        return bool(
            self._plan.variables.schedule.leaves_some
            and faults_in(kept.after).keys() - kept.before.keys()
            and not self._check.row_faults
        )

    def _failed_run(self) -> Run:
        notes = [_RECOMPUTED]
        if self._kept.before.keys() & set(self._unread) & set(self._plan.variables.written):
            notes.append(READ_AFTER_A_FAILURE)
        return self._built(self._replay.ledger.builder, self._replay, notes)
