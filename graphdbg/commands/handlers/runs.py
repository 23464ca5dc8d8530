"""`runs` and `diff`: the commands on other runs than the one in view."""

import re
from collections.abc import Sequence
from datetime import datetime

from graphdbg.analysis.compare.verdict import verdict_on
from graphdbg.analysis.dumps import open_dump
from graphdbg.analysis.filters import matches
from graphdbg.commands.handlers.running import run_info
from graphdbg.commands.shell import syntax
from graphdbg.commands.shell.command import Arguments, Command, Flag, Operand
from graphdbg.commands.shell.flags import EXCLUDE, check_exclusion, filter_flag
from graphdbg.commands.state.context import Context
from graphdbg.model.errors import DumpError
from graphdbg.model.run import Run
from graphdbg.store.dump import Dump, RunEntry
from graphdbg.text.page import Line, Page, Span, chained, fitting, headed, line, warning_lines
from graphdbg.text.table import Cell, Column, table
from graphdbg.text.verdict import verdict_page
from graphdbg.text.words import counted

_MOST_DESCRIBED = 100
_WRITTEN = re.compile(r"run_(\d{16})_")


def _find_run(dump: Dump, name: str) -> Run:
    """Finds a run by its number, or by its folder where several programs used that number."""
    if name.removeprefix("#").isdecimal() and len(name) < 20:
        return dump.run(int(name.removeprefix("#")))
    for entry in dump.entries:
        if entry.path.name == name:
            return entry.read()
    raise DumpError(f"The dump has no run {name}. `runs` lists them.")


def _runs(context: Context, arguments: Arguments) -> Page:
    dump = context.source.open_dump()
    check_exclusion(arguments.tensor_filter, arguments)
    if arguments.run is not None:
        context.focus.run = _find_run(dump, arguments.run)
        return run_info(context)
    if arguments.tensor_filter is not None:
        return _search(context, dump, arguments)
    entries = dump.entries
    notes = [_described(entry) if len(entries) <= _MOST_DESCRIBED else [] for entry in entries]
    return _listing(context, f"{counted(len(entries), 'run')} in {dump.root}", entries, notes)


def _described(entry: RunEntry) -> list[Span]:
    try:
        run = entry.read()
    except DumpError as error:
        return [Span(str(error), "error")]
    spans = [Span(f"{counted(len(run.records), 'tensor')}  {', '.join(run.fetches[:3])}  ")]
    return spans + ([Span(run.error.type, "error")] if run.error else [])


def _search(context: Context, dump: Dump, arguments: Arguments) -> Page:
    tensor_filter = context.stop.filters[arguments.tensor_filter]
    hits, notes = [], []
    problems: list[Line] = []
    for position, entry in enumerate(dump.entries):
        context.display.progress(f"Searching run {position + 1:,} of {len(dump.entries):,}")
        try:
            found = list(matches(entry.read(), tensor_filter, arguments.filter_exclude_node_names))
        except DumpError as error:
            problems.append(line(Span(str(error), "error")))
            continue
        if found:
            hits.append(entry)
            notes.append([Span(f"{counted(len(found), 'tensor')}, first {found[0].tensor_name}")])
    title = f"{len(hits):,} of {counted(len(dump.entries), 'run')} pass {arguments.tensor_filter}"
    page = _listing(context, title, hits, notes)
    page.lines = chained(page.lines, problems)
    return page


def _listing(
    context: Context, title: str, entries: Sequence[RunEntry], notes: Sequence[list[Span]]
) -> Page:
    def cells(row: int) -> list[Cell]:
        entry = entries[row]
        stamp = _WRITTEN.match(entry.path.name)
        return [
            Span(f"#{entry.number}", "name", ("runs", "--", entry.path.name)),
            f"{datetime.fromtimestamp(int(stamp[1]) / 1e6):%Y-%m-%d %H:%M:%S}" if stamp else "",
            Span("fault", "bad") if entry.fault else "",
            notes[row],
        ]

    columns = [Column("Run", True), Column("Written", drop=1), Column("")]
    # An error is to be read in full.
    is_damaged = any(note and note[0].style == "error" for note in notes)
    columns.append(Column("", shortens=not is_damaged))
    heading, rows = table(columns, len(entries), cells, width=context.display.fit)
    top = line(Span(title, "strong"))
    return Page(rows, [top, heading] if entries else [top])


RUNS = Command(
    "runs",
    "List the runs in the dump, search them, or turn to one.",
    _runs,
    [Operand("run", "The number of the run to turn to.", "?")],
    [filter_flag("-f --tensor_filter", "Only runs in which a tensor passes."), EXCLUDE],
    ["runs -f has_inf_or_nan"],
)


def _diff(context: Context, arguments: Arguments) -> Page:
    remarks = []

    def named(name: str) -> Run:
        if name.removeprefix("#").isdecimal():
            return _find_run(context.source.open_dump(), name)
        dump = open_dump(name)
        remarks.extend([f"{name}: {dump.verdict}"] if dump.verdict else [])
        return dump.latest

    a, b = named(arguments.a), context.run if arguments.b is None else named(arguments.b)
    context.display.progress("Comparing the two runs")
    verdict = verdict_on(a, b, arguments.rtol, arguments.atol)

    def page(width: int | None) -> Page:
        return headed(warning_lines(remarks), verdict_page(verdict, context.current, width))

    return fitting(page, context.display.fit)


TOLERANCES = [
    Flag("--rtol", "Hold each element against this relative tolerance.", "X", syntax.tolerance),
    Flag(
        "--atol",
        "Likewise, an absolute one. The one that is left out suits the dtypes.",
        "X",
        syntax.tolerance,
    ),
]

DIFF = Command(
    "diff",
    "Find where two runs part, also across frameworks and precisions.",
    _diff,
    [
        Operand("a", "A run's number in this dump, or another dump's folder."),
        Operand("b", "Likewise; by default the run in view.", "?"),
    ],
    TOLERANCES,
    ["diff 119 120", "diff float32-dump", "diff float32-dump --rtol 1e-2"],
)
