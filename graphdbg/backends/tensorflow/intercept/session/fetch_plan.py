"""Which tensors to add to a call's fetches, and which variables to read before it."""

from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cached_property

from graphdbg.backends.needs import Level, Needs
from graphdbg.backends.tensorflow.check.findings import Checklist
from graphdbg.backends.tensorflow.check.screening import QuickLook, fused_away, quick_look
from graphdbg.backends.tensorflow.check.shadow import Shadow
from graphdbg.backends.tensorflow.graph import op_types
from graphdbg.backends.tensorflow.graph.instructions import Instruction, OpRole
from graphdbg.backends.tensorflow.graph.plan import Plan
from graphdbg.backends.tensorflow.graph.program import Program
from graphdbg.model.ordering import reachable
from graphdbg.model.run import EVERYTHING, Selection

_Wanted = Callable[[Instruction, int], bool]
"""Whether that output of the op should be fetched, if it can be."""
_GIVEN = (OpRole.VARIABLE, OpRole.FED, OpRole.CONSTANT)


@dataclass(frozen=True, eq=False)
class FetchPlan:
    fetched: tuple[str, ...] = ()
    """Tensors to fetch besides the program's own."""
    read_before: tuple[str, ...] = ()
    """Variables to read before the call."""
    snapshot: tuple[str, ...] = ()
    """Variables to copy into one buffer before the call. The run before is checked on that copy."""
    fetched_reads: Mapping[str, str] = field(default_factory=dict)
    """Variables that need no read of their own, each with the fetched tensor that has its value."""
    logged: tuple[Instruction, ...] = ()
    """Stateful ops whose outputs a debug watch must keep."""
    recomputes: bool = False
    """Whether some wanted values are not fetched, and come from a replay."""
    quick_look: QuickLook | None = None
    """None if the fetched tensors cannot show that all outside the bodies are finite."""
    is_shadowed: bool = False
    """Whether a compiled copy of the bodies may stand in for their replay."""
    has_bodies: bool = False
    screens: bool = False
    """Whether the fetches serve only to tell that all is finite."""
    checks_rows: bool = False
    """Whether the rows that the call updates in large tables are checked."""
    has_lookouts: bool = False
    """Whether the inputs of the ops that can hide a NaN are fetched."""
    is_timed: bool = False
    watched_fetches: Mapping[str, int] = field(default_factory=dict)
    """The watched tensors that are fetched, with their places in `fetched`."""
    watched_variables: tuple[str, ...] = ()
    watches_a_body: bool = False
    """Whether a watched tensor lies in a loop, branch or function, and so needs a replay."""


def may_wait(needs: Needs) -> bool:
    """Whether a part of the check may wait for the next call. Spikes and watches need each run."""
    return not (needs.waits or needs.gradient_norms or needs.watch)


class SessionPlan(Plan):
    def __init__(self, program: Program, fetch_names: Iterable[str]) -> None:
        super().__init__(program, fetch_names)
        self.shadows: dict[FetchPlan, Shadow | None] = {}
        self._fetch_plans: dict[Needs, FetchPlan] = {}

    @cached_property
    def checklist(self) -> Checklist:
        program = self.program
        unfetchable = self.variables.overwritten_later | program.opaque

        def is_visible(name: str) -> bool:
            return name in program.fed or not (program.producer(name).inner or name in unfetchable)

        return Checklist(self, is_visible)

    def fetching(self, needs: Needs) -> FetchPlan:
        if (found := self._fetch_plans.get(needs)) is None:
            found = self._fetch_plans[needs] = _Planner(self, needs).fetch_plan()
        return found


