"""The stand-in for an InferenceSession. It can be imported without the onnx package."""

import copy
import os
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime

from graphdbg.backends.onnx import binding, private
from graphdbg.backends.onnx.options import WEIGHTS_FOLDER, CallOptions
from graphdbg.backends.onnx.values import arrays_in, joined, readable
from graphdbg.backends.protocol import Mode, Observer, Outcome, Request, observe, watched_in
from graphdbg.backends.shared.stand_in import StandIn, observe_instances
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.run import Run, RunBuilder
from graphdbg.model.values import Array, NonFinite, all_finite, faults_in

if TYPE_CHECKING:
    from graphdbg.backends.onnx.buffers import Copies
    from graphdbg.backends.onnx.twin import Capture, Twin

_METHODS = ["run", "run_with_ort_values", "run_with_iobinding", "io_binding"]


def stand_in_for(target: object, observer: Observer) -> StandIn | None:
    if not isinstance(target, onnxruntime.InferenceSession):
        return None
    _require_onnx()
    return OnnxSession(target, observer)


def observe_new_sessions(observer: Observer) -> None:
    observe_instances(
        onnxruntime.InferenceSession, partial(OnnxSession, observer=observer), _METHODS
    )


def _require_onnx() -> None:
    if find_spec("onnx") is None:
        raise GraphdbgError(
            "Debugging ONNX Runtime needs the onnx package. In graphdbg's folder, run: "
            'pip install ".[onnx]"'
        )


class OnnxSession(StandIn):
    def __init__(self, target: Any, observer: Observer) -> None:
        super().__init__(target, observer)
        vars(self)["_graphdbg_subject"] = _Subject(target)

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        call = _Call(self._graphdbg_subject, "run", output_names, input_feed, run_options)
        return observe(self._graphdbg_observer, call)

    def run_with_ort_values(
        self, output_names: Any, input_dict_ort_values: Any, run_options: Any = None
    ) -> Any:
        arguments = (output_names, input_dict_ort_values, run_options)
        call = _Call(self._graphdbg_subject, "run_with_ort_values", *arguments)
        return observe(self._graphdbg_observer, call)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> Any:
        call = _BoundCall(self._graphdbg_subject, iobinding, run_options)
        return observe(self._graphdbg_observer, call)

    def io_binding(self) -> Any:
        return binding.Binding(self._graphdbg_target)


class _Subject:
    """The program's session, and what is worked out once for it."""

    def __init__(self, session: Any) -> None:
        self.session = session
        inputs = [*session.get_inputs(), *session.get_overridable_initializers()]
        self.input_types = {each.name: each.type for each in inputs}
        self.output_types = {each.name: each.type for each in session.get_outputs()}
        source = private.model_of(session)
        # The program may change its directory, or write the file again, before the first capture.
        self._source = os.path.abspath(source) if isinstance(source, str) else source
        self._modified = self._modification_time()
        self.notes: tuple[str, ...] = ()
        self.screener = ThreadPoolExecutor(1, "graphdbg-screen")
        self._copies = self._copied_buffers()

    def _copied_buffers(self) -> "Copies | None":
        """Now, since the program is free to drop them."""
        if private.options_as_given(self.session) is None or find_spec("onnx") is None:
            return None
        from graphdbg.backends.onnx import buffers
        from graphdbg.backends.onnx.model import parsed

        copies = None
        try:
            if buffers.may_have_buffers(self.session, self._source):
                copies = buffers.copy_buffers(
                    self.session, parsed(self._source), self._weights_folder()
                )
        except (GraphdbgError, OSError, ValueError) as error:
            self.notes = (f"Any weights that were given in memory are not used here: {error}",)
        if copies and copies.are_lost:
            warnings.warn(f"graphdbg: {buffers.LOST}", RuntimeWarning, stacklevel=1)
        return copies

    def _weights_folder(self) -> str:
        if isinstance(self._source, str):
            return os.path.dirname(self._source)
        with suppress(RuntimeError):  # raised if the entry is not set
            return str(self.session.get_session_options().get_session_config_entry(WEIGHTS_FOLDER))
        return ""

    def _modification_time(self) -> int | None:
        with suppress(OSError):
            return os.stat(self._source).st_mtime_ns if isinstance(self._source, str) else None
        return None

    @cached_property
    def twin(self) -> "Twin":
        _require_onnx()
        from graphdbg.backends.onnx.model import Model
        from graphdbg.backends.onnx.twin import Twin

        if self._modification_time() != self._modified:
            self.notes += ("The model's file has changed, so it may not be what the session runs.",)
        return Twin(self.session, Model(self._source, self._weights_folder(), self._copies))


