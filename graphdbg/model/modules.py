"""Finds the output of each module or scope of a graph."""

from collections.abc import Iterable, Iterator, Mapping

from graphdbg.model.graph import Graph, Kind, Node, node_of
from graphdbg.model.ordering import reachable


def dotted(scope: str) -> str:
    """A scope as people write a module's name: `a/b` becomes `a.b`."""
    return scope.strip("/").replace("/", ".")


def ending_in(name: str, paths: Iterable[str]) -> str | None:
    """The path of which the name leaves out only the beginning, if there is no doubt which."""
    wanted = dotted(name)
    found = [each for each in paths if f".{dotted(each)}".endswith(f".{wanted}")]
    found = [each for each in found if dotted(each) == wanted] or found
    return found[0] if len(found) == 1 else None


def enclosing(scope: str) -> Iterator[str]:
    """The scope itself, and then each one around it."""
    while scope:
        yield scope
        scope = scope.rpartition("/")[0]


def is_a_call(node: Node) -> bool:
    """Whether the node calls a function or a loop, whose ops are nodes of their own."""
    return "f" in node.attrs or "body" in node.attrs


def forward_pass(graph: Graph) -> list[str]:
    """The ops that compute with the batch and come before any gradient, in order."""
    ops = [x for x in graph.nodes.values() if x.kind is Kind.OP and x.name not in graph.backward]
    sources = [x.name for x in graph.nodes.values() if x.kind is Kind.FEED]
    sources = sources or [x.name for x in ops if graph.meaning(x.name).op.name == "load"]
    if not sources:  # an optimizer reads its state before any gradient, and that must not count
        differentiated = filter(graph.nodes.__contains__, graph.gradient_nodes)
        before = reachable(differentiated, lambda name: _inputs_of(graph, name))
        sources = [x.name for x in ops if x.name in before]
    varying = reachable(sources, graph.recipients) if sources else graph.nodes
    return [each.name for each in ops if each.name in varying and not is_a_call(each)]


def _inputs_of(graph: Graph, name: str) -> Iterator[str]:
    return filter(graph.nodes.__contains__, map(node_of, graph.nodes[name].inputs))


def outputs_of_modules(graph: Graph, results: set[str], ranks: Mapping[str, int]) -> dict[str, str]:
    """By scope, the last tensor that leaves it. Of several passes, the first counts.

    `ranks` gives each float tensor's rank, so that an activation is preferred to its mean.
    """
    forward = forward_pass(graph)
    scopes = {name: graph.scope(name) for name in forward}
    leaving: dict[str, set[str]] = {name: {""} for name in results}
    for name in forward:
        for tensor in graph.nodes[name].inputs:
            leaving.setdefault(tensor, set()).add(scopes[name])
    order = {name: k for k, name in enumerate(graph.nodes)}
    first_gradient = min((order[x.name] for x in graph.nodes.values() if x.forward), default=0)
    found: dict[str, str] = {}
    made = (tensor for tensor in leaving if node_of(tensor) in scopes and tensor in ranks)
    for tensor in sorted(made, key=lambda x: (order[node_of(x)], -int(x.rpartition(":")[2]))):
        for scope in enclosing(scopes[node_of(tensor)]):
            if all(f"{user}/".startswith(f"{scope}/") for user in leaving[tensor]):
                break
            earlier = order[node_of(found.get(scope, tensor))]
            is_a_statistic = ranks[tensor] < 2 <= ranks[found.get(scope, tensor)]
            if not (is_a_statistic or earlier < first_gradient < order[node_of(tensor)]):
                found[scope] = tensor
    return found