class _Planner:
    def __init__(self, plan: SessionPlan, needs: Needs) -> None:
        self._plan, self._needs = plan, needs
        self._program, self._variables = plan.program, plan.variables
        self._fused_away = fused_away(plan.program)
        self._watched = [
            (each, name)
            for each in plan.program
            for name in each.outputs
            if needs.watches(each.name, name) and name not in plan.program.opaque
        ]
        self._watches_a_body = any(
            each.inner and each.role not in _GIVEN for each, _ in self._watched
        )

    def fetch_plan(self) -> FetchPlan:
        if self._needs.timings:
            return FetchPlan(is_timed=True)
        fetching = self._for_the_run()
        if self._needs.may_ask_for_the_run:
            fetching = self._with_the_checklist(fetching)
        return self._with_watched(fetching)

    def _for_the_run(self) -> FetchPlan:
        needs, schedule = self._needs, self._variables.schedule
        if not (needs.may_ask_for_the_run or self._watches_a_body):
            return FetchPlan()
        if needs.exact and needs.check and may_wait(needs) and schedule.can_wait:
            fetching = self._for_replay(thorough=False, fetches_reads=False)
            others = tuple(name for name in fetching.read_before if name not in schedule.each_run)
            return replace(fetching, read_before=others, snapshot=schedule.each_run)
        if needs.exact or not (needs.keep or needs.check):
            return self._for_replay(thorough=needs.keep or needs.check is Level.ALL)
        if needs.keep or needs.selection != EVERYTHING:
            return self._fetching(_selected(needs.selection), needs.thorough)
        fetching = self._fetching(lambda each, slot: not self._is_derivable(each), thorough=False)
        return replace(fetching, recomputes=True, screens=True)

    def _with_watched(self, fetching: FetchPlan) -> FetchPlan:
        unfetchable = self._variables.overwritten_later | self._program.fed
        variables = tuple(each.name for each, _ in self._watched if each.role is OpRole.VARIABLE)
        tensors = [
            name
            for each, name in self._watched
            if not (each.role in _GIVEN or each.inner or name in unfetchable)
        ]
        fetched = tuple(dict.fromkeys([*fetching.fetched, *tensors]))
        return replace(
            fetching,
            fetched=fetched,
            read_before=tuple(dict.fromkeys([*fetching.read_before, *variables])),
            watched_fetches={name: fetched.index(name) for name in tensors},
            watched_variables=variables,
            watches_a_body=self._watches_a_body,
        )

    def _for_replay(self, thorough: bool, fetches_reads: bool = True) -> FetchPlan:
        """Fetches next to nothing that is computed, since that could switch off a graph rewrite."""
        # Fetching the call's own read of a variable is cheaper than a read before the call.
        reads = set(self._variables.first_reads.values()) if fetches_reads else set()
        fetching = self._fetching(lambda each, slot: each.outputs[slot] in reads, thorough)
        rows = (each.inputs[1] for each in self._variables.schedule.lookups)
        fetched = dict.fromkeys(
            [*fetching.fetched, *(n for n in rows if n not in self._program.fed)]
        )
        fetching = replace(
            fetching, fetched=tuple(fetched), recomputes=True, quick_look=None, is_shadowed=False
        )
        return replace(fetching, checks_rows=True)

    def _with_the_checklist(self, fetching: FetchPlan) -> FetchPlan:
        checklist, needs = self._plan.checklist, self._needs
        wanted = [name for test in checklist.tests for name in test.verdicts]
        has_lookouts = needs.check is Level.SYMPTOMS or (needs.check is Level.ALL and needs.exact)
        if has_lookouts:
            wanted += [each.tensor for each in checklist.places.lookouts if each.tensor]
        unfed = (name for name in wanted if name not in self._program.fed)
        fetched = tuple(dict.fromkeys([*fetching.fetched, *unfed]))
        return replace(fetching, fetched=fetched, has_lookouts=has_lookouts)

    def _fetching(self, wanted: _Wanted, thorough: bool) -> FetchPlan:
        """Fetches what is wanted, and what a replay could not compute."""
        program, variables = self._program, self._variables
        keeps_all = thorough or variables.are_small
        kept_variables = variables.used if keeps_all else variables.needed_to_replay
        unrepeatable = self._unrepeatable(kept_variables)
        fetched = self._fetchable(
            lambda each, slot: wanted(each, slot) or each in unrepeatable,
            left_out=set() if keeps_all else self._unused_gradients(),
        )
        at_hand = program.fed.union(fetched)
        reads = {name: read for name, read in variables.first_reads.items() if read in at_hand}
        overwritten = [
            each
            for each in program
            for slot, name in enumerate(each.outputs)
            if name in variables.overwritten_later
            and each.role not in (OpRole.ROUTE, OpRole.VARIABLE)
            and wanted(each, slot)
        ]
        has_bodies = any(each.inner for each in program)
        lacks_some = bool(overwritten or self._fused_away)
        hides_faults = variables.any_written_twice or any(
            each.meaning.op.makes_faults for each in overwritten
        )
        return FetchPlan(
            fetched=tuple(fetched),
            read_before=tuple(
                name for name in variables.declarations if name in kept_variables - reads.keys()
            ),
            fetched_reads=reads,
            logged=self._logged(thorough),
            recomputes=has_bodies or variables.any_written_twice or lacks_some,
            is_shadowed=has_bodies and not (thorough or hides_faults or lacks_some),
            has_bodies=has_bodies,
            quick_look=None if hides_faults else quick_look(program, fetched),
        )

    def _fetchable(self, wanted: _Wanted, left_out: Set[Instruction]) -> list[str]:
        """The wanted tensors, less those that a fetch cannot give and those known without one."""
        program = self._program
        known = set(program.fed)
        fetched = []
        for each in program:
            for slot, name in enumerate(each.outputs):
                if each.role in (OpRole.FED, OpRole.CONSTANT) or name in program.fed:
                    known.add(name)
                elif (
                    each.inner
                    or name in program.opaque
                    or each.role is OpRole.VARIABLE
                    or name in self._variables.overwritten_later
                    or name in self._fused_away
                ):
                    continue
                elif each.type == "Identity" and each.inputs[0] in known:
                    known.add(name)
                elif each not in left_out and wanted(each, slot):
                    fetched.append(name)
                    known.add(name)
        return fetched

    def _logged(self, thorough: bool) -> tuple[Instruction, ...]:
        """Outside bodies a debug watch helps only if the call fails, and so returns no fetch."""
        program = self._program

        def sources(each: Instruction) -> list[Instruction]:
            return [program.producer(name) for name in each.inputs]

        raising = (each for each in program if each.type in op_types.RAISE_ON_A_NAN)
        in_python = {each for each in reachable(raising, sources) if "PyFunc" in each.type}
        return tuple(
            each
            for each in program
            if each.role is OpRole.EXTERNAL
            and (each.inner or thorough or each in in_python)
            and not program.opaque.issuperset(each.outputs)
        )

    def _is_derivable(self, instruction: Instruction) -> bool:
        """Whether it cannot be the first to hold a fault, and a replay would give the same bits."""
        if instruction.type in op_types.EXACT:
            return not instruction.meaning.op.makes_faults
        return self._variables.repeats_a_read(instruction)

    def _unused_gradients(self) -> set[Instruction]:
        """Gradients that are only waited for, such as a feed's. The runtime prunes them."""
        program = self._program
        asked_for = {name.partition(":")[0] for name in self._plan.fetch_names}
        roots = [
            each
            for each in program
            if each.role is not OpRole.PURE or not each.forward or each.name in asked_for
        ]
        used = reachable(roots, lambda each: map(program.producer, each.inputs))
        return set(program) - used

    def _unrepeatable(self, kept_variables: Set[str]) -> set[Instruction]:
        """The ops that a replay cannot compute again, given the values of these variables."""
        program = self._program
        sources = {
            each
            for each in program
            if (each.role is OpRole.EXTERNAL and each.outputs)
            or (each.role is OpRole.READ and each.variables[0] not in kept_variables)
        }

        def users_of_unfetchable(each: Instruction) -> list[Instruction]:
            names = (name for name in each.outputs if each.inner or name in program.opaque)
            return [user for name in names for user in program.consumers.get(name, ())]

        return reachable(sources, users_of_unfetchable)


def _selected(selection: Selection) -> _Wanted:
    return lambda each, slot: selection.keeps(each.name, each.op.type, each.dtypes[slot])
