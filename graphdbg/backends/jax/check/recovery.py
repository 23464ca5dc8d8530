"""Follows a NaN that a call has handed to the loop around it.

The loop may drop the step's results, or mend the gradients before it applies them. A sampler may
reject the proposal. No test of the loop's can be heard, but the weights that it gives to the next
calls show what it has done. The guard holds its report meanwhile. If no call follows, the loop's
variables show it.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType
from typing import Any

import jax

from graphdbg.backends.jax import arrays, private
from graphdbg.backends.jax.check.results import holds_a_fault
from graphdbg.backends.jax.graph import paths, state
from graphdbg.backends.jax.graph.outline import Outline
from graphdbg.backends.jax.replay.saved_call import SavedCall
from graphdbg.backends.outcome import Role, Suspect, Update
from graphdbg.backends.shared.result_use import (
    ResultUse,
    is_in_a_line_search,
    names_in_the_call,
    result_use,
)
from graphdbg.backends.shared.stacks import locals_of

_GOOD = Update(is_lost=False, owner="the loop")
_MOST_LEAVES = 20_000
"""Of one variable, which may hold a whole dataset."""
_watcher = ThreadPoolExecutor(1, "graphdbg")


def is_a_score(outline: Outline) -> bool:
    """Whether it makes one number, as a loss does, or a sampler's density."""
    return [private.is_one_number(*each.avals) for each in outline.results] == [True]


class Recovery:
    """For the calls of one function."""

    def __init__(self) -> None:
        self.arguments: set[int] = set()
        """The checksums of those from which the NaN came. Empty while none is being followed."""
        self._unless_skipped: Sequence[Suspect] = ()
        """Bad results that would leave the weights finite, so that only a skip excuses them."""
        self.has_recovered = self.was_ever_finite = False
        self.loop_code: CodeType | None = None
        self._holders: dict[str, set[str]] = {}
        """For that loop's variables, the paths at which they hold the weights."""

    def judge(
        self, call: SavedCall, suspects: Sequence[Suspect], use: ResultUse | None
    ) -> tuple[Sequence[Suspect], list[Update]]:
        """Takes each call in turn, and gives its suspects and updates.

        `use` is given if the call has bad results that the loop is still free to drop.
        """
        self.was_ever_finite |= not suspects
        if not (self.arguments or use):
            return suspects, []
        earlier, unless_skipped = self.arguments, self._unless_skipped
        self.arguments, self._unless_skipped = set(), ()
        outline, given = call.outline, call.arguments()
        has_one_argument = len(state.by_parameter(outline.arguments)) == 1
        is_of_a_point = has_one_argument and not outline.has_gradients
        places = range(len(given)) if is_of_a_point else outline.weights
        weights = [given[k] for k in places]
        is_searching = is_in_a_line_search()  # which may make its next try of the NaN itself
        if (faults := arrays.faults_by_place(weights)) and not (earlier and is_searching):
            names = [outline.arguments[k].name for k in places]
            spoilt = [Suspect(names[k], Role.STATE, counts) for k, counts in faults.items()]
            return ([*suspects, *spoilt] if earlier else suspects), []
        has_moved_on = not earlier.issuperset(_checksums(weights))
        if has_moved_on and unless_skipped:
            return [*suspects, *unless_skipped], []
        is_trial = not outline.has_gradients or is_searching
        if use:
            self.arguments = _checksums(given)
            if not is_trial and all(each.role is Role.RESULT for each in suspects):
                self._unless_skipped = [each._replace(role=Role.STATE) for each in suspects]
            # A score may be a validation loss for all that is known, so its first NaN is told.
            is_routine = (is_of_a_point or is_searching) and self.has_recovered
            lost = _GOOD._replace(
                is_lost=True, is_trial=is_routine or is_searching, is_presumed=not is_routine
            )
            if use.loop and self.was_ever_finite and not use.may_end_the_loop:
                held = [call.given[k] for k in places]
                is_dropped = partial(bool, use.is_tested) if is_trial else self._sequel(use, held)
                lost = lost._replace(was_dropped=is_dropped)
            return [each._replace(role=Role.RESULT) for each in suspects], [lost]
        if not (has_moved_on or outline.writes or is_trial):  # the loop may be adding up gradients
            self.arguments = earlier
            return suspects, []
        self.has_recovered = True
        return suspects, [_GOOD]

    def find_weights(self, use: ResultUse, call: SavedCall) -> None:
        """Notes which of the loop's variables hold the weights. The loop must be in the call."""
        loop = use.loop
        assert loop is not None
        self.loop_code, variables = loop.f_code, loop.f_globals | locals_of(loop)
        weights = {id(call.given[k]) for k in call.outline.weights}

        def among(roots: Iterable[str]) -> dict[str, set[str]]:
            found = {x: {k for k, y in _leaves(x, variables) if id(y) in weights} for x in roots}
            return {root: names for root, names in found.items() if names}

        self._holders = among(names_in_the_call(loop))
        if use.is_tested and not self._holders:
            self._holders = among(variables)

    def _sequel(self, use: ResultUse, weights: Sequence[Any]) -> Callable[[], bool]:
        """Tells later on whether the loop's variables that held the weights are still sound."""
        holders, loop = self._holders, use.loop
        unchanged = self.arguments if self._unless_skipped else None

        def are_sound() -> bool:
            variables = loop.f_globals | locals_of(loop) if loop else {}
            now = [y for x in holders for k, y in _leaves(x, variables) if k in holders[x]]
            if not now or arrays.any_gone(now) or not all(isinstance(x, jax.Array) for x in now):
                return False
            # With no test in its code, only new weights show that the loop has dealt with the NaN.
            if not use.is_tested and set(map(id, now)) <= set(map(id, weights)):
                return False
            return _checksums(now) <= unchanged if unchanged else not any(map(holds_a_fault, now))

        return are_sound


class LateLoop:
    """The loop around a call that is read late, whose variables matter if no other call follows."""

    use = ResultUse()

    def keep(self, recovery: Recovery, call: SavedCall, are_finite: Any) -> None:
        """A frame keeps its variables alive, so a thread lets go of it once the call is sound."""
        use = self.use = result_use()
        if use.loop and use.loop.f_code is not recovery.loop_code:
            recovery.find_weights(use, call)
        if use.loop:
            with suppress(RuntimeError):  # Python is shutting down
                _watcher.submit(self._let_go_if, are_finite)

    def _let_go_if(self, are_finite: Any) -> None:
        if arrays.own_part(are_finite):
            self.use = ResultUse()


def _leaves(name: str, variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    found = paths.named_leaves([(name, variables.get(name))], opens_objects=True)
    return islice(found, _MOST_LEAVES)


def _checksums(values: Iterable[Any]) -> set[int]:
    floats = (arrays.own_part(each) for each in values if arrays.holds_floats(each))
    return {zlib.crc32(each.tobytes()) for each in floats}
