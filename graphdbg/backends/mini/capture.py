"""One call on a built-in session.

Arrays are never changed in place there, so every mode keeps them all, at next to no cost.
"""

import io
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stderr
from functools import cache
from typing import Any

import numpy as np

from graphdbg import mini
from graphdbg.backends.mini.ops import meaning_of
from graphdbg.backends.modes import Capture, Mode, Strategies
from graphdbg.backends.protocol import UNCERTAIN, Faults, Outcome, Replaced, one_value_each
from graphdbg.backends.rules.hidden_nans import element_of_dtype, may_hide_a_fault
from graphdbg.mini.session import flatten_fetches
from graphdbg.model.graph import Node
from graphdbg.model.ops import Op
from graphdbg.model.run import Failure, Run, RunBuilder, Selection, Timing
from graphdbg.model.values import Array, all_finite, faults_in

_MakeRun = Callable[[], Run]


class SessionCall:
    def __init__(
        self, session: Any, describe: Any, fetches: Any, feed_dict: Any, options: Any, metadata: Any
    ) -> None:
        self.session = session
        self.describe = describe
        self.arguments = (fetches, feed_dict)
        self.options = options
        self._metadata = metadata
        find = self.session.graph.as_graph_element
        self.elements = tuple(map(find, flatten_fetches(fetches)))
        self.fed = {find(key): value for key, value in (feed_dict or {}).items()}
        self.fed_ops = frozenset(tensor.op for tensor in self.fed)

    def fetch_names(self) -> Sequence[str]:
        return list(dict.fromkeys(element.name for element in self.elements))

    def feeds(self) -> Mapping[str, Array]:
        values = self.session.__class__.run(self.session, list(self.fed), self.fed)
        return {key.name: np.asarray(value) for key, value in zip(self.fed, values, strict=True)}

    def run_bare(self) -> Any:
        return self.run_with(self.options)

    def run_with(self, options: Any) -> Any:
        return self.session.__class__.run(self.session, *self.arguments, options, self._metadata)

    def execute(self, mode: Mode) -> Outcome:
        log = Log(self, mode)
        return Outcome(log.result, log, log, log.error)


class Log(Strategies[_MakeRun]):
    """Makes a call, and keeps each op with its value. That serves as check and as recipe."""

    def __init__(self, call: SessionCall, mode: Mode) -> None:
        self._call = call
        self._mode = mode
        self._state_before = dict(call.session.variables)
        self._started = time.perf_counter()
        self._executed: list[tuple[Any, Array | None, float]] = []
        self._new_state: dict[Any, list[Array]] = {}
        self.result: Any = None
        self.error: Any = None
        try:
            self.result = call.run_with(mini.RunOptions(on_op=self._on_op))
        except mini.errors.OpError as error:
            self.error = error

    def _on_op(self, op: Any, value: Array | None) -> None:
        self._executed.append((op, value, time.perf_counter()))
        if op.updates:
            variables = self._call.session.variables
            self._new_state[op] = [variables[each.name] for each in op.updates]
        if (options := self._call.options) and options.on_op:
            options.on_op(op, value)

    def all_finite(self) -> bool:
        values = [value for _, value, _ in self._executed if value is not None]
        return all_finite(values + [each for new in self._new_state.values() for each in new])

    def suspects(self) -> Faults:
        values = {op: value for op, value, _ in self._executed}
        tensors = (each for each in self._call.elements if isinstance(each, mini.Tensor))
        results: dict[str, Any] = {tensor.name: values[tensor.op] for tensor in tensors}
        variables = self._call.session.variables
        written = {each.name: variables[each.name] for op in self._new_state for each in op.updates}
        hiding = (op for op, value in values.items() if _may_hide_a_fault(op, value, values))
        return {**{op.name: UNCERTAIN for op in hiding}, **faults_in(results | written)}

    def watched(self) -> Mapping[str, Array]:
        mode, elements = self._mode, self._call.elements
        results = {each.op for each in elements if isinstance(each, mini.Tensor)}
        return {
            f"{op.name}:0": value
            for op, value, _ in self._executed
            if value is not None
            and (
                (op in results and value.size == 1)
                or (mode.watch and mode.watches(op.name, f"{op.name}:0"))
            )
        }

    def run(self, thorough: bool) -> Run:
        return self._mode.choose(self)()

    def skip(self) -> _MakeRun:
        return self._run_of_tensors

    def capture(self, selection: Selection, thorough: bool) -> _MakeRun:
        return self._run_of_tensors

    def profile(self) -> _MakeRun:
        return self._run_of_tensors if self.error else self._run_of_timings

    def replay(self, replaced: Replaced) -> Run:
        call, graph = self._call, self._call.session.graph
        scratch = mini.Session(graph=graph)
        scratch.variables.update(self._state_before)
        kept = {
            op: value for op, value, _ in self._executed if op in call.fed_ops or _is_random(op)
        }
        feeds = {op.outputs[0]: value for op, value in kept.items()}
        for name, value in one_value_each(replaced).items():
            tensor = graph.get_tensor_by_name(name)
            if tensor.op.type == "VariableV2":
                scratch.variables[tensor.op.name] = value
            else:
                feeds[tensor] = value
        again = SessionCall(scratch, call.describe, list(call.elements), feeds, None, None)
        with redirect_stderr(io.StringIO()):  # Print has already had its say
            return Log(again, Capture()).run(thorough=True)

    def _run_of_tensors(self) -> Run:
        builder = RunBuilder()
        for op, value, finished in self._executed:
            elapsed = round((finished - self._started) * 1e6)
            if op in self._new_state:
                for slot, new in enumerate(self._new_state[op]):
                    name = op.updates[slot].name
                    builder.add(op.name, slot, new, variable=name, microseconds=elapsed)
            elif value is not None:
                builder.add(op.name, 0, value, microseconds=elapsed)
        return self._built(builder)

    def _run_of_timings(self) -> Run:
        """An op's time runs from the end of the one before, so it includes the overhead."""
        ends = [self._started, *(finished for _, _, finished in self._executed)]
        times = [round((end - self._started) * 1e6) for end in ends]
        run = self._built(RunBuilder())
        run.timings = [
            Timing(op.name, op.type, "cpu", start, end - start, end - start)
            for (op, _, _), start, end in zip(self._executed, times, times[1:], strict=False)
            if op.type != "Placeholder"
        ]
        return run

    def _built(self, builder: RunBuilder) -> Run:
        call, error = self._call, self.error
        targets = frozenset(getattr(each, "op", each) for each in call.elements)
        feeds = {
            f"{op.name}:0": value
            for op, value, _ in self._executed
            if op in call.fed_ops and value is not None
        }
        failure = error and Failure(type(error).__name__, error.message, error.op and error.op.name)
        graph = call.describe(targets, call.fed_ops)
        return builder.build(graph, call.fetch_names(), feeds, failure)


@cache
def _meaning(op_type: str) -> Op:
    return meaning_of(Node("", op_type)).op


def _may_hide_a_fault(op: Any, value: Array | None, values: Mapping[Any, Array | None]) -> bool:
    given = (each for tensor in op.inputs if (each := values.get(tensor.op)) is not None)
    result = "float" if value is None else element_of_dtype(value.dtype.name)
    return may_hide_a_fault(_meaning(op.type), result, given)


def _is_random(op: Any) -> bool:
    return bool(op.type.startswith(("Random", "TruncatedNormal")))
