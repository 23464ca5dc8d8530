"""Finds the values that Python code was looking at when it raised."""

from collections.abc import Sequence

from graphdbg.backends.shared.stacks import stack_at
from graphdbg.backends.torch.check.findings import MOST_QUESTIONS
from graphdbg.backends.torch.replay.trace.events import Trace
from graphdbg.backends.torch.replay.trace.versions import Event, Value, values_in
from graphdbg.model.graph import Stack
from graphdbg.model.run import names_a_fault

_ABOUT_VALUES = (AssertionError, ValueError, ArithmeticError, RuntimeError)
_LINES_AFTER_A_TEST = range(-5, 13)  # a statement may span lines, and a message takes some


def values_tested(error: BaseException, trace: Trace, inline: Sequence[Event]) -> Sequence[Value]:
    is_about_a_fault = names_a_fault(str(error))
    if not (is_about_a_fault or isinstance(error, _ABOUT_VALUES) or type(error) is Exception):
        return []
    # Such an op gives a Python value, as `item` and `bool` do.
    questions = [x for x in trace.events if x.operator and not x.outputs and values_in(x.arguments)]
    stack = stack_at(error)
    near = [
        x for x in (*questions[-MOST_QUESTIONS:], *inline) if _is_just_before(x.site.stack(), stack)
    ]
    if near or not is_about_a_fault:
        return [value for event in reversed(near) for value in values_in(event.arguments)]
    return [x for event in trace.events for x in values_in(event.outputs) if x.faults][-1:]


def _is_just_before(question: Stack, raised: Stack) -> bool:
    """In the innermost function that the two have in common."""
    lines = {(each.file, each.function): each.line for each in question}
    for frame in reversed(raised):
        if (line := lines.get((frame.file, frame.function))) is not None:
            return frame.line - line in _LINES_AFTER_A_TEST
    return False
