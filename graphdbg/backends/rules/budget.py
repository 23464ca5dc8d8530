"""Which of a replay's values are kept when they do not all fit.

Values are kept in the order of execution while there is room. Past that, a value is held only for
a while, and then leaves its statistics and its NaN counts behind. It stays if it explains a fault:
if it went into or came out of an op that started one, or lies shortly before such an op.
"""

import math
import os
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from graphdbg.model.graph import Graph
from graphdbg.model.run import Failure, Missing, Run, RunBuilder, TensorRecord
from graphdbg.model.values import Array, NonFinite, Summary, count_non_finite, summarize

Value = TypeVar("Value", bound=Hashable)

BYTES_AT_A_FAULT = 200 * 10**6
"""The room in a run that is made only to explain a fault."""
RECENT_BYTES = 1 << 27
"""Of the latest values, which are held past the room in case the next op goes wrong."""
ALWAYS_KEPT_BYTES = 1 << 11
"""A value of up to this size costs no more than its statistics would."""
SHORT_OF_MEMORY = (
    "This run's tensors would not all fit in the free memory, so the later ones have only "
    "statistics. A smaller batch leaves room for more."
)

_SHARE_OF_FREE_MEMORY = 0.4  # a value may be held twice: by its framework, and as an array
_VALUES_IN_A_STORY = 12
_MEMINFO = Path("/proc/meminfo")
_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def room(keeps_all: bool, free_on_device: float = math.inf) -> float:
    """In bytes. `keeps_all` says that someone asked for the values, as `wrap` and `record` do."""
    share = _SHARE_OF_FREE_MEMORY * min(free_on_device, math.inf, *_free_on_host())
    return share if keeps_all else min(share, BYTES_AT_A_FAULT)


def _free_on_host() -> Iterator[float]:
    """By each limit that can be read: the machine's and a container's."""
    with suppress(OSError, ValueError, AttributeError):
        yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, IndexError):
        yield _number(_MEMINFO, "MemAvailable") * 1024
    for limit, statistics, used in _CGROUP_FILES:
        with suppress(OSError, IndexError, ValueError):  # the limit "max" is no number
            yield int((_CGROUP / limit).read_text()) - _number(_CGROUP / statistics, used)


def _number(path: Path, key: str) -> int:
    return int(re.findall(rf"^{key}:?\s+(\d+)", path.read_text(), re.MULTILINE)[0])


def starts_a_fault(given: Iterable[NonFinite | None], made: Iterable[NonFinite | None]) -> bool:
    """Whether an op made the first non-finite value, or the first NaN, on its path."""
    bad_outputs = [each for each in made if each]
    if not bad_outputs:
        return False
    bad_inputs = [each for each in given if each]
    makes_a_nan = any(each.nan for each in bad_outputs)
    return not bad_inputs or (makes_a_nan and not any(each.nan for each in bad_inputs))


def story(inputs: Iterable[Value], made_from: Callable[[Value], Iterable[Value]]) -> list[Value]:
    """The inputs of an op that starts a fault, and what they were made from, nearest first."""
    found = list(dict.fromkeys(inputs))
    for place in range(_VALUES_IN_A_STORY):
        if place < len(found):
            found += [each for each in dict.fromkeys(made_from(found[place])) if each not in found]
    return found


class BudgetedBuilder(RunBuilder):
    """Gathers a replay's records within the budget. Call `note_op` after each op's outputs."""

    def __init__(self, keeps_all: bool) -> None:
        super().__init__()
        self._keeps_all = keeps_all
        self._room = room(keeps_all)
        # NaNs have a reserve of their own, since masks start infinities in every layer.
        self._reserves = dict.fromkeys(("nan", "inf"), BYTES_AT_A_FAULT)
        self._recent: dict[int, int] = {}
        """The sizes of the values that are held past the room, by place, the oldest first."""
        self._recent_bytes = 0
        self._made_from: dict[int, tuple[int, ...]] = {}
        self._counts: dict[int, NonFinite | None] = {}
        self._summaries: dict[int, Summary] = {}

    def add(
        self, node_name: str, slot: int, value: Array | None, *, is_new: bool = True, **more: Any
    ) -> TensorRecord:
        """A value that the program holds anyway, such as a weight or a feed, is not `is_new`."""
        record = super().add(node_name, slot, value, **more)
        if value is not None and is_new and value.nbytes > ALWAYS_KEPT_BYTES:
            self._room -= value.nbytes
            if self._room < 0:
                self._recent[record.order] = value.nbytes
                self._recent_bytes += value.nbytes
                self._drop_the_oldest()
        return record

    def fill(self, order: int, value: Array) -> None:
        super().fill(order, value)
        self._recent_bytes -= self._recent.pop(order, 0)
        self._counts.pop(order, None)
        self._summaries.pop(order, None)

    def faults(self, order: int) -> NonFinite | None:
        """Also of a value that has been dropped."""
        if order not in self._counts:
            value = self.values[order]
            self._counts[order] = None if value is None else count_non_finite(value)
        return self._counts[order]

    def note_op(self, given: Mapping[int, Array | None], made: Sequence[int]) -> None:
        """Takes places. The replay still has each input's value, even if it was dropped here."""
        if self._room >= 0:
            return
        self._made_from.update(dict.fromkeys(made, tuple(given)))
        if not starts_a_fault(map(self.faults, given), map(self.faults, made)):
            return
        kind = "nan" if any(x and x.nan for x in map(self.faults, made)) else "inf"
        before = story(given, lambda order: self._made_from.get(order, ()))
        for order in (*before[: len(given)], *made, *before[len(given) :]):
            value = self.values[order] if order in self._recent else given.get(order)
            is_in_danger = order in self._recent or order in self._summaries
            if is_in_danger and value is not None and value.nbytes <= self._reserves[kind]:
                self._reserves[kind] -= value.nbytes
                self.fill(order, value)

    def _drop_the_oldest(self) -> None:
        while self._recent_bytes > RECENT_BYTES and len(self._recent) > 1:
            order = next(iter(self._recent))
            self._recent_bytes -= self._recent.pop(order)
            value = self.values[order]
            assert value is not None
            self.faults(order)
            self._summaries[order], self.values[order] = summarize(value), None
            self.records[order] = self.records[order]._replace(missing=Missing.NOT_KEPT)

    def build(
        self,
        graph: Graph,
        fetches: Sequence[str],
        feeds: Mapping[str, Array],
        error: Failure | None = None,
        notes: Sequence[str] = (),
        **facts: Any,
    ) -> Run:
        if self._summaries and self._keeps_all:
            notes = [*notes, SHORT_OF_MEMORY]
        if self._summaries or self._counts:
            places = range(len(self.records))
            facts["counted"] = {order: found for order in places if (found := self.faults(order))}
            facts["summaries"] = self._summaries
        return super().build(graph, fetches, feeds, error, notes, **facts)
