"""`why`."""

from graphdbg.analysis.dumps import writers_in
from graphdbg.analysis.nan.caught import Cost, caught_fault
from graphdbg.analysis.nan.diagnosis import diagnose
from graphdbg.analysis.nan.report import Report
from graphdbg.commands.shell.command import Arguments, Command
from graphdbg.commands.shell.flags import number_flag, tensor_operand
from graphdbg.commands.state.context import Context
from graphdbg.model.errors import DumpError
from graphdbg.model.history import History
from graphdbg.model.run import TensorRecord
from graphdbg.text.page import Page, line
from graphdbg.text.report import full_report


def report_on(
    context: Context, start: TensorRecord | None = None, looks_earlier: bool = True
) -> Report:
    """Unless it `looks_earlier`, a variable that came in bad is an origin."""
    has_earlier = looks_earlier and context.source.has_dump
    earlier = writers_in(context.source.open_dump) if has_earlier else None
    try:
        history = context.open_history()
    except DumpError:  # it only adds a trend, and `tags` tells what is wrong with it
        history = History()
    run, ignored = context.run, context.stop.ignored
    diagnosis = diagnose(run, start, earlier, ignored)
    if start is None and not (diagnosis.origins or run.error):
        caught = caught_fault(run, ignored)
        if caught and caught.cost is not Cost.NOTHING:
            diagnosis = caught.diagnosis
    return Report(diagnosis, history)


def _why(context: Context, arguments: Arguments) -> Page:
    run, start = context.run, None
    if arguments.tensor is not None:
        records = run.executions(arguments.tensor)
        if arguments.number is not None:
            records = [run.record(arguments.tensor, arguments.number)]
        start = next((record for record in records if record.order in run.non_finite), None)
        if start is None:
            state = records[0].missing and f"has no value here: {records[0].missing}"
            return Page([line(f"{records[0].tensor_name} {state or 'is finite'}.")])
    report = report_on(context, start)
    origins = report.diagnosis.origins
    subject = origins[0].node.name if origins and origins[0].run is run else None
    return Page(full_report(report, lists_harmless=start is None), subject=subject)


WHY = Command(
    "why",
    "Name the node that made the run's NaN or infinity, and the cause; or explain a spike.",
    _why,
    [tensor_operand("Start from this tensor, not from the results.", "?")],
    [number_flag("-n --number", "Which execution; by default the first bad one.", "K")],
    ["why", "why g_loss/Neg"],
)
