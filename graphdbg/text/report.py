"""The answer to `why`."""

from collections.abc import Sequence

from graphdbg.analysis.nan.diagnosis import Diagnosis
from graphdbg.analysis.nan.elements import value_of
from graphdbg.analysis.nan.facts import Operand
from graphdbg.analysis.nan.report import Finding, Report
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import is_numeric, summarize
from graphdbg.text.bars import sparkline
from graphdbg.text.page import Line, Span, joined, line, paragraph
from graphdbg.text.source import quoted_line
from graphdbg.text.words import (
    command,
    counted,
    faults_text,
    index_text,
    is_repeated,
    node_link,
    number,
    print_link,
    type_text,
)

_MOST_HARMLESS = 6
_PATH_ENDS = 5
_TREND_WIDTH = 24


def _labelled(label: str, lines: Sequence[Line]) -> list[Line]:
    labels = [Span(label.ljust(8), "strong"), *[Span(" " * 8)] * len(lines)]
    return [line(lead, each) for lead, each in zip(labels, filter(None, lines), strict=False)]


def _name(shown: Run, run: Run, name: str) -> Span:
    """A link leads into the run on show, so a node of an earlier run has none."""
    return node_link(name) if run is shown else Span(name)


def _headline(diagnosis: Diagnosis, symptom: TensorRecord) -> Line:
    run = diagnosis.run
    word = Span(run.non_finite[symptom.order].word, "bad")
    subject = (
        f"The variable {symptom.variable} was left "
        if symptom.variable
        else f"{symptom.tensor_name} is "
    )
    places = [f"step {run.step}"] * (run.step is not None)
    places += ["micro-batch {} of {}".format(*run.micro_batch)] if run.micro_batch else []
    where = f"run #{run.number}" + f" ({', '.join(places)})" * bool(places)
    return line(Span(subject, "strong"), word, Span(f" in {where}", "strong"))


def _origin_lines(finding: Finding, shown: Run) -> list[Line]:
    origin = finding.origin
    node, run = origin.node, origin.run
    about = [node.op_type]
    about += [f"in the gradient of {node.forward.name}"] if node.forward else []
    about += [f"iteration {origin.record.iteration}"] * is_repeated(run, origin.record)
    about += [f"run #{run.number}"] * (run is not shown)
    scope = [Span(f"in {node.attrs['scope']}")] if node.attrs.get("scope") else []
    lines = [
        line(_name(shown, run, node.name), f" ({', '.join(about)})"),
        line(Span(finding.sentence, "error")),
        quoted_line(run.graph, node) or scope,
    ]
    return _labelled("Seen at" if origin.is_unexplained else "Origin", lines)


def _input_lines(finding: Finding, operand: Operand, shown: Run) -> list[Line]:
    run, record = finding.origin.run, operand.record
    if record is None:
        return [line(operand.name, Span("  [not kept]", "dim"))]
    name = Span(operand.name, "name", print_link(run, record) if run is shown else None)
    spans = line(name, f"  {type_text(record)}")
    value = value_of(run, record)
    if operand.index is not None:
        spans += line(
            f"   {index_text(operand.index)} = " if operand.index else " = ", number(operand.value)
        )
    if value is not None and value.size > 1 and is_numeric(value.dtype):
        summary = summarize(value)
        spans.append(Span(f"   min {number(summary.min)}  max {number(summary.max)}"))
    if counts := run.non_finite.get(record.order):
        spans += line("   ", Span(faults_text(counts), "bad"))
    if record.missing:
        spans.append(Span(f"  [{record.missing}]", "dim"))
    producer = finding.producer(operand)
    is_elsewhere = producer and producer.location != finding.origin.node.location
    return [spans, quoted_line(run.graph, producer) if producer and is_elsewhere else []]


