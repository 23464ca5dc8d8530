"""Commands that move the program on, or say where it stands."""

from collections.abc import Sequence

from graphdbg.commands.handlers.tensors.listing import LIST_TENSORS, list_tensors
from graphdbg.commands.shell import syntax
from graphdbg.commands.shell.command import Arguments, Command, Flag, Operand
from graphdbg.commands.shell.flags import EXCLUDE, check_exclusion, filter_flag, pattern_flag
from graphdbg.commands.state.condition import Condition, is_a_condition
from graphdbg.commands.state.context import Context
from graphdbg.commands.state.resume import Advance, Exit
from graphdbg.commands.state.stop import Reason
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.run import Selection
from graphdbg.store.writer import DumpWriter
from graphdbg.text.page import Line, Page, Span, headed, joined, labelled, line, warning_lines
from graphdbg.text.words import node_link


def _run(context: Context, arguments: Arguments) -> Advance | Page:
    if context.stop.reason is Reason.ATTACHED and RUN.words(arguments, times=None)[1:]:
        raise GraphdbgError("An attached job does not stop or search, so `run` takes only -t.")
    if not context.stop.is_live:
        context.focus.run = context.source.fetch(arguments.times or 1, context.display.progress)
        listing = list_tensors(context, LIST_TENSORS.parse([]))
        return headed(warning_lines(context.run.notes), listing)
    if context.stop.reason is Reason.FAULT and RUN.words(arguments)[1:]:
        raise GraphdbgError("Under guard, `run` takes no flags: it goes on until the next fault.")
    filter_name = arguments.till_filter_pass
    check_exclusion(filter_name, arguments)
    condition = None
    if filter_name is not None:
        if filter_name in context.stop.filters or not is_a_condition(filter_name):
            context.stop.filters.check_name(filter_name)
        else:
            condition = Condition(filter_name)
        if condition and arguments.filter_exclude_node_names:
            raise GraphdbgError("A condition names its own tensors, so leave out -fenn.")
        if arguments.no_debug:
            raise GraphdbgError("-n captures nothing for -f to look at. Leave out one of them.")
    if arguments.profile and (filter_name or arguments.no_debug):
        raise GraphdbgError(
            "-p times a run in place of capturing it, so it takes neither -f nor -n."
        )
    return Advance(
        profile=arguments.profile,
        times=arguments.times or (None if filter_name else 1),
        capture=not arguments.no_debug,
        filter_name=None if condition else filter_name,
        condition=condition,
        exclude=arguments.filter_exclude_node_names,
        selection=Selection(
            arguments.node_name_filter, arguments.op_type_filter, arguments.tensor_dtype_filter
        ),
    )


RUN = Command(
    "run r",
    "Make the next run with its tensors captured, then stop.",
    _run,
    flags=[
        Flag(
            "-t --times",
            "Make N runs and capture the last; with -f, try at most N.",
            "N",
            syntax.positive,
        ),
        Flag("-n --no_debug", "Capture nothing, and stop before the run that follows."),
        filter_flag(
            "-f --till_filter_pass",
            "Go on until a tensor passes the filter, or a condition in eval's syntax holds.",
        ),
        EXCLUDE,
        Flag("-p --profile", "Time the run's ops in place of capturing it."),
        pattern_flag("--node_name_filter", "Capture only nodes whose name matches."),
        pattern_flag("--op_type_filter", "Capture only ops whose type matches."),
        pattern_flag("--tensor_dtype_filter", "Capture only tensors whose dtype matches."),
    ],
    examples=["run -t 100", "run -f has_inf_or_nan", "run -f spike", 'run -f "`loss` > 20"'],
    details="Ctrl-C on the way stops at the end of the run in progress. Under `graphdbg attach` it "
    "fetches a later step, and the job does not stop.",
)


def _listed(label: str, spans: Sequence[Span]) -> list[Line]:
    return labelled(label, [[each] for each in spans or [Span("(none)", "dim")]], width=9)


def run_info(context: Context, arguments: object = None) -> Page:
    call = context.call
    fetches = [node_link(name) if context.current else Span(name) for name in call.fetches]
    feeds = [Span(name, "name", ("pf", "--", name)) for name in call.feeds]
    verb = "lt" if context.current else "run"
    filters = [Span(name, "name", (verb, "-f", name)) for name in context.stop.filters]
    state = " is about to start" if context.stop.upcoming else ""
    return Page(
        [
            [Span(f"Run #{call.number}{state}", "strong")],
            *_listed("Fetches", fetches),
            *_listed("Feeds", feeds),
            line(Span("Filters  ", "strong"), joined(filters)),
        ]
    )


RUN_INFO = Command("run_info ri", "Show the run's number, fetches and feeds.", run_info)


def _save(context: Context, arguments: Arguments) -> Page:
    writer = DumpWriter(arguments.dir)
    writer.write(context.run)
    if (history := context.open_history()).tags:
        writer.write_history(context.run.session, history)
    opening = syntax.unsplit(["graphdbg", "open", str(writer.root)])
    return Page([line(f"Saved run #{context.run.number}. To look at it later: {opening}")])


SAVE = Command(
    "save",
    "Keep this run in a dump folder.",
    _save,
    [Operand("dir", "A new folder, or a dump root to add the run to.")],
    examples=["save nan-run"],
)

EXIT = Command(
    "exit quit",
    "Leave, and end a program that waits at this prompt, with status 1.",
    lambda context, arguments: Exit(),
)
