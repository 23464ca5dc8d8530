"""Makes the run of a call, from what the twin gives for the same feeds."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from graphdbg.backends.execution import Trouble
from graphdbg.backends.needs import Needs
from graphdbg.backends.onnx.graph.build import DOUBTFUL, build_run, with_failure
from graphdbg.backends.onnx.replay.passes import advice_on_passes
from graphdbg.backends.onnx.values import arrays_in, difference
from graphdbg.backends.outcome import Replaced, one_value_each
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.run import Failure, Run, RunBuilder
from graphdbg.model.values import Array, all_finite

if TYPE_CHECKING:
    from graphdbg.backends.onnx.intercept.call import SessionCall
    from graphdbg.backends.onnx.replay.twin import TwinRun

_TIMED = "The times are from a second session, with graph optimization off."


class OnnxRecipe:
    def __init__(self, call: "SessionCall", needs: Needs) -> None:
        self._call, self._needs = call, needs
        self.results: dict[str, Any] = {}
        """The program's own, by ONNX name."""
        self.failure: Failure | None = None
        self._run: Run | None = None

    @cached_property
    def _capture(self) -> "TwinRun":
        capture, twin = self._captured_with({}), self._call.watched.twin
        if twin.is_untried and self.results:
            twin.is_untried = False
            # At once, since wrong weights could hide a fault, and then no run would be shown.
            if self._parted(capture):
                warnings.warn(f"graphdbg: {DOUBTFUL}", RuntimeWarning, stacklevel=1)
        return capture

    def _captured_with(self, replaced: Mapping[str, Array]) -> "TwinRun":
        call, twin = self._call, self._call.watched.twin
        capture = twin.capture(call.given(), call.options, replaced)
        aliases, fed = twin.model.outline.graph.aliases, {}
        with suppress(TypeError, ValueError):  # feeds that are no arrays, which the runtime refused
            fed = {aliases[name]: value for name, value in call.inputs.items() if name in aliases}
        capture.given = {**fed, **capture.given, **replaced}
        return capture

    def is_all_finite(self, passed_the_screen: bool) -> bool:
        if not self._call.watched.twin.model.weights_are_finite:
            return False
        values = list(self._call.inputs.values())
        if not passed_the_screen:
            if self._capture.failure or self._capture.later:
                return False
            values += [value for each in self._capture.executions.values() for value in each]
            values += self._capture.given.values()
        return all_finite(array for value in values for array in arrays_in(value))

    def run(self, thorough: bool) -> Run:
        if self._run is None:
            is_timed = self._needs.timings and self.failure is None
            self._run = self._timed() if is_timed else self._captured()
        return self._run

    def _timed(self) -> Run:
        call, twin = self._call, self._call.watched.twin
        graph, timings = twin.model.outline.graph, twin.timings(call.given(), call.options)
        return RunBuilder().build(
            graph, call.fetch_names(), call.feeds(), notes=[_TIMED], timings=timings
        )

    def _captured(self) -> Run:
        capture, watched = self._capture, self._call.watched
        del self._capture  # or it would hold the values that the run has no room for
        run = with_failure(self._built(capture, self.results), watched.twin.model, self.failure)
        notes = [*run.notes, self._advice_on_passes(capture), *watched.notes]
        return replace(run, notes=tuple(filter(None, notes)))

    def _built(self, capture: "TwinRun", results: Mapping[str, Any]) -> Run:
        call, keeps_all = self._call, self._needs.waits or bool(self._needs.watch)
        return build_run(call.watched.twin.model, capture, call.fetch_names(), results, keeps_all)

    def _parted(self, capture: "TwinRun") -> dict[str, Any]:
        """The twin's values of the results in which it differs from the program's session."""
        aliases = self._call.watched.twin.model.outline.graph.aliases
        made = {name: capture.executions.get(aliases[name]) for name in self.results}
        return {x: y[-1] for x, y in made.items() if y and difference(self.results[x], y[-1])}

    def _advice_on_passes(self, capture: "TwinRun") -> str:
        """It takes a dozen new sessions, so it is worked out once for each set of results."""
        call, watched = self._call, self._call.watched
        plain = {} if watched.twin.model.random else self._parted(capture)
        if not plain:
            return ""

        def differs(level: Any, disabled: Sequence[str]) -> bool:
            made = watched.twin.results(list(plain), call.given(), call.options, level, disabled)
            return any(map(difference, made, plain.values()))

        are_finite = all_finite(x for each in self.results.values() for x in arrays_in(each))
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
        return self._built(self._captured_with(values), {})
