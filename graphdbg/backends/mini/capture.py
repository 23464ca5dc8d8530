"""One call on a built-in session.

Arrays are never changed in place there, so all of them are kept, at next to no cost.
"""

import io
import time
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr
from functools import cache
from typing import Any

import numpy as np

from graphdbg import mini
from graphdbg.backends.execution import Execution, execute
from graphdbg.backends.mini.ops import meaning_of
from graphdbg.backends.needs import Level, Needs
from graphdbg.backends.outcome import (
    Reading,
    Replaced,
    Role,
    Suspect,
    one_value_each,
    suspects_from,
)
from graphdbg.backends.rules.hidden_nans import element_of_dtype, may_hide_a_fault
from graphdbg.mini.tensor import flatten
from graphdbg.model.graph import Node
from graphdbg.model.ops import Op
from graphdbg.model.run import Failure, Run, RunBuilder, Timing
from graphdbg.model.values import Array, all_finite, faults_in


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
        self.elements = tuple(map(find, flatten(fetches)))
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

    def execution(self, needs: Needs) -> Execution:
        return _Execution(self, needs)


class _Execution(Execution):
    def __init__(self, call: SessionCall, needs: Needs) -> None:
        self._call, self._needs = call, needs
        self._log = _Log(call, needs.timings)

    def run(self) -> Any:
        return self._call.run_with(mini.RunOptions(on_op=self._log.on_op))

    def read(self, is_last: bool) -> Reading:
        log, needs = self._log, self._needs
        return Reading(
            suspects=log.suspects() if needs.check else (),
            all_finite=needs.check is Level.ALL and log.all_finite(),
            values=log.watched(needs),
        )

    def recipe(self, error: Exception | None) -> "_Log":
        if error is not None:
            op = getattr(error, "op", None)
            message = getattr(error, "message", str(error))
            self._log.failure = Failure(type(error).__name__, message, op and op.name)
        return self._log

    def is_routine(self, error: Exception) -> bool:
        """Any other error than an op's comes from bad arguments, before the graph has run."""
        return not isinstance(error, mini.errors.OpError)


class _Log:
    """Each op of a call with its value, which serves both to check the call and to replay it."""

    def __init__(self, call: SessionCall, is_timed: bool) -> None:
        self._call, self._is_timed = call, is_timed
        self._state_before = dict(call.session.variables)
        self._started = time.perf_counter()
        self._executed: list[tuple[Any, Array | None, float]] = []
        self._new_state: dict[Any, list[Array]] = {}
        self.failure: Failure | None = None

    def on_op(self, op: Any, value: Array | None) -> None:
        self._executed.append((op, value, time.perf_counter()))
        if op.updates:
            variables = self._call.session.variables
            self._new_state[op] = [variables[each.name] for each in op.updates]
        if (options := self._call.options) and options.on_op:
            options.on_op(op, value)

    def all_finite(self) -> bool:
        values = [value for _, value, _ in self._executed if value is not None]
        return all_finite(values + [each for new in self._new_state.values() for each in new])

    def suspects(self) -> list[Suspect]:
        values = {op: value for op, value, _ in self._executed}
        tensors = (each for each in self._call.elements if isinstance(each, mini.Tensor))
        results: dict[str, Any] = {tensor.name: values[tensor.op] for tensor in tensors}
        variables = self._call.session.variables
        written = {each.name: variables[each.name] for op in self._new_state for each in op.updates}
        hiding = (op for op, value in values.items() if _may_hide_a_fault(op, value, values))
        return [
            *(Suspect(op.name, Role.HIDING_PLACE) for op in hiding),
            *suspects_from(faults_in(results), Role.RESULT),
            *suspects_from(faults_in(written), Role.STATE),
        ]

    def watched(self, needs: Needs) -> Mapping[str, Array]:
        results = {each.op for each in self._call.elements if isinstance(each, mini.Tensor)}
        return {
            f"{op.name}:0": value
            for op, value, _ in self._executed
            if value is not None
            and (
                (op in results and value.size == 1)
                or (needs.watch and needs.watches(op.name, f"{op.name}:0"))
            )
        }

    def run(self, thorough: bool) -> Run:
        if self._is_timed and not self.failure:
            return self._run_of_timings()
        return self._run_of_tensors()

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
            return execute(again, Needs(keep=True)).recipe.run(thorough=True)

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
        call = self._call
        targets = frozenset(getattr(each, "op", each) for each in call.elements)
        feeds = {
            f"{op.name}:0": value
            for op, value, _ in self._executed
            if op in call.fed_ops and value is not None
        }
        graph = call.describe(targets, call.fed_ops)
        batch = {name: None for name, value in feeds.items() if value.ndim}
        # `gradients` begins with a tensor of ones for each tensor that it differentiates.
        seeds = (op for op, _, _ in self._executed if op.forward_op and "/grad_ys_" in op.name)
        loss = next((op.forward_op.outputs[0].name for op in seeds), None)
        return builder.build(graph, call.fetch_names(), feeds, self.failure, loss=loss, batch=batch)


@cache
def _meaning(op_type: str) -> Op:
    return meaning_of(Node("", op_type)).op


def _may_hide_a_fault(op: Any, value: Array | None, values: Mapping[Any, Array | None]) -> bool:
    given = (each for tensor in op.inputs if (each := values.get(tensor.op)) is not None)
    result = "float" if value is None else element_of_dtype(value.dtype.name)
    return may_hide_a_fault(_meaning(op.type), result, given)


def _is_random(op: Any) -> bool:
    return bool(op.type.startswith(("Random", "TruncatedNormal")))
