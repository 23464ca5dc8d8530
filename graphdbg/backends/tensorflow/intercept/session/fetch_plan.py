"""Which tensors to add to a call's fetches, and which variables to read before it."""

from collections.abc import Iterable, Set
from functools import cached_property

from graphdbg.backends.needs import Level, Needs
from graphdbg.backends.tensorflow.check.findings import Checklist
from graphdbg.backends.tensorflow.check.screening import fused_away, telling
from graphdbg.backends.tensorflow.check.session import StateSchedule
from graphdbg.backends.tensorflow.graph import op_types
from graphdbg.backends.tensorflow.graph.instructions import Instruction, OpRole
from graphdbg.backends.tensorflow.graph.plan import Plan
from graphdbg.backends.tensorflow.graph.program import Program
from graphdbg.backends.tensorflow.graph.reading import read_program
from graphdbg.model.ordering import reachable
from graphdbg.model.run import EVERYTHING

_MUCH_BYTES = 1 << 25
_GIVEN = (OpRole.VARIABLE, OpRole.FED, OpRole.CONSTANT)


class SessionPlan(Plan):
    @cached_property
    def schedule(self) -> StateSchedule:
        return StateSchedule(self)

    @cached_property
    def checklist(self) -> Checklist:
        return Checklist(self, lambda name: name in self.program.fed or self.can_fetch(name))

    def can_fetch(self, name: str) -> bool:
        is_hidden = name in self.program.opaque or name in self.variables.overwritten_later
        return not (is_hidden or self.program.producer(name).inner)


