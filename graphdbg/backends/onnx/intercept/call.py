"""One call on an InferenceSession. The program always gets its own session's results."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from graphdbg.backends.modes import Mode, Strategies
from graphdbg.backends.onnx.intercept import binding
from graphdbg.backends.onnx.intercept.session import WatchedSession
from graphdbg.backends.onnx.replay.options import CallOptions
from graphdbg.backends.onnx.replay.passes import advice_on_passes
from graphdbg.backends.onnx.values import arrays_in, joined, readable
from graphdbg.backends.protocol import UNCERTAIN, Faults, Outcome, Replaced, Trouble, one_value_each
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.run import Run, RunBuilder, Selection
from graphdbg.model.values import Array, all_finite, faults_in, is_inexact

if TYPE_CHECKING:
    from graphdbg.backends.onnx.replay.twin import TwinRun


@dataclass(frozen=True)
class _Strategy:
    screens: bool = False
    """The twin tries its quick look, beside the program's run."""
    captures: bool = False
    """The twin gives every value at once, unless that look was enough."""
    is_timed: bool = False


class _Strategies(Strategies[_Strategy]):
    def skip(self) -> _Strategy:
        return _Strategy()

    def guard(self) -> _Strategy:
        return _Strategy()

    def capture(self, selection: Selection, thorough: bool) -> _Strategy:
        return _Strategy(captures=True)

    def screen(self, selection: Selection) -> _Strategy:
        return _Strategy(screens=True, captures=True)

    def profile(self) -> _Strategy:
        return _Strategy(is_timed=True)


class SessionCall:
    def __init__(self, subject: WatchedSession, method: str, *arguments: Any) -> None:
        self.subject = subject
        self.arguments = (arguments[0], arguments[1])
        self.options = CallOptions(arguments[-1], method != "run_with_iobinding")
        # Through the class, since `graphdbg run` puts the stand-in's methods on the instance.
        bare = getattr(subject.session.__class__, method)
        self._bare = partial(bare, subject.session, *arguments)

    def run_bare(self) -> Any:
        return self._bare()

    def fetch_names(self) -> Sequence[str]:
        names = self.arguments[0]
        is_list = isinstance(names, list | tuple) and names
        return list(map(str, names if is_list else self.subject.output_types))

    def given(self) -> Mapping[str, Any]:
        """The feeds, in the forms that the runtime takes."""
        return dict(self.arguments[1])

    @cached_property
    def inputs(self) -> dict[str, Any]:
        """Copies, since the program may fill the same buffers again."""
        types = self.subject.input_types
        given = self.given().items()
        return {name: copy.deepcopy(readable(value, types.get(name, ""))) for name, value in given}

    def feeds(self) -> Mapping[str, Array]:
        with suppress(Exception):  # bad feeds are for the runtime to refuse
            inputs = self.inputs.items()
            return {f"{name}:0": each for name, each in inputs if isinstance(each, np.ndarray)}
        return {}

    def outputs(self, result: Any) -> Sequence[Any]:
        return list(result)

    def prepare(self) -> None:
        """Keeps what the call would destroy."""

    def execute(self, mode: Mode) -> Outcome:
        strategy, trouble, subject = mode.choose(_Strategies()), Trouble(), self.subject
        screening = result = error = None
        with trouble:
            self.prepare()
            # Beside the program's run: that one's idle threads spin, and would slow a later one.
            if strategy.screens and subject.twin.can_screen:
                screening = subject.screener.submit(subject.twin.screen, self.given(), self.options)
        try:
            result = self.run_bare()
        except Exception as raised:
            error = raised
        passed_screen = False
        with trouble:
            passed_screen = screening is not None and screening.result()
        made = _MadeCall(self, mode, result, error, passed_screen, strategy)
        if strategy.captures and not (passed_screen or error or trouble.error):
            with trouble:
                _ = made.capture
        return Outcome(result, made, made, error, trouble=trouble.error)


class BoundCall(SessionCall):
    def __init__(self, subject: WatchedSession, bound: Any, run_options: Any) -> None:
        super().__init__(subject, "run_with_iobinding", bound, run_options)
        self.arguments = (binding.output_names(bound), None)
        self._bound = bound
        self._kept: Mapping[str, Any] | None = None

    def given(self) -> Mapping[str, Any]:
        return self._kept or binding.bound_feeds(self._bound, self.subject.input_types)

    def outputs(self, result: Any) -> Sequence[Any]:
        return list(self._bound.get_outputs())

    def prepare(self) -> None:
        if binding.overwrites_an_input(self._bound):
            self._kept = self.inputs


