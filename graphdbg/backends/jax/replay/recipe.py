"""Makes the run of a call from a replay, and holds that against the call's real results."""

import re
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from graphdbg.backends.jax import arrays, private
from graphdbg.backends.jax.graph import state
from graphdbg.backends.jax.graph.flatten import CALLBACKS
from graphdbg.backends.jax.graph.instructions import Instruction, Value
from graphdbg.backends.jax.graph.outline import Outline
from graphdbg.backends.jax.replay.partial_replay import PartialReplay
from graphdbg.backends.jax.replay.runner import Replay
from graphdbg.backends.jax.replay.saved_call import SavedCall
from graphdbg.backends.needs import Needs
from graphdbg.backends.outcome import Replaced
from graphdbg.backends.rules.raised import with_raise
from graphdbg.backends.rules.reconcile import reconcile
from graphdbg.model.errors import describe
from graphdbg.model.graph import MAKES_A_MASK, ONLY_COMPILED, Graph, Kind, Schema
from graphdbg.model.probe import Values
from graphdbg.model.run import Failure, Run
from graphdbg.model.values import Array

_FULL_PRECISION = re.compile(r"\b(HIGHEST|F32_F32_F32)\b")
_STEP_COUNTERS = ("step", "iteration")
_WHY_IT_DIFFERS = "Compiled ops are fused, and round differently from single ones."
_OLD_ANSWERS = "Callbacks were not called again: each gave what it had given in the real run."
_TIMED = "The ops were timed one by one, in a replay. Compiled and fused, they take less time."


class JaxRecipe:
    def __init__(self, saved: SavedCall, needs: Needs, error: Exception | None) -> None:
        self._saved, self._needs, self._error = saved, needs, error
        self._run: Run | None = None

    def run(self, thorough: bool) -> Run:
        if self._run is None:
            with self._on_its_device():
                self._run = self._timed() if self._needs.timings else self._as_it_was()
        return self._run

    def replay(self, replaced: Replaced) -> Run:
        with self._on_its_device():
            return self._replayed(replaced)[0]

    def values(self, replaced: Replaced, names: Collection[str], width: int | None) -> Values:
        saved = self._saved
        saved.outline.name_instructions()
        with self._on_its_device():
            replay = PartialReplay(saved.outline, saved.answers, replaced, names, width)
            return replay.values(saved.arguments())

    def _on_its_device(self) -> ExitStack:
        return private.on_our_own(self._saved.outline.has_x64, self._saved.devices[0])

    def _timed(self) -> Run:
        self._replayed({})  # which compiles each op
        run, replay = self._replayed({})
        return Run(run.graph, [], run.load, run.fetches, timings=replay.timings, notes=(_TIMED,))

    def _as_it_was(self) -> Run:
        run, replay = self._replayed({})
        if self._error:
            node = run.error.node if run.error else None
            if self._saved.outline.is_eager and node is None:
                return with_raise(replace(run, error=None), self._error)
            # JAX buries the words of a callback's error in a whole traceback.
            is_buried = run.error and node and run.graph.nodes[node].op_type in CALLBACKS
            message = run.error.message if run.error and is_buried else str(self._error)
            return replace(run, error=Failure(type(self._error).__name__, message, node))
        pairs = zip(self._saved.outline.results, self._saved.real_results(), strict=True)
        shown = {Value(x).name: _on_host(y) for x, y in pairs if y is not None}
        real = {name: value for name, value in shown.items() if value is not None}
        run = reconcile(run, real, _WHY_IT_DIFFERS if replay.has_ended else "")
        if run.unreproduced and replay.has_ended:
            nodes = (
                run.graph.node(x)._replace(attrs={ONLY_COMPILED: True}) for x in run.unreproduced
            )
            run = replace(run, graph=run.graph.with_nodes(nodes))
        return run

    def _replayed(self, replaced: Replaced) -> tuple[Run, Replay]:
        outline = self._saved.outline
        outline.name_instructions()
        replay = Replay(outline, self._saved.answers, replaced, keeps_all=self._needs.waits)
        notes, failure = [], None
        try:
            replay.run(self._saved.arguments())
        except Exception as error:
            node = replay.current.name if replay.current else None
            if replaced or self._error:
                failure = Failure(type(error).__name__, str(error), node)
            else:
                notes.append(f"The replay ended at {node or 'once'}: {describe(error)}.")
        replay.note_results(are_expected=not (replaced or self._error))
        if replay.has_called_back and replaced:
            notes.append(_OLD_ANSWERS)
        fetches = [Value(each).name for each in outline.results if each not in outline.writes]
        given = dict(zip(outline.arguments, replay.builder.values, strict=False))
        feeds = {
            Value(x).name: y for x, y in given.items() if x.kind is Kind.FEED and y is not None
        }
        place = outline.loss_scale
        scale = None if place is None else given.get(outline.arguments[place])
        run = replay.builder.build(
            _marked(outline, replay, self._saved.devices[0].platform),
            fetches,
            feeds,
            failure,
            [*self._saved.notes, *notes],
            loss=outline.name_of_loss,
            batch=outline.batch,
            loss_scale=None if scale is None else float(scale),
            position=self._saved.position,
            step=_step_of(outline, replay),
        )
        return run, replay


def _marked(outline: Outline, replay: Replay, platform: str) -> Graph:
    """The graph, with the products that round to TF32, and the arguments that are masks."""
    graph = outline.graph
    coarse = filter(_may_use_tf32, outline.inner) if platform == "gpu" else ()
    marked = [graph.node(each.name)._replace(schema=Schema(tags=("tf32",))) for each in coarse]
    for place, argument in enumerate(outline.arguments[: len(replay.builder.records)]):
        if argument.kind is Kind.FEED and (counts := replay.builder.faults(place)):
            users = [each.instruction for each in outline.users.get(Value(argument), ())]
            if state.is_a_start_value(users, counts):
                marked.append(graph.node(argument.name)._replace(attrs={MAKES_A_MASK: True}))
    return graph.with_nodes(marked) if marked else graph


def _may_use_tf32(op: Instruction) -> bool:
    """On a GPU, that is the default for float32."""
    if op.op_type not in ("dot_general", "conv_general_dilated"):
        return False
    is_exact = _FULL_PRECISION.search(str(op.attrs["precision"]))
    return op.inputs[0].aval.dtype in ("float32", "complex64") and not is_exact


def _on_host(value: Any) -> Array | None:
    return arrays.shown(arrays.on_host(value)) if arrays.is_whole(value) else arrays.own_part(value)


def _step_of(outline: Outline, replay: Replay) -> int | None:
    for result, written in outline.writes.items():
        aval, value = result.avals[0], replay.result(result)
        is_a_counter = not aval.shape and "int" in str(aval.dtype) and value is not None
        if is_a_counter and written.name.rpartition("/")[2] in _STEP_COUNTERS:
            return int(value)
    return None