class FetchPlan:
    """For all calls of one plan that have the same needs."""

    def __init__(self, plan: SessionPlan, needs: Needs) -> None:
        self.plan, self._needs = plan, needs
        program, variables = plan.program, plan.variables
        self.shows_tensors = (needs.keep or bool(needs.check)) and not needs.exact
        """If not, nothing that is computed is fetched, since that could switch off a rewrite."""
        self.screens = self.shows_tensors and not needs.keep and needs.selection == EVERYTHING
        """Whether the fetches serve only to tell that all is finite."""
        is_thorough = needs.keep or needs.check is Level.ALL
        is_thorough = needs.thorough if self.shows_tensors else is_thorough
        self.has_lookouts = needs.check is Level.SYMPTOMS or (bool(needs.check) and needs.exact)
        self.may_wait = not (needs.waits or needs.gradient_norms or needs.watch)
        """Whether a part of the check may wait for the next call."""
        self._sort_the_watched()

        is_replayable = needs.may_ask_for_the_run or bool(self.replayed_watches)
        keeps_all = is_thorough or variables.are_all_small
        kept = variables.used if keeps_all else variables.needed_to_replay
        kept = kept if is_replayable else set()
        wanted_before = kept | self.watched_variables
        self.read_before = tuple(x for x in variables.written if x in wanted_before)
        unread = kept.difference(self.read_before)
        self.read_later = tuple(x for x in variables.declarations if x in unread)
        """Those that the call leaves as they are."""
        self.packed = () if self.shows_tensors else plan.schedule.packed
        self.logged = _logged(program, is_thorough) if is_replayable else []
        """Stateful ops whose outputs a debug watch must keep."""
        self.limits = plan.checklist.limits if needs.exact and needs.check else {}
        self.reads_much = sum(map(variables.bytes_of, self.read_before)) > _MUCH_BYTES
        is_frugal = needs.exact and not needs.keep
        self.on_disk = variables.too_large(self.read_before) if is_frugal else []
        """Those of `read_before` that are copied to disk."""
        shown = self._shown(set() if keeps_all else _unused_gradients(plan))
        wanted = [*shown, *self._unrepeatable(kept), *self._listed()] if is_replayable else []
        self.fetched = [
            name
            for name in dict.fromkeys([*wanted, *self.fetched_watches])
            if name not in program.fed and name not in plan.fetch_names and plan.can_fetch(name)
        ]
        """Besides the program's own."""

        self.has_bodies = any(each.inner for each in program)
        makers = map(program.producer, variables.overwritten_later)
        overwritten = [each for each in makers if each.role not in (OpRole.ROUTE, OpRole.VARIABLE)]
        is_whole = self.shows_tensors and not variables.any_written_twice
        self.shows_faults = is_whole and not any(x.meaning.op.makes_faults for x in overwritten)
        """Whether the fetches can show that all outside the bodies is finite."""
        self.lacks_none = is_whole and not (overwritten or fused_away(program))
        """Whether no selected tensor outside the bodies needs a replay, unless it screens."""
        self.is_shadowed = self.has_bodies and self.lacks_none and not is_thorough

    def _sort_the_watched(self) -> None:
        plan, program, needs = self.plan, self.plan.program, self._needs
        self.watched_variables: set[str] = set()
        self.fetched_watches: list[str] = []
        self.replayed_watches: list[str] = []
        outputs = ((each, name) for each in program for name in each.outputs)
        for each, name in (x for x in outputs if needs.watches(x[0].name, x[1])):
            is_as_it_is = name in plan.fetch_names or each.role in (OpRole.EXTERNAL, OpRole.WRITE)
            if each.role is OpRole.VARIABLE:
                self.watched_variables.add(each.name)
            elif each.role in _GIVEN or name in program.opaque or name in program.fed:
                continue
            elif plan.can_fetch(name) and (is_as_it_is or not needs.exact):
                self.fetched_watches.append(name)
            elif each.inner or needs.exact:
                self.replayed_watches.append(name)

    @cached_property
    def watched_part(self) -> Plan | None:
        """The ops that lead to the replayed watches. None if a watch lies in a body."""
        program, names = self.plan.program, self.replayed_watches
        if any(program.producer(name).inner for name in names):
            return None
        tensors, fed = ([program.tensor(x) for x in each] for each in (names, program.fed))
        graph = tensors[0].graph
        return Plan(read_program(graph, tensors, (), fed, program.connections), names)

    def _shown(self, left_out: Set[Instruction]) -> list[str]:
        """What is fetched for its own sake."""
        if not self.shows_tensors:
            return []
        program, selection = self.plan.program, self._needs.selection
        known, fused, found = set(program.fed), fused_away(program), []
        for each in program:
            is_a_copy = each.type == "Identity" and each.inputs[0] in known
            if is_a_copy or each.role in (OpRole.FED, OpRole.CONSTANT):
                known.update(each.outputs)
            elif each.role is not OpRole.VARIABLE and each not in left_out:
                for name, dtype in zip(each.outputs, each.dtypes, strict=True):
                    is_wanted = selection.keeps(each.name, each.op.type, dtype)
                    if is_wanted and name not in fused and self.plan.can_fetch(name):
                        found.append(name)
                        known.add(name)
        if not self.screens:
            return found
        # The compiled copy of the bodies takes their real inputs.
        given = {name for each in program if each.bodies for name in each.inputs}
        # A variable is checked once, however often it is read.
        computed = (x for x in found if program.producer(x).type != "ReadVariableOp")
        return sorted(telling(program, computed) | given.intersection(found))

    def _unrepeatable(self, kept_variables: Set[str]) -> list[str]:
        """The tensors that a replay cannot compute again, given the values of these variables."""
        program, variables = self.plan.program, self.plan.variables
        # A large model's first weights would be held twice. A replay can draw others.
        is_too_much = variables.are_reset and variables.too_large(variables.written)
        redraws = is_too_much and not self._needs.keep
        sources = [
            each
            for each in program
            if (each.role is OpRole.EXTERNAL and not (redraws and op_types.RANDOM.match(each.type)))
            or (each.role is OpRole.READ and each.variables[0] not in kept_variables)
        ]

        def users_of_unfetchable(each: Instruction) -> list[Instruction]:
            return program.users_of(x for x in each.outputs if each.inner or x in program.opaque)

        found = reachable(sources, users_of_unfetchable)
        return [name for each in program if each in found for name in each.outputs]

    def _listed(self) -> Iterable[str]:
        """What the check looks at."""
        plan = self.plan
        yield from plan.checklist.verdicts
        if self.has_lookouts:
            yield from (each.tensor for each in plan.checklist.places.lookouts if each.tensor)
        if not self.shows_tensors:
            yield from (each.inputs[1] for each in plan.schedule.lookups)


def _logged(program: Program, is_thorough: bool) -> list[Instruction]:
    """Outside bodies a debug watch helps only if the call fails, and so returns no fetch."""
    raising = (each for each in program if each.type in op_types.RAISE_ON_A_NAN)
    in_python = {each for each in program.leading_to(raising) if "PyFunc" in each.type}
    return [
        each
        for each in program
        if each.role is OpRole.EXTERNAL
        and (each.inner or is_thorough or each in in_python)
        and not program.opaque.issuperset(each.outputs)
    ]


def _unused_gradients(plan: Plan) -> set[Instruction]:
    """Gradients that are only waited for, such as a feed's. The runtime prunes them."""
    program, asked_for = plan.program, {name.partition(":")[0] for name in plan.fetch_names}
    roots = (
        x for x in program if x.role is not OpRole.PURE or not x.forward or x.name in asked_for
    )
    return set(program) - program.leading_to(roots)
