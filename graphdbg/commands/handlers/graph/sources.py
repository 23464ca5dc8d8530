"""`list_source` and `print_source`."""

import os
from collections import Counter
from collections.abc import Sequence

from graphdbg.commands.handlers import profiling
from graphdbg.commands.shell.command import Arguments, Command, Flag, Operand
from graphdbg.commands.shell.flags import NODE_NAME, choice_flag, number_flag, pattern_flag
from graphdbg.commands.state.context import Context
from graphdbg.model.errors import GraphdbgError, unknown_name
from graphdbg.model.graph import Graph, Owner
from graphdbg.model.ordering import grouped
from graphdbg.model.run import Run, Selection
from graphdbg.store.graphs import UnreadableSource
from graphdbg.text.page import Lazy, Line, Page, Span, line
from graphdbg.text.source import numbered_line
from graphdbg.text.table import Cell, Column, table_page
from graphdbg.text.words import faults_text, node_link


def _list_source(context: Context, arguments: Arguments) -> Page:
    run = context.run
    dumps = Counter(record.node_name for record in run.records)
    tensors = Counter(records[0].node_name for records in run.by_name.values())
    selection = Selection(arguments.node_name_filter)
    chosen = (x for x in run.graph.nodes.values() if selection.keeps(x.name, x.op_type, ""))
    by_stack = grouped((id(node.stack), node) for node in chosen)
    names: dict[tuple[Owner, str], list[str]] = {}
    for nodes in by_stack.values():
        for owner, file in {(frame.owner, frame.file) for frame in nodes[0].stack}:
            if not arguments.path_filter or arguments.path_filter.match(file):
                names.setdefault((owner, file), []).extend(node.name for node in nodes)
    if not names:
        return Page([line("No source file is known for these nodes.")])
    rows: list[list[Cell]] = [
        [
            str(len(built)),
            str(sum(map(tensors.__getitem__, built))),
            str(sum(map(dumps.__getitem__, built))),
            Span(file, "dim" if owner == Owner.FRAMEWORK else "name", ("ps", "--", file)),
        ]
        for (owner, file), built in sorted(names.items())
    ]
    columns = [
        Column("Nodes", True),
        Column("Tensors", True, drop=1),
        Column("Dumps", True, drop=2),
        Column("File", shortens=True),
    ]
    return table_page(columns, len(rows), rows.__getitem__, context.display.fit)


def _files(context: Context) -> list[str]:
    graph = context.run.graph
    stacks = {id(node.stack): node.stack for node in graph.nodes.values()}
    return sorted({*graph.sources, *(frame.file for stack in stacks.values() for frame in stack)})


def _find_file(files: Sequence[str], name: str) -> str:
    """By its path, or by as much of the end of its path as tells it from the others."""
    for path in (name, os.path.abspath(os.path.expanduser(name))):
        if path in files:
            return path
    ending = "/" + os.path.normpath(name).replace("\\", "/")
    found = [file for file in files if ("/" + file.replace("\\", "/")).endswith(ending)]
    if len(found) > 1:
        raise GraphdbgError(f"{name} could be any of {', '.join(found)}. Give more of its path.")
    if not found:
        known = {os.path.basename(file) for file in files}
        raise unknown_name("source file", name, known, "`ls` lists the files that built nodes.")
    return found[0]


def _nodes_by_line(graph: Graph, file: str, selection: Selection) -> dict[int, list[str]]:
    nodes = (x for x in graph.nodes.values() if selection.keeps(x.name, x.op_type, ""))
    lines = ((node, {each.line for each in node.stack if each.file == file}) for node in nodes)
    return grouped((number, node.name) for node, numbers in lines for number in numbers)


def _print_source(context: Context, arguments: Arguments) -> Page:
    run = context.run
    file = _find_file(_files(context), arguments.file)
    source = run.graph.sources.get(file, ())
    if isinstance(source, UnreadableSource):
        raise GraphdbgError(source.reason)
    if not source:
        raise GraphdbgError(f"The text of {file} could not be read when the run was captured.")
    selection = Selection(arguments.node_name_filter, arguments.op_type_filter)
    by_line = _nodes_by_line(run.graph, file, selection)
    first = max(arguments.line_begin or arguments.init_line or 1, 1)
    if run.timings:
        page = profiling.source_with_costs(run, source, by_line, arguments)
        page.start = min(first, len(source)) - 1
    else:
        page = _source_with_nodes(run, file, source, by_line, arguments, first)
    page.heading = [line(Span(file, "strong")), *page.heading]
    return page


def _source_with_nodes(
    run: Run,
    file: str,
    source: Sequence[str],
    by_line: dict[int, list[str]],
    arguments: Arguments,
    first: int,
) -> Page:
    faults = {run.records[order].tensor_name: counts for order, counts in run.non_finite.items()}
    outputs = grouped((records[0].node_name, name) for name, records in run.by_name.items())

    def entry(name: str, tensors: Sequence[str]) -> Line:
        link = Span(name, "name", ("pt", "--", name)) if arguments.tensors else node_link(name)
        counts = next((faults[each] for each in tensors if each in faults), None)
        return line(" " * 10, link, line("  ", Span(faults_text(counts), "bad")) if counts else ())

    rows: list[int | Line] = []
    start, most = 0, arguments.max_elements_per_line
    for number in range(1, len(source) + 1):
        start = len(rows) if number <= first else start
        rows.append(number)
        entries = [(name, outputs.get(name, [])) for name in by_line.get(number, ())]
        if arguments.tensors:
            entries = [(name, [name]) for _, tensors in entries for name in tensors]
        rows += [entry(*each) for each in entries[:most]]
        if len(entries) > most:
            flags = ["-t"] if arguments.tensors else []
            flags += ["-b", str(number), "-m", str(len(entries))]
            more = Span(f"and {len(entries) - most:,} more", "dim", ("ps", *flags, "--", file))
            rows.append(line(" " * 10, more))

    def make(position: int) -> Line:
        row = rows[position]
        return numbered_line(row, source[row - 1]) if isinstance(row, int) else row

    return Page(Lazy(len(rows), make), start=start)


LIST_SOURCE = Command(
    "list_source ls",
    "List the Python files that built the run's nodes, yours first.",
    _list_source,
    flags=[pattern_flag("-p --path_filter", "Only files whose path matches."), NODE_NAME],
)

PRINT_SOURCE = Command(
    "print_source ps",
    "Show a file with the nodes that each line built; after run -p, with each line's cost.",
    _print_source,
    [Operand("file", "Its path, or the end of its path.", candidates=_files)],
    [
        Flag(
            "-t --tensors", "Show tensors in place of nodes. After run -p, -t is --op_type_filter."
        ),
        number_flag("-b --line_begin", "Full screen: the line to scroll to."),
        number_flag("--init_line", "The same as -b."),
        number_flag("-m --max_elements_per_line", "The most names under one line.", default=10),
        NODE_NAME,
        pattern_flag("--op_type_filter", "Only ops whose type matches."),
        profiling.DEVICE,
        profiling.TIME_UNIT,
        choice_flag(
            "--cost_type", "The time to add up.", "COST", ["exec_time", "op_time"], "exec_time"
        ),
    ],
    ["ps gan_demo.py -t"],
    after_a_profile={"-t": "--op_type_filter"},
)