def _trend_lines(report: Report, finding: Finding, operand: Operand) -> list[Line]:
    """Of a larger tensor, the end of its range at which the offending element lies."""
    series = report.history.tags.get(operand.name, {}).get("") if report.history else None
    until = finding.origin.run.number
    points = (
        [each for each in series.points if each.step <= until and each.is_finite] if series else []
    )
    if len(points) < 2:
        return []
    spread = points[-1].spread
    statistic = "mean" if not spread else "min" if operand.value < points[-1].value else "max"
    values = [
        getattr(each.spread, statistic) if each.spread and spread else each.value for each in points
    ]
    link = Span(
        sparkline(values, _TREND_WIDTH),
        "name",
        ("plot", "--statistic", statistic, "--", operand.name),
    )
    ends = (f"{number(values[k])} in run #{points[k].step}" for k in (0, -1))
    return [line(link, f"  {statistic} " if spread else "  ", f"from {' to '.join(ends)}")]


def _path_line(finding: Finding, shown: Run) -> Line:
    path = finding.origin.path
    long = len(path) > 2 * _PATH_ENDS + 1
    spans: list[Span] = []
    previous = finding.origin.run
    for run, record in path[:_PATH_ENDS] + path[-_PATH_ENDS:] if long else path:
        if long and len(spans) == _PATH_ENDS:
            spans.append(Span(f"({len(path) - 2 * _PATH_ENDS:,} more)", "dim"))
        name = _name(shown, run, record.node_name)
        spans.append(
            name if run is previous else name._replace(text=f"{name.text} in run #{run.number}")
        )
        previous = run
    return joined(spans, " > ")


def _harmless_lines(diagnosis: Diagnosis) -> list[Line]:
    run = diagnosis.run
    records = list(
        {record.tensor_name: record for record in reversed(diagnosis.harmless)}.values()
    )[::-1]
    if not records:
        return []
    links = [
        Span(each.tensor_name, "name", print_link(run, each)) for each in records[:_MOST_HARMLESS]
    ]
    more = f" and {len(records) - _MOST_HARMLESS:,} more" * (len(records) > _MOST_HARMLESS)
    return [
        line(Span("Harmless ", "good"), "(they reach no result or variable): ", joined(links), more)
    ]


def full_report(report: Report) -> list[Line]:
    diagnosis, run = report.diagnosis, report.diagnosis.run
    notes = [each for note in run.notes for each in paragraph(note, "warning")]
    if diagnosis.symptom is None:
        if not run.non_finite:
            return [line(f"Run #{run.number} holds no NaN or infinity in what was kept."), *notes]
        verdict = (
            f"No NaN or unintended infinity reaches a result or a variable in run #{run.number}."
        )
        return [line(verdict), *_harmless_lines(diagnosis), *notes]
    lines = [_headline(diagnosis, diagnosis.symptom)]
    if len(diagnosis.origins) > 1:
        lines.append(line(f"It has {len(diagnosis.origins):,} independent origins."))
    for finding in report.findings:
        lines += [[], *_origin_lines(finding, run)]
        for operand in () if finding.origin.is_unexplained else finding.facts.operands:
            lines += _labelled("Input", _input_lines(finding, operand, run))
            lines += _labelled("Trend", _trend_lines(report, finding, operand))
        lines += _labelled("Path", [_path_line(finding, run)])
        lines += _labelled("Try", [line(finding.cause.remedy)])
    if others := diagnosis.origins[len(report.findings) :]:
        names = [_name(run, each.run, each.node.name) for each in others]
        lines += [[], line("The other origins: ", joined(names))]
    rest = [*_harmless_lines(diagnosis), *notes]
    return [*lines, [], *rest] if rest else lines


def short_report(report: Report) -> list[Line]:
    """For the top of a filter's hit."""
    run = report.diagnosis.run
    if not report.findings:
        text = "These values are harmless: none reaches a result or a variable. "
        return [line(Span(text, "good"), command("run -f harmful_inf_or_nan"), " skips such runs.")]
    others = len(report.diagnosis.origins) - 1
    more = f", and {counted(others, 'other origin')}" * bool(others)
    advice = line(" " * 8, command("why"), f" gives the inputs, the path and a remedy{more}")
    return [*_origin_lines(report.findings[0], run), advice]
