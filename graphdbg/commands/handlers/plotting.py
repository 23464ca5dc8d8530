"""`plot`, `hist` and `heat`."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from graphdbg.commands.shell import syntax
from graphdbg.commands.shell.command import Arguments, Command, Flag, Operand
from graphdbg.commands.shell.flags import choice_flag, number_flag, tensor_operand
from graphdbg.commands.shell.references import sliced_tensor
from graphdbg.commands.shell.series import loop_records, over_iterations, series_for, spans_runs
from graphdbg.commands.state.context import Context, tensor_names
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.history import Point, Series
from graphdbg.model.values import count_non_finite, histogram, is_numeric, summarize
from graphdbg.text.charts.heat import distribution_over_steps, heat_map, histogram_plot
from graphdbg.text.charts.plot import Curve, line_plot
from graphdbg.text.page import Line, Page, Span, line
from graphdbg.text.tensor import faults_line
from graphdbg.text.words import number

_MOST_CURVES = 12
_STATISTICS = ["mean", "std", "min", "max"]


def _fitted(draw: Callable[[int], list[Line]], context: Context) -> Page:
    """A page that is drawn again when the width changes, or the data grows."""

    def page(width: int, expand: bool = False) -> Page:
        return Page(draw(width) or [line("A restart has dropped these points.")], redo=page)

    return page(context.display.width)


def tag_names(context: Context) -> list[str]:
    return [*context.open_history().tags, *tensor_names(context)]


def _curve(label: str, points: Sequence[Point], statistic: str) -> Curve:
    is_tensor = any(point.spread for point in points)
    values = [
        getattr(p.spread, statistic)
        if p.spread and statistic != "mean" and any(p.spread.counts)
        else p.value
        for p in points
    ]
    bad = [point.step for point in points if not point.is_finite]
    label = f"{statistic} of {label}" if is_tensor else label
    return Curve(label, [point.step for point in points], values, bad)


def _plot(context: Context, arguments: Arguments) -> Page:
    names = arguments.tag
    in_loop = all(loop_records(context, name) for name in names)
    notes: list[Line] = []
    if arguments.iterations or (in_loop and not any(spans_runs(context, x) for x in names)):
        found = dict(over_iterations(context, name) for name in names)
        notes.append(line(f"Over the iterations of run #{context.run.number}."))
    else:
        found = dict(each for name in names for each in series_for(context, name))
        if in_loop and context.display.fit:
            words = (*PLOT.words(arguments, iterations=True), "--", *names)
            link = Span("plot -i", "command", words)
            notes.append(line("Over runs. ", link, " draws this run's iterations."))
    if len(found) > _MOST_CURVES:
        raise GraphdbgError(f"That is {len(found):,} series. Name at most {_MOST_CURVES}.")

    def draw(width: int) -> list[Line]:
        curves = [
            _curve(label, series.points, arguments.statistic)
            for label, series in found.items()
            if series.points
        ]
        if not curves:
            return []
        drawn = line_plot(curves, width, arguments.height, arguments.log, arguments.smoothing)
        return drawn + notes

    return _fitted(draw, context)


def _hist(context: Context, arguments: Arguments) -> Page:
    run = context.current
    if run and run.records and not arguments.runs and arguments.step is None:
        title, array = sliced_tensor(run, arguments.tensor, arguments.number)
        summary = summarize(array) if is_numeric(array.dtype) else None
        faults = count_non_finite(array)
        if summary is None or summary.min is None or summary.max is None:
            raise GraphdbgError(f"{title} has no finite number to count.")
        low, high = summary.min, summary.max
        counts = histogram(array, low, high, arguments.bins)
        moments = f"  mean {number(summary.mean)}  std {number(summary.std)}"
        heading = [line(Span(title, "strong"), f"  {array.shape}{moments}")]
        heading += [line(faults_line(faults, array.shape))] if faults else []
        return _fitted(
            lambda w: [*heading, *histogram_plot(counts, low, high, w, arguments.height)], context
        )
    found = [each for each in series_for(context, arguments.tensor) if each[1].points[-1].spread]
    if not found:
        raise GraphdbgError(f"{arguments.tensor} is a scalar. `plot` draws it.")

    def draw(width: int) -> list[Line]:
        return [row for tag, series in found for row in _over_runs(tag, series, width, arguments)]

    return _fitted(draw, context)


def _over_runs(label: str, series: Series, width: int, arguments: Arguments) -> list[Line]:
    points, step, height = series.points, arguments.step, arguments.height
    if not points:
        return []
    point = points[-1] if step is None else min(points, key=lambda p: abs(p.step - step))
    spread = point.spread
    moments = f"mean {number(point.value)}  std {number(spread and spread.std)}"
    title = line(Span(label, "strong"), f"  at {point.step:,}: {moments}")
    if spread and (step is not None or len(points) == 1):
        return [title, *histogram_plot(spread.counts, spread.min, spread.max, width, height)]
    return [title, *distribution_over_steps(points, width, height)]


def _heat(context: Context, arguments: Arguments) -> Page:
    title, array = sliced_tensor(context.run, arguments.tensor, arguments.number)
    matrix = array.squeeze() if array.ndim > 2 else array
    if matrix.ndim > 2 or not matrix.size or not is_numeric(matrix.dtype):
        example = syntax.quoted(title) + "[" + "0, " * max(array.ndim - 2, 0) + ":, :]"
        raise GraphdbgError(
            f"A heat map needs numbers in two dimensions, not {array.shape}. Try {example}."
        )
    matrix = matrix.reshape(1, -1) if matrix.ndim < 2 else matrix
    heading = line(Span(title, "strong"), f"  {array.shape}")
    return _fitted(lambda width: [heading, *heat_map(matrix, width, arguments.height)], context)


def _smoothing(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < 1:
            return float(text)
    raise GraphdbgError(f"The smoothing must be from 0 to below 1, such as 0.9, not {text[:40]!r}.")


def _size(text: str) -> int:
    if not 2 <= (size := syntax.whole_number(text)) <= 500:
        raise GraphdbgError(f"Give a number from 2 to 500, not {text}.")
    return size


_HEIGHT = Flag("--height", "In rows.", "N", _size, 13)
_NUMBER = number_flag("-n --number", "Which execution of a tensor in a loop.", "K")
_TAGS = "A tag, a pattern of tags, or a tensor of the dump's runs."
_SLICED = "A tensor, then a slice if you like."

PLOT = Command(
    "plot",
    "Draw values over runs, or over a loop's iterations.",
    _plot,
    [Operand("tag", _TAGS, "+", candidates=tag_names)],
    [
        Flag("-s --smoothing", "The weight of a moving average, below 1.", "X", _smoothing, 0),
        Flag("-l --log", "Use a logarithmic scale."),
        Flag("-i --iterations", "Over the iterations of a loop in this run."),
        choice_flag("--statistic", "What to draw of a larger tensor.", "NAME", _STATISTICS, "mean"),
        _HEIGHT,
    ],
    ["plot d_loss/Neg -s 0.9", "plot Discrim/add_2 --statistic min"],
    "A name that is no tag finds the tags that hold it, so `loss` finds `Loss/loss`. A loop's "
    "tensor is drawn over its iterations without -i, if only this run has a value of it.",
)
HIST = Command(
    "hist",
    "Draw a tensor's histogram, in this run or over runs.",
    _hist,
    [Operand("tensor", f"{_SLICED} Or a tag.", candidates=tag_names)],
    [
        Flag("-r --runs", "Over runs, as a heat map. On event files this is the default."),
        number_flag("--step", "From the history, at the nearest step to this."),
        Flag("-b --bins", "The number of bins, for this run.", "N", _size, 30),
        _NUMBER,
        _HEIGHT,
    ],
    ["hist Discrim/add_2", "hist -r Discrim/add_2"],
)
HEAT = Command(
    "heat",
    "Draw a heat map of a matrix, with its bad elements marked.",
    _heat,
    [tensor_operand(_SLICED)],
    [_NUMBER, Flag("--height", "At most, in rows.", "N", _size, 32)],
    ["heat Discrim/w_1"],
)
