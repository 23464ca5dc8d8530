"""The second session, which gives every value of the program's model."""

import json
import os
import re
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
import onnxruntime

from graphdbg.backends.onnx.model import Model
from graphdbg.backends.onnx.rewrite import Plan, Rewrite
from graphdbg.backends.onnx.screening import screening_plan
from graphdbg.backends.onnx.values import (
    arrays_in,
    dtype_of,
    element_of,
    is_native,
    is_small_float,
    readable,
)
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.run import Failure, Timing
from graphdbg.model.values import Array, all_finite, is_inexact

WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_NODE_IN_ERROR = re.compile(r"Name:'(.*?)' Status Message")
_FATAL_ONLY = 4
_options_lock = threading.Lock()


@dataclass
class Capture:
    executions: dict[str, list[Any]] = field(default_factory=dict)
    """Each tensor's values, in order."""
    completed: int | None = None
    """How many top-level instructions ran, if not all."""
    failure: Failure | None = None
    notes: list[str] = field(default_factory=list)


class Twin:
    def __init__(self, session: Any, model: Model) -> None:
        self.model = model
        self._original = session
        self._whole: _Exposed | None = None
        self._sparse: _Exposed | None = None
        self._lock = threading.Lock()
        self._screening = screening_plan(model)

    @property
    def can_screen(self) -> bool:
        return bool(self._screening.hidden)

    def screen(self, feeds: Mapping[str, Any]) -> bool:
        """Whether every value made is sure to be finite. Quicker than a capture."""
        with self._lock:
            self._sparse = self._sparse or self._build(self._screening)
        try:
            found = self._sparse.run({name: _feedable(value) for name, value in feeds.items()})
        except Exception:
            return False  # a capture will tell what failed
        if not all(found.pop(tensor)[0] for tensor in self._screening.sized & found.keys()):
            return False
        arrays = [array for each in found.values() for value in each for array in arrays_in(value)]
        return all(each.size or not is_inexact(each.dtype) for each in arrays) and all_finite(
            arrays
        )

    def capture(self, feeds: Mapping[str, Any], replaced: Mapping[str, Array]) -> Capture:
        """A run that raises returns nothing, so it is made again, cut before the failing node."""
        feeds = {name: _feedable(value) for name, value in feeds.items()}
        instructions = self.model.outline.top.instructions
        plan, failure = Plan(replaced=replaced), None
        while plan.stop != 0:
            exposed = self._exposed(plan)
            try:
                return Capture(exposed.run(feeds), plan.stop, failure, list(exposed.notes))
            except Exception as error:
                names = [each for each in _NODE_IN_ERROR.findall(str(error)) if each]
                known = [name for name in names if name in self.model.outline.graph.nodes]
                node = known[-1] if known else None
                failure = failure or Failure(type(error).__name__, str(error).strip(), node)
                places = (
                    k
                    for k, instruction in enumerate(instructions[: plan.stop])
                    if known
                    and (
                        instruction.name == known[0]
                        or (instruction.bodies and f"{instruction.name}/" in known[0])
                    )
                )
                plan = replace(plan, stop=next(places, 0))
        return Capture({}, 0, failure)

    def timings(self, feeds: Mapping[str, Any]) -> list[Timing]:
        """From the runtime's own profiler, on a second run, since the first one warms up."""
        feeds = {name: _feedable(value) for name, value in feeds.items()}
        with tempfile.TemporaryDirectory() as folder:
            prefix = os.path.join(folder, "profile")
            session = self.open(self.model.proto, enable_profiling=True, profile_file_prefix=prefix)
            try:
                for _ in range(2):
                    onnxruntime.InferenceSession.run(session, None, feeds)
            finally:
                path = session.end_profiling()
            with open(path, encoding="utf-8") as file:
                events = json.load(file)
        start = max(each["ts"] for each in events if each["name"] == "model_run")
        nodes, timings = self.model.outline.graph.nodes, []
        for event in events:
            node = nodes.get(event["name"].removesuffix("_kernel_time"))
            if node and event["cat"] == "Node" and event["ts"] >= start:
                device, time = event["args"].get("provider", ""), event["dur"]
                timings.append(
                    Timing(node.name, node.op_type, device, event["ts"] - start, time, time)
                )
        return timings

    def open(self, proto: Any, **settings: Any) -> Any:
        providers = self._original.get_providers()
        given = self._original.get_provider_options()
        with _borrowed_options(self._original, settings) as options:
            if self.model.weights_folder:
                _configure(options, WEIGHTS_FOLDER, self.model.weights_folder)
            # Idle threads that spin would take cores from the program's own session.
            _configure(options, "session.intra_op.allow_spinning", "0")
            return onnxruntime.InferenceSession(
                proto.SerializeToString(),
                options,
                providers,
                [given.get(each, {}) for each in providers],
                enable_fallback=0,
            )

    def _exposed(self, plan: Plan) -> "_Exposed":
        if plan.stop is not None or plan.replaced:
            return self._build(plan)
        with self._lock:
            self._whole = self._whole or self._build(plan)
            return self._whole

    def _build(self, plan: Plan) -> "_Exposed":
        try:
            return _Exposed(self, plan)
        except Exception as error:
            if not any(instruction.bodies for instruction in self.model.outline.top.instructions):
                raise GraphdbgError(f"The instrumented model does not load: {error}") from error
            exposed = _Exposed(self, replace(plan, with_bodies=False))
            exposed.notes.append(f"Values inside If, Loop and Scan are not captured: {error}")
            return exposed


