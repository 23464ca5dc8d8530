"""The second session, which gives every value of the program's model."""

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from graphdbg.backends.onnx.check.screening import Screener
from graphdbg.backends.onnx.graph.model import Model
from graphdbg.backends.onnx.graph.records import Records
from graphdbg.backends.onnx.replay.buffers import LOST
from graphdbg.backends.onnx.replay.interpreter import Interpreter
from graphdbg.backends.onnx.replay.options import CallOptions, run_with, session_like
from graphdbg.backends.onnx.replay.overrides import Overrides
from graphdbg.backends.onnx.replay.portions import Portions
from graphdbg.backends.onnx.replay.segment import Query, UnloadableError, feedable
from graphdbg.backends.onnx.values import arrays_in, readable
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.graph import node_of
from graphdbg.model.run import Failure, Timing
from graphdbg.model.values import Array, all_finite, is_finite


class Twin:
    def __init__(self, session: Any, model: Model) -> None:
        self.model = model
        self._original = session
        self._whole = Interpreter(session, model, Query())
        self._overrides = Overrides(session, model)
        self._portions = Portions(session, model)
        self._is_lost = bool(model.copies and model.copies.are_lost)
        self.is_untried = bool(model.copies) and not self._is_lost
        """Its weights are copies of buffers that may have been freed, and no run has told yet."""

    @cached_property
    def _screen(self) -> Screener:
        return Screener(self._original, self.model)

    def is_all_finite(self, feeds: Mapping[str, Any], call: CallOptions) -> bool:
        """Quicker than a capture, but False may be a false alarm."""
        # A capture could not show the same random draw again.
        if self.model.random or self._is_lost or self.is_untried:
            return False
        adapted, options = self._overrides.adapted(call)
        weights = [*self._overrides.shared().values(), *adapted.values(), *feeds.values()]
        return (
            self.model.weights_are_finite
            and all_finite(array for each in weights for array in arrays_in(readable(each)))
            and self._screen.passes({**feeds, **adapted}, options)
        )

    def capture(
        self,
        feeds: Mapping[str, Any],
        call: CallOptions,
        replaced: Mapping[str, Array],
        keeps_all: bool,
    ) -> Records:
        """The records may keep the arrays that are fed."""
        adapted, options = self._overrides.adapted(call)
        aliases = self.model.outline.graph.aliases
        feeds = {k: x for k, x in {**feeds, **adapted}.items() if aliases.get(k) not in replaced}
        given, notes = {aliases[name]: x for name, x in feeds.items() if name in aliases}, []
        shared = {} if self._is_lost else self._overrides.shared()
        shared = {name: value for name, value in shared.items() if name not in feeds}
        for origin, values in (("SessionOptions", shared), ("a LoRA adapter", adapted)):
            weights = self._kept(values)
            given |= weights
            notes += [
                f"{tensor} has its value from {origin}, not from the model's file."
                for tensor, value in weights.items()
                if tensor not in replaced and not all_finite(arrays_in(value))
            ]
        records = Records(self.model, {**given, **replaced}, keeps_all)
        records.notes += [LOST] if self._is_lost else notes
        try:
            self._interpreter(feeds, options, replaced).run(feeds, options, records)
        except UnloadableError:
            raise
        except Exception as error:
            records.failure = Failure(type(error).__name__, str(error).strip(), records.failed_node)
        records.mark_what_did_not_run()
        return records

    def _interpreter(
        self, feeds: Mapping[str, Any], options: Any, replaced: Mapping[str, Array]
    ) -> Interpreter:
        if self._is_lost:
            return Interpreter(self._original, self.model, Query(wanted=frozenset()))
        cuts = self._portions.cuts(feeds, options)
        if not (cuts or replaced):
            return self._whole
        # An arena would keep each portion's memory.
        query = Query(replaced=replaced, cuts=cuts, settings={"enable_cpu_mem_arena": False})
        return Interpreter(self._original, self.model, query)

    def _kept(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Copies, by tensor. As with a file's, large external ones are kept only if to blame."""
        outline, kept = self.model.outline, dict[str, Any]()
        for tensor in outline.feeds | outline.initializers.keys():
            if outline.names[tensor] not in values:
                continue
            array = readable(values[outline.names[tensor]])
            is_shown = tensor in outline.feeds or node_of(tensor) in self.model.weights
            if isinstance(array, np.ndarray) and (is_shown or not is_finite(array)):
                kept[tensor] = array.copy()
            elif is_shown:  # the file's value must not pass for it
                kept[tensor] = None
        return kept

    def timings(self, feeds: Mapping[str, Any], call: CallOptions) -> list[Timing]:
        """From the runtime's own profiler, on a second run, since the first one warms up."""
        if self._is_lost:
            raise GraphdbgError(LOST)
        adapted, options = self._overrides.adapted(call)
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
        adapted, options = self._overrides.adapted(call)
        feeds = feedable({**feeds, **adapted})
        session = self._open(disabled, graph_optimization_level=level)
        return list(map(readable, run_with(session, names, feeds, options)))

    def _open(self, disabled: Sequence[str] = (), **settings: Any) -> Any:
        model = self.model
        return session_like(self._original, model.proto, model.weights_folder, disabled, **settings)
