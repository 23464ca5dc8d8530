"""The arguments and results of one call, saved for as long as a replay may need them."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, Protocol

import jax
import numpy as np
from jax import numpy as jnp

from graphdbg.backends.jax import arrays, private
from graphdbg.backends.jax.graph.instructions import Instruction, Value
from graphdbg.backends.jax.graph.outline import Outline
from graphdbg.backends.jax.intercept.callbacks import Answer
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.graph import Kind

LARGE_BYTES = 1 << 25
"""A call that takes and gives more is not held while the next one runs."""
_MOST_PACKED_ELEMENTS = 1 << 15


class SavingPlan:
    """Which of a program's arguments may not last, and so must be copied."""

    def __init__(self, outline: Outline, donated: Sequence[int], references: Sequence[int]) -> None:
        self.donated, self.references = donated, references
        arguments, written = outline.arguments, set(outline.writes.values())
        batch = [k for k, x in enumerate(arguments) if x not in written and _may_be_a_batch(x)]
        batch = [k for k in batch if k not in donated]
        changing = [*(arguments[k] for k in {*batch, *donated}), *outline.results]
        self.is_large = sum(map(_bytes_of, changing)) > LARGE_BYTES
        self.borrowed = batch if jax.default_backend() == "cpu" else []
        """On a CPU, `device_put` may share the memory of a buffer that a loader then refills."""
        self.borrows_much = sum(_bytes_of(arguments[k]) for k in self.borrowed) > LARGE_BYTES
        packs: dict[Hashable, list[int]] = {}
        for k in donated:
            aval = arguments[k].avals[0]
            is_small = isinstance(aval.dtype, np.dtype) and aval.size < _MOST_PACKED_ELEMENTS
            packs.setdefault((aval.shape, aval.dtype) if is_small else k, []).append(k)
        self.packs = list(packs.values())
        """Small donated arrays of one type are copied into one, as each new array costs time."""


def _may_be_a_batch(argument: Instruction) -> bool:
    """An array on its own may be one even if it is called `state`, as in reinforcement learning."""
    is_a_weight = argument.kind is Kind.VARIABLE and "/" in argument.name
    return not is_a_weight and isinstance(argument.avals[0].dtype, np.dtype)


def _bytes_of(instruction: Instruction) -> int:
    aval = instruction.avals[0]
    return int(aval.size * aval.dtype.itemsize) if hasattr(aval, "dtype") else 0


@jax.jit  # type: ignore[untyped-decorator]
def _packed(packs: Sequence[Sequence[Any]]) -> list[Any]:
    return [
        jnp.concatenate([x if x.ndim else x[None] for x in each]) if each[1:] else each[0].copy()
        for each in packs
    ]


class Replayable(Protocol):
    @property
    def outline(self) -> Outline: ...

    @property
    def has_x64(self) -> bool: ...


class SavedCall:
    position = ""
    tested: Sequence[Value] = ()
    """Values whose fault the program has found and dealt with. They count as results."""

    def __init__(
        self,
        program: Replayable,
        given: list[Any],
        answers: Sequence[Answer] = (),
        notes: Sequence[str] = (),
    ) -> None:
        self.program, self.answers, self.notes = program, list(answers), notes
        self.given = given
        """The program's own arrays, some of which the call may have donated."""
        self.results: list[Any] = []
        self.following: Callable[[], SavedCall | None] = lambda: None
        """The next call, held weakly. It has copied what it donates of this one's arrays."""
        self._results_on_host: list[Any] = []
        self._copies: dict[int, Any] = {}
        self._packs: list[tuple[list[int], Any]] = []

    @property
    def outline(self) -> Outline:
        return self.program.outline

    def copy(self, plan: SavingPlan, is_read_late: bool) -> None:
        """Before the call. It does not wait for the device."""
        given = self.given
        self._copies = {k: given[k][...] for k in plan.references}
        if not {private.Array}.issuperset(map(type, given)):
            self._copies |= {k: x.copy() for k, x in enumerate(given) if isinstance(x, np.ndarray)}
        if is_read_late:
            self._copies |= {k: np.array(given[k]) for k in plan.borrowed if _may_share(given[k])}
        if plan.donated:
            can_pack = is_read_late and _is_on_one_device(given[plan.donated[0]])
            packs = plan.packs if can_pack else [[k] for k in plan.donated]
            made = _packed([[given[k] for k in each] for each in packs])
            self._packs = list(zip(packs, made, strict=True))

    @cached_property
    def _saved(self) -> list[Any]:
        saved = list(self.given)
        for places, pack in self._packs:
            parts = np.split(arrays.on_host(pack), len(places)) if places[1:] else [pack]
            for k, part in zip(places, parts, strict=True):
                saved[k] = part if np.ndim(saved[k]) or not places[1:] else part[0, ...]
        for k, copy in self._copies.items():
            saved[k] = copy
        return saved

    def move_to_the_host(self) -> None:
        """For a replay after the next call, whatever becomes of the program's arrays by then."""
        if all(map(arrays.is_whole, [*self._saved, *self.results])):
            self._saved = [
                arrays.on_host(x) if isinstance(x, jax.Array) else x for x in self._saved
            ]
            self._results_on_host = list(map(arrays.on_host, self.results))

    def arguments(self) -> Sequence[Any]:
        """As they were before the call."""
        found = self._restored(self._saved)
        if arrays.any_gone(found):
            raise GraphdbgError("the program has deleted or donated an argument since the call")
        return found

    def real_results(self) -> Sequence[Any]:
        """With None for those that are gone for good."""
        found = self._results_on_host or self._restored(self.results)
        return [None if arrays.is_gone(each) else each for each in found]

    def result(self, place: int) -> Any:
        found = self.results[place]
        return self.real_results()[place] if arrays.is_gone(found) else found

    def _restored(self, values: list[Any]) -> list[Any]:
        if (following := self.following()) is None or not arrays.any_gone(values):
            return values
        copies = dict(zip(map(id, following.given), following._saved, strict=True))
        return [copies.get(id(x), x) if arrays.is_gone(x) else x for x in values]


def _may_share(value: Any) -> bool:
    """An array that is not ready is being computed, into memory of JAX's own."""
    if type(value) is not private.Array or value.is_deleted():  # `is_ready` would then crash
        return False
    return bool(value.is_fully_addressable and value.is_ready())


def _is_on_one_device(value: Any) -> bool:
    return type(value) is private.Array and value.sharding.num_devices == 1
