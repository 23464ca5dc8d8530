"""`graph`."""

from collections import Counter

from graphdbg.analysis.scopes import Folding
from graphdbg.commands.shell.command import Arguments, Command, Operand
from graphdbg.commands.state.context import Context
from graphdbg.model.errors import unknown_name
from graphdbg.model.modules import dotted
from graphdbg.text.page import Lazy, Line, Page, Span, joined, line
from graphdbg.text.words import and_more, counted, node_link

_MOST_NEIGHBOURS = 8
_LARGE_GRAPH = 500
_FEW_NODES = 3


def _link(folding: Folding, path: str, scope: str) -> Span:
    label = path.removeprefix(scope) or path
    if path.endswith("/"):
        return Span(label, "command", ("graph", "--", path))
    return node_link(folding.names[path], label)


def _edges(folding: Folding, arrow: str, edges: Counter[str], scope: str) -> Line:
    spans = line(Span(f"    {arrow} ", "dim"))
    for position, (name, count) in enumerate(edges.most_common(_MOST_NEIGHBOURS)):
        spans += line(", " if position else "", _link(folding, name, scope))
        if count > 1:
            spans.append(Span(f" ({count})", "dim"))
    return line(spans, Span(and_more(len(edges) - _MOST_NEIGHBOURS), "dim"))


def _graph(context: Context, arguments: Arguments) -> Page:
    run = context.run_or_graph
    folding = Folding(run.graph)
    name, known = (arguments.scope or "").rstrip("/"), folding.scopes
    if name and name not in known:
        name = next((each for each in known if dotted(each) == name), name)
    if name and name not in known:
        raise unknown_name("scope", name, known, "`graph` shows the outermost scopes.")
    scope = f"{name}/" if name else ""
    parts = folding.parts(run, scope)
    if not scope and len(run.graph.nodes) > _LARGE_GRAPH:  # loose ops would fill the first screen
        parts.sort(key=lambda part: part.nodes <= _FEW_NODES)
    rows = [
        (part, arrow, edges)
        for part in parts
        for arrow, edges in (("", None), ("from", part.inputs), ("to  ", part.outputs))
        if edges is None or edges
    ]

    def make(row: int) -> Line:
        part, arrow, edges = rows[row]
        if edges:
            return _edges(folding, arrow, edges, scope)
        is_scope = part.name.endswith("/")
        node = None if is_scope else run.graph.nodes[folding.names[part.name]]
        about = node.op_type if node else counted(part.nodes, "node")
        mark = f"nan/inf in {part.bad_nodes:,}" if is_scope else "nan/inf"
        flag = line("  ", Span(mark, "bad")) if part.bad_nodes else []
        return line(_link(folding, part.name, scope), f"  {about}", flag)

    steps = name.split("/") if name else []
    trail = [Span("graph", "command", ("graph",))]
    trail += [
        Span(step, "command", ("graph", "--", "/".join(steps[: k + 1])))
        for k, step in enumerate(steps)
        if step
    ]
    total = counted(sum(part.nodes for part in parts), "node")
    return Page(Lazy(len(rows), make), [line(joined(trail, " > "), f"  {total}")])


def _scopes(context: Context) -> list[str]:
    return Folding(context.run_or_graph.graph).scopes


GRAPH = Command(
    "graph",
    "Show the graph folded by name scope.",
    _graph,
    [Operand("scope", "The scope to open.", "?", candidates=_scopes)],
    examples=["graph", "graph Discrim"],
)