@dataclass(frozen=True)
class _MadeCall:
    """A model has no state, so the feeds are all the recipe, and the results all the check."""

    _call: SessionCall
    _mode: Mode
    result: Any
    error: Exception | None
    passed_screen: bool
    _strategy: _Strategy

    @cached_property
    def capture(self) -> "TwinRun":
        from graphdbg.backends.onnx.graph.build import try_copied_weights

        twin = self._call.subject.twin
        capture = twin.capture(self._call.given(), self._call.options, {})
        if twin.is_untried and self._results:
            try_copied_weights(twin, capture, self._results)
        return capture

    @cached_property
    def _results(self) -> dict[str, Any]:
        if self.error is not None:
            return {}
        call, types = self._call, self._call.subject.output_types
        pairs = zip(call.fetch_names(), call.outputs(self.result), strict=True)
        return {name: readable(value, types[name]) for name, value in pairs}

    def suspects(self) -> Faults:
        """A fault may also end in an integer. That shows in the feeds, or else in the twin."""
        if found := self._result_faults():
            return found
        if self._strategy.screens:
            is_clear = self.all_finite()
        else:
            results = (array for each in self._results.values() for array in arrays_in(each))
            is_clear = any(is_inexact(each.dtype) for each in results) or all_finite(
                array for each in self._call.inputs.values() for array in arrays_in(each)
            )
        return {} if is_clear else dict.fromkeys(self._results, UNCERTAIN)

    def _result_faults(self) -> Faults:
        results = ((name, arrays_in(value)) for name, value in self._results.items())
        return faults_in({name: joined(arrays) for name, arrays in results if arrays})

    def watched(self) -> Mapping[str, Array]:
        results = self._results.items()
        found = {name: each for name, each in results if getattr(each, "size", 0) == 1}
        if self._mode.watch:
            found |= self._mode.watched_in(self.run(thorough=False))
        return found

    def all_finite(self) -> bool:
        twin = self._call.subject.twin
        if self._result_faults() or not twin.model.weights_are_finite:
            return False
        values = list(self._call.inputs.values())
        if not self.passed_screen:
            if self.capture.failure:
                return False
            values += [value for each in self.capture.executions.values() for value in each]
            values += self.capture.weights.values()
        return all_finite(array for value in values for array in arrays_in(value))

    def run(self, thorough: bool) -> Run:
        call, twin = self._call, self._call.subject.twin
        from graphdbg.backends.onnx.graph.build import build_run

        if self._strategy.is_timed and self.error is None:
            note = "The times are from a second session, with graph optimization off."
            graph = twin.model.outline.graph
            run = RunBuilder().build(graph, call.fetch_names(), call.feeds(), notes=[note])
            run.timings = twin.timings(call.given(), call.options)
            return run
        try:
            inputs = call.inputs
        except (TypeError, ValueError):  # feeds that are no arrays, which the runtime refused too
            inputs = {}
        fetches = call.fetch_names()
        run = build_run(twin.model, self.capture, fetches, inputs, self._results, self.error)
        run.notes += (*self._advice_on_passes(), *call.subject.notes)
        return run

    def _advice_on_passes(self) -> list[str]:
        """It takes a dozen new sessions, so it is worked out once for each set of results."""
        from graphdbg.backends.onnx.graph.build import differ, parts_from

        call, subject = self._call, self._call.subject
        model = subject.twin.model
        names = () if model.random else tuple(parts_from(self.capture, model, self._results))
        if not names:
            return []
        plain = [self.capture.executions[model.outline.graph.aliases[x]][-1] for x in names]

        def differs(level: Any, disabled: Sequence[str]) -> bool:
            made = subject.twin.results(names, call.given(), call.options, level, disabled)
            return any(map(differ, made, plain))

        key = (names, bool(self._result_faults()))
        if key not in subject.advice:
            subject.advice[key] = ""
            level = subject.session.get_session_options().graph_optimization_level
            with Trouble():
                subject.advice[key] = advice_on_passes(level, differs)
        return [subject.advice[key]] * bool(subject.advice[key])

    def replay(self, replaced: Replaced) -> Run:
        from graphdbg.backends.onnx.graph.build import build_run

        call, twin = self._call, self._call.subject.twin
        values = one_value_each(replaced)
        for tensor in values:
            node = twin.model.outline.graph.node(tensor)
            if node.op_type in ("LoopInput", "ScanInput"):
                raise GraphdbgError(
                    f"{tensor} is an input of a body. Inject the tensor that feeds it."
                )
        capture = twin.capture(call.given(), call.options, values)
        return build_run(twin.model, capture, call.fetch_names(), call.inputs, {}, None, values)