class _Exposed:
    def __init__(self, twin: Twin, plan: Plan) -> None:
        self.notes: list[str] = []
        rewrite = Rewrite(twin.model, plan, {})
        self._session = twin.open(rewrite.proto)
        # Only the runtime knows the type of every value, its own ops' included.
        types = {each.name: each.type for each in self._session.get_outputs()}
        exotic = {
            tensor: element_of(types[value])
            for tensor, value in rewrite.outputs.items()
            if types[value].startswith("tensor") and not is_native(element_of(types[value]))
        }
        if exotic:
            del self._session
            rewrite = Rewrite(twin.model, plan, exotic)
            self._session = twin.open(rewrite.proto)
        self._outputs, self._taped, self._widened = rewrite.outputs, rewrite.taped, rewrite.widened
        self._quiet = onnxruntime.RunOptions()
        self._quiet.log_severity_level = _FATAL_ONLY

    def run(self, feeds: Mapping[str, Any]) -> dict[str, list[Any]]:
        names = list(self._outputs.values())
        # Through the class, since `graphdbg run` observes the method of every instance.
        values = onnxruntime.InferenceSession.run(self._session, names, feeds, self._quiet)
        executions: dict[str, list[Any]] = {
            tensor: value if tensor in self._taped else [readable(value)]
            for tensor, value in zip(self._outputs, values, strict=True)
        }
        for tensor, element in self._widened.items():
            executions[tensor] = [each.astype(dtype_of(element)) for each in executions[tensor]]
        return executions


@contextmanager
def _borrowed_options(session: Any, settings: Mapping[str, Any]) -> Iterator[Any]:
    """Options cannot be copied, and only these hold the custom ops and the overrides."""
    settings = {
        "graph_optimization_level": onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
        "optimized_model_filepath": "",
        "enable_profiling": False,
        "log_severity_level": _FATAL_ONLY,
        **settings,
    }
    with _options_lock:
        options = session.get_session_options()
        before = {name: getattr(options, name) for name in settings}
        try:
            for name, value in settings.items():
                setattr(options, name, value)
            yield options
        finally:
            for name, value in before.items():
                setattr(options, name, value)


def _configure(options: Any, key: str, value: str) -> None:
    """An entry cannot be removed, but these are read only as a session is made."""
    with suppress(RuntimeError):  # raised if the entry is not set
        if options.get_session_config_entry(key) == value:
            return  # setting it twice logs a warning
    options.add_session_config_entry(key, value)


def _feedable(value: Any) -> Any:
    if not isinstance(value, np.ndarray) or not is_small_float(value.dtype.name):
        return value
    element_type = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
    bits = np.array(value, order="C").view(f"u{value.itemsize}")
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, element_type)
