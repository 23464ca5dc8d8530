"""Makes a call's run from what was kept of it. Sessions and eager code each supply that."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Unpack

from graphdbg.backends.needs import Needs
from graphdbg.backends.outcome import Replaced
from graphdbg.backends.rules.raised import with_raise
from graphdbg.backends.rules.reconcile import Agreement, with_verdicts
from graphdbg.backends.shared import keras
from graphdbg.backends.shared.stacks import graph_with_sources
from graphdbg.backends.tensorflow.graph.instructions import OpRole, instruction_for
from graphdbg.backends.tensorflow.graph.plan import Plan
from graphdbg.backends.tensorflow.graph.training import loss_facts
from graphdbg.backends.tensorflow.integrations import tf_data
from graphdbg.backends.tensorflow.replay.interpreter import Replay
from graphdbg.backends.tensorflow.replay.kernels import Kernels
from graphdbg.backends.tensorflow.replay.layout import laid_out
from graphdbg.backends.tensorflow.replay.ledger import KeptValues
from graphdbg.model.graph import SOURCE
from graphdbg.model.run import Failure, Run, RunBuilder, RunFacts
from graphdbg.model.values import Array

READ_AFTER_A_FAILURE = "Variables were read after the failure, and may be partly updated."
_MOST_DRAWS = 20
_FUSED = "A fused kernel, such as a dense layer's with its ReLU, can drop a NaN."
_STALE = "the real run, since this op must not run twice"
_FAILED_NODE = re.compile(r"\{\{node ([^} ]+)\}\}")
_WORDY_PARTS = re.compile(
    r"Graph execution error:\s*|Detected at node .*?\nNode: '[^\n]*'\n"
    r"|\s*\[\[\{\{node [^} ]+\}\}\]\]|\s*Original stack trace for .*",
    re.DOTALL,
)
_TIMED = (
    "The times are those of each op on its own, in a replay. The real call fuses and overlaps them."
)


class BaseRecipe(ABC):
    def __init__(self, needs: Needs, error: Exception | None) -> None:
        self._needs, self._error = needs, error

    @property
    @abstractmethod
    def _plan(self) -> Plan: ...

    @abstractmethod
    def _gather(self) -> KeptValues: ...

    @abstractmethod
    def _feeds(self) -> Mapping[str, Array]: ...

    @abstractmethod
    def _dead_ends(self) -> Sequence[str]:
        """The bad tensors that reach no result, such as the gradients of a skipped update."""

    @cached_property
    def _kept(self) -> KeptValues:
        return self._gather()

    @cached_property
    def _replay(self) -> Replay:
        """Random numbers that were not kept are drawn again, until the replay shows the fault."""
        keeps_all = self._needs.keep or self._needs.waits
        for _ in range(_MOST_DRAWS):
            replay = Replay(self._plan.program, self._kept, compute=True, keeps_all=keeps_all).run()
            replay.with_state()
            if not (replay.redrawn and Agreement.ONLY_REAL in replay.ledger.verdicts.values()):
                break
        return replay

    def replay(self, replaced: Replaced) -> Run:
        plan = self._plan
        replay = Replay(plan.program, self._kept, compute=True, replaced=replaced).run()
        graph, notes = plan.graph, _notes_on(replay)
        if stale := [each.name for each in plan.external_after(replaced.keys())]:
            notes.append(f"The change stops at {', '.join(stale)}, which must not run twice.")
            nodes = [
                x._replace(attrs={**x.attrs, SOURCE: _STALE}) if x.name in stale else x
                for x in graph.nodes.values()
            ]
            graph = graph_with_sources(nodes, graph.translation)
        failed = replay.failures[0].name if replay.failures else None
        failure = Failure("OpError", "the op fails", failed) if failed else None
        fetches, facts = self._fetches(replay.ledger.builder), self._facts()
        return replay.ledger.builder.build(graph, fetches, self._feeds(), failure, notes, **facts)

    def _built(
        self,
        builder: RunBuilder,
        replay: Replay | None,
        notes: Sequence[str] = (),
        **facts: Unpack[RunFacts],
    ) -> Run:
        """`replay` is the one that filled the builder, if it took one."""
        failure = self._failure(self._error, replay) if self._error and replay else None
        fetches, notes = self._fetches(builder), [*notes, *_notes_on(replay)]
        all_facts = self._facts() | facts
        run = builder.build(self._plan.graph, fetches, self._feeds(), failure, notes, **all_facts)
        if replay is None:
            return run
        return with_verdicts(run, replay.ledger.verdicts, "" if replay.redrawn else _FUSED)

    def _fetches(self, builder: RunBuilder) -> list[str]:
        dead_ends = self._dead_ends()
        recorded = {each.tensor_name for each in builder.records} if dead_ends else set()
        found = [*self._plan.fetch_names, *(name for name in dead_ends if name in recorded)]
        return list(dict.fromkeys(found))

    def _facts(self) -> RunFacts:
        facts = loss_facts(self._plan.program, self._plan.differentiated, self._loss_scale())
        facts["batch"] = {name: None for name, value in self._feeds().items() if value.ndim}
        return facts

    def _loss_scale(self) -> float | None:
        scales = [self._kept.before.get(name) for name in self._plan.scales]
        return float(scales[0]) if len(scales) == 1 and scales[0] is not None else None

    def _failure(self, error: Exception, replay: Replay) -> Failure:
        message = getattr(error, "message", str(error))
        by_runtime_name = {each.runtime_name: each for each in self._plan.program}
        named = (instruction_for(name, by_runtime_name) for name in _FAILED_NODE.findall(message))
        failed = next(filter(None, named), None)
        if replay.failures and (failed is None or failed.bodies or failed.role is OpRole.ROUTE):
            failed = replay.failures[0]
        brief = _WORDY_PARTS.sub("", message).strip()
        return Failure(type(error).__name__, brief, failed.name if failed else None)


class EagerRecipe(BaseRecipe):
    @abstractmethod
    def _position(self) -> keras.Position: ...

    @abstractmethod
    def _sources(self) -> Mapping[str, tf_data.Source]:
        """By node, the pipeline that a feed or an iterator comes from."""

    @abstractmethod
    def _notes_on_a_fault(self) -> Sequence[str]: ...

    def _layout_key(self) -> object:
        """If every value was kept, an object that stands for the way in which that was done."""
        return None

    def run(self, thorough: bool) -> Run:
        plan, error = self._plan, self._error
        if self._needs.timings and error is None:
            kernels = Kernels(is_timed=True)
            Replay(plan.program, self._kept, compute=True, replaced={}, kernels=kernels).run()
            return self._built(RunBuilder(), None, [_TIMED], timings=kernels.timings)
        key = None if error else self._layout_key()
        if key and (builder := laid_out(key, plan.program, self._kept)):
            run = self._built(builder, None)
        else:
            notes = [READ_AFTER_A_FAILURE] if self._kept.failed and plan.variables.written else []
            run = self._built(self._replay.ledger.builder, self._replay, notes)
        if run.non_finite:
            graph = tf_data.with_sources(run.graph, self._sources())
            notes = [*run.notes, *self._notes_on_a_fault()]
            run = replace(run, graph=graph, notes=tuple(notes), counted=run.non_finite)
        if error and run.error and run.error.node is None:  # Python code, or an eager op
            return with_raise(run, error)
        return run

    def _facts(self) -> RunFacts:
        facts, position = super()._facts(), self._position()
        facts["step"], facts["position"] = position
        if position.text:  # Keras' own loops put the batch first
            facts["batch"] = dict.fromkeys(facts["batch"], 0)
        return facts


def _notes_on(replay: Replay | None) -> list[str]:
    if replay is None or not replay.redrawn:
        return []
    names = ", ".join(dict.fromkeys(replay.redrawn))
    return [f"The random numbers of {names} were not kept, and were drawn anew."]
