"""A tensor at a glance, for the side pane."""

import math

import numpy as np

from graphdbg.model.errors import GraphdbgError
from graphdbg.model.graph import node_of
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import Array, histogram, is_numeric, summarize
from graphdbg.text.charts.bars import histogram_bars
from graphdbg.text.page import Line, Span, line, width_of
from graphdbg.text.shortening import shortened, shortened_line
from graphdbg.text.source import highlighted, place_link
from graphdbg.text.tensor import element_text, faults_line
from graphdbg.text.words import faults_text, number, record_link, type_text

_MOST_ELEMENTS = 200_000  # keeps a key press quick
_SAMPLE_BLOCKS = 50
_MOST_INPUTS = 6


def preview(run: Run, record: TensorRecord, width: int) -> list[Line]:
    node = run.graph.nodes[record.node_name]
    name, *rest = record_link(run, record)
    lines: list[Line] = [
        line(Span(name.text, "strong"), rest),
        shortened_line(line(node.op_type, f"  {type_text(record)}"), width),
    ]
    if counts := run.non_finite.get(record.order):
        lines.append(faults_line(counts, record.shape))
    try:
        lines += [[], *_values(run.value(record), width)]
    except GraphdbgError as error:
        lines += [[], line(Span(record.missing or str(error), "dim"))]
    inputs = list(zip(node.inputs, run.inputs_of(record._replace(source=None)), strict=True))
    if inputs:
        lines += [[], line(Span("Inputs", "strong"))]
    for tensor_name, seen in inputs[:_MOST_INPUTS]:
        faults = seen and run.non_finite.get(seen.order)
        producer = run.graph.nodes.get(node_of(tensor_name))
        note = Span(producer.op_type if producer else "", "dim")
        if faults:
            note = Span(faults_text(faults), "bad")
        name_room = width - 2 - (width_of(note.text) if faults else min(width_of(note.text), 10))
        shown = shortened(tensor_name, max(name_room, width // 2))
        if not faults:
            note = note._replace(text=shortened(note.text, width - 2 - width_of(shown)))
        lines.append(line(Span(shown, "name"), "  ", note))
    if frame := node.location:
        lines += [[], line(place_link(frame)._replace(link=None))]
        lines.append(highlighted(run.graph.source_line(frame)))
    return lines


def _values(array: Array, width: int) -> list[Line]:
    if array.size <= 1 or not is_numeric(array.dtype):
        return [line(element_text(each)[:200]) for each in array.flat[:4]]
    lines: list[Line] = []
    if array.size > _MOST_ELEMENTS:
        length = _MOST_ELEMENTS // _SAMPLE_BLOCKS
        starts = range(0, array.size, math.ceil(array.size / _SAMPLE_BLOCKS))
        array = np.concatenate([array.flat[start : start + length] for start in starts])
        lines.append(line(Span(f"From a sample of {array.size:,}:", "dim")))
    summary = summarize(array)
    if summary.min is None or summary.max is None:
        return lines
    lines.append(line(f"min  {number(summary.min):<13} max {number(summary.max)}"))
    lines.append(line(f"mean {number(summary.mean):<13} std {number(summary.std)}"))
    counts = histogram(array, summary.min, summary.max, min(width - 2, 40))
    return lines + histogram_bars(counts, summary.min, summary.max, height=4)
