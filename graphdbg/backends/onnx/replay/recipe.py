"""Makes the run of a call, from what the twin gives for the same feeds."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from graphdbg.backends.execution import Trouble
from graphdbg.backends.onnx.replay.passes import advice_on_passes
from graphdbg.backends.onnx.values import arrays_in, difference
from graphdbg.backends.outcome import Replaced, one_value_each
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.run import Failure, Run, RunBuilder
from graphdbg.model.values import Array, all_finite

if TYPE_CHECKING:
    from graphdbg.backends.onnx.intercept.call import SessionCall

_TIMED = "The times are from a second session, with graph optimization off."


class OnnxRecipe:
    def __init__(self, call: "SessionCall", error: Exception | None) -> None:
        self._call, self._needs, self._results = call, call.needs, call.results
        self._failure = Failure(type(error).__name__, str(error).strip(), None) if error else None
        self._run: Run | None = None

    def run(self, thorough: bool) -> Run:
        if self._run is None:
            is_timed = self._needs.timings and self._failure is None
            self._run = self._timed() if is_timed else self._captured({})
        return self._run

    def _timed(self) -> Run:
        call, twin = self._call, self._call.watched.twin
        graph, timings = twin.model.outline.graph, twin.timings(call.given(), call.options)
        return RunBuilder().build(
            graph, call.fetch_names(), call.feeds(), notes=[_TIMED], timings=timings
        )

    def _captured(self, replaced: Mapping[str, Array]) -> Run:
        """Only a run with nothing replaced is held against the program's own."""
        call, watched, twin = self._call, self._call.watched, self._call.watched.twin
        from graphdbg.backends.onnx.graph.build import DOUBTFUL, build_run, with_failure

        keeps_all = self._needs.waits or bool(self._needs.watch)
        records = twin.capture(call.inputs, call.options, replaced, keeps_all)
        if replaced:
            return build_run(twin.model, records, call.fetch_names(), {})
        made = {x: records.results.get(twin.model.outline.graph.aliases[x]) for x in self._results}
        parted = {name: x for name, x in made.items() if difference(self._results[name], x)}
        if twin.is_untried and self._results:
            twin.is_untried = False
            if parted:  # wrong weights could hide a fault, and then no run would be shown
                warnings.warn(f"graphdbg: {DOUBTFUL}", RuntimeWarning, stacklevel=1)
        run = build_run(twin.model, records, call.fetch_names(), self._results)
        run = with_failure(run, self._failure)
        advice = self._advice_on_passes(parted) if parted and not twin.model.random else ""
        return replace(run, notes=tuple(filter(None, [*run.notes, advice, *watched.notes])))

    def _advice_on_passes(self, plain: Mapping[str, Any]) -> str:
        """`plain` has the twin's values of the results in which the program's session differs.

        It takes a dozen new sessions, so it is worked out once for each set of results.
        """
        call, watched = self._call, self._call.watched

        def differs(level: Any, disabled: Sequence[str]) -> bool:
            made = watched.twin.results(list(plain), call.given(), call.options, level, disabled)
            return any(map(difference, made, plain.values()))

        are_finite = all_finite(x for each in self._results.values() for x in arrays_in(each))
        key = (tuple(plain), are_finite)
        if key not in watched.advice:
            watched.advice[key] = ""
            level = watched.session.get_session_options().graph_optimization_level
            with Trouble():
                watched.advice[key] = advice_on_passes(level, differs)
        return watched.advice[key]

    def replay(self, replaced: Replaced) -> Run:
        values, graph = one_value_each(replaced), self._call.watched.twin.model.outline.graph
        for tensor in values:
            if graph.node(tensor).op_type in ("LoopInput", "ScanInput"):
                raise GraphdbgError(f"{tensor} is an input of a body. Inject what feeds it.")
        return self._captured(values)
