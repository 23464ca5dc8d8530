"""The tensors of two runs that differ by more than a tolerance."""

import math
from collections.abc import Sequence

from graphdbg.analysis.compare.changes import Change, Comparison
from graphdbg.model.values import index_of
from graphdbg.text.page import Line, Span, chained, line
from graphdbg.text.source import quoted_line
from graphdbg.text.table import Cell, Column, table
from graphdbg.text.tensor import element_text
from graphdbg.text.words import (
    and_more,
    counted,
    first_few,
    index_text,
    number,
    record_link,
    type_text,
)

_MOST_LISTED = 20


def change_lines(comparison: Comparison, chart: Sequence[Line]) -> Sequence[Line]:
    a, b, found = comparison.a, comparison.b, comparison.changes
    rest: list[Line] = []
    for label, names in (("A", comparison.only_in_a), ("B", comparison.only_in_b)):
        if names:
            shown = f"{counted(len(names), 'tensor')} ({first_few(names, 3)})"
            rest.append(line(Span(f"With a value only in {label}: {shown}", "dim")))
    runs = f"A (run #{a.number}) and B (run #{b.number})"
    if not found:
        return [
            line(f"{runs} agree on all {counted(comparison.compared, 'tensor')} compared."),
            *rest,
        ]

    def cells(row: int) -> list[Cell]:
        change = found[row]
        gap, name = change.gap, [span._replace(link=None) for span in record_link(a, change.before)]
        if gap is None:
            return ["shape", "", "", name]
        return [f"{gap.count:,}", number(gap.largest), number(gap.relative), name]

    columns = [
        Column("Elements", True),
        Column("Largest error", True),
        Column("Relative", True),
        Column("Tensor"),
    ]
    heading, rows = table(columns, min(len(found), _MOST_LISTED), cells)
    summary = f"{len(found):,} of {counted(comparison.compared, 'tensor')} differ, earliest first:"
    if len(found) > len(rows):
        rest.insert(0, line(Span(f"...{and_more(len(found) - len(rows))}", "dim")))
    first = [line(Span(f"{runs} first part at {found[0].before.tensor_name}", "strong"))]
    listing = [*_first_change(comparison, found[0]), *chart, [], line(summary), heading]
    return chained(first, listing, rows, rest)


def _first_change(comparison: Comparison, change: Change) -> list[Line]:
    a, b, gap = comparison.a, comparison.b, change.gap
    node = a.graph.nodes[change.before.node_name]
    lines: list[Line] = [line(f"  {node.op_type}   ", quoted_line(a.graph, node))]
    for label, run, record in (("A", a, change.before), ("B", b, change.after)):
        element = ""
        if gap:
            index = index_of(gap.first, record.shape or ())
            element = f"   {index_text(index)} = {element_text(run.value(record)[index])}"
        lines.append(line(f"  {label}  {type_text(record)}{element}"))
    if gap and not math.isnan(gap.largest):
        size = math.prod(change.before.shape or ())
        errors = f"largest error {number(gap.largest)}, relative {number(gap.relative)}"
        lines.append(line(f"  {gap.count:,} of {size:,} elements differ; ", Span(errors, "error")))
    return lines
