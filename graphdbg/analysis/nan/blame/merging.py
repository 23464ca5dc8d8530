"""Tells each fault once, though it shows at several nodes."""

from collections.abc import Hashable, Sequence

from graphdbg.analysis.nan.causes.cause import Code
from graphdbg.analysis.nan.causes.facts import facts_of
from graphdbg.analysis.nan.causes.rules import cause_of
from graphdbg.analysis.nan.origin import Origin
from graphdbg.model.graph import Kind

_MOST_COMPARED = 50


def merged(origins: Sequence[Origin]) -> list[Origin]:
    """The first of each group stays, and has the others as its `alike`."""
    if len(origins) < 2:
        return list(origins)
    forward: dict[Hashable, Origin] = {}
    for origin in origins:
        if origin.node.forward is None and origin.node.kind is Kind.OP:
            forward.setdefault(origin.node.name, origin)
            forward.setdefault(origin.node.location or object(), origin)
    groups: dict[Hashable, list[Origin]] = {}
    keys: dict[Origin, Hashable] = {}
    for origin in sorted(origins, key=lambda each: each.node.forward is not None):
        node = origin.node
        own = node.forward and (forward.get(node.forward.name) or forward.get(node.location))
        keys[origin] = keys[own] if own else _key(origin, by_cause=len(keys) < _MOST_COMPARED)
        groups.setdefault(keys[origin], []).append(origin)
    # Working out thousands of causes would be slow, so the later ones go by their place alone.
    by_place = {key[0]: key for key in reversed(groups) if isinstance(key, tuple) and key[1]}
    for key in [each for each in groups if isinstance(each, tuple) and not each[1]]:
        if key[0] in by_place:
            groups[by_place[key[0]]] += groups.pop(key)
    for first, *others in groups.values():
        first.alike = others
    firsts = {group[0] for group in groups.values()}
    return [origin for origin in origins if origin in firsts]


def _key(origin: Origin, by_cause: bool) -> tuple[Hashable, Code | None]:
    is_plain = origin.node.kind is Kind.OP and origin.node.forward is None
    return origin.place, cause_of(facts_of(origin)).code if by_cause and is_plain else None
