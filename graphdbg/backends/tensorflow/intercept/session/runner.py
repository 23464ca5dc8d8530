"""Makes calls on one session, with extra fetches, and reads its variables."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.graph.instructions import Instruction
from graphdbg.backends.tensorflow.graph.plan import Plan
from graphdbg.backends.tensorflow.graph.program import Program
from graphdbg.backends.tensorflow.intercept.session.debug_watches import DebugWatches
from graphdbg.backends.tensorflow.intercept.session.fetch_plan import FetchPlan, SessionPlan
from graphdbg.backends.tensorflow.replay.kernels import to_array
from graphdbg.model.values import Array

_CACHE_SIZE = 128
_Value = TypeVar("_Value")


@dataclass
class FlatCall:
    """A call, flattened: ops to run, tensors to fetch, and arrays for the fed tensors."""

    targets: Sequence[Any]
    fetches: Sequence[Any]
    fed: Sequence[Any]
    values: Sequence[Any]
    options: Any = None
    run_metadata: Any = None
    connections: tuple[tuple[str, str], ...] = ()
    """Pairs of a tensor and the one whose value it takes."""

    def feeds(self) -> dict[str, Array]:
        pairs = zip(self.fed, self.values, strict=True)
        return {tensor.name: to_array(value) for tensor, value in pairs}


class Prepared:
    """A call with its extra fetches, ready to be made again and again."""

    def __init__(self, session: Any, flat: FlatCall, extra: Sequence[str], options: Any) -> None:
        own = [tensor.name for tensor in flat.fetches]
        self.names = list(dict.fromkeys([*extra, *own]))
        place = {name: position for position, name in enumerate(self.names)}
        self._own_places = [place[name] for name in own]
        self._session = session
        self._options = options
        self._fed = [tensor.name for tensor in flat.fed]
        self._targets = [op.name for op in flat.targets]
        self.call: Callable[..., list[Any]]
        try:
            self.call = private.make_callable(
                session, self._fed, self.names, self._targets, options, flat.connections
            )
        except (AttributeError, tf.errors.OpError):
            if flat.connections:
                raise
            self.call = self._through_run  # slower; it also raises in the bare session's words

    def own_results(self, values: Sequence[Any]) -> list[Any]:
        """Copies, since a callable's arrays share memory with variables and constants."""
        own = [values[place] for place in self._own_places]
        return [value.copy() if isinstance(value, np.ndarray) else value for value in own]

    def _through_run(self, values: Sequence[Any], run_metadata: Any = None) -> list[Any]:
        feeds = dict(zip(self._fed, values, strict=True))
        fetches = (self.names, self._targets)
        return list(
            private.run_public(self._session, fetches, feeds, self._options, run_metadata)[0]
        )


