"""Makes the run of a call from a replay, and holds that against the call's real results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphdbg.backends.jax import arrays, private
from graphdbg.backends.jax.graph.instructions import Value
from graphdbg.backends.jax.graph.outline import Outline
from graphdbg.backends.jax.intercept.callbacks import Answer
from graphdbg.backends.jax.replay.runner import Replay
from graphdbg.backends.protocol import Replaced
from graphdbg.model.errors import describe
from graphdbg.model.graph import ONLY_COMPILED, Kind
from graphdbg.model.run import Failure, Run
from graphdbg.model.values import is_finite

_STEP_COUNTERS = ("step", "iteration")
_ONLY_COMPILED = (
    "The fault appears only when the function is compiled. Op by op, with the same arguments, "
    "these results are finite."
)
_ONLY_OP_BY_OP = (
    "Op by op, {} is not finite. The compiled function gave a finite value, which is the one shown."
)
_OLD_ANSWERS = "Callbacks were not called again: each gave what it had given in the real run."
_TIMED = "The ops were timed one by one, in a replay. Compiled and fused, they take less time."


@dataclass
class JaxRecipe:
    outline: Callable[[], Outline]
    given: Callable[[], Sequence[Any]]
    real_results: Callable[[], Sequence[Any]] | None
    has_x64: bool
    answers: Sequence[Answer] = ()
    error: BaseException | None = None
    is_timed: bool = False
    position: str = ""
    amend: Callable[[Run], None] | None = None
    """Adds what the call's check has found out."""
    _run: Run | None = field(default=None, init=False)

    def run(self, thorough: bool) -> Run:
        if self._run is None:
            self._run = self._timed() if self.is_timed else self._made({}, self.real_results)[0]
            if self.amend:
                self.amend(self._run)
        return self._run

    def replay(self, replaced: Replaced) -> Run:
        return self._made(replaced, None)[0]

    def _timed(self) -> Run:
        self._made({}, None)  # which compiles each op
        run, replay = self._made({}, None)
        return Run(run.graph, [], run.load, run.fetches, timings=replay.timings, notes=(_TIMED,))

    def _made(
        self, replaced: Replaced, real_results: Callable[[], Sequence[Any]] | None
    ) -> tuple[Run, Replay]:
        with private.on_our_own(self.has_x64):
            outline = self.outline()
            graph, replay = outline.graph, Replay(outline, self.answers, replaced)
            notes, failure = [], None
            try:
                replay.run(self.given())
            except Exception as error:
                node = replay.current.name if replay.current else None
                if replaced or self.error:
                    failure = Failure(type(error).__name__, str(error), node)
                else:
                    notes.append(f"The replay ended at {node or 'once'}: {describe(error)}.")
            if self.error and not replaced:
                node = failure.node if failure else None
                failure = Failure(type(self.error).__name__, str(self.error), node)
            is_whole = not notes
            real = real_results() if real_results else [None] * len(outline.results)
            unreproduced = _add_results(outline, replay, real, notes)
        if unreproduced and is_whole:
            notes.append(_ONLY_COMPILED)
            nodes = map(graph.node, unreproduced)
            graph = graph.with_nodes(x._replace(attrs={ONLY_COMPILED: True}) for x in nodes)
        notes += [_OLD_ANSWERS] * (replay.has_called_back and bool(replaced))
        recording = replay.recording
        fetches = [Value(each).name for each in outline.results if each not in outline.writes]
        pairs = zip(outline.arguments, recording.values, strict=False)
        feeds = {Value(x).name: y for x, y in pairs if x.kind is Kind.FEED and y is not None}
        run = recording.build(graph, fetches, feeds, failure, notes)
        run.counted, run.summaries = recording.counted, recording.summaries
        run.unreproduced, run.position, run.step = unreproduced, self.position, _step_of(run)
        return run, replay


def _add_results(
    outline: Outline, replay: Replay, real: Sequence[Any], notes: list[str]
) -> tuple[str, ...]:
    """Returns those whose fault the replay has not shown."""
    unreproduced, cured = [], []
    for result, value in zip(outline.results, real, strict=True):
        replayed = replay.result(result)
        if value is not None:
            value = arrays.on_host(value) if arrays.is_whole(value) else arrays.own_part(value)
        if value is not None and Value(result).holds_floats:
            is_bad, was_bad = replayed is not None and not is_finite(replayed), not is_finite(value)
            unreproduced += [Value(result).name] * (was_bad and not is_bad)
            cured += [result.name] * (is_bad and not was_bad)
            value = replayed if is_bad and was_bad else value  # so that the elements agree
        if (value := replayed if value is None else value) is not None:
            replay.note_result(result, value)
    notes += [_ONLY_OP_BY_OP.format(name) for name in cured[:1]]
    return tuple(unreproduced)


def _step_of(run: Run) -> int | None:
    for name, (*_, last) in run.writes.items():
        if name.rpartition("/")[2] in _STEP_COUNTERS and last.shape == () and "int" in last.dtype:
            return int(run.value(last))
    return None
