"""`diff`."""

from graphdbg.analysis.compare.changes import compare
from graphdbg.commands.handlers.runs import find_run
from graphdbg.commands.shell import syntax
from graphdbg.commands.shell.command import Arguments, Command, Flag, Operand
from graphdbg.commands.state.context import Context
from graphdbg.model.run import Run
from graphdbg.store.dump import open_dump
from graphdbg.text.comparison import comparison_page
from graphdbg.text.page import Page


def _run_named(context: Context, name: str) -> Run:
    if name.removeprefix("#").isdecimal():
        return find_run(context.source.open_dump(), name)
    return open_dump(name).latest


def _diff(context: Context, arguments: Arguments) -> Page:
    a = _run_named(context, arguments.a)
    b = context.run if arguments.b is None else _run_named(context, arguments.b)
    return comparison_page(compare(a, b, arguments.rtol, arguments.atol))


TOLERANCES = [
    Flag(
        "--rtol",
        "The relative tolerance; by default, one that suits the dtypes.",
        "X",
        syntax.tolerance,
    ),
    Flag("--atol", "The absolute tolerance, likewise.", "X", syntax.tolerance),
]

DIFF = Command(
    "diff",
    "Find the first tensor at which two runs part.",
    _diff,
    [
        Operand("a", "A run's number in this dump, or another dump's folder."),
        Operand("b", "Likewise; by default the run in view.", "?"),
    ],
    TOLERANCES,
    ["diff 119 120", "diff float32-dump --rtol 1e-2"],
)