class _Call:
    def __init__(self, subject: _Subject, method: str, *arguments: Any) -> None:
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

    def execute(self, request: Request) -> Outcome:
        outcome = _Outcome(self, request)
        screening = None
        with outcome.preparing():
            self.prepare()
            # Beside the program's run: that one's idle threads spin, and would slow a later one.
            if request.mode is Mode.SCREEN and self.subject.twin.can_screen:
                screening = self.subject.screener.submit(
                    self.subject.twin.screen, self.given(), self.options
                )
        try:
            outcome.result = self.run_bare()
        except Exception as error:
            outcome.error = error
        with outcome.preparing():
            outcome.passed_screen = screening is not None and screening.result()
        is_wanted = request.mode in (Mode.CAPTURE, Mode.SCREEN) and not outcome.passed_screen
        if is_wanted and outcome.error is None and not outcome.trouble:
            with outcome.preparing():
                _ = outcome.capture
        return outcome


class _BoundCall(_Call):
    def __init__(self, subject: _Subject, bound: Any, run_options: Any) -> None:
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


class _Outcome(Outcome):
    passed_screen = False

    def __init__(self, call: _Call, request: Request) -> None:
        self._call = call
        self._request = request

    @cached_property
    def capture(self) -> "Capture":
        from graphdbg.backends.onnx.assembly import try_copied_weights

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

    def suspects(self) -> Mapping[str, NonFinite]:
        results = ((name, arrays_in(value)) for name, value in self._results.items())
        return faults_in({name: joined(arrays) for name, arrays in results if arrays})

    def watched(self) -> Mapping[str, Array]:
        results = self._results.items()
        found = {name: each for name, each in results if getattr(each, "size", 0) == 1}
        if self._request.watch:
            found |= watched_in(self.to_run(with_state=False), self._request)
        return found

    def all_finite(self) -> bool:
        twin = self._call.subject.twin
        if self.suspects() or not twin.model.weights_are_finite:
            return False
        values = list(self._call.inputs.values())
        if not self.passed_screen:
            if self.capture.failure:
                return False
            values += [value for each in self.capture.executions.values() for value in each]
            values += self.capture.weights.values()
        return all_finite(array for value in values for array in arrays_in(value))

    def to_run(self, with_state: bool) -> Run:
        call, twin = self._call, self._call.subject.twin
        from graphdbg.backends.onnx.assembly import build_run

        if self._request.mode is Mode.PROFILE and self.error is None:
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
        run.notes += call.subject.notes
        return run

    def replay(self, replaced: Mapping[str, Array]) -> Run:
        from graphdbg.backends.onnx.assembly import build_run

        call, twin = self._call, self._call.subject.twin
        for tensor in replaced:
            node = twin.model.outline.graph.node(tensor)
            if node.op_type in ("LoopInput", "ScanInput"):
                raise GraphdbgError(
                    f"{tensor} is an input of a body. Inject the tensor that feeds it."
                )
        capture = twin.capture(call.given(), call.options, replaced)
        return build_run(twin.model, capture, call.fetch_names(), call.inputs, {}, None, replaced)
