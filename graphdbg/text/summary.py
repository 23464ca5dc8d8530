"""A summary tensor's bytes, decoded."""

from graphdbg.formats import protos
from graphdbg.formats.events.summaries import Decoder
from graphdbg.model.history import Point
from graphdbg.text.charts.bars import histogram_bars
from graphdbg.text.page import Line, Span, line
from graphdbg.text.words import counted, number

_BAR_HEIGHT = 3


def decoded_summary(data: bytes) -> list[Line]:
    """Raises ValueError if it is no summary, and GraphdbgError without the tensorboard package."""
    values = protos.parse("Summary", data).value
    decoder = Decoder()
    lines: list[Line] = [[Span(f"A summary of {counted(len(values), 'value')}", "dim")]]
    for value in values:
        tag = Span(value.tag or value.node_name, "strong")
        if point := decoder.point(0, value):
            lines += _point_lines(tag, point)
        else:
            kind = value.metadata.plugin_data.plugin_name or value.WhichOneof("value") or "empty"
            lines.append(line(tag, Span(f"  {kind}, {counted(value.ByteSize(), 'byte')}", "dim")))
    return lines


def _point_lines(tag: Span, point: Point) -> list[Line]:
    value, spread = Span(number(point.value), "" if point.is_finite else "bad"), point.spread
    if spread is None:
        return [line(tag, "  ", value)]
    size = counted(sum(spread.counts), "element")
    title = line(tag, f"  {size}  mean ", value, f"  std {number(spread.std)}")
    bars = histogram_bars(spread.counts, spread.min, spread.max, _BAR_HEIGHT)
    return [title, *(line("  ", row) for row in bars)]
