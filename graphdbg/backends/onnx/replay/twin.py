"""The second session, which gives every value of the program's model."""

import json
import os
import re
import tempfile
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
import onnxruntime

from graphdbg.backends.onnx.check.screening import screening_plan
from graphdbg.backends.onnx.graph.model import KEPT_EXTERNAL_BYTES, Model
from graphdbg.backends.onnx.replay.buffers import LOST
from graphdbg.backends.onnx.replay.options import (
    WEIGHTS_FOLDER,
    CallOptions,
    borrowed,
    configure,
    entries_only,
    providers_like,
    run_with,
)
from graphdbg.backends.onnx.replay.overrides import Overrides
from graphdbg.backends.onnx.replay.rewrite import Exposure, Rewrite, unpack_flat_journals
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
from graphdbg.model.values import Array, all_finite, is_finite, is_inexact

_NODE_IN_ERROR = re.compile(r"Name:'(.*?)' Status Message")


@dataclass
class TwinRun:
    executions: dict[str, list[Any]] = field(default_factory=dict)
    """Each tensor's values, in order."""
    completed: int | None = None
    """How many top-level instructions ran, if not all."""
    failure: Failure | None = None
    notes: list[str] = field(default_factory=list)
    weights: dict[str, Any] = field(default_factory=dict)
    """The values that were used in place of the model's own or of a feed, by tensor."""