class Runner:
    def __init__(self, session: Any) -> None:
        self.session = session
        self._cache: OrderedDict[Hashable, Any] = OrderedDict()
        self._lock = threading.RLock()
        self.model = object()
        """Stands for the present weights, until they are initialized or restored."""
        self.awaiting: dict[int, Callable[[Any], None]] = {}
        """For each thread, the check that waits for what the next call captures."""

    def cached(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        with self._lock:
            if key in self._cache:
                self._cache.move_to_end(key)
            else:
                self._cache[key] = make()
                if len(self._cache) > _CACHE_SIZE:
                    self._cache.popitem(last=False)
            return self._cache[key]  # type: ignore[no-any-return]

    def plan(self, flat: FlatCall) -> SessionPlan:
        def make() -> SessionPlan:
            private.share_gpu_options(self.session)
            program = Program(
                self.session.graph, flat.fetches, flat.targets, flat.fed,
                dict(flat.connections),
            )  # fmt: skip
            return SessionPlan(program, (each.name for each in (*flat.fetches, *flat.targets)))

        # A graph keeps its ops and tensors alive, so their ids are as good as their names.
        parts = (flat.targets, flat.fetches, flat.fed)
        key = (*(tuple(map(id, part)) for part in parts), flat.connections)
        return self.cached(key, make)

    def debug_watches(self, plan: Plan, flat: FlatCall, fetching: FetchPlan) -> DebugWatches | None:
        """None where none are needed or none can be had, as on another machine's runtime."""
        if not fetching.logged or self.session.sess_str:
            return None

        def prepare(options: Any) -> Prepared:
            return Prepared(self.session, flat, fetching.fetched, options)

        def make() -> DebugWatches | None:
            try:
                return DebugWatches(plan.program, fetching.logged, prepare)
            except OSError:
                return None

        watches = self.cached((fetching, threading.get_ident()), make)
        return watches if watches and watches.folder.has_room() else None

    def prepared(
        self, plan: Plan, flat: FlatCall, extra: Sequence[str], watches: DebugWatches | None
    ) -> Prepared:
        """`extra` must live as long as the plan."""
        options = flat.options

        def make() -> Prepared:
            all_options = watches.added_to(options) if watches else options
            return Prepared(self.session, flat, extra, all_options)

        key = (plan, id(extra), watches, options and options.SerializeToString())
        return self.cached(key, make)

    def read(
        self, plan: Plan, names: tuple[str, ...], lasting: bool = True
    ) -> tuple[dict[str, Array], set[str]]:
        """The variables' present values, and the names of those that have none yet.

        Values that need not last are not copied or converted: they are only good for a check.
        """
        if not names:
            return {}, set()
        readable, prepared = self.cached(("read", names), lambda: self._reader(plan, names))
        try:
            values = prepared.call(()) if readable else []
        except tf.errors.OpError as error:
            if not isinstance(error, tf.errors.FailedPreconditionError | tf.errors.NotFoundError):
                return {}, set()  # the session's trouble, and no variable's
            if len(names) == 1:
                return {}, set(names)
            halves = [
                self.read(plan, half)
                for half in (names[: len(names) // 2], names[len(names) // 2 :])
            ]
            return halves[0][0] | halves[1][0], halves[0][1] | halves[1][1]
        arrays = dict(zip(readable, values, strict=True))
        if lasting:
            arrays = {name: to_array(value) for name, value in arrays.items()}
            for name in readable:
                # A resource variable is copied on write while we hold it. A ref variable is not.
                if plan.variables.declarations[name].type != "VarHandleOp":
                    arrays[name] = arrays[name].copy()
        return arrays, set()

    def _reader(self, plan: Plan, names: tuple[str, ...]) -> tuple[list[str], Prepared]:
        tensors = {name: _value_tensor(plan.variables.declarations[name]) for name in names}
        reads = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        return list(reads), self._for_reading(FlatCall((), list(reads.values()), (), ()))

    def look_up(self, lookup: Instruction, rows: Any) -> Any:
        """The present value of some rows. A read of the whole table would copy it."""
        op = lookup.op
        prepared = self.cached(
            lookup, lambda: self._for_reading(FlatCall((), op.outputs, op.inputs[1:], ()))
        )
        return prepared.call([np.asarray(rows, op.inputs[1].dtype.as_numpy_dtype)])[0]

    def _for_reading(self, flat: FlatCall) -> Prepared:
        # On the caller's thread: waking the pool would cost more than the reads.
        inline = None if self.session.sess_str else tf.compat.v1.RunOptions(inter_op_thread_pool=-1)
        return Prepared(self.session, flat, (), inline)


def _value_tensor(variable: Instruction) -> Any:
    """A tensor of the graph that gives the variable's value and runs nothing else."""
    op = variable.op
    if variable.inner or op.control_inputs or op.get_attr("dtype").name in ("variant", "resource"):
        return None
    if op.type != "VarHandleOp":
        return op.outputs[0]
    for read in op.outputs[0].consumers():
        if (
            read.type == "ReadVariableOp"
            and not read.control_inputs
            and op.graph.is_fetchable(read)
        ):
            return read.outputs[0]
    return None
