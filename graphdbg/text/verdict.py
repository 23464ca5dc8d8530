"""The answer to `diff`: the verdict, and then the error through the depth of the model."""

import math
from collections.abc import Sequence

from graphdbg.analysis.compare.changes import Change, Comparison
from graphdbg.analysis.compare.divergence import Place
from graphdbg.analysis.compare.tensors import Tensor
from graphdbg.analysis.compare.verdict import Match, Status, Verdict
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import index_of
from graphdbg.text.page import Line, Page, Span, chained, line, warning_lines
from graphdbg.text.source import quoted_frame, quoted_line
from graphdbg.text.table import Cell, Column, small_table, table
from graphdbg.text.tensor import element_text
from graphdbg.text.words import (
    and_more,
    counted,
    first_few,
    index_text,
    number,
    print_link,
    record_link,
    type_text,
)

_MOST_NAMED = 3
_MOST_OPS = 5
_MOST_LISTED = 20
_MUCH = 0.1
_BAR_WIDTH = 24
_LEAST_CHARTED = 1e-7


def error_text(error: float) -> str:
    if math.isinf(error):
        return "inf"
    return f"{error:.1e}" if 0 < error < 1e-3 else f"{error:.1%}" if error < 10 else f"{error:.3g}x"


class _Writer:
    def __init__(self, verdict: Verdict, in_view: Run | None, width: int | None) -> None:
        self._verdict, self._in_view, self._width = verdict, in_view, width

    def _link(self, label: str, a: TensorRecord, b: TensorRecord) -> Span:
        """A link leads into the run in view, so there is none if that is neither of the two."""
        for run, record in ((self._verdict.b, b), (self._verdict.a, a)):
            if _is_the_same(run, self._in_view):
                return Span(label, "name", print_link(run, record))
        return Span(label, "name")

    def differing(self, what: str, matches: Sequence[Match]) -> list[Line]:
        if not matches:
            return []
        named: list[Span] = []
        for each in matches[:_MOST_NAMED]:
            link = self._link(each.a.node_name, each.a, each.b)
            named += line(", ", link, f" by {_gap_text(each)}")
        more = and_more(len(matches) - _MOST_NAMED)
        return [line(Span(f"The {what} differ: ", "error"), named[1:], more)]

    def place(self, place: Place) -> list[Line]:
        pair, where = place.seen_at, place.name
        if place.is_gradual:
            headline = f"A and B drift apart, most of all in {where}"
            sentence = f"No op stands out, but the result is off by {error_text(pair.error)}."
        else:
            headline = f"A and B part in {where}"
            size = f"The error jumps to {error_text(pair.error)}"
            if math.isinf(pair.error):
                is_misshapen = pair.a.count != pair.b.count
                size = "The shapes differ" if is_misshapen else "Only one of them is finite"
            sentence = f"{size}, where rounding explains {error_text(pair.expected)}."
        sides = [*self._side("A", place.a), *self._side("B", place.b)]
        found = [line(Span(headline, "strong")), line("  ", Span(sentence, "error"))]
        if surplus := place.surplus:
            has, lacks = "AB" if surplus[0].run is self._verdict.a else "BA"
            layers = counted(len(surplus), "layer")
            text = f"{has} has {layers} with weights there that {lacks} lacks."
            found.append(line("  ", Span(text, "error")))
        elif place.lacking:
            text = f"{place.lacking} lacks that op, and goes straight on to the one shown for it."
            found.append(line("  ", Span(text, "error")))
        return [*found, *sides]

    def _side(self, label: str, ops: Sequence[Tensor]) -> list[Line]:
        run, record, node = ops[0].run, ops[0].record, ops[0].node
        kinds = first_few([each.node.op_type for each in ops], _MOST_OPS)
        link = print_link(run, record) if _is_the_same(run, self._in_view) else None
        name = Span(record.tensor_name, "name", link)
        frames = dict.fromkeys(filter(None, [node.location, node.library_location]))
        quotes = [quoted_frame(run.graph, each) for each in frames]
        if link is None:
            quotes = [[span._replace(link=None) for span in each] for each in quotes]
        first = line(Span(f"  {label}  ", "strong"), kinds, "   ", name)
        return [line(first, f"  {type_text(record)}"), *(line("     ", x) for x in quotes)]

    def chart(self) -> list[Line]:
        modules, place = self._verdict.modules, self._verdict.place
        if len(modules) < 2:
            return []
        finite = [x.error for x in modules.values() if 0 < x.error < math.inf] or [1.0]
        low = max(math.floor(math.log10(min(finite))) - 1, math.log10(_LEAST_CHARTED) - 1)
        high = max(math.log10(max(finite)), 0)
        holders = (x for x in modules if place and f"{place.module}.".startswith(f"{x}."))
        blamed = max(holders, key=len, default=None)
        rows: list[Sequence[Cell]] = []
        for name, match in modules.items():
            share = (math.log10(match.error) - low) / (high - low) if match.error else 0.0
            bar = "█" * math.ceil(min(max(share, 0), 1) * _BAR_WIDTH)
            mark = [Span(" < here", "error")] if name == blamed else []
            link = self._link(name, match.a, match.b)
            rows.append([link, error_text(match.error), [Span(bar, "name"), *mark]])
        columns = [Column("Module", shortens=True), Column("Error", True), Column("(log scale)")]
        return [[], *small_table(columns, rows, width=self._width)]

    def summary(self) -> list[Line]:
        verdict = self._verdict
        a, b = verdict.totals
        lines = [line(f"Paired {verdict.paired:,} of {a:,} computed tensors in A, of {b:,} in B.")]
        if worst := max(verdict.results, key=lambda each: each.error, default=None):
            which = "The result" if len(verdict.results) == 1 else "Of the results,"
            name = self._link(worst.a.tensor_name, worst.a, worst.b)
            lines.append(line(f"{which} ", name, f" is off by {_gap_text(worst)}."))
        if recovered := verdict.recovered:
            names = [self._link(x.a.record.tensor_name, x.a.record, x.b.record) for x in recovered]
            text = f"Only one side is finite in {counted(len(names), 'tensor')}, to no effect: "
            lines.append(line(Span(text, "warning"), names[0], ", ..." if names[1:] else ""))
        return [[], *lines]


