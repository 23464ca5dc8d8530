"""For each mode: which tensors to add to a call's fetches, and which variables to read first."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from graphdbg.backends.modes import Mode, Strategies
from graphdbg.backends.tensorflow.check.hidden_nans import Lookout, lookouts
from graphdbg.backends.tensorflow.check.scaling import scalers_in
from graphdbg.backends.tensorflow.check.screening import QuickLook, quick_look
from graphdbg.backends.tensorflow.graph import op_types
from graphdbg.backends.tensorflow.graph.instructions import Instruction, OpRole
from graphdbg.backends.tensorflow.graph.program import Program
from graphdbg.backends.tensorflow.graph.variables import Variables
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
    taped: tuple[Instruction, ...] = ()
    """Stateful ops whose outputs a debug watch must keep."""
    recomputes: bool = False
    """Whether some wanted values are not fetched, and come from a replay."""
    quick_look: QuickLook | None = None
    """None if the fetched tensors cannot show that all outside the bodies are finite."""
    is_shadowed: bool = False
    """Whether a compiled copy of the bodies may stand in for their replay."""
    has_bodies: bool = False
    screens: bool = False
    checks_rows: bool = False
    """Whether the rows that the call updates in large tables are checked."""
    lookouts: tuple[Lookout, ...] = ()
    is_timed: bool = False
    watched_fetches: Mapping[str, int] = field(default_factory=dict)
    """The watched tensors that are fetched, with their places in `fetched`."""
    watched_variables: tuple[str, ...] = ()
    watches_a_body: bool = False
    """Whether a watched tensor lies in a loop, branch or function, and so needs a replay."""


class Planner(Strategies[FetchPlan]):
    def __init__(
        self, program: Program, variables: Variables, fetch_names: Sequence[str], mode: Mode
    ) -> None:
        self._program, self._variables, self._fetch_names = program, variables, fetch_names
        self._watched = [
            (each, name)
            for each in (program if mode.watch else ())
            for name in each.outputs
            if mode.watches(each.name, name) and name not in program.opaque
        ]
        self._watches_a_body = any(
            each.inner and each.role not in _GIVEN for each, _ in self._watched
        )

    def skip(self) -> FetchPlan:
        return self._for_replay(thorough=False) if self._watches_a_body else FetchPlan()

    def profile(self) -> FetchPlan:
        return FetchPlan(is_timed=True)

    def capture(self, selection: Selection, thorough: bool) -> FetchPlan:
        return self._fetching(_selected(selection), thorough)

    def screen(self, selection: Selection) -> FetchPlan:
        if selection != EVERYTHING:
            return self.capture(selection, thorough=False)
        strategy = self._fetching(lambda each, slot: not self._is_derivable(each), thorough=False)
        return replace(strategy, recomputes=True, screens=True)

    def screen_symptoms(self, selection: Selection) -> FetchPlan:
        return self._with_lookouts(self.screen(selection))

    def guard(self) -> FetchPlan:
        schedule = self._variables.schedule
        if not schedule.can_wait:
            return self._for_replay(thorough=False)
        strategy = self._for_replay(thorough=False, fetches_reads=False)
        others = tuple(name for name in strategy.read_before if name not in schedule.each_run)
        return replace(strategy, read_before=others, snapshot=schedule.each_run)

    def capture_exactly(self) -> FetchPlan:
        return self._for_replay(thorough=True)

    def with_watched(self, strategy: FetchPlan) -> FetchPlan:
        if strategy.is_timed:
            return strategy
        unfetchable = self._variables.overwritten_later | self._program.fed
        variables = tuple(each.name for each, _ in self._watched if each.role is OpRole.VARIABLE)
        tensors = [
            name
            for each, name in self._watched
            if not (each.role in _GIVEN or each.inner or name in unfetchable)
        ]
        fetched = tuple(dict.fromkeys([*strategy.fetched, *tensors]))
        return replace(
            strategy,
            fetched=fetched,
            read_before=tuple(dict.fromkeys([*strategy.read_before, *variables])),
            watched_fetches={name: fetched.index(name) for name in tensors},
            watched_variables=variables,
            watches_a_body=self._watches_a_body,
        )

    def _for_replay(self, thorough: bool, fetches_reads: bool = True) -> FetchPlan:
        """Fetches next to nothing that is computed, since that could switch off a graph rewrite."""
        # Fetching the call's own read of a variable is cheaper than a read before the call.
        reads = set(self._variables.first_reads.values()) if fetches_reads else set()
        strategy = self._fetching(lambda each, slot: each.outputs[slot] in reads, thorough)
        rows = (each.inputs[1] for each in self._variables.schedule.lookups)
        fetched = dict.fromkeys(
            [*strategy.fetched, *(n for n in rows if n not in self._program.fed)]
        )
        strategy = replace(
            strategy, fetched=tuple(fetched), recomputes=True, quick_look=None, is_shadowed=False
        )
        return self._with_lookouts(replace(strategy, checks_rows=True))

    def _with_lookouts(self, strategy: FetchPlan) -> FetchPlan:
        program = self._program
        unfetchable = self._variables.overwritten_later | program.opaque
        found = lookouts(program, self._fetch_names, unfetchable)
        wanted = (x.tensor for x in found if x.tensor and x.tensor not in program.fed)
        verdicts = [each.verdict for each in scalers_in(program) if each.verdict]
        verdicts = [name for name in verdicts if not program.producer(name).inner]
        fetched = tuple(dict.fromkeys([*strategy.fetched, *wanted, *verdicts]))
        return replace(strategy, fetched=fetched, lookouts=tuple(found))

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
        hides_faults = variables.any_written_twice or any(
            each.meaning.op.makes_faults for each in overwritten
        )
        return FetchPlan(
            fetched=tuple(fetched),
            read_before=tuple(
                name for name in variables.declarations if name in kept_variables - reads.keys()
            ),
            fetched_reads=reads,
            taped=self._taped(thorough),
            recomputes=has_bodies or variables.any_written_twice or bool(overwritten),
            is_shadowed=has_bodies and not (thorough or hides_faults or overwritten),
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
                ):
                    continue
                elif each.type == "Identity" and each.inputs[0] in known:
                    known.add(name)
                elif each not in left_out and wanted(each, slot):
                    fetched.append(name)
                    known.add(name)
        return fetched

    def _taped(self, thorough: bool) -> tuple[Instruction, ...]:
        """Outside bodies a tape helps only if the call fails, and then returns no fetch."""
        return tuple(
            each
            for each in self._program
            if each.role is OpRole.EXTERNAL
            and (each.inner or thorough)
            and not self._program.opaque.issuperset(each.outputs)
        )

    def _is_derivable(self, instruction: Instruction) -> bool:
        """Whether it cannot be the first to hold a fault, and a replay would give the same bits."""
        if instruction.type in op_types.EXACT:
            return not instruction.meaning.op.makes_faults
        return self._variables.repeats_a_read(instruction)

    def _unused_gradients(self) -> set[Instruction]:
        """Gradients that are only waited for, such as a feed's. The runtime prunes them."""
        program = self._program
        asked_for = {name.partition(":")[0] for name in self._fetch_names}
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