class Twin:
    def __init__(self, session: Any, model: Model) -> None:
        self.model = model
        self._original = session
        self._whole: _Exposed | None = None
        self._sparse: _Exposed | None = None
        self._lock = threading.Lock()
        self._screening = screening_plan(model)
        self._overrides = Overrides(session, model)
        self._is_lost = bool(model.copies and model.copies.are_lost)
        self.is_untried = bool(model.copies) and not self._is_lost
        """Its weights are copies of buffers that may have been freed, and no run has told yet."""

    @property
    def can_screen(self) -> bool:
        return bool(self._screening.hidden) and not self._is_lost and not self.is_untried

    def screen(self, feeds: Mapping[str, Any], call: CallOptions) -> bool:
        """Whether every value made is sure to be finite. Quicker than a capture."""
        with self._lock:
            self._sparse = self._sparse or self._build(self._screening)
        adapted, options = self._adapted(call)
        overriding = [*self._overrides.shared().values(), *adapted.values()]
        if not all_finite(array for each in overriding for array in arrays_in(readable(each))):
            return False
        try:
            found = self._sparse.run({**feeds, **adapted}, options)
        except Exception:
            return False  # a capture will tell what failed
        if not all(found.pop(tensor)[0] for tensor in self._screening.sized & found.keys()):
            return False
        arrays = [array for each in found.values() for value in each for array in arrays_in(value)]
        return all(each.size or not is_inexact(each.dtype) for each in arrays) and all_finite(
            arrays
        )

    def capture(
        self, feeds: Mapping[str, Any], call: CallOptions, replaced: Mapping[str, Array]
    ) -> TwinRun:
        if self._is_lost:
            return TwinRun({}, 0, None, [LOST])
        adapted, options = self._adapted(call)
        feeds, inner = {**feeds, **adapted}, {}
        for tensor, value in replaced.items():
            node = self.model.outline.graph.node(tensor)
            if node.op_type in ("Input", "Initializer") and node.aliases[0] in feeds:
                feeds[node.aliases[0]] = value
            else:
                inner[tensor] = value
        if adapted and replaced:  # an active adapter would win over an injected feed
            options = entries_only(options)
        capture = self._capture(feeds, options, inner)
        shared = {k: v for k, v in self._overrides.shared().items() if k not in feeds}
        for origin, values in (("SessionOptions", shared), ("a LoRA adapter", adapted)):
            weights = self._kept(values)
            capture.weights |= weights
            capture.notes += [
                f"{tensor} has its value from {origin}, not from the model's file."
                for tensor, value in weights.items()
                if tensor not in replaced and not all_finite(arrays_in(value))
            ]
        return capture

    def _adapted(self, call: CallOptions) -> tuple[dict[str, Any], Any]:
        """The adapters' values that the call used, and the RunOptions to repeat it with."""
        adapted = self._overrides.adapted(call.given)
        if adapted and not call.takes_adapters:
            return {}, entries_only(call.given)
        return adapted, call.given

    def _kept(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Copies, by tensor. As with a file's, large external ones are kept only if to blame."""
        top = self.model.outline.top
        weights = [each for block in top.blocks() for each in block.weights.items()]
        nodes = list(top.inputs.items())
        nodes += [(tensor.name, node) for node, tensor in weights if tensor]
        found = {node: readable(values[value]) for value, node in nodes if value in values}
        arrays = {node: each for node, each in found.items() if isinstance(each, np.ndarray)}
        kept: dict[str, Any] = {f"{node}:0": None for node in found.keys() - arrays.keys()}
        room = KEPT_EXTERNAL_BYTES
        for node, array in sorted(arrays.items(), key=lambda item: item[1].nbytes):
            room -= array.nbytes
            is_shown = node in self.model.weights or node in top.inputs.values()
            if room >= 0 or is_shown or not is_finite(array):
                kept[f"{node}:0"] = array.copy()
        return kept

    def _capture(
        self, feeds: Mapping[str, Any], options: Any, replaced: Mapping[str, Array]
    ) -> TwinRun:
        """A run that raises returns nothing, so it is made again, cut before the failing node."""
        instructions = self.model.outline.top.instructions
        plan, failure = Exposure(replaced=replaced), None
        while plan.stop != 0:
            exposed = self._exposed(plan)
            try:
                return TwinRun(exposed.run(feeds, options), plan.stop, failure, list(exposed.notes))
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
        return TwinRun({}, 0, failure)

    def timings(self, feeds: Mapping[str, Any], call: CallOptions) -> list[Timing]:
        """From the runtime's own profiler, on a second run, since the first one warms up."""
        if self._is_lost:
            raise GraphdbgError(LOST)
        adapted, options = self._adapted(call)
        feeds = {name: _feedable(value) for name, value in {**feeds, **adapted}.items()}
        with tempfile.TemporaryDirectory() as folder:
            prefix = os.path.join(folder, "profile")
            session = self.open(self.model.proto, enable_profiling=True, profile_file_prefix=prefix)
            try:
                for _ in range(2):
                    run_with(session, None, feeds, options)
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

    def results(
        self,
        names: Sequence[str],
        feeds: Mapping[str, Any],
        call: CallOptions,
        level: Any,
        disabled: Sequence[str],
    ) -> list[Any]:
        """Of the model as it is, with so much optimization."""
        adapted, options = self._adapted(call)
        feeds = {name: _feedable(value) for name, value in {**feeds, **adapted}.items()}
        session = self.open(self.model.proto, disabled, graph_optimization_level=level)
        return list(map(readable, run_with(session, names, feeds, options)))

    def open(self, proto: Any, disabled: Sequence[str] = (), **settings: Any) -> Any:
        original = self._original
        with borrowed(original.get_session_options(), **settings) as options:
            providers = providers_like(
                original.get_providers(), original.get_provider_options(), options
            )
            if self.model.weights_folder:
                configure(options, WEIGHTS_FOLDER, self.model.weights_folder)
            # Idle threads that spin would take cores from the program's own session.
            configure(options, "session.intra_op.allow_spinning", "0")
            return onnxruntime.InferenceSession(
                proto.SerializeToString(),
                options,
                list(providers),
                list(providers.values()),
                enable_fallback=0,
                disabled_optimizers=list(disabled),
            )

    def _exposed(self, plan: Exposure) -> "_Exposed":
        if plan.stop is not None or plan.replaced:
            return self._build(plan)
        with self._lock:
            self._whole = self._whole or self._build(plan)
            return self._whole

    def _build(self, plan: Exposure) -> "_Exposed":
        try:
            return _Exposed(self, plan)
        except Exception as error:
            if not any(instruction.bodies for instruction in self.model.outline.top.instructions):
                raise GraphdbgError(f"The instrumented model does not load: {error}") from error
            exposed = _Exposed(self, replace(plan, with_bodies=False))
            exposed.notes.append(f"Values inside If, Loop and Scan are not captured: {error}")
            return exposed


class _Exposed:
    def __init__(self, twin: Twin, plan: Exposure) -> None:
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
        self._outputs, self._journaled, self._widened = (
            rewrite.outputs,
            rewrite.journaled,
            rewrite.widened,
        )

    def run(self, feeds: Mapping[str, Any], options: Any) -> dict[str, list[Any]]:
        feeds = {name: _feedable(value) for name, value in feeds.items()}
        values = run_with(self._session, list(self._outputs.values()), feeds, options)
        executions: dict[str, list[Any]] = {
            tensor: value if tensor in self._journaled else [readable(value)]
            for tensor, value in zip(self._outputs, values, strict=True)
        }
        unpack_flat_journals(executions)
        for tensor, element in self._widened.items():
            executions[tensor] = [each.astype(dtype_of(element)) for each in executions[tensor]]
        return executions


def _feedable(value: Any) -> Any:
    if not isinstance(value, np.ndarray) or not is_small_float(value.dtype.name):
        return value
    element_type = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
    bits = np.array(value, order="C").view(f"u{value.itemsize}")
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, element_type)
