"""`node_info`."""

from collections.abc import Sequence

from graphdbg.commands.handlers.tensors.listing import tensor_table
from graphdbg.commands.shell.command import Arguments, Command, Flag, Operand
from graphdbg.commands.state.context import Context, node_names
from graphdbg.model.graph import Node, node_of
from graphdbg.model.run import Run
from graphdbg.text.page import Line, Page, Span, chained, line
from graphdbg.text.source import quoted_line, stack_lines
from graphdbg.text.table import Cell, Column, small_table
from graphdbg.text.words import counted, faults_text, node_link, print_link, type_text

NODE = Operand("node", "A node, or one of its tensors.", candidates=node_names)
INPUT_COLUMNS = [Column("", drop=1), Column("", shortens=True), Column("")]


def _node_info(context: Context, arguments: Arguments) -> Page:
    run = context.run_or_graph
    graph = run.graph
    node = run.node(arguments.node)
    fit = context.display.fit
    lines: list[Line] = [
        line(Span(f"Node {node.name}", "strong")),
        line(f"  Op      {node.op_type}"),
    ]
    if node.device:
        lines.append(line(f"  Device  {node.device}"))
    if node.forward:
        forward = node.forward
        name = node_link(forward.name) if forward.name in graph.nodes else Span(forward.name)
        lines.append(line("  Gradient of ", name, f" ({forward.op_type})"))
    if source := quoted_line(graph, node):
        lines.append(line("  Line    ", source))
    lines += _section("input", input_rows(run, node), fit, always=True)
    lines += _section("control input", _node_rows(run, node.control_inputs), fit)
    lines += _section("recipient", _node_rows(run, graph.recipients(node.name)), fit, always=True)
    lines += _section("control recipient", _node_rows(run, graph.recipients(node.name, True)), fit)
    if arguments.attributes:
        rows = [[key, str(value)] for key, value in node.attrs.items()]
        lines += _section("attribute", rows, None, always=True)
    parts: list[Sequence[Line]] = [lines]
    if arguments.dumps:
        records = [record for record in run.records if record.node_name == node.name]
        listing = tensor_table(run, records, context.display)
        title = line(Span(f"{counted(len(records), 'tensor')}:", "strong"))
        parts += [[[], title, *listing.heading], listing.lines]
    start = 0
    if arguments.traceback or arguments.full_traceback:
        start = sum(map(len, parts))
        parts.append(_tracebacks(run, node, arguments.full_traceback))
    return Page(chained(*parts), subject=node.name, start=start)


def _tracebacks(run: Run, node: Node, unfold: bool) -> list[Line]:
    stacks = {"Traceback of the node's construction:": node.stack}
    if node.forward and node.forward.stack:
        stacks[f"Traceback of its forward op, {node.forward.name}:"] = node.forward.stack
    lines: list[Line] = []
    for title, stack in stacks.items():
        if stack:
            lines += [[], line(Span(title, "strong")), *stack_lines(run.graph, stack, unfold)]
    scope = node.attrs.get("scope") or node.name.rpartition("/")[0] or "(top level)"
    return lines or [[], line(f"No Python stack is known for this node. Its scope is {scope}")]


def _section(
    noun: str, rows: Sequence[Sequence[Cell]], fit: int | None, always: bool = False
) -> list[Line]:
    if not rows:
        return [[], line(Span(f"No {noun}s", "dim"))] if always else []
    body = small_table(INPUT_COLUMNS[: len(rows[0])], rows, fit and fit - 2)
    title = line(Span(f"{counted(len(rows), noun)}:", "strong"))
    return [[], title, *(line("  ", each) for each in body)]


def _op_type(run: Run, name: str) -> Span:
    node = run.graph.nodes.get(name)
    return Span(f"[{node.op_type if node else '?'}]", "dim")


def _node_rows(run: Run, names: Sequence[str]) -> list[list[Cell]]:
    return [[_op_type(run, name), node_link(name)] for name in names]


def input_rows(run: Run, node: Node) -> list[list[Cell]]:
    """Each input with its type and what is wrong with it, as last executed."""
    rows: list[list[Cell]] = []
    for name in node.inputs:
        value: list[Span] = []
        if records := run.by_name.get(name):
            record = records[-1]
            value.append(Span(type_text(record), "", print_link(run, record)))
            if counts := run.non_finite.get(record.order):
                value += [Span("  "), Span(faults_text(counts), "bad")]
            if record.missing:
                value.append(Span(f"  [{record.missing}]", "dim"))
        rows.append([_op_type(run, node_of(name)), node_link(node_of(name), name), value])
    return rows


NODE_INFO = Command(
    "node_info ni",
    "Show a node's op, source line, inputs and recipients.",
    _node_info,
    [NODE],
    [
        Flag("-a --attributes", "Add its attributes."),
        Flag("-d --dumps", "Add its tensors in this run."),
        Flag("-t --traceback", "Add the stack that built it, with the framework's frames folded."),
        Flag("-T --full_traceback", "Add the stack with every frame."),
    ],
    ["ni d_loss/Log:0", "ni -t Discrim/add_2"],
)