def _gap_text(match: Match) -> str:
    if math.prod(match.a.shape or ()) != math.prod(match.b.shape or ()):
        return f"shape, {match.a.shape} against {match.b.shape}"
    if "float" not in match.a.dtype + match.b.dtype and math.isfinite(match.error):
        return f"{match.error**2:.1%} of its elements"
    return error_text(match.error)


def _is_the_same(run: Run, other: Run | None) -> bool:
    key = (run.session, run.number, run.started)
    return other is not None and key == (other.session, other.number, other.started)


def _change_lines(comparison: Comparison, chart: Sequence[Line]) -> Sequence[Line]:
    """The tensors that differ by more than a tolerance."""
    a, b, found = comparison.a, comparison.b, comparison.changes
    rest: list[Line] = []
    for label, names in (("A", comparison.only_in_a), ("B", comparison.only_in_b)):
        if names:
            shown = f"{counted(len(names), 'tensor')} ({first_few(names, 3)})"
            rest.append(line(Span(f"With a value only in {label}: {shown}", "dim")))
    runs = f"A (run #{a.number}) and B (run #{b.number})"
    compared = counted(comparison.compared, "tensor")
    if not found:
        return [line(f"{runs} agree on all {compared} compared."), *rest]

    def cells(row: int) -> list[Cell]:
        change = found[row]
        gap, name = change.gap, [span._replace(link=None) for span in record_link(a, change.before)]
        if gap is None:
            return ["shape", "", "", name]
        return [f"{gap.count:,}", number(gap.largest), number(gap.relative), name]

    figures = [Column(title, True) for title in ("Elements", "Largest error", "Relative")]
    heading, rows = table([*figures, Column("Tensor")], min(len(found), _MOST_LISTED), cells)
    summary = f"{len(found):,} of {compared} differ, earliest first:"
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


def verdict_page(verdict: Verdict, in_view: Run | None = None, width: int | None = None) -> Page:
    writer = _Writer(verdict, in_view, width)
    first = [*writer.differing("inputs", verdict.inputs)]
    if lone := verdict.lone_inputs:
        names = first_few([name for _, name in lone], _MOST_NAMED)
        first.append(line(Span(f"Only {lone[0][0]} is given {names}", "error")))
    first += writer.differing("weights", verdict.weights)
    notes = warning_lines(verdict.notes)
    if verdict.status is Status.UNKNOWN:
        text = f"It cannot be said that A and B agree: {verdict.reason}."
        return Page([line(Span(text, "error")), *writer.summary(), *notes])
    if verdict.by_tolerance:
        return Page(chained(first, _change_lines(verdict.by_tolerance, writer.chart()), notes))
    if verdict.place and not verdict.inputs:
        first += writer.place(verdict.place)
    elif verdict.inputs:
        first.append(line("Record both on the same inputs, and compare them again."))
    else:
        first.append(line(Span("A and B agree: rounding explains every difference.", "good")))
        if any(each.error > _MUCH and "float" in each.a.dtype for each in verdict.results):
            first.append(line(Span("But it adds up to much. The chart shows where.", "warning")))
    return Page([*first, *writer.chart(), *writer.summary(), *notes])
