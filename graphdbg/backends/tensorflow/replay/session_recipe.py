"""Makes the run of a call on a TensorFlow session, from what was kept of it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from graphdbg.backends.protocol import Replaced
from graphdbg.backends.shared.stacks import graph_with_sources
from graphdbg.backends.tensorflow.check.scaling import mark_skipped
from graphdbg.backends.tensorflow.graph.instructions import OpRole
from graphdbg.backends.tensorflow.graph.plan import Plan
from graphdbg.backends.tensorflow.graph.program import Program
from graphdbg.backends.tensorflow.graph.variables import FULL_CHECK_EVERY
from graphdbg.backends.tensorflow.intercept.session import profile
from graphdbg.backends.tensorflow.intercept.session.captured import Captured
from graphdbg.backends.tensorflow.intercept.session.debug_watches import instruction_for
from graphdbg.backends.tensorflow.replay.interpreter import Replay
from graphdbg.backends.tensorflow.replay.kept import KeptValues
from graphdbg.backends.tensorflow.replay.kernels import to_array
from graphdbg.backends.tensorflow.replay.layout import laid_out
from graphdbg.model.graph import SOURCE
from graphdbg.model.run import Failure, Run, RunBuilder
from graphdbg.model.values import Array, all_finite, faults_in

_MOST_DRAWS = 20  # of random numbers that were not kept, in search of some that show the fault
_LATE = (
    f"The optimizer's own state and large tables are checked every {FULL_CHECK_EVERY} runs, so a "
    "fault that shows only there may be a few runs older."
)
_SPARED = (
    "This op-by-op replay has a NaN or infinity where the real call had none. A fused kernel, such "
    "as a dense layer's with its ReLU, can drop one. Results and variables have their real values."
)
_STALE = "the real run, since this op must not run twice"
READ_AFTER_A_FAILURE = "Variables were read after the failure, and may be partly updated."
_FAILED_NODE = re.compile(r"\{\{node ([^} ]+)\}\}")
_WORDY_PARTS = re.compile(
    r"Graph execution error:\s*|Detected at node .*?\nNode: '[^\n]*'\n"
    r"|\s*\[\[\{\{node [^} ]+\}\}\]\]|\s*Original stack trace for .*",
    re.DOTALL,
)


class SessionRecipe:
    def __init__(self, captured: Captured) -> None:
        self._captured = captured
        self._replay: Replay | None = None

    @cached_property
    def _kept(self) -> KeptValues:
        captured = self._captured
        known = dict(zip(captured.names, map(to_array, captured.values), strict=True))
        evidence = KeptValues(
            known=known | captured.flat.feeds(),
            before=captured.state_before,
            uninitialized=captured.uninitialized,
            tape=captured.taped,
            suspects=set(captured.result_faults),
            failed=captured.error is not None or captured.strategy is None,
            may_redraw=bool(captured.strategy and captured.strategy.checks_rows),
        )
        if evidence.failed:
            values, uninitialized = captured.runner.read(captured.plan, self._unread)
            evidence.before = values | evidence.before
            evidence.uninitialized = evidence.uninitialized | uninitialized
        return evidence

    @property
    def _unread(self) -> tuple[str, ...]:
        captured = self._captured
        declared = captured.plan.variables.declarations
        return tuple(name for name in declared if name not in captured.state_before)

    def replay(self, replaced: Replaced) -> Run:
        captured = self._captured
        return replayed(captured.plan, self._kept, captured.flat.feeds(), replaced)

    def run(self, thorough: bool) -> Run:
        captured, strategy = self._captured, self._captured.strategy
        if captured.error is not None or strategy is None:
            return self._failed_run()
        plan, variables = captured.plan, captured.plan.variables
        if strategy.is_timed:
            run = self._built(RunBuilder(), [])
            run.timings = profile.timings(plan.program, captured.trace)
            return run
        evidence = self._kept
        evidence.after = captured.state_after or evidence.after
        if (thorough or variables.are_small or captured.state_faults) and not evidence.after:
            evidence.after = captured.runner.read(plan, variables.written)[0]
        inner = captured.inner_values
        is_known = inner is not None or not strategy.recomputes
        builder = (
            laid_out(strategy, plan.program, replace(evidence, tape=inner or {}))
            if is_known
            else None
        )
        builder = builder or self._recomputed()
        run = self._built(builder, notes_on(self._replay))
        run.unreproduced = (
            tuple(dict.fromkeys(self._replay.ledger.unreproduced)) if self._replay else ()
        )
        if (
            variables.schedule.leaves_some
            and faults_in(evidence.after).keys() - evidence.before.keys()
            and not captured.row_faults
        ):
            run.notes += (_LATE,)
        if captured.is_all_finite and all_finite(evidence.after.values()):
            run.counted = {}
        mark_skipped(run, captured.skipped)
        return run

    def _built(self, builder: RunBuilder, notes: list[str], failure: Failure | None = None) -> Run:
        plan, feeds = self._captured.plan, self._captured.flat.feeds()
        return builder.build(plan.graph, plan.fetch_names, feeds, failure, notes)

    def _recomputed(self) -> RunBuilder:
        if self._replay is not None:
            return self._replay.with_state()
        self._replay, builder = with_draws_that_show(self._captured.plan.program, self._kept)
        return builder

    def _failed_run(self) -> Run:
        plan, evidence = self._captured.plan, self._kept
        notes = ["A failed run returns nothing, so these values were recomputed from its inputs."]
        if evidence.before.keys() & set(self._unread) & set(plan.variables.written):
            notes.append(READ_AFTER_A_FAILURE)
        replay = Replay(plan.program, evidence, compute=True).run()
        error = self._captured.error
        failure = error and failure_of(error, plan.program, replay)
        return self._built(replay.ledger.builder, [*notes, *notes_on(replay)], failure)


def with_draws_that_show(program: Program, evidence: KeptValues) -> tuple[Replay, RunBuilder]:
    """Random numbers that were not kept are drawn again, until the replay shows the fault."""
    for _ in range(_MOST_DRAWS):
        replay = Replay(program, evidence, compute=True).run()
        builder = replay.with_state()
        if not (replay.redrawn and replay.ledger.unreproduced):
            break
    return replay, builder


def replayed(
    plan: Plan, evidence: KeptValues, feeds: Mapping[str, Array], replaced: Replaced
) -> Run:
    replay = Replay(plan.program, evidence, compute=True, replaced=replaced).run()
    failed = replay.failures[0].name if replay.failures else None
    notes = notes_on(replay)
    graph = plan.graph
    if stale := [each.name for each in plan.external_after(replaced.keys())]:
        notes.append(f"The change stops at {', '.join(stale)}, which must not run twice.")
        nodes = [
            x._replace(attrs={**x.attrs, SOURCE: _STALE}) if x.name in stale else x
            for x in graph.nodes.values()
        ]
        graph = graph_with_sources(nodes, graph.translation)
    failure = Failure("OpError", "the op fails", failed) if failed else None
    return replay.ledger.builder.build(graph, plan.fetch_names, feeds, failure, notes)


def failure_of(error: Exception, program: Program, replay: Replay) -> Failure:
    message = getattr(error, "message", str(error))
    by_runtime_name = {each.runtime_name: each for each in program}
    named = (instruction_for(name, by_runtime_name) for name in _FAILED_NODE.findall(message))
    failed = next(filter(None, named), None)
    if replay.failures and (failed is None or failed.bodies or failed.role is OpRole.ROUTE):
        failed = replay.failures[0]
    brief = _WORDY_PARTS.sub("", message).strip()
    return Failure(type(error).__name__, brief, failed.name if failed else None)


def notes_on(replay: Replay | None) -> list[str]:
    if replay is None or not replay.redrawn:
        return [_SPARED] if replay and replay.ledger.spared else []
    names = ", ".join(dict.fromkeys(replay.redrawn))
    return [f"The random numbers of {names} were not kept, and were drawn anew."]
