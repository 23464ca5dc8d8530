"""`list_tensors`."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from graphdbg.analysis.filters import matches
from graphdbg.commands.handlers.tensors import folding
from graphdbg.commands.handlers.tensors.magnitudes import magnitudes
from graphdbg.commands.handlers.tensors.preview import preview
from graphdbg.commands.shell.command import Arguments, Command, Flag
from graphdbg.commands.shell.flags import (
    EXCLUDE,
    NODE_NAME,
    OP_TYPE,
    check_exclusion,
    filter_flag,
    sorting_flags,
)
from graphdbg.commands.state.context import Context
from graphdbg.commands.state.display import Display
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.run import Run, Selection, TensorRecord
from graphdbg.text.page import Details, Line, Link, Page, Span, fitting, headed, joined, line
from graphdbg.text.shortening import shortened
from graphdbg.text.table import Cell, Column, table
from graphdbg.text.words import counted, record_link, size_text

_SORT_KEYS: dict[str, Callable[[Run, TensorRecord], Any]] = {
    "timestamp": lambda run, record: record.order,
    "dump_size": lambda run, record: record.size_bytes,
    "op_type": lambda run, record: run.graph.nodes[record.node_name].op_type,
    "tensor_name": lambda run, record: (record.node_name, record.output_slot),
}
_MAGNITUDE = "magnitude"
_ROOMY = 100
_LONGEST_OP_TYPE = 16
_MOST_UNFOLDED = 500


def list_tensors(context: Context, arguments: Arguments) -> Page:
    run, display = context.run, context.display
    chosen = _chosen(context, arguments)
    kinds = _kinds_to_fold(context, arguments, len(chosen))
    records, counts, others = folding.folded(run, chosen, kinds) if kinds else (chosen, {}, {})
    sizes = None
    if arguments.sort_by == _MAGNITUDE:
        if others:  # a loop is then shown at its largest iteration
            records = folding.folded(run, chosen, set(kinds) - {"iterations"}).shown
        sizes = known = magnitudes(run, records, display.progress)
        if others:
            records, _, others = folding.folded(
                run, records, ["iterations"], lambda record: known[record.order] or 0
            )
        records = _by_magnitude(records, known, arguments.reverse)
    elif arguments.sort_by != "timestamp" or arguments.reverse:
        key = _SORT_KEYS[arguments.sort_by]
        records = sorted(records, key=lambda record: key(run, record), reverse=arguments.reverse)

    title = counted(len(chosen), "tensor")
    if arguments.tensor_filter:
        title += f" pass{'es' if len(chosen) == 1 else ''} {arguments.tensor_filter}"
    title += f" in run #{run.number}"
    if len(chosen) < len(run.records):
        title += f", of {len(run.records):,}"
    heading: list[Line] = [line(Span(title, "strong"))]
    heading += [_folding_note(arguments, kinds, counts)] if counts else []
    page = headed(heading, tensor_table(run, records, display, arguments, sizes, others))
    return replace(page, unfolded=_unfolded(arguments)) if counts else page


def _unfolded(arguments: Arguments) -> Link:
    return LIST_TENSORS.words(arguments, fold="", all=True)


def _chosen(context: Context, arguments: Arguments) -> Sequence[TensorRecord]:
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
    return records


def _kinds_to_fold(context: Context, arguments: Arguments, count: int) -> Sequence[str]:
    if arguments.fold and arguments.all:
        raise GraphdbgError("-a folds nothing, so give either -a or --fold.")
    if arguments.fold:
        return str(arguments.fold).split(",")
    display = context.display
    if arguments.all or count <= _MOST_UNFOLDED or not (display.screen and display.fit):
        return ()
    if arguments.op_type_filter:  # views or scalars may be just what was asked for
        return ["iterations"]
    return ["views", "iterations"] if arguments.tensor_filter else folding.KINDS


def _folding_note(arguments: Arguments, kinds: Sequence[str], counts: Mapping[str, int]) -> Line:
    def opening(kind: str) -> Span:
        rest = ",".join(each for each in kinds if each != kind and each in counts)
        link = LIST_TENSORS.words(arguments, fold=rest, all=not rest)
        return Span(counted(counts[kind], kind[:-1]), "name", link)

    everything = Span("lt -a", "command", _unfolded(arguments))
    return line("Folded: ", joined(map(opening, counts)), ". ", everything, " shows all.")


def _by_magnitude(
    records: Sequence[TensorRecord], sizes: Mapping[int, float | None], reverse: bool
) -> list[TensorRecord]:
    """Sorts by magnitude. Records that have none come last in either direction."""
    sign = -1 if reverse else 1
    return sorted(records, key=lambda r: (sizes[r.order] is None, sign * (sizes[r.order] or 0)))


def tensor_table(
    run: Run,
    records: Sequence[TensorRecord],
    display: Display,
    arguments: Arguments | None = None,
    sizes: Mapping[int, float | None] | None = None,
    others: Mapping[int, int] | None = None,
) -> Page:
    """`lt` adds its arguments, for titles that sort; and by place, magnitudes and folded counts."""
    if not records:
        return Page()
    timed = records[0].microseconds is not None
    several_devices = len({node.device for node in run.graph.nodes.values()} - {""}) > 1
    faults = run.non_finite
    bad_rows = [row for row, record in enumerate(records) if record.order in faults]
    listed_faults = [faults[records[row].order] for row in bad_rows]

    def sortable(title: str, key: str, drop: int, right: bool = True) -> Column:
        is_telling = arguments and key == arguments.sort_by != "timestamp"
        link = LIST_TENSORS.sorted_by(key, arguments) if arguments else None
        return Column(title, right, link, 0 if is_telling else drop)

    columns = [
        sortable("t (ms)" if timed else "#", "timestamp", drop=3),
        sortable("Size", "dump_size", drop=6),
        Column("Dtype", drop=4),
        Column("Shape", drop=1),
        Column("NaN", True, drop=0 if any(each.nan for each in listed_faults) else 7),
        Column("Inf", True, drop=0 if any(each.inf for each in listed_faults) else 7),
    ]
    if sizes is not None:
        columns.append(sortable("Magnitude", _MAGNITUDE, drop=0))
    columns.append(sortable("Op type", "op_type", drop=2, right=False))
    if several_devices:
        columns.append(Column("Device", drop=5))
    columns.append(sortable("Tensor", "tensor_name", drop=0, right=False)._replace(shortens=True))

    def cells(record: TensorRecord, roomy: bool) -> list[Cell]:
        node = run.graph.nodes[record.node_name]
        counts = faults.get(record.order)
        when = f"{(record.microseconds or 0) / 1000:.3f}" if timed else str(record.order)
        shape = "" if record.shape is None else str(record.shape)
        name = record_link(run, record)
        if others and record.order in others:
            link = ("lt", "-a", "-n", f"{re.escape(record.node_name)}$")
            name += [Span(" "), Span(f"+{others[record.order]:,} more", "dim", link)]
        row: list[Cell] = [
            Span(when, "dim"),
            size_text(record.size_bytes) if record.shape is not None else "",
            record.dtype,
            shape if roomy else shape.replace(" ", ""),
            Span(str(counts.nan), "bad") if counts and counts.nan else "",
            Span(str(counts.inf), "bad") if counts and counts.inf else "",
        ]
        if sizes is not None:
            row.append("" if (size := sizes[record.order]) is None else f"{size:.4g}")
        longest = 2 * _LONGEST_OP_TYPE if roomy else _LONGEST_OP_TYPE
        row.append(shortened(node.op_type, longest) if display.fit else node.op_type)
        if several_devices:
            row.append(node.device)
        return [*row, line(name, Span(f"  [{record.missing}]", "dim") if record.missing else ())]

    details = Details(
        lambda row: records[row].tensor_name,
        lambda row, room: preview(run, records[row], room),
        bad_rows,
    )

    def page(room: int | None) -> Page:
        roomy = (room or display.width) >= _ROOMY
        gap = 2 if roomy else 1
        heading, rows = table(columns, len(records), lambda k: cells(records[k], roomy), gap, room)
        return Page(rows, [heading], details=details)

    return fitting(page, display.fit)


LIST_TENSORS = Command(
    "list_tensors lt",
    "List the run's tensors, in the order of execution.",
    list_tensors,
    flags=[
        filter_flag("-f --tensor_filter", "Only those that pass the filter."),
        EXCLUDE,
        NODE_NAME,
        OP_TYPE,
        *sorting_flags([*_SORT_KEYS, _MAGNITUDE], default="timestamp"),
        Flag("-a --all", "Fold nothing."),
        Flag(
            "--fold",
            f"Fold these, in plain output too: some of {','.join(folding.KINDS)}, or all.",
            "KINDS",
            folding.checked_kinds,
            candidates=lambda context: [*folding.KINDS, "all"],
        ),
    ],
    examples=["lt -f has_inf_or_nan", "lt -n Discrim -s dump_size -r", "lt -s magnitude -r"],
    details=(
        f"The full screen folds a list of over {_MOST_UNFOLDED} tensors: it leaves out views and "
        "finite scalars, and gives a loop's tensor one row. A tensor's magnitude is its largest "
        "finite absolute value."
    ),
)
