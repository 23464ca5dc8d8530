"""The answer to `why` for a run in which the loss or the gradient norm leapt."""

import math

from graphdbg.analysis.nan.finding import RECENT_RUNS
from graphdbg.analysis.spikes.explanation import MOST_LAYERS, SpikeReport
from graphdbg.analysis.spikes.samples import Shares
from graphdbg.model.history import History
from graphdbg.model.spike import Leap
from graphdbg.text.charts.bars import sparkline
from graphdbg.text.page import Line, Span, line
from graphdbg.text.source import quoted_line
from graphdbg.text.words import and_more, counted, first_few, print_link

_MOST_SAMPLES = 5


def leap_text(leap: Leap, where: str) -> str:
    verb = "leapt to" if math.isfinite(leap.value) else "is"
    text = f"{leap.name} {verb} {leap.value:.4g} in {where}"
    if not math.isfinite(leap.high):
        return text
    return f"{text}, from a recent range of {leap.low:.3g} to {leap.high:.3g}"


def sections(report: SpikeReport, history: History) -> list[tuple[str, list[Line]]]:
    """The parts of the report, each with its label."""
    return [
        ("Trend", _trends(report, history)),
        ("Samples", _samples(report)),
        ("Layers", _layers(report)),
        ("Try", [line(_remedy(report))] if report.spike.leaps else []),
    ]


def _trends(report: SpikeReport, history: History) -> list[Line]:
    lines: list[Line] = []
    for leap in report.spike.leaps:
        points = history.finite_points(leap.name, report.run.number)[-RECENT_RUNS:]
        if len(points) > 1:
            link = sparkline([each.value for each in points], "--", leap.name)
            lines.append(line(link, f"  {leap.name}, runs #{points[0].step} to #{points[-1].step}"))
    return lines


def _samples(report: SpikeReport) -> list[Line]:
    run, found = report.run, report.samples
    if report.lacks_the_leap:
        return [line("not known, since most of the loss is of a micro-batch that was not kept")]
    if not found:
        return [
            line("the loss could not be split by sample: its terms were not traced to the batch")
        ]
    texts = [_column_text(each) if each.is_by_column else _sample_text(each) for each in found]
    record = found[0].record
    name = Span(record.tensor_name, "name", print_link(run, record))
    lines = [line(Span(text, "error" if found[0].outliers else "")) for text in texts]
    source = quoted_line(run.graph, run.graph.nodes[record.node_name])
    return [*lines, line("seen in ", name), source]


def _sample_text(found: Shares) -> str:
    shares, outliers, name = found.shares, found.outliers, found.batch or "the batch"
    batch = f"the {found.size:,} in {name}"
    if max(shares) - min(shares) + 1 < found.size:
        batch = f"those from {min(shares)} to {max(shares)} in {name}"
    if not outliers:
        largest = max(shares, key=shares.__getitem__)
        share = f"{shares[largest]:.0%}"
        return f"none of {batch} stands out: the largest share is {share}, in sample {largest}"
    total = sum(shares[each] for each in outliers)
    if len(outliers) == 1:
        return f"sample {outliers[0]} of {batch} carries {total:.0%} of the loss"
    listed = ", ".join(f"{each} ({shares[each]:.0%})" for each in outliers[:_MOST_SAMPLES])
    listed += and_more(len(outliers) - _MOST_SAMPLES)
    return f"{len(outliers):,} of {batch} carry {total:.0%} of the loss: samples {listed}"


def _column_text(found: Shares) -> str:
    outliers = found.outliers
    listed = first_few(list(map(str, outliers)), _MOST_SAMPLES)
    total = sum(found.shares[each] for each in outliers)
    index, noun = (listed, "sample") if len(outliers) == 1 else (f"[{listed}]", "samples")
    return (
        f"{found.batch or 'batch'}[:, {index}] carries {total:.0%} of the loss: "
        f"{noun} {listed} if the batch is time-first"
    )


def _layers(report: SpikeReport) -> list[Line]:
    layers, grown = report.layers, report.grown
    if report.run.skipped:
        return [line("not known, since the scaled gradients have overflowed")]
    if not layers:
        return [line("this run holds no gradients of weights")]
    if all(math.isnan(each.high) for each in layers):
        total = sum(each.value**2 for each in layers) or 1.0
        rows = [
            line(f"{x.name}: norm {x.value:.3g}, {x.value**2 / total:.0%} of the squared total")
            for x in layers[:MOST_LAYERS]
        ]
        return [line("the gradient is largest in (earlier runs' gradients are not known)"), *rows]
    if not grown:
        return [line("no layer's gradient has grown")]
    rows = [
        line(Span(x.name, "strong"), f": norm {x.value:.3g}, recently at most {x.high:.3g}")
        for x in grown[:MOST_LAYERS]
    ]
    most = ", most in" if len(grown) > 1 else ""
    share = f"{len(grown):,} of {counted(len(layers), 'layer')}"
    return [line(f"the gradient grew in {share}{most}"), *rows]


def _remedy(report: SpikeReport) -> str:
    if any(each.outliers for each in report.samples):
        return "look at those samples and their labels; drop or rescale them, or clip the gradients"
    return "check the scale of this batch; if it is as usual, lower the learning rate or clip"
