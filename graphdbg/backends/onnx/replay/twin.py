"""The second session, which gives every value of the program's model."""

import json
import os
import re
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from graphdbg.backends.onnx.check.screening import screening_plan
from graphdbg.backends.onnx.graph.model import KEPT_EXTERNAL_BYTES, Model
from graphdbg.backends.onnx.replay.buffers import LOST
from graphdbg.backends.onnx.replay.exposed import ExposedSession, feedable, session_like
from graphdbg.backends.onnx.replay.options import CallOptions, entries_only, run_with
from graphdbg.backends.onnx.replay.overrides import Overrides
from graphdbg.backends.onnx.replay.portions import Portions
from graphdbg.backends.onnx.replay.rewrite import Exposure
from graphdbg.backends.onnx.values import arrays_in, readable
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
    given: dict[str, Any] = field(default_factory=dict)
    """The values that were fed, injected, or used in place of the model's own, by tensor."""
    later: dict[int, Callable[[], dict[str, list[Any]]]] = field(default_factory=dict)
    """Gives each further portion of `executions`, by the place of its first top-level node."""


class Twin:
    def __init__(self, session: Any, model: Model) -> None:
        self.model = model
        self._original = session
        self._whole: ExposedSession | None = None
        self._sparse: ExposedSession | None = None
        self._lock = threading.Lock()
        self._overrides = Overrides(session, model)
        self._portions = Portions(model.outline.top)
        self._is_lost = bool(model.copies and model.copies.are_lost)
        self.is_untried = bool(model.copies) and not self._is_lost
        """Its weights are copies of buffers that may have been freed, and no run has told yet."""

    @cached_property
    def _screening(self) -> Exposure:
        return screening_plan(self.model)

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
        has_empty_floats = any(not each.size and is_inexact(each.dtype) for each in arrays)
        return not has_empty_floats and all_finite(arrays)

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
            capture.given |= weights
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
        def values(only: frozenset[str]) -> dict[str, list[Any]]:
            return self._build(Exposure(replaced=replaced, only=only)).run(feeds, options)

        if portions := self._portions.of(feeds, options, self._build):
            return TwinRun(later={k: partial(values, only) for k, only in portions.items()})
        # A run that raises returns nothing, so it is made again, cut before the failing node.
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
                ran = enumerate(instructions[: plan.stop])
                places = (k for k, each in ran if known and known[0] in each.nodes())
                plan = replace(plan, stop=next(places, 0))
        return TwinRun({}, 0, failure)

    def timings(self, feeds: Mapping[str, Any], call: CallOptions) -> list[Timing]:
        """From the runtime's own profiler, on a second run, since the first one warms up."""
        if self._is_lost:
            raise GraphdbgError(LOST)
        adapted, options = self._adapted(call)
        feeds = feedable({**feeds, **adapted})
        with tempfile.TemporaryDirectory() as folder:
            prefix = os.path.join(folder, "profile")
            session = self._open(enable_profiling=True, profile_file_prefix=prefix)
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
        feeds = feedable({**feeds, **adapted})
        session = self._open(disabled, graph_optimization_level=level)
        return list(map(readable, run_with(session, names, feeds, options)))

    def _open(self, disabled: Sequence[str] = (), **settings: Any) -> Any:
        model = self.model
        return session_like(self._original, model.proto, model.weights_folder, disabled, **settings)

    def _exposed(self, plan: Exposure) -> ExposedSession:
        if plan.stop is not None or plan.replaced:
            return self._build(plan)
        with self._lock:
            self._whole = self._whole or self._build(plan)
            return self._whole

    def _build(self, plan: Exposure) -> ExposedSession:
        try:
            return ExposedSession(self._original, self.model, plan)
        except Exception as error:
            if not any(instruction.bodies for instruction in self.model.outline.top.instructions):
                raise GraphdbgError(f"The second session does not load: {error}") from error
            exposed = ExposedSession(self._original, self.model, replace(plan, with_bodies=False))
            exposed.notes.append(f"Values inside If, Loop and Scan are not captured: {error}")
            return exposed
