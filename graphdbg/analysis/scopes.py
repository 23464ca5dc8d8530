"""A graph folded by name scope."""

from collections import Counter
from dataclasses import dataclass, field

from graphdbg.model.graph import Graph, Kind, node_of
from graphdbg.model.modules import enclosing
from graphdbg.model.run import Run

_MOST_AT_THE_TOP = 40
_MOST_OF_A_KIND = 8


@dataclass
class Part:
    """A node, or a scope with all that is in it. A scope's name ends in a slash."""

    name: str
    nodes: int = 0
    bad_nodes: int = 0
    inputs: Counter[str] = field(default_factory=Counter)
    """The number of edges from each other part."""
    outputs: Counter[str] = field(default_factory=Counter)


class Folding:
    """Where each node is shown. That is its name, unless the top would be crowded."""

    def __init__(self, graph: Graph) -> None:
        self.paths = {name: name for name in graph.nodes}
        if len({name.partition("/")[0] for name in graph.nodes}) > _MOST_AT_THE_TOP:
            self._move_into_modules(graph)
            self._gather_loose_ops(graph)
        self.names = {path: name for name, path in self.paths.items()}
        parents = dict.fromkeys(path.rpartition("/")[0] for path in self.names)
        self.scopes = list(dict.fromkeys(x for each in parents for x in enclosing(each)))

    def _move_into_modules(self, graph: Graph) -> None:
        """An exported op goes where its metadata says, and a weight to its first user."""
        for name, node in reversed(graph.nodes.items()):
            users = graph.recipients(name)
            if node.kind in (Kind.VARIABLE, Kind.CONSTANT) and users:
                scope = self.paths[users[0]].rpartition("/")[0]
            else:
                scope = "" if "/" in name else graph.translation.scope_of(node)
            if scope and not name.startswith(f"{scope}/"):
                self.paths[name] = f"{scope}/{name.replace('/', '.')}"

    def _gather_loose_ops(self, graph: Graph) -> None:
        """Groups top-level ops of one type, such as a norm that is taken of each weight."""
        loose = {x: graph.nodes[x].op_type for x, path in self.paths.items() if "/" not in path}
        counts = Counter(loose.values())
        for name, path in self.paths.items():
            kind = loose.get(path.partition("/")[0], "")
            if counts[kind] > _MOST_OF_A_KIND:
                self.paths[name] = f"{kind}/{path}"

    def parts(self, run: Run, scope: str) -> list[Part]:
        """Those right inside a scope, which is empty or ends in a slash. They go by their paths."""
        scopes, paths = set(self.scopes), self.paths

        def part_of(path: str) -> str:
            """Outside the scope, a node is folded just below where the two paths part."""
            shared = scope
            while not path.startswith(shared):
                shared = shared[: shared.rfind("/", 0, -1) + 1]
            if (end := path.find("/", len(shared) + 1)) > 0:
                return path[: end + 1]
            # A node that shares a scope's name belongs with it, as a variable does with its read.
            return f"{path}/" if path in scopes and f"{path}/" != scope else path

        faulty = {run.records[order].node_name for order in run.non_finite}
        owner = {name: part_of(path) for name, path in paths.items()}
        parts: dict[str, Part] = {}
        for name, path in paths.items():
            if path.startswith(scope) or f"{path}/" == scope:
                part = parts.setdefault(owner[name], Part(owner[name]))
                part.nodes += 1
                part.bad_nodes += name in faulty
        for name, node in run.graph.nodes.items():
            for producer in (*map(node_of, node.inputs), *node.control_inputs):
                source, target = owner.get(producer), owner[name]
                if source is not None and source != target:
                    if target in parts:
                        parts[target].inputs[source] += 1
                    if source in parts:
                        parts[source].outputs[target] += 1
        return list(parts.values())
