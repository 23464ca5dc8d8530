"""A graph folded by name scope."""

from collections import Counter
from dataclasses import dataclass, field

from graphdbg.model.graph import node_of
from graphdbg.model.run import Run


@dataclass
class Part:
    """A node, or a scope with all that is in it. A scope's name ends in a slash."""

    name: str
    nodes: int = 0
    bad_nodes: int = 0
    inputs: Counter[str] = field(default_factory=Counter)
    """The number of edges from each other part."""
    outputs: Counter[str] = field(default_factory=Counter)


def scopes_of(run: Run) -> list[str]:
    found: dict[str, None] = {}
    for name in run.graph.nodes:
        while (name := name.rpartition("/")[0]) and name not in found:
            found[name] = None
    return list(found)


def fold(run: Run, scope: str) -> list[Part]:
    """The parts right inside a scope, which is empty or ends in a slash."""
    names = run.graph.nodes
    scopes = set(scopes_of(run))

    def part_of(name: str) -> str:
        """Outside the scope, a node is folded just below where the two paths part."""
        shared = scope
        while not name.startswith(shared):
            shared = shared[: shared.rfind("/", 0, -1) + 1]
        end = name.find("/", len(shared) + 1)
        # A node that shares a scope's name belongs with it, as a variable does with its read.
        return (
            name[: end + 1]
            if end > 0
            else f"{name}/"
            if name in scopes and f"{name}/" != scope
            else name
        )

    faulty = {run.records[order].node_name for order in run.non_finite}
    owner = {name: part_of(name) for name in names}
    parts: dict[str, Part] = {}
    for name in names:
        if name.startswith(scope) or f"{name}/" == scope:
            part = parts.setdefault(owner[name], Part(owner[name]))
            part.nodes += 1
            part.bad_nodes += name in faulty
    for name, node in names.items():
        for producer in (*map(node_of, node.inputs), *node.control_inputs):
            source, target = owner.get(producer), owner[name]
            if source is not None and source != target:
                if target in parts:
                    parts[target].inputs[source] += 1
                if source in parts:
                    parts[source].outputs[target] += 1
    return list(parts.values())
