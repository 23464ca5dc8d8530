"""The adapter for the built-in session."""

import io
import time
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr
from functools import lru_cache
from typing import Any

import numpy as np

from graphdbg import mini
from graphdbg.backends.protocol import Mode, Observer, Outcome, Request, observe
from graphdbg.backends.shared.ordering import reachable
from graphdbg.backends.shared.stacks import graph_with_sources, stack_of
from graphdbg.backends.shared.stand_in import SessionStandIn, StandIn, observe_instances
from graphdbg.mini.session import flatten_fetches
from graphdbg.model.graph import Forward, Graph, Kind, Node
from graphdbg.model.run import Failure, Run, RunBuilder, Timing
from graphdbg.model.values import Array, NonFinite, all_finite, faults_in

_KINDS = {"Placeholder": Kind.FEED, "Const": Kind.CONSTANT, "VariableV2": Kind.VARIABLE}


def stand_in_for(target: object, observer: Observer) -> StandIn | None:
    return MiniSession(target, observer) if isinstance(target, mini.Session) else None


def observe_new_sessions(observer: Observer) -> None:
    observe_instances(mini.Session, lambda each: MiniSession(each, observer), ["run"])


class MiniSession(SessionStandIn):
    def __init__(self, target: Any, observer: Observer) -> None:
        super().__init__(target, observer)
        vars(self)["_graphdbg_describe"] = lru_cache(32)(_describe)

    def run(
        self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None
    ) -> Any:
        call = _Call(
            self.session, self._graphdbg_describe, fetches, feed_dict, options, run_metadata
        )
        if not call.elements:
            return call.run_bare()
        return observe(self._graphdbg_observer, call)


class _Call:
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

    def execute(self, request: Request) -> Outcome:
        outcome = _Outcome(self, request)
        try:
            outcome.result = self.run_with(mini.RunOptions(on_op=outcome.on_op))
        except mini.errors.OpError as error:
            outcome.error = error
        return outcome


