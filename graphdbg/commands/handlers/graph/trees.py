"""`list_inputs` and `list_outputs`."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from graphdbg.commands.handlers.graph.nodes import NODE
from graphdbg.commands.shell import syntax
from graphdbg.commands.shell.command import Arguments, Command, Flag
from graphdbg.commands.state.context import Context
from graphdbg.model.graph import Graph, node_of
from graphdbg.text.page import Lazy, Line, Page, Span, fitting, line, line_width
from graphdbg.text.shortening import shortened
from graphdbg.text.words import node_link

_DEEPEST_INDENT = 24  # beyond it the depth is a number, so that output stays linear in size
_SHORTEST_NAME = 12


class _Edge(NamedTuple):
    node: str
    label: str
    control: bool


class _Row(NamedTuple):
    edge: _Edge
    depth: int
    rails: str
    note: str


def _inputs(graph: Graph, control: bool, name: str) -> list[_Edge]:
    node = graph.nodes.get(name)
    if node is None:
        return []
    edges = [_Edge(node_of(each), each.removesuffix(":0"), False) for each in node.inputs]
    return edges + [_Edge(each, each, True) for each in node.control_inputs if control]


def _outputs(graph: Graph, control: bool, name: str) -> list[_Edge]:
    edges = [_Edge(each, each, False) for each in graph.recipients(name)]
    return edges + [_Edge(each, each, True) for each in graph.recipients(name, True) if control]


def _rows(root: str, edges: Callable[[str], list[_Edge]], limit: int) -> list[_Row]:
    """Each node's subtree appears once: where the node is nearest to the root."""
    nearest = {root: 0}
    queue = [root]
    for name in queue:
        if nearest[name] >= limit:
            break
        for edge in edges(name):
            if edge.node not in nearest:
                nearest[edge.node] = nearest[name] + 1
                queue.append(edge.node)

    def children(name: str, depth: int, rails: str) -> list[tuple[_Edge, int, str, bool]]:
        return [(edge, depth, rails, k == 0) for k, edge in enumerate(reversed(edges(name)))]

    rows = []
    expanded = {root}
    pending = children(root, 1, "") if limit else []
    while pending:
        edge, depth, rails, is_last = pending.pop()
        note = ""
        if not edges(edge.node):
            pass
        elif edge.node in expanded or depth > nearest[edge.node]:
            note = "(see above)" if edge.node in expanded else "(see below)"
        elif depth >= limit:
            note = "..." if limit > 1 else ""
        else:
            expanded.add(edge.node)
            rail = "   " if is_last else "|  "
            deeper = rails + rail if depth < _DEEPEST_INDENT else rails
            pending += children(edge.node, depth + 1, deeper)
        rows.append(_Row(edge, depth, rails + ("`- " if is_last else "|- "), note))
    return rows


def _tree(
    title: str,
    neighbours: Callable[[Graph, bool, str], list[_Edge]],
    context: Context,
    arguments: Arguments,
) -> Page:
    run = context.run_or_graph
    graph = run.graph
    root = run.node(arguments.node).name
    usual = context.settings["graph_recursion_depth"] if arguments.recursive else 1
    limit = arguments.depth or usual
    rows = _rows(root, cache(partial(neighbours, graph, arguments.control)), limit)
    faulty = {run.records[order].node_name for order in run.non_finite}

    def make(room: int | None, number: int) -> Line:
        edge, depth, rails, note = rows[number]
        node = graph.nodes.get(edge.node)
        deepest = min(max(room // 9, 1), _DEEPEST_INDENT) if room else _DEEPEST_INDENT
        rails = rails[:-3][: 3 * (deepest - 1)] + rails[-3:]  # at most a third of the room
        before = f"({depth}) " if depth >= deepest else ""
        before += "(control) " if edge.control else ""
        before += f"[{node.op_type}] " if arguments.op_type and node else ""
        flag = line(" ", Span("nan/inf", "bad")) if edge.node in faulty else []
        start, end = Span(rails + before, "dim"), line(flag, Span(f" {note}", "dim"))
        label = edge.label
        if room:
            label = shortened(label, max(room - line_width([start, *end]), _SHORTEST_NAME))
        return line(start, node_link(edge.node, label), end)

    heading = line(Span(f"{title} {root}", "strong"), f" (to depth {limit})" if limit > 1 else "")

    def page(room: int | None) -> Page:
        lines = Lazy(len(rows), partial(make, room)) if rows else [line("(none)")]
        return Page(lines, [heading], subject=root)

    return fitting(page, context.display.fit)


_FLAGS = [
    Flag("-r --recursive", "Go as deep as the setting graph_recursion_depth."),
    Flag("-d --depth", "Go this many levels deep.", "N", syntax.positive),
    Flag("-c --control", "Follow control edges too."),
    Flag("-t --op_type", "Show each node's op type."),
]

LIST_INPUTS = Command(
    "list_inputs li",
    "Show the tree of nodes that a node is made from.",
    partial(_tree, "Inputs of", _inputs),
    [NODE],
    _FLAGS,
    ["li -r -t d_loss/Log"],
)
LIST_OUTPUTS = Command(
    "list_outputs lo",
    "Show the tree of nodes that use a node.",
    partial(_tree, "Recipients of", _outputs),
    [NODE],
    _FLAGS,
    ["lo -d 3 Discrim/add_2"],
)
