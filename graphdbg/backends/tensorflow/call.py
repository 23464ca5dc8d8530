"""One call on a TensorFlow session, and what came of it."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from graphdbg.backends.protocol import Mode, Outcome, Request, watched_in
from graphdbg.backends.tensorflow import private, profile
from graphdbg.backends.tensorflow.kernels import to_array
from graphdbg.backends.tensorflow.layout import Layout
from graphdbg.backends.tensorflow.plan import FULL_CHECK_EVERY, Kept, Plan
from graphdbg.backends.tensorflow.program import Role
from graphdbg.backends.tensorflow.replay import Evidence, Replay
from graphdbg.backends.tensorflow.runner import Prepared, Runner, Wanted
from graphdbg.backends.tensorflow.snapshot import Snapshot
from graphdbg.backends.tensorflow.tape import Tape, instruction_for
from graphdbg.model.graph import node_of
from graphdbg.model.run import Failure, Run, RunBuilder
from graphdbg.model.values import Array, NonFinite, all_finite, faults_in

_MOST_DRAWS = 20  # of random numbers that were not kept, in search of some that show the fault
_LATE = (
    f"The optimizer's own state and large tables are checked every {FULL_CHECK_EVERY} runs, so a "
    "fault that shows only there may be a few runs older."
)
_FAILED_NODE = re.compile(r"\{\{node ([^} ]+)\}\}")
_WORDY_PARTS = re.compile(
    r"Graph execution error:\s*|Detected at node .*?\nNode: '[^\n]*'\n"
    r"|\s*\[\[\{\{node [^} ]+\}\}\]\]|\s*Original stack trace for .*",
    re.DOTALL,
)


class SessionCall:
    def __init__(
        self,
        runner: Runner,
        wanted: Wanted,
        arguments: tuple[Any, Any],
        run_bare: Callable[[], list[Any]],
    ) -> None:
        self.runner = runner
        self.wanted = wanted
        self.arguments = arguments
        self.run_bare = run_bare

    def fetch_names(self) -> Sequence[str]:
        return [each.name for each in (*self.wanted.fetches, *self.wanted.targets)]

    def feeds(self) -> Mapping[str, Array]:
        pairs = zip(self.wanted.fed, self.wanted.values, strict=True)
        return {tensor.name: to_array(value) for tensor, value in pairs}

    def execute(self, request: Request) -> Outcome:
        outcome = SessionOutcome(self, request)
        run = self.run_bare
        if request.mode is not Mode.SKIP or request.watch:
            with outcome.preparing():
                run = outcome.prepare()
        try:
            outcome.result = run()
        except tf.errors.OpError as error:
            outcome.error = error
            outcome.routine_error = isinstance(error, tf.errors.OutOfRangeError)
        return outcome


class SessionOutcome(Outcome):
    def __init__(self, call: SessionCall, request: Request) -> None:
        self._call = call
        self._request = request
        self._runner = call.runner
        self._evidence = Evidence()
        self._kept: Kept | None = None
        self._names: Sequence[str] = ()
        self._values: Sequence[Any] = ()
        self._replay: Replay | None = None
        self._trace: Any = None
        self._settled = False
        self._snapshot: Snapshot | None = None
        self._tape: Tape | None = None

    @cached_property
    def _plan(self) -> Plan:
        return self._runner.plan(self._call.wanted)

    def prepare(self) -> Callable[[], list[Any]]:
        """Does all that comes before the run, and returns the function that makes it."""
        runner, wanted, plan, evidence = self._runner, self._call.wanted, self._plan, self._evidence
        if self._request.mode is Mode.PROFILE:
            return self._prepare_profile()
        kept = plan.for_request(self._request)
        tape = runner.tape(plan, wanted, kept.fetched, kept.taped)
        prepared = runner.prepared(plan, wanted, kept.fetched, tape)
        evidence.before, evidence.uninitialized = runner.read(plan, kept.read_before)
        if kept.packed:
            self._snapshot = Snapshot(runner.read(plan, kept.packed, lasting=False)[0])
        if tape:
            tape.clear()
        self._kept, self._tape = kept, tape

        def run() -> list[Any]:
            values = prepared.call(wanted.values, wanted.run_metadata)
            self._names, self._values = prepared.names, values
            return prepared.own_results(values)

        return run

    def _prepare_profile(self) -> Callable[[], list[Any]]:
        wanted = self._call.wanted
        prepared = Prepared(self._runner.session, wanted, (), profile.tracing(wanted.options))
        self._trace = (
            tf.compat.v1.RunMetadata() if wanted.run_metadata is None else wanted.run_metadata
        )
        return lambda: prepared.own_results(prepared.call(wanted.values, self._trace))

    def all_finite(self) -> bool:
        plan, kept, values = self._plan, self._kept, self._values
        if kept is None or plan.has_bodies or not plan.constants_are_finite:
            return False
        # An empty tensor passes no fault on.
        places = kept.telling if all(values[k].size for k in kept.floats) else kept.floats
        given = [*self._call.feeds().values(), *self._evidence.before.values()]
        return all_finite([*map(values.__getitem__, places), *given]) and not self._state_faults

    @cached_property
    def _state_faults(self) -> dict[str, NonFinite]:
        checks = self._plan.checks
        if checks.is_full_check_due():
            return self._faults_of(checks.every)
        return {} if self._defers else self._faults_of(checks.main)

    @cached_property
    def _defers(self) -> bool:
        # A tape lasts only until the next run.
        return self._request.mode is Mode.GUARD and self._plan.checks.can_defer and not self._tape

    def _faults_of(self, variables: tuple[str, ...]) -> dict[str, NonFinite]:
        return faults_in(self._runner.read(self._plan, variables, lasting=False)[0])

    def suspects(self) -> Mapping[str, NonFinite]:
        pairs = zip(self._call.wanted.fetches, self.result, strict=True)
        faults = faults_in({tensor.name: to_array(value) for tensor, value in pairs})
        self._evidence.suspects = set(faults)
        self.leaves_state_unchecked = (
            self._defers or self._plan.checks.main is not self._plan.checks.every
        )
        if self._defers:  # the program may refill its arrays before the next run
            self._call.wanted.values = [np.array(value) for value in self._call.wanted.values]
        return faults | self._state_faults | self._row_faults

    @cached_property
    def _row_faults(self) -> dict[str, NonFinite]:
        lookups = self._plan.checks.lookups
        if not lookups or self._request.mode is not Mode.GUARD:
            return {}
        known = {**dict(zip(self._names, self._values, strict=True)), **self._call.feeds()}
        faults: dict[str, NonFinite] = {}
        for lookup in lookups:
            rows = self._runner.look_up(lookup, known[lookup.inputs[1]])
            faults |= faults_in({lookup.variables[0]: to_array(rows)})
        return faults

    def late_suspects(self, following: Outcome | None) -> Mapping[str, NonFinite]:
        checks = self._plan.checks
        if following is None:
            return {} if private.is_closed(self._runner.session) else self._faults_of(checks.every)
        if not self._defers or self._settled:
            return {}
        self._settled = True
        assert isinstance(following, SessionOutcome)
        if following._kept is self._kept and following._snapshot and following._snapshot.is_finite:
            return {}
        seen = following._entry_state()
        unseen = tuple(name for name in checks.main if name not in seen)
        state = seen | self._runner.read(self._plan, unseen, lasting=False)[0]
        faults = faults_in({name: state[name] for name in checks.main if name in state})
        if faults:
            self._evidence.after = {name: to_array(value) for name, value in state.items()}
        return faults

    def _entry_state(self) -> dict[str, Any]:
        """The variables as this run found them, as far as it read them."""
        before = self._evidence.before
        if self._snapshot:
            before |= self._snapshot.unpacked()
            self._snapshot = None
        if self._kept and self._values:
            values = dict(zip(self._names, self._values, strict=True))
            before |= {
                name: to_array(values[read]) for name, read in self._kept.seen_in_reads.items()
            }
        return before

    def watched(self) -> Mapping[str, Array]:
        pairs = zip(self._call.wanted.fetches, self.result, strict=True)
        found = {tensor.name: value for tensor, value in pairs if getattr(value, "size", 0) == 1}
        if self._kept and self._request.watch:
            watched, before = self._kept.watched, self._evidence.before
            found |= {name: self._values[place] for name, place in watched.places.items()}
            found |= {f"{name}:0": before[name] for name in watched.variables if name in before}
            feeds = self._call.feeds()
            found |= {
                name: feeds[name] for name in feeds if self._request.watches(node_of(name), name)
            }
            if watched.replayed:
                found |= watched_in(self.to_run(with_state=False), self._request)
        return {name: to_array(value) for name, value in found.items()}

    def replay(self, replaced: Mapping[str, Array]) -> Run:
        plan = self._plan
        replay = Replay(plan.program, self._evidence, compute=True, replaced=replaced).run()
        failure = None
        if replay.failures:
            failure = Failure("OpError", "the op fails", replay.failures[0].name)
        notes = _notes(replay)
        if stale := ", ".join(
            instruction.name for instruction in plan.external_after(replaced.keys())
        ):
            notes.append(f"The change stops at {stale}, which must not run twice.")
        feeds = self._call.feeds()
        return replay.builder.build(plan.graph, plan.fetch_names, feeds, failure, notes)

    def to_run(self, with_state: bool) -> Run:
        plan, evidence, kept = self._plan, self._evidence, self._kept
        feeds = self._call.feeds()
        if self._trace is not None and self.error is None:
            run = RunBuilder().build(plan.graph, plan.fetch_names, feeds)
            run.timings = profile.timings(plan.program, self._trace)
            return run
        finite = self.error is None and self.all_finite()
        self._entry_state()
        if not evidence.known:
            evidence.known = dict(zip(self._names, map(to_array, self._values), strict=True))
            evidence.known.update(feeds)
            evidence.tape = self._tape.read() if self._tape else {}
        if self.error is not None or kept is None:
            notes = self._gather_after_failure()
            replay = Replay(plan.program, evidence, compute=True).run()
            failure = self._failure(replay)
            return replay.builder.build(plan.graph, plan.fetch_names, feeds, failure, notes)
        if (with_state or plan.state_is_small or self._state_faults) and not evidence.after:
            evidence.after = self._runner.read(plan, plan.written)[0]
        builder = self._recomputed() if kept.compute else self._laid_out(kept)
        run = builder.build(plan.graph, plan.fetch_names, feeds, notes=_notes(self._replay))
        run.unreproduced = tuple(dict.fromkeys(self._replay.unreproduced)) if self._replay else ()
        if (
            plan.checks.main is not plan.checks.every
            and faults_in(evidence.after).keys() - evidence.before.keys()
            and not self._row_faults
        ):
            run.notes += (_LATE,)
        if finite and self._request.mode is not Mode.GUARD and all_finite(evidence.after.values()):
            run.counted = {}
        return run

    def _recomputed(self) -> RunBuilder:
        if self._replay is not None:
            return self._replay.with_state()
        for _ in range(_MOST_DRAWS):
            replay = self._replay = Replay(self._plan.program, self._evidence, compute=True).run()
            builder = replay.with_state()
            if not (replay.redrawn and replay.unreproduced):
                break
        return builder

    def _laid_out(self, kept: Kept) -> RunBuilder:
        evidence = self._evidence
        arrays = [*evidence.known.values(), *evidence.before.values(), *evidence.after.values()]
        reusable = not evidence.uninitialized
        builder = kept.layout.filled(arrays) if kept.layout and reusable else None
        if builder is None:
            builder = Replay(self._plan.program, evidence, compute=False).run().with_state()
            # One array under two names, such as a value fed twice, would hide which is which.
            distinct = len(set(map(id, evidence.known.values()))) == len(evidence.known)
            kept.layout = Layout(builder, arrays) if reusable and distinct else None
        return builder

    def _gather_after_failure(self) -> list[str]:
        plan, evidence = self._plan, self._evidence
        evidence.failed = True
        unread = tuple(name for name in plan.variables if name not in evidence.before)
        values, uninitialized = self._runner.read(plan, unread)
        evidence.before = values | evidence.before
        evidence.uninitialized |= uninitialized
        notes = ["A failed run returns nothing, so these values were recomputed from its inputs."]
        if values.keys() & set(plan.written):
            notes.append("Variables were read after the failure, and may be partly updated.")
        return notes

    def _failure(self, replay: Replay) -> Failure | None:
        if self.error is None:
            return None
        message = getattr(self.error, "message", str(self.error))
        by_runtime_name = {
            instruction.runtime_name: instruction for instruction in self._plan.program
        }
        named = (instruction_for(name, by_runtime_name) for name in _FAILED_NODE.findall(message))
        instruction = next(filter(None, named), None)
        if replay.failures and (
            instruction is None or instruction.bodies or instruction.role is Role.ROUTE
        ):
            instruction = replay.failures[0]
        brief = _WORDY_PARTS.sub("", message).strip()
        return Failure(type(self.error).__name__, brief, instruction.name if instruction else None)


def _notes(replay: Replay | None) -> list[str]:
    if replay is None or not replay.redrawn:
        return []
    names = ", ".join(dict.fromkeys(replay.redrawn))
    return [f"The random numbers of {names} were not kept, and were drawn anew."]
