"""Makes and checks one call on a TensorFlow session, and keeps what a replay needs."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any

import numpy as np
import tensorflow as tf

from graphdbg.backends.needs import Level
from graphdbg.backends.outcome import Reading
from graphdbg.backends.rules.disk_copy import DiskCopy
from graphdbg.backends.tensorflow.check.session import Snapshot
from graphdbg.backends.tensorflow.check.shadow import Shadow
from graphdbg.backends.tensorflow.graph.variables import FULL_CHECK_EVERY
from graphdbg.backends.tensorflow.intercept.graph_call import GraphCall, SayOnce
from graphdbg.backends.tensorflow.intercept.session import profile
from graphdbg.backends.tensorflow.intercept.session.debug_watches import DebugWatches
from graphdbg.backends.tensorflow.intercept.session.fetch_plan import FetchPlan, SessionPlan
from graphdbg.backends.tensorflow.intercept.session.runner import FlatCall, Prepared, Runner
from graphdbg.backends.tensorflow.replay.interpreter import Replay
from graphdbg.backends.tensorflow.replay.kept import READ_AFTER_A_FAILURE, KeptValues
from graphdbg.backends.tensorflow.tensors import to_array
from graphdbg.model.graph import node_of
from graphdbg.model.values import Array, NonFinite, all_finite, faults_in

_LATE = (
    f"The optimizer's own state and large tables are checked every {FULL_CHECK_EVERY} runs, so a "
    "fault that shows only there may be a few runs older."
)
_TRANSFERS = (
    "A session's weights are checked on the host, so each step fetches them from the GPU twice, "
    "which is slow. A tf.function is checked on the GPU."
)
_RECOMPUTED = "A failed run returns nothing, so these values were recomputed from its inputs."


class SessionCall(GraphCall):
    _fetching: FetchPlan | None = None
    """None if nothing is wanted of the call but its results."""
    _prepared: Prepared | None = None
    """None if the bare call fetches all that is needed."""
    _debug_watches: DebugWatches | None = None
    _snapshot: Snapshot | None = None
    _snapshot_for: FetchPlan | None = None
    _trace: Any = None
    results: Mapping[str, Array] = MappingProxyType({})
    _further: Sequence[Any] = ()
    """The values of `FetchPlan.fetched`."""
    _unchecked: tuple[str, ...] = ()
    """The variables that are left to be checked before the next call."""

    def __init__(
        self,
        runner: Runner,
        flat: FlatCall,
        arguments: tuple[Any, Any],
        run_bare: Callable[[], list[Any]],
        say_once: SayOnce,
    ) -> None:
        self._runner, self._flat, self._say_once = runner, flat, say_once
        self.arguments, self.run_bare = arguments, run_bare
        """The fetches and the feeds as the program passed them, for tfdbg's `watch_fn`."""

    def fetch_names(self) -> Sequence[str]:
        return [each.name for each in (*self._flat.fetches, *self._flat.targets)]

    def feeds(self) -> Mapping[str, Array]:
        pairs = zip(self._flat.fed, self._flat.values, strict=True)
        return {tensor.name: to_array(value) for tensor, value in pairs}

    def prepare(self) -> None:
        runner, flat, needs = self._runner, self._flat, self.needs
        if needs.timings:
            self._trace = flat.run_metadata or tf.compat.v1.RunMetadata()
            own = [each.name for each in flat.fetches]
            self._prepared = runner.prepared(flat, own, profile.tracing(flat.options))
        if needs.timings or not (needs.may_ask_for_the_run or needs.watch):
            return
        fetching = runner.cached((flat.key(), needs), lambda: FetchPlan(runner.plan(flat), needs))
        for kind, message in fetching.limits.items():
            self._say_once(kind, message)
        if fetching.reads_much and runner.has_a_gpu:
            self._say_once("transfers", _TRANSFERS)
        if fetching.logged and not runner.session.sess_str:  # another machine's files are no use
            self._watch(fetching)
        if fetching.fetched or self._debug_watches:
            key = (fetching, self._debug_watches, flat.options and flat.options.SerializeToString())
            self._prepared = runner.cached(key, partial(self._with_fetches, fetching))
        if self._snapshot_for is not fetching:
            self._take_a_snapshot(fetching)
        self._fetching = fetching

    def _watch(self, fetching: FetchPlan) -> None:
        prepare = partial(self._with_fetches, fetching)
        make = partial(DebugWatches, fetching.plan.program, fetching.logged, prepare)
        watches = self._runner.cached((fetching, threading.get_ident()), make)
        self._debug_watches = watches if watches.make_room() else None

    def _with_fetches(self, fetching: FetchPlan, options: Any = None) -> Prepared:
        flat, watches = self._flat, self._debug_watches
        options = options or (watches.added_to(flat.options) if watches else flat.options)
        names = [*(each.name for each in flat.fetches), *fetching.fetched]
        return self._runner.prepared(flat, names, options)

    def _take_a_snapshot(self, fetching: FetchPlan) -> None:
        values = self._runner.read(fetching.plan, fetching.read_before)
        if fetching.on_disk:
            key = (threading.get_ident(), fetching, DiskCopy)
            disk = self._runner.cached(key, partial(DiskCopy, self._say_once))
            large = (x for x in fetching.on_disk if values.get(x) is not None)
            self._set_aside(disk, ((name, values.pop(name)) for name in large))
        self._snapshot = Snapshot(values, fetching.packed, fetching.plan.variables.has_references)
        self._snapshot_for = fetching

    def run(self) -> Any:
        if self._prepared is None:
            return self.run_bare()
        values = self._prepared(self._flat.values, self._trace or self._flat.run_metadata)
        own, self._further = values[: len(self._flat.fetches)], values[len(self._flat.fetches) :]
        return [value.copy() if isinstance(value, np.ndarray) else value for value in own]

    def finish(self, result: Any) -> None:
        needs, fetching, findings = self.needs, self._fetching, self.findings
        pairs = zip(self._flat.fetches, result, strict=True)
        self.results = {tensor.name: to_array(value) for tensor, value in pairs}
        if needs.check:
            findings.results = faults_in(self.results)
        if fetching is None or not needs.may_ask_for_the_run:
            return
        plan = fetching.plan
        if plan.variables.are_reset:
            self._runner.model = object()
        if fetching.has_lookouts:
            findings.sighted = plan.checklist.places.sighted(self.values_of, self.variables)
        findings.add_updates(plan.checklist, self)
        if needs.check and plan.schedule.written:
            self._check_the_state(fetching)

    def _check_the_state(self, fetching: FetchPlan) -> None:
        schedule, findings = fetching.plan.schedule, self.findings
        may_wait = fetching.may_wait and findings.is_clean
        if schedule.is_due_for_all() or not (self.needs.waits or fetching.may_wait):
            findings.state = self._faults_of(schedule.written)
            return
        if may_wait and schedule.can_wait and fetching.packed and not self._row_faults:
            self._unchecked = schedule.each_run
        else:
            findings.state = self._faults_of(schedule.each_run) | self._row_faults
        if may_wait and not findings.state and (self._unchecked or schedule.leaves_some):
            # The program may refill its arrays, or change those that it got, before the reading.
            self._flat.values = list(map(np.array, self._flat.values))
            self.results = {name: value.copy() for name, value in self.results.items()}
            vars(self).pop("_known", None)
            self._runner.waiting[threading.get_ident()], self.ready = self, False

    def is_spoilt_before(self, following: "SessionCall") -> bool:
        """Finishes the check. A following call that is like this one keeps the snapshot."""
        fetching, unchecked = self._fetching, self._unchecked
        if fetching is None or self.ready:
            return False
        if following._flat.key() != self._flat.key():
            # An evaluation or a checkpoint may mean that training is over.
            is_over = not self._runner.plan(following._flat).variables.written
            unchecked = fetching.plan.schedule.written if is_over else unchecked
        elif unchecked:
            following._take_a_snapshot(fetching)
            is_finite = following._snapshot and following._snapshot.is_packed_finite
            unchecked = () if is_finite else unchecked
        self.findings.state, self.ready = self._faults_of(unchecked), True
        return bool(self.findings.state)

    def read(self, is_last: bool) -> Reading:
        fetching, findings = self._fetching, self.findings
        if fetching and not self.ready:
            schedule = fetching.plan.schedule
            findings.state = self._faults_of(schedule.written if is_last else self._unchecked)
        self.ready = True
        values = {name: value for name, value in self.results.items() if value.size == 1}
        return Reading(
            suspects=findings.suspects(),
            all_finite=self.needs.check is Level.ALL and self._is_all_finite,
            values=values | self._watched(fetching) if fetching and self.needs.watch else values,
            lacks_watched=bool(
                fetching and fetching.replayed_watches and not fetching.watched_part
            ),
            updates=findings.updates,
            model=self._runner.model,
        )

    def _watched(self, fetching: FetchPlan) -> dict[str, Array]:
        found = {k: x for k, x in self.feeds().items() if self.needs.watches(node_of(k), k)}
        found |= {name: self._known[name] for name in fetching.fetched_watches}
        earlier = self.earlier() if fetching.watched_variables else {}
        unwritten = self.variables(sorted(fetching.watched_variables - earlier.keys()))
        state = (unwritten | earlier).items()
        found |= {f"{name}:0": x for name, x in state if name in fetching.watched_variables}
        if fetching.replayed_watches and fetching.watched_part:
            replay = Replay(replace(self._sound, plan=fetching.watched_part)).run()
            found |= replay.ledger.last_values(fetching.replayed_watches)
        return found

    @property
    def _plan(self) -> SessionPlan:
        return self._fetching.plan if self._fetching else self._runner.plan(self._flat)

    def variables(self, names: Sequence[str]) -> dict[str, Array]:
        values = self._runner.read(self._plan, tuple(names)).items()
        return {name: to_array(x).copy() for name, x in values if x is not None}

    def earlier(self) -> dict[str, Array]:
        return self._aside | self._snapshot.values() if self._snapshot else {}

    def values_of(self, name: str) -> Sequence[Any]:
        return [self._known[name]]

    @cached_property
    def _known(self) -> dict[str, Array]:
        """The fetched and the fed tensors."""
        names = self._fetching.fetched if self._fetching else ()
        further = dict(zip(names, map(to_array, self._further), strict=False))
        return {**self.results, **further, **self.feeds()}

    def _faults_of(self, variables: tuple[str, ...]) -> dict[str, NonFinite]:
        values = self._runner.read(self._plan, variables)
        return faults_in({name: x for name, x in values.items() if x is not None}) if values else {}

    @cached_property
    def _row_faults(self) -> dict[str, NonFinite]:
        """The faults in the rows that the call updated in large tables."""
        fetching, found = self._fetching, dict[str, NonFinite]()
        if fetching and not fetching.shows_tensors:
            for each in fetching.plan.schedule.lookups:
                rows = self._runner.look_up(each, self._known[each.inputs[1]])
                found |= faults_in({each.variables[0]: to_array(rows)})
        return found

    @cached_property
    def _is_all_finite(self) -> bool:
        fetching = self._fetching
        if not (fetching and fetching.shows_faults and fetching.plan.constants_are_finite):
            return False
        given = self._sound.before.values()
        if self.findings.state or not all_finite([*self._known.values(), *given]):
            return False
        if not self.needs.check and self._faults_of(fetching.plan.schedule.each_run):
            return False
        if not fetching.has_bodies:
            return True
        inner = self._inside_bodies
        return inner is not None and all_finite(x for each in inner.values() for x in each)

    @cached_property
    def _inside_bodies(self) -> dict[str, list[Array]] | None:
        """Each value there, or a sum of them for a screen. None if that takes a replay."""
        fetching = self._fetching
        if fetching is None or not fetching.is_shadowed:
            return None
        make = partial(Shadow, fetching.plan.program, self._known.keys(), fetching.screens)
        return self._runner.cached((fetching, Shadow), make).run(self._sound)

    @cached_property
    def _sound(self) -> KeptValues:
        return self._kept(has_failed=False)

    def _kept(self, has_failed: bool) -> KeptValues:
        plan, fetching = self._plan, self._fetching
        kept = KeptValues(plan, self.feeds(), self._known, self.earlier())
        kept.failed = has_failed or (fetching is None and self._trace is None)
        unread = tuple(name for name in plan.variables.declarations if name not in kept.before)
        later = unread if kept.failed or fetching is None else fetching.read_later
        now = Snapshot(self._runner.read(plan, later), (), plan.variables.has_references)
        kept.before |= now.values()
        kept.uninitialized = {x for each in (self._snapshot, now) if each for x in each.unset}
        if kept.failed:
            is_partly_updated = kept.before.keys() & set(unread) & set(plan.variables.written)
            kept.notes = [_RECOMPUTED, READ_AFTER_A_FAILURE] if is_partly_updated else [_RECOMPUTED]
        kept.executions = self._debug_watches.read() if self._debug_watches else {}
        return kept

    def gather(self, has_failed: bool) -> KeptValues:
        kept = self._kept(has_failed) if has_failed else replace(self._sound)
        fetching, findings, variables = self._fetching, self.findings, kept.plan.variables
        kept.may_redraw = bool(fetching and not fetching.shows_tensors)
        if "global_step" in variables.written and "global_step" in kept.before:
            kept.facts["step"] = int(kept.before["global_step"]) + 1
        if self._trace is not None and not has_failed:
            kept.facts["timings"] = profile.timings(kept.plan.program, self._trace)
        if kept.failed or fetching is None:
            return kept
        kept.suspects, kept.dead_ends = set(findings.results), findings.dead_ends()
        kept.read_after = partial(self.variables, variables.written)
        if findings.state or variables.are_all_small:
            kept.after = kept.read_after()
        if findings.state.keys() - kept.before.keys() and fetching.plan.schedule.leaves_some:
            kept.notes_on_a_fault = [] if self._row_faults else [_LATE]
        if fetching.lacks_none and not fetching.screens:
            inner = self._inside_bodies if fetching.has_bodies else {}
            if inner is not None:
                kept.executions, kept.layout = kept.executions | inner, fetching
                kept.is_all_finite = self._is_all_finite and all_finite(kept.after.values())
        return kept
