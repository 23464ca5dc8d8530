"""`list_tensors`."""

from collections.abc import Callable, Sequence
from typing import Any

from graphdbg.analysis.filters import matches
from graphdbg.commands.handlers.preview import preview
from graphdbg.commands.handlers.running import EXCLUDE, check_exclusion
from graphdbg.commands.shell import syntax
from graphdbg.commands.shell.command import Arguments, Command, Flag, sorting_flags
from graphdbg.commands.state.context import Context, filter_names
from graphdbg.model.run import Run, Selection, TensorRecord
from graphdbg.text.page import Details, Line, Link, Page, Span, line
from graphdbg.text.table import Cell, Column, table
from graphdbg.text.words import counted, record_link, size_text

_SORT_KEYS: dict[str, Callable[[Run, TensorRecord], Any]] = {
    "timestamp": lambda run, record: record.order,
    "dump_size": lambda run, record: record.size_bytes,
    "op_type": lambda run, record: run.graph.nodes[record.node_name].op_type,
    "tensor_name": lambda run, record: (record.node_name, record.output_slot),
}
_ROOMY = 100


def _list_tensors(context: Context, arguments: Arguments) -> Page:
    run = context.run
    filter_name = arguments.tensor_filter
    check_exclusion(filter_name, arguments)
    records = run.records
    if filter_name is not None:
        exclude = arguments.filter_exclude_node_names
        records = list(matches(run, context.stop.filters[filter_name], exclude))
    if arguments.node_name_filter or arguments.op_type_filter:
        keeps = Selection(arguments.node_name_filter, arguments.op_type_filter).keeps
        nodes = run.graph.nodes
        records = [r for r in records if keeps(r.node_name, nodes[r.node_name].op_type, r.dtype)]
    if arguments.sort_by != "timestamp" or arguments.reverse:
        key = _SORT_KEYS[arguments.sort_by]
        records = sorted(records, key=lambda record: key(run, record), reverse=arguments.reverse)

    title = counted(len(records), "tensor")
    if filter_name:
        title += f" pass{'es' if len(records) == 1 else ''} {filter_name}"
    title += f" in run #{run.number}"
    if len(records) < len(run.records):
        title += f", of {len(run.records):,}"
    page = tensor_table(run, records, context.display.width, lambda key: _sorting(arguments, key))
    page.heading = [line(Span(title, "strong")), *page.heading]
    return page


def _sorting(arguments: Arguments, key: str) -> Link:
    """The same listing, sorted by a column: the other way round if it already is."""
    again = arguments.sort_by == key and not arguments.reverse
    return LIST_TENSORS.words(arguments, sort_by=key, reverse=again)


def tensor_table(
    run: Run,
    records: Sequence[TensorRecord],
    width: int,
    sorting: Callable[[str], Link | None] = lambda key: None,
) -> Page:
    if not records:
        return Page()
    timed = records[0].microseconds is not None
    roomy = width >= _ROOMY
    several_devices = len({node.device for node in run.graph.nodes.values()} - {""}) > 1
    columns = [
        Column("t (ms)" if timed else "#", True, sorting("timestamp")),
        Column("Size", True, sorting("dump_size")),
        Column("Dtype"),
        Column("Shape"),
        Column("NaN", True),
        Column("Inf", True),
        Column("Op type", link=sorting("op_type")),
        *[Column("Device")] * several_devices,
        Column("Tensor", link=sorting("tensor_name")),
    ]
    faults = run.non_finite

    def cells(row: int) -> list[Cell]:
        record = records[row]
        node = run.graph.nodes[record.node_name]
        counts = faults.get(record.order)
        when = f"{(record.microseconds or 0) / 1000:.3f}" if timed else str(record.order)
        shape = "" if record.shape is None else str(record.shape)
        name: Line = record_link(run, record)
        op_type = node.op_type if roomy or len(node.op_type) <= 14 else node.op_type[:13] + "~"
        return [
            Span(when, "dim"),
            size_text(record.size_bytes) if record.shape is not None else "",
            record.dtype,
            shape if roomy else shape.replace(" ", ""),
            Span(str(counts.nan), "bad") if counts and counts.nan else "",
            Span(str(counts.inf), "bad") if counts and counts.inf else "",
            op_type,
            *[node.device] * several_devices,
            line(name, Span(f"  [{record.missing}]", "dim") if record.missing else ()),
        ]

    heading, rows = table(columns, len(records), cells, gap=2 if roomy else 1)
    details = Details(
        lambda row: records[row].tensor_name,
        lambda row, room: preview(run, records[row], room),
        lambda: [row for row, record in enumerate(records) if record.order in faults],
    )
    return Page(rows, [heading], details=details)


LIST_TENSORS = Command(
    "list_tensors lt",
    "List the run's tensors, in the order of execution.",
    _list_tensors,
    flags=[
        Flag(
            "-f --tensor_filter",
            "Only those that pass the filter.",
            "FILTER",
            candidates=filter_names,
        ),
        EXCLUDE,
        Flag("-n --node_name_filter", "Only nodes whose name matches.", "REGEX", syntax.pattern),
        Flag("-t --op_type_filter", "Only ops whose type matches.", "REGEX", syntax.pattern),
        *sorting_flags(_SORT_KEYS, default="timestamp"),
    ],
    examples=["lt -f has_inf_or_nan", "lt -n Discrim -s dump_size -r"],
)
