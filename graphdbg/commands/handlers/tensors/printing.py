"""Commands that show values: `print_tensor`, `print_feed` and `eval`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from graphdbg.commands.handlers.tensors.listing import tensor_table
from graphdbg.commands.shell import syntax
from graphdbg.commands.shell.command import Arguments, Command, Flag, Operand
from graphdbg.commands.shell.flags import number_flag, tensor_operand
from graphdbg.commands.shell.references import evaluate, in_the_history, name_and_slice, sliced
from graphdbg.commands.state.context import Context
from graphdbg.model.errors import GraphdbgError, UnknownNameError, unknown_name
from graphdbg.model.graph import node_of
from graphdbg.model.notes import ONE_MICRO_BATCH
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import Array, NonFinite, as_array, is_numeric, widened
from graphdbg.text.page import Line, Page, Span, headed, line, paragraph
from graphdbg.text.summary import decoded_summary
from graphdbg.text.tensor import faults_line, summary_lines, tensor_page
from graphdbg.text.words import record_link, type_text

_ALL = Flag("-a --all", "Show every element. Otherwise more than 2,000 are elided.")
_WRITE = Flag("-w --write_path", "Also store the value as a NumPy .npy file.", "FILE")
_VALUE_FLAGS = [
    _ALL,
    number_flag("-n --number", "Which execution, from 0, of a tensor in a loop.", "K"),
    Flag(
        "-r --ranges", "Mark and count the elements in these ranges.", "RANGES", syntax.parse_ranges
    ),
    Flag("-s --numeric_summary", "Add counts by sign, min, max, mean and deviation."),
    _WRITE,
]


def _value_page(
    context: Context,
    arguments: Arguments,
    title: Line,
    array: Array,
    counts: NonFinite | bool | None = False,
    remarks: Sequence[Line] = (),
) -> Page:
    written = [_write(array, arguments.write_path)] if arguments.write_path else []
    return tensor_page(
        [title, *remarks, *written],
        array,
        context.display.width,
        whole=arguments.all,
        ranges=arguments.ranges or (),
        statistics=arguments.numeric_summary,
        counts=counts,
    )


def _write(array: Array, name: str) -> Line:
    path = Path(name).expanduser()
    path = path if path.suffix == ".npy" else path.with_name(f"{path.name}.npy")
    if array.dtype == object:  # NumPy would pickle these
        array = np.array(array.tolist())
    elif array.dtype.isbuiltin != 1:
        array = widened(array)
    np.save(path, array, allow_pickle=False)
    return line(Span(f"Wrote {path} as {array.dtype}", "good"))


def _print_tensor(context: Context, arguments: Arguments) -> Page:
    run = context.run
    name, index = name_and_slice(arguments.tensor, run.by_name, run.graph.nodes, run.graph.aliases)
    try:
        records = run.executions(name)
    except UnknownNameError:
        if (number := in_the_history(context, name)) is None:
            raise
        title = line(Span(name, "strong"), Span(" from the history", "dim"))
        return _value_page(context, arguments, title, sliced(number, index))
    if len(records) > 1 and arguments.number is None:
        page = tensor_table(run, records, context.display)
        advice = f" ran {len(records):,} times. Choose one with -n K, from 0 to {len(records) - 1}."
        page = headed([line(Span(records[0].tensor_name, "strong"), advice)], page)
    elif (record := run.record(name, arguments.number)).missing:
        page = _missing_page(run, record)
    else:
        shown, *rest = record_link(run, record)
        title = line(Span(shown.text + index, "strong"), rest)
        if name not in (record.node_name, record.tensor_name) and name not in run.graph.aliases:
            title = line(Span(name + index, "strong"), Span(f" = {shown.text}", "dim"), rest)
        counts = False if index else run.non_finite.get(record.order)
        others = [each for each in _outputs(run, record) if each != record.tensor_name]
        remarks: list[Line] = []
        if name == record.node_name and others:
            remarks.append([Span(f"The node also has {', '.join(others)}", "dim")])
        if name.endswith(".grad") and run.has_note(ONE_MICRO_BATCH):
            remarks += paragraph(ONE_MICRO_BATCH, "warning")
        if record.node_name in run.graph.repeats:
            every = run.iterations(record.tensor_name)
            link = Span("plot -i", "command", ("plot", "-i", "--", record.tensor_name))
            place = f"Iteration {every.index(record):,} of 0 to {len(every) - 1:,}. "
            remarks.append([Span(place, "dim"), link, Span(" shows them all.", "dim")])
        value = sliced(run.value(record), index)
        decoded: list[Line] = []
        is_summary = run.graph.meaning(record.node_name).op.name == "summary" and value.shape == ()
        if is_summary and not (arguments.all or arguments.write_path):
            try:
                decoded = decoded_summary(value.item())
            except (GraphdbgError, ValueError) as error:
                remarks.append([Span(f"This summary is not decoded: {error}", "dim")])
        if decoded:
            page = Page(decoded, [title])
        else:
            page = _value_page(context, arguments, title, value, counts, remarks)
    page.subject = records[0].tensor_name
    return page


def _outputs(run: Run, record: TensorRecord) -> list[str]:
    near = run.records[record.order : record.order + 8]
    return list(dict.fromkeys(r.tensor_name for r in near if r.node_name == record.node_name))


def _missing_page(run: Run, record: TensorRecord) -> Page:
    lines: list[Line] = [line(Span(record.tensor_name, "strong"), f"  {type_text(record)}")]
    lines.append(line(Span(f"No value: {record.missing}.", "warning")))
    counts = run.non_finite.get(record.order)
    if counts:
        lines.append(faults_line(counts, record.shape))
    if record.order in run.summaries:
        lines += summary_lines(run.summaries[record.order], counts)
    return Page(lines)


PRINT_TENSOR = Command(
    "print_tensor pt",
    "Show a tensor's values.",
    _print_tensor,
    [tensor_operand("NODE or NODE:SLOT, then a NumPy slice if you like.")],
    _VALUE_FLAGS,
    ["pt d_loss/Log:0 -a", "pt Discrim/add_2[-5:, ...] -s", "pt Discrim/add_2 -r [-inf,0]"],
)


def _print_feed(context: Context, arguments: Arguments) -> Page:
    feeds = context.call.feeds
    name, index = name_and_slice(arguments.tensor, feeds, [node_of(each) for each in feeds])
    if name not in feeds and f"{name}:0" not in feeds:
        raise unknown_name("feed", name, feeds, f"This run is fed {', '.join(feeds) or 'nothing'}.")
    name = name if name in feeds else f"{name}:0"
    title = line(Span(name + index, "strong"), Span(" (fed)", "dim"))
    return _value_page(context, arguments, title, sliced(feeds[name], index))


PRINT_FEED = Command(
    "print_feed pf",
    "Show a fed value, also before the run.",
    _print_feed,
    [
        Operand(
            "tensor", "A fed tensor, then a slice if you like.", candidates=lambda c: c.call.feeds
        )
    ],
    _VALUE_FLAGS,
    ["pf real[:3]"],
)


def _eval(context: Context, arguments: Arguments) -> Page:
    value = evaluate(context, arguments.expression)
    if not isinstance(value, np.ndarray | np.generic) and not arguments.write_path:
        return Page(paragraph(repr(value)))
    array = as_array(value)
    arguments.ranges, arguments.numeric_summary = (), array.size > 1 and is_numeric(array.dtype)
    return _value_page(context, arguments, [Span(arguments.expression, "strong")], array)


EVAL = Command(
    "eval ev",
    "Work out a Python expression over the run's tensors.",
    _eval,
    [
        Operand(
            "expression", "NumPy is np. A tensor is `NAME`, or in a loop `NAME[K]`.", free_text=True
        )
    ],
    [_ALL, _WRITE],
    ["eval np.argmin(`Discrim/add_2`)", 'eval "(`Discrim/add_2` < 0).sum()"'],
)
