"""`graph`."""

from collections import Counter

from graphdbg.analysis.scopes import fold, scopes_of
from graphdbg.commands.shell.command import Arguments, Command, Operand
from graphdbg.commands.state.context import Context
from graphdbg.model.errors import unknown_name
from graphdbg.text.page import Lazy, Line, Page, Span, joined, line
from graphdbg.text.words import counted, node_link

_MOST_NEIGHBOURS = 8


def _link(name: str, scope: str) -> Span:
    label = name.removeprefix(scope) or name
    return (
        Span(label, "command", ("graph", "--", name))
        if name.endswith("/")
        else node_link(name, label)
    )


def _edges(arrow: str, edges: Counter[str], scope: str) -> Line:
    spans = line(Span(f"    {arrow} ", "dim"))
    for position, (name, count) in enumerate(edges.most_common(_MOST_NEIGHBOURS)):
        spans += line(
            ", " * bool(position), _link(name, scope), Span(f" ({count})" * (count > 1), "dim")
        )
    more = len(edges) - _MOST_NEIGHBOURS
    return line(spans, Span(f" and {more:,} more" * (more > 0), "dim"))


def _graph(context: Context, arguments: Arguments) -> Page:
    run = context.run_or_graph
    name, known = (arguments.scope or "").rstrip("/"), scopes_of(run)
    if name and name not in known:
        raise unknown_name("scope", name, known, "`graph` shows the outermost scopes.")
    scope = f"{name}/" if name else ""
    parts = fold(run, scope)
    rows = [
        (part, kind)
        for part in parts
        for kind in ("", "from", "to")
        if not kind or (part.inputs if kind == "from" else part.outputs)
    ]

    def make(row: int) -> Line:
        part, kind = rows[row]
        if kind:
            return _edges(kind.ljust(4), part.inputs if kind == "from" else part.outputs, scope)
        is_scope = part.name.endswith("/")
        about = counted(part.nodes, "node") if is_scope else run.graph.nodes[part.name].op_type
        mark = f"nan/inf in {part.bad_nodes:,}" if is_scope else "nan/inf"
        flag = line("  ", Span(mark, "bad")) if part.bad_nodes else []
        return line(_link(part.name, scope), f"  {about}", flag)

    steps = name.split("/") if name else []
    trail = [Span("graph", "command", ("graph",))]
    trail += [
        Span(step, "command", ("graph", "--", "/".join(steps[: k + 1])))
        for k, step in enumerate(steps)
        if step
    ]
    total = counted(sum(part.nodes for part in parts), "node")
    return Page(Lazy(len(rows), make), [line(joined(trail, " > "), f"  {total}")])


GRAPH = Command(
    "graph",
    "Show the graph folded by name scope.",
    _graph,
    [
        Operand(
            "scope",
            "The scope to open.",
            "?",
            candidates=lambda context: scopes_of(context.run_or_graph),
        )
    ],
    examples=["graph", "graph Discrim"],
)
