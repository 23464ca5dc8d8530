"""`list_profile`, and the costs beside source lines."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graphdbg.commands.shell.command import Arguments, Command, Flag
from graphdbg.commands.shell.flags import (
    NODE_NAME,
    OP_TYPE,
    choice_flag,
    number_flag,
    pattern_flag,
    sorting_flags,
)
from graphdbg.commands.state.context import Context
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.graph import Frame
from graphdbg.model.ordering import grouped
from graphdbg.model.run import Run, Selection, Timing
from graphdbg.text.page import Lazy, Line, Page, Span, chained, headed, line
from graphdbg.text.source import numbered_line, place_link
from graphdbg.text.table import Cell, Column, table_page
from graphdbg.text.words import counted, node_link

_MICROSECONDS = {"us": 1, "ms": 1000, "s": 1_000_000}
_TIME = r"\s*(\d+(?:\.\d*)?|\.\d+)\s*(us|ms|s)?\s*"
_ONE_SIDED = re.compile(f"([<>])(=?){_TIME}")
_TWO_SIDED = re.compile(rf"([\[(]){_TIME},{_TIME}([\])])")
_BAR_WIDTH = 10


class Interval:
    """A range of microseconds, written as `>1ms`, `<=20` or `[5us, 1s)`."""

    def __init__(self, text: str) -> None:
        self.text = text
        if match := _ONE_SIDED.fullmatch(text):
            bound = _microseconds(match[3], match[4])
            low, high = (bound, math.inf) if match[1] == ">" else (-math.inf, bound)
            closed = [bound] if match[2] else []
        elif match := _TWO_SIDED.fullmatch(text):
            low, high = _microseconds(match[2], match[3]), _microseconds(match[4], match[5])
            closed = [end for end, mark in ((low, match[1]), (high, match[6])) if mark in "[]"]
        else:
            raise GraphdbgError(f"Cannot read the interval {text}. Write >5ms, <=20us or [1ms,2s).")
        self._low, self._high, self._closed_ends = low, high, closed

    def __contains__(self, time: float) -> bool:
        return self._low < time < self._high or time in self._closed_ends


def _microseconds(amount: str, unit: str | None) -> float:
    return float(amount) * _MICROSECONDS[unit or "us"]


def _time_text(microseconds: float, unit: str) -> str:
    return f"{microseconds / _MICROSECONDS[unit]:.{ {'us': 0, 'ms': 3, 's': 6}[unit] }f}{unit}"


def _frame(run: Run, timing: Timing) -> Frame | None:
    node = run.graph.nodes.get(timing.node)
    return node.location if node else None


def _passes(pattern: re.Pattern[str] | None, text: str) -> bool:
    return pattern is None or bool(pattern.match(text))


def _is_chosen(run: Run, timing: Timing, arguments: Arguments) -> bool:
    frame = _frame(run, timing) or Frame("", -1, "")
    selection = Selection(arguments.node_name_filter, arguments.op_type_filter)
    return (
        _passes(arguments.device_name_filter, timing.device)
        and selection.keeps(timing.node, timing.op_type, "")
        and _passes(arguments.file_path_filter, frame.file)
        and (arguments.min_lineno < 0 or frame.line >= arguments.min_lineno)
        and (arguments.max_lineno < 0 or 0 <= frame.line < arguments.max_lineno)
        and (not arguments.execution_time or timing.exec_time in arguments.execution_time)
        and (not arguments.op_time or timing.op_time in arguments.op_time)
    )


_SORT_KEYS: dict[str, Callable[[Run, Timing], Any]] = {
    "node": lambda run, timing: timing.node,
    "op_type": lambda run, timing: timing.op_type,
    "start_time": lambda run, timing: timing.start,
    "op_time": lambda run, timing: timing.op_time,
    "exec_time": lambda run, timing: timing.exec_time,
    "line": lambda run, timing: (_frame(run, timing) or ())[:2],
}


def _list_profile(context: Context, arguments: Arguments) -> Page:
    run = context.run
    if not run.timings:
        raise GraphdbgError("This run was not timed. `run -p` times the next one.")
    key = _SORT_KEYS[arguments.sort_by]
    chosen = [timing for timing in run.timings if _is_chosen(run, timing, arguments)]
    chosen.sort(key=lambda timing: key(run, timing), reverse=arguments.reverse)
    parts = [
        _device_table(context, device, [t for t in chosen if t.device == device], arguments)
        for device in sorted({timing.device for timing in chosen})
    ]
    if len(parts) == 1:
        return parts[0]
    sections = [section for page in parts for section in (page.heading, page.lines, [[]])]
    return Page(chained(*sections) if parts else [line("No op matches.")])


def _device_table(
    context: Context, device: str, timings: Sequence[Timing], arguments: Arguments
) -> Page:
    run, unit = context.run, arguments.time_unit

    def cells(row: int) -> list[Cell]:
        timing = timings[row]
        frame = _frame(run, timing)
        return [
            *(_time_text(each, unit) for each in (timing.start, timing.op_time, timing.exec_time)),
            timing.op_type,
            node_link(timing.node) if timing.node in run.graph.nodes else timing.node,
            line(place_link(frame), f"({frame.function})") if frame else "",
        ]

    titles = {"Start": "start_time", "Op time": "op_time", "Exec time": "exec_time"}
    titles |= {"Op type": "op_type", "Node": "node", "Line": "line"}
    drops = {"op_time": 3, "op_type": 2, "line": 1} | {arguments.sort_by: 0, "start_time": 4}
    columns = []
    for title, key in titles.items():
        link, is_a_name = LIST_PROFILE.sorted_by(key, arguments), key in ("node", "line")
        columns.append(Column(title, key.endswith("time"), link, drops.get(key, 0), is_a_name))
    page = table_page(columns, len(timings), cells, context.display.fit)
    totals = (
        f": {counted(len(timings), 'execution')}, "
        f"total op time {_time_text(sum(each.op_time for each in timings), unit)}, "
        f"total exec time {_time_text(sum(each.exec_time for each in timings), unit)}"
    )
    return headed([line(Span(f"Device {device}", "strong"), totals)], page)


def source_with_costs(
    run: Run, source: Sequence[str], by_line: Mapping[int, Sequence[str]], arguments: Arguments
) -> Page:
    chosen = (each for each in run.timings if _passes(arguments.device_name_filter, each.device))
    times = grouped((each.node, getattr(each, arguments.cost_type)) for each in chosen)
    timed = {n: [times[name] for name in names if name in times] for n, names in by_line.items()}
    costs = {number: sum(map(sum, nodes)) for number, nodes in timed.items() if nodes}
    highest = max(costs.values(), default=0) or 1

    def make(row: int) -> Line:
        number = row + 1
        text = numbered_line(number, source[row])
        if number not in costs:
            return line(" " * 34, text)
        bar = "#" * math.ceil(_BAR_WIDTH * costs[number] / highest)
        counts = f"{len(timed[number])}({sum(map(len, timed[number]))})"
        names = "|".join(map(re.escape, by_line[number]))
        link = ("lp", "-s", arguments.cost_type, "-r", "-n", f"({names})$")
        time = _time_text(costs[number], arguments.time_unit)
        cost = [Span(f"{bar:<10}", "warning"), Span(f"{time:>11}{'':{max(13 - len(counts), 1)}}")]
        return line(cost, Span(counts, "name", link), text)

    heading = f"{'Cost':<10}{arguments.cost_type:>11}{'Nodes(runs)':>13}"
    return Page(Lazy(len(source), make), [line(Span(heading, "strong"))])


DEVICE = pattern_flag("-d --device_name_filter", "Only devices that match.")
TIME_UNIT = choice_flag("--time_unit", "The unit of times.", "UNIT", _MICROSECONDS, "us")

LIST_PROFILE = Command(
    "list_profile lp",
    "After run -p: list each op's time, by device.",
    _list_profile,
    flags=[
        DEVICE,
        NODE_NAME,
        OP_TYPE,
        pattern_flag("-f --file_path_filter", "Only ops from files that match."),
        number_flag("--min_lineno", "Only ops from this line on.", default=-1),
        number_flag("--max_lineno", "Only ops from before this line.", default=-1),
        Flag("-e --execution_time", "Only ops whose exec time is in it.", "INTERVAL", Interval),
        Flag("-o --op_time", "Only ops whose op time is in it.", "INTERVAL", Interval),
        *sorting_flags(_SORT_KEYS, default="start_time"),
        TIME_UNIT,
    ],
    examples=["lp -s exec_time -r", "lp -e >50us --time_unit ms"],
    details="Op time is the computation; exec time adds the runtime's overhead.",
)
