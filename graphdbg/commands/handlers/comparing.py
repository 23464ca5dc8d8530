"""`diff`."""

from functools import partial

from graphdbg.analysis.compare.verdict import verdict_on
from graphdbg.commands.handlers.runs import find_run
from graphdbg.commands.shell import syntax
from graphdbg.commands.shell.command import Arguments, Command, Flag, Operand
from graphdbg.commands.state.context import Context
from graphdbg.model.run import Run
from graphdbg.store.dump import open_dump
from graphdbg.text.page import Page, fitting
from graphdbg.text.verdict import verdict_page


def _run_named(context: Context, name: str) -> Run:
    if name.removeprefix("#").isdecimal():
        return find_run(context.source.open_dump(), name)
    return open_dump(name).latest


def _diff(context: Context, arguments: Arguments) -> Page:
    a = _run_named(context, arguments.a)
    b = context.run if arguments.b is None else _run_named(context, arguments.b)
    context.display.progress("Comparing the two runs")
    verdict = verdict_on(a, b, arguments.rtol, arguments.atol)
    return fitting(partial(verdict_page, verdict, context.current), context.display.fit)


TOLERANCES = [
    Flag(
        "--rtol",
        "Hold each element against this relative tolerance.",
        "X",
        syntax.tolerance,
    ),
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
