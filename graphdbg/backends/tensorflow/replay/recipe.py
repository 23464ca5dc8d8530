"""Makes the run of a function's call or of an eager step, by a replay."""

from collections.abc import Mapping
from functools import cached_property
from typing import Protocol

from graphdbg.backends.protocol import Replaced
from graphdbg.backends.shared import keras
from graphdbg.backends.shared.stacks import graph_with_sources, stack_at
from graphdbg.backends.tensorflow.check.scaling import mark_skipped
from graphdbg.backends.tensorflow.graph.plan import Plan
from graphdbg.backends.tensorflow.integrations import tf_data
from graphdbg.backends.tensorflow.replay.interpreter import Replay
from graphdbg.backends.tensorflow.replay.kept import KeptValues
from graphdbg.backends.tensorflow.replay.kernels import Kernels
from graphdbg.backends.tensorflow.replay.layout import laid_out
from graphdbg.backends.tensorflow.replay.session_recipe import (
    READ_AFTER_A_FAILURE,
    failure_of,
    notes_on,
    replayed,
    with_draws_that_show,
)
from graphdbg.model.graph import Node
from graphdbg.model.run import Failure, Run, RunBuilder, Skipped, names_a_fault
from graphdbg.model.values import Array

_TIMED = (
    "The times are those of each op on its own, in a replay. The real call fuses and overlaps them."
)


class Kept(Protocol):
    error: Exception | None
    skipped: Skipped | None
    complete: object
    """If every value was kept, an object that stands for the way in which that was done."""

    @property
    def plan(self) -> Plan: ...

    def evidence(self) -> KeptValues: ...

    def feeds(self) -> Mapping[str, Array]: ...

    def position(self) -> keras.Position: ...

    def notes(self) -> tuple[str, ...]: ...

    def sources(self) -> Mapping[str, tf_data.Source]:
        """By node, the pipeline that a feed or an iterator comes from."""


class EagerRecipe:
    def __init__(self, kept: Kept, is_timed: bool) -> None:
        self._kept, self._is_timed = kept, is_timed

    @cached_property
    def _evidence(self) -> KeptValues:
        return self._kept.evidence()

    def replay(self, replaced: Replaced) -> Run:
        return replayed(self._kept.plan, self._evidence, self._kept.feeds(), replaced)

    def run(self, thorough: bool) -> Run:
        kept, plan = self._kept, self._kept.plan
        if self._is_timed and kept.error is None:
            return self._timed()
        replay, builder = self._replayed
        failure = failure_of(kept.error, plan.program, replay) if kept.error and replay else None
        run = builder.build(plan.graph, plan.fetch_names, kept.feeds(), failure, notes_on(replay))
        run.notes += (READ_AFTER_A_FAILURE,) * bool(
            failure and self._evidence.failed and plan.variables.written
        )
        run.unreproduced = tuple(dict.fromkeys(replay.ledger.unreproduced if replay else ()))
        run.step, run.position = kept.position()
        if run.non_finite:
            run.graph = tf_data.with_sources(run.graph, kept.sources())
            run.notes += kept.notes()
        mark_skipped(run, kept.skipped)
        if kept.error and failure and failure.node is None:
            _add_the_raise(run, kept.error, failure)
        return run

    @cached_property
    def _replayed(self) -> tuple[Replay | None, RunBuilder]:
        kept, program = self._kept, self._kept.plan.program
        is_complete = kept.complete and not kept.error
        builder = laid_out(kept.complete, program, self._evidence) if is_complete else None
        return (None, builder) if builder else with_draws_that_show(program, self._evidence)

    def _timed(self) -> Run:
        plan, kernels = self._kept.plan, Kernels(is_timed=True)
        Replay(plan.program, self._evidence, compute=True, replaced={}, kernels=kernels).run()
        run = RunBuilder().build(plan.graph, plan.fetch_names, self._kept.feeds(), notes=[_TIMED])
        run.timings = kernels.timings
        return run


def _add_the_raise(run: Run, error: Exception, failure: Failure) -> None:
    """Python code, or an eager op, of which no callback tells."""
    is_about_a_fault = names_a_fault(failure.message) or isinstance(error, AssertionError)
    last = [run.records[order].tensor_name for order in run.non_finite][-1:] * is_about_a_fault
    node = Node("(raise)", "Python", tuple(last), stack=stack_at(error))
    run.graph = graph_with_sources([*run.graph.nodes.values(), node], run.graph.translation)
    run.error = failure._replace(node=node.name)
