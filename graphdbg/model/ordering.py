"""Searches, orders and groups the nodes of a graph, without recursion."""

import heapq
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

_Item = TypeVar("_Item", bound=Hashable)
_Value = TypeVar("_Value")


def grouped(pairs: Iterable[tuple[_Item, _Value]]) -> dict[_Item, list[_Value]]:
    """The values that come with each key, in the order given."""
    groups: dict[_Item, list[_Value]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups


def reachable(roots: Iterable[_Item], needs: Callable[[_Item], Iterable[_Item]]) -> set[_Item]:
    found = set(roots)
    pending = list(found)
    while pending:
        for item in needs(pending.pop()):
            if item not in found:
                found.add(item)
                pending.append(item)
    return found


def in_dependency_order(
    items: Sequence[_Item], needs: Callable[[_Item], Iterable[_Item]]
) -> list[_Item]:
    """Each item after those that it needs, and otherwise in the order given."""
    position = {item: place for place, item in enumerate(items)}
    waiting = [0] * len(items)
    dependents: list[list[int]] = [[] for _ in items]
    for place, item in enumerate(items):
        for needed in {position[each] for each in needs(item) if each in position} - {place}:
            waiting[place] += 1
            dependents[needed].append(place)
    ready = [place for place, count in enumerate(waiting) if not count]
    ordered = []
    while ready:
        place = heapq.heappop(ready)
        ordered.append(items[place])
        for dependent in dependents[place]:
            waiting[dependent] -= 1
            if not waiting[dependent]:
                heapq.heappush(ready, dependent)
    in_cycles = [item for item, count in zip(items, waiting, strict=True) if count]
    return ordered + in_cycles
