"""What is kept of one call on a TensorFlow session."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from graphdbg.backends.needs import Needs
from graphdbg.backends.tensorflow.check.shadow import Shadow, shadow_of
from graphdbg.backends.tensorflow.intercept.session import profile
from graphdbg.backends.tensorflow.intercept.session.debug_watches import DebugWatches
from graphdbg.backends.tensorflow.intercept.session.fetch_plan import FetchPlan, SessionPlan
from graphdbg.backends.tensorflow.intercept.session.runner import FlatCall, Prepared, Runner
from graphdbg.backends.tensorflow.replay.kernels import to_array
from graphdbg.model.values import Array, is_finite

_Result = TypeVar("_Result")


class Snapshot:
    """Many variables in one buffer. That costs less than holding each, which the update copies."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        """The values must share a dtype."""
        self._shapes = {name: value.shape for name, value in values.items()}
        self._buffer = np.concatenate(list(values.values()) or [np.zeros(0)], axis=None)
        self.is_finite = is_finite(self._buffer)

    def unpacked(self) -> dict[str, Array]:
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in self._shapes.values()], dtype=int)
        pieces = zip(self._shapes.items(), np.split(self._buffer, ends), strict=False)
        return {name: piece.reshape(shape) for (name, shape), piece in pieces}


class Captured:
    def __init__(self, runner: Runner, flat: FlatCall, needs: Needs) -> None:
        self.runner, self.flat, self.needs = runner, flat, needs
        self.fetching: FetchPlan | None = None
        """None if the call is made bare."""
        self.results: list[Any] = []
        self.names: Sequence[str] = ()
        self.values: Sequence[Any] = ()
        """Of all that was fetched."""
        self.read_before: dict[str, Array] = {}
        self.uninitialized: set[str] = set()
        self.snapshot: Snapshot | None = None
        self.debug_watches: DebugWatches | None = None
        self.trace: Any = None
        self._prepared: Prepared | None = None

    @cached_property
    def plan(self) -> SessionPlan:
        return self.runner.plan(self.flat)

    def prepare(self) -> None:
        if not (self.needs.may_ask_for_the_run or self.needs.watch):
            return
        runner, flat, plan = self.runner, self.flat, self.plan
        fetching = plan.fetching(self.needs)
        if fetching.is_timed:
            prepared = Prepared(runner.session, flat, (), profile.tracing(flat.options))
            self.trace = flat.run_metadata or tf.compat.v1.RunMetadata()
        else:
            self.debug_watches = runner.debug_watches(plan, flat, fetching)
            prepared = runner.prepared(plan, flat, fetching.fetched, self.debug_watches)
        self.read_before, self.uninitialized = runner.read(plan, fetching.read_before)
        if fetching.snapshot:
            self.snapshot = Snapshot(runner.read(plan, fetching.snapshot, lasting=False)[0])
        if self.debug_watches:
            self.debug_watches.folder.clear()
        self.fetching = fetching
        # Ref variables race with their readers, and another executor would shift the odds.
        adds_something = fetching.fetched or fetching.is_timed or self.debug_watches
        if adds_something or not plan.variables.has_references:
            self._prepared = prepared

    def run(self, run_bare: Callable[[], list[Any]]) -> list[Any]:
        if self._prepared:
            metadata = self.flat.run_metadata if self.trace is None else self.trace
            self.values = self._prepared.call(self.flat.values, metadata)
            self.names = self._prepared.names
            return self._prepared.own_results(self.values)
        results = run_bare()
        if self.fetching:
            self.names = [tensor.name for tensor in self.flat.fetches]
            self.values = [np.array(x) if isinstance(x, np.ndarray) else x for x in results]
        return results

    @cached_property
    def known(self) -> dict[str, Array]:
        """The fetched and the fed tensors."""
        return dict(zip(self.names, map(to_array, self.values), strict=True)) | self.flat.feeds()

    @cached_property
    def state_before(self) -> dict[str, Any]:
        """The variables as the call found them, as far as it read them."""
        state = self.read_before | (self.snapshot.unpacked() if self.snapshot else {})
        if self.fetching and self.values:
            state |= {name: self.known[read] for name, read in self.fetching.fetched_reads.items()}
        return state

    def state_now(self, variables: tuple[str, ...]) -> dict[str, Array]:
        """Not copied, so only good until the next call."""
        return self.runner.read(self.plan, variables, lasting=False)[0]

    @cached_property
    def logged(self) -> dict[str, list[Array]]:
        return self.debug_watches.read() if self.debug_watches else {}

    @cached_property
    def inner_values(self) -> dict[str, list[Array]] | None:
        """Each execution of the ops in bodies, if they can be had without a replay."""
        found = None if self.fetching and self.fetching.screens else self.in_shadow(Shadow.values)
        return None if found is None else self.logged | found

    def in_shadow(self, work: Callable[..., _Result]) -> _Result | None:
        """None if the bodies must be replayed op by op."""
        fetching, plan = self.fetching, self.plan
        if fetching is None or not fetching.is_shadowed:
            return None
        try:
            if fetching not in plan.shadows:
                collects = not fetching.screens
                plan.shadows[fetching] = shadow_of(plan.program, self.known.keys(), collects)
            shadow = plan.shadows[fetching]
            return work(shadow, self.known, self.state_before, self.logged) if shadow else None
        except (tf.errors.OpError, LookupError):
            plan.shadows[fetching] = None
            return None
