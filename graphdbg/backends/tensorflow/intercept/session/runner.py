"""Makes calls on one session, with extra fetches, and reads its variables."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from graphdbg.backends.tensorflow import private
from graphdbg.backends.tensorflow.graph.instructions import Instruction
from graphdbg.backends.tensorflow.graph.plan import Plan
from graphdbg.backends.tensorflow.graph.reading import read_program
from graphdbg.backends.tensorflow.intercept.session.fetch_plan import SessionPlan

_CACHE_SIZE = 256
_Value = TypeVar("_Value")
_UNINITIALIZED = (tf.errors.FailedPreconditionError, tf.errors.NotFoundError)

Prepared = Callable[..., list[Any]]
"""Takes the fed values and the run's metadata. Its arrays may share memory with variables."""


@dataclass(slots=True)
class FlatCall:
    """A call, flattened: ops to run, tensors to fetch, and arrays for the fed tensors."""

    targets: Sequence[Any]
    fetches: Sequence[Any]
    fed: Sequence[Any]
    values: Sequence[Any] = ()
    options: Any = None
    run_metadata: Any = None
    connections: tuple[tuple[str, str], ...] = ()
    """Pairs of a tensor and the one whose value it takes."""

    def key(self) -> Hashable:
        """A graph keeps its ops and tensors alive, so their ids are as good as their names."""
        return *map(id, (*self.targets, *self.fetches, None, *self.fed)), self.connections


class Runner:
    def __init__(self, session: Any) -> None:
        self.session = session
        self._cache: dict[Hashable, Any] = {}
        self.model = object()
        """Stands for the present weights, until they are initialized or restored."""
        self.waiting: dict[int, Any] = {}
        """For each thread, the call whose check is to be finished before the next call."""

    @cached_property
    def has_a_gpu(self) -> bool:
        return any(each.device_type == "GPU" for each in self.session.list_devices())

    def cached(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        """Two threads may both make an entry, which is harmless."""
        if (found := self._cache.get(key)) is None:
            found = self._cache[key] = make()
            for oldest in list(self._cache)[:-_CACHE_SIZE]:
                self._cache.pop(oldest, None)
        return found

    def plan(self, flat: FlatCall) -> SessionPlan:
        def make() -> SessionPlan:
            private.share_gpu_options(self.session)
            given = (flat.fetches, flat.targets, flat.fed, dict(flat.connections))
            names = (each.name for each in (*flat.fetches, *flat.targets))
            return SessionPlan(read_program(self.session.graph, *given), names)

        return self.cached(flat.key(), make)

    def prepared(self, flat: FlatCall, fetched: Sequence[str], options: Any) -> Prepared:
        """The call with these fetches in place of its own, ready to be made again and again."""
        fed, targets = [each.name for each in flat.fed], [each.name for each in flat.targets]
        session = self.session
        try:
            return private.make_callable(session, fed, fetched, targets, options, flat.connections)
        except (AttributeError, tf.errors.OpError):
            if flat.connections:
                raise

        def through_run(values: Sequence[Any], run_metadata: Any = None) -> list[Any]:
            feeds = dict(zip(fed, values, strict=True))
            values, _ = private.run_public(
                session, (fetched, targets), feeds, options, run_metadata
            )
            return list(values)

        return through_run  # slower; it also raises in the bare session's words

    def read(self, plan: Plan, names: tuple[str, ...]) -> dict[str, Any]:
        """The variables' present values, not copied. None for one that has no value yet."""
        if not names or private.is_closed(self.session):
            return {}
        readable, reader = self.cached(("read", names), partial(self._reader, plan, names))
        try:
            return dict(zip(readable, reader(()) if readable else (), strict=True))
        except _UNINITIALIZED:
            half = len(names) // 2
            if not half:
                return dict.fromkeys(names)
            return self.read(plan, names[:half]) | self.read(plan, names[half:])
        except tf.errors.OpError:  # the session's trouble, and no variable's
            return {}

    def _reader(self, plan: Plan, names: tuple[str, ...]) -> tuple[list[str], Prepared]:
        tensors = {name: _value_tensor(plan.variables.declarations[name]) for name in names}
        reads = {name: tensor.name for name, tensor in tensors.items() if tensor is not None}
        return list(reads), self._for_reading(list(reads.values()), ())

    def look_up(self, lookup: Instruction, rows: Any) -> Any:
        """The present value of some rows. A read of the whole table would copy it."""
        indices = lookup.op.inputs[1]
        reader = self.cached(lookup, partial(self._for_reading, lookup.outputs, [indices]))
        return reader([np.asarray(rows, indices.dtype.as_numpy_dtype)])[0]

    def _for_reading(self, fetched: Sequence[str], fed: Sequence[Any]) -> Prepared:
        # On the caller's thread: waking the pool would cost more than the reads.
        inline = None if self.session.sess_str else tf.compat.v1.RunOptions(inter_op_thread_pool=-1)
        return self.prepared(FlatCall((), (), fed), fetched, inline)


def _value_tensor(variable: Instruction) -> Any:
    """A tensor of the graph that gives the variable's value and runs nothing else."""
    op = variable.op
    if variable.inner or op.control_inputs or op.get_attr("dtype").name in ("variant", "resource"):
        return None
    if op.type != "VarHandleOp":
        return op.outputs[0]
    reads = (each for each in op.outputs[0].consumers() if each.type == "ReadVariableOp")
    free = (each for each in reads if not each.control_inputs and op.graph.is_fetchable(each))
    return next((each.outputs[0] for each in free), None)