class _Outcome(Outcome):
    """Arrays are never changed in place here, so keeping every one costs next to nothing."""

    def __init__(self, call: _Call, request: Request) -> None:
        self._call = call
        self._request = request
        self._state_before = dict(call.session.variables)
        self._started = time.perf_counter()
        self._executed: list[tuple[Any, Array | None, float]] = []
        self._new_state: dict[Any, list[Array]] = {}
        self._own_callback = call.options.on_op if call.options else None

    def on_op(self, op: Any, value: Array | None) -> None:
        self._executed.append((op, value, time.perf_counter()))
        if op.updates:
            variables = self._call.session.variables
            self._new_state[op] = [variables[each.name] for each in op.updates]
        if self._own_callback:
            self._own_callback(op, value)

    def all_finite(self) -> bool:
        values = [value for _, value, _ in self._executed if value is not None]
        return all_finite(values + [each for new in self._new_state.values() for each in new])

    def suspects(self) -> Mapping[str, NonFinite]:
        values = {op: value for op, value, _ in self._executed}
        tensors = (each for each in self._call.elements if isinstance(each, mini.Tensor))
        results: dict[str, Any] = {tensor.name: values[tensor.op] for tensor in tensors}
        variables = self._call.session.variables
        written = {each.name: variables[each.name] for op in self._new_state for each in op.updates}
        return faults_in(results | written)

    def watched(self) -> Mapping[str, Array]:
        request, elements = self._request, self._call.elements
        results = {each.op for each in elements if isinstance(each, mini.Tensor)}
        return {
            f"{op.name}:0": value
            for op, value, _ in self._executed
            if value is not None
            and (
                (op in results and value.size == 1)
                or (request.watch and request.watches(op.name, f"{op.name}:0"))
            )
        }

    def replay(self, replaced: Mapping[str, Array]) -> Run:
        call, graph = self._call, self._call.session.graph
        scratch = mini.Session(graph=graph)
        scratch.variables.update(self._state_before)
        kept = {
            op: value for op, value, _ in self._executed if op in call.fed_ops or _is_random(op)
        }
        feeds = {op.outputs[0]: value for op, value in kept.items()}
        for name, value in replaced.items():
            tensor = graph.get_tensor_by_name(name)
            if tensor.op.type == "VariableV2":
                scratch.variables[tensor.op.name] = value
            else:
                feeds[tensor] = value
        again = _Call(scratch, call.describe, list(call.elements), feeds, None, None)
        with redirect_stderr(io.StringIO()):  # Print has already had its say
            return again.execute(Request(Mode.CAPTURE)).to_run(with_state=True)

    def to_run(self, with_state: bool) -> Run:
        call = self._call
        fed = call.fed_ops
        graph = call.describe(frozenset(getattr(each, "op", each) for each in call.elements), fed)
        builder = RunBuilder()
        for op, value, finished in self._executed:
            elapsed = round((finished - self._started) * 1e6)
            if op in self._new_state:
                for slot, new in enumerate(self._new_state[op]):
                    name = op.updates[slot].name
                    builder.add(op.name, slot, new, variable=name, microseconds=elapsed)
            elif value is not None:
                builder.add(op.name, 0, value, microseconds=elapsed)
        feeds = {
            f"{op.name}:0": value
            for op, value, _ in self._executed
            if op in fed and value is not None
        }
        error: Any = self.error
        failure = error and Failure(type(error).__name__, error.message, error.op and error.op.name)
        if self._request.mode is Mode.PROFILE and not failure:
            run = RunBuilder().build(graph, call.fetch_names(), feeds)
            run.timings = self._timings()
            return run
        return builder.build(graph, call.fetch_names(), feeds, failure)

    def _timings(self) -> list[Timing]:
        """An op's time runs from the end of the one before, so it includes the overhead."""
        ends = [self._started, *(finished for _, _, finished in self._executed)]
        times = [round((end - self._started) * 1e6) for end in ends]
        return [
            Timing(op.name, op.type, "cpu", start, end - start, end - start)
            for (op, _, _), start, end in zip(self._executed, times, times[1:], strict=False)
            if op.type != "Placeholder"
        ]


def _is_random(op: Any) -> bool:
    return bool(op.type.startswith(("Random", "TruncatedNormal")))


def _describe(targets: frozenset[Any], fed: frozenset[Any]) -> Graph:
    def needs(op: Any) -> list[Any]:
        return [] if op in fed else [tensor.op for tensor in op.inputs] + list(op.control_inputs)

    needed = reachable(targets | fed, needs)
    stack = lru_cache(None)(stack_of)
    nodes = []
    for op in next(iter(targets)).graph.get_operations():
        if op not in needed:
            continue
        forward = op.forward_op
        while forward and forward.forward_op:
            forward = forward.forward_op
        is_fed = op in fed
        nodes.append(
            Node(
                name=op.name,
                op_type=op.type,
                inputs=() if is_fed else tuple(tensor.name for tensor in op.inputs),
                control_inputs=() if is_fed else tuple(each.name for each in op.control_inputs),
                kind=Kind.FEED if is_fed else _KINDS.get(op.type, Kind.OP),
                attrs={key: _attribute(value) for key, value in op.attrs.items()},
                stack=stack(op.traceback),
                forward=forward and Forward(forward.name, forward.type, stack(forward.traceback)),
                writes=tuple(each.name for each in op.updates),
            )
        )
    return graph_with_sources(nodes)


def _attribute(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return f"{value.dtype} {value.shape}"
    if isinstance(value, slice):
        return [_attribute(each) for each in (value.start, value.stop, value.step)]
    if value is ... or isinstance(value, np.integer):
        return "..." if value is ... else int(value)
    if isinstance(value, tuple | list):
        return [_attribute(each) for each in value]
    return value if value is None or isinstance(value, bool | int | str) else str(value)
