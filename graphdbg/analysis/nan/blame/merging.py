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
    codes: dict[Hashable, Code | None] = {}
    for origin in sorted(origins, key=lambda each: each.node.forward is not None):
        node = origin.node
        # Working out thousands of causes would be slow, so later ones take that of their place.
        is_compared = len(keys) < _MOST_COMPARED and node.kind is Kind.OP and not node.forward
        code = cause_of(facts_of(origin)).code if is_compared else codes.get(origin.place)
        codes.setdefault(origin.place, code)
        own = node.forward and (forward.get(node.forward.name) or forward.get(node.location))
        keys[origin] = keys[own] if own else (origin.place, code)
        groups.setdefault(keys[origin], []).append(origin)
    for first, *others in groups.values():
        first.alike = others
    firsts = {group[0] for group in groups.values()}
    return [origin for origin in origins if origin in firsts]
