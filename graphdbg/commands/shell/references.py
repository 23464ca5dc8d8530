"""Finds the value that a typed name stands for, with its slice or between backticks."""

import re
from collections.abc import Container
from typing import Any

import numpy as np

from graphdbg.commands.shell import syntax
from graphdbg.commands.state.condition import evaluated
from graphdbg.commands.state.context import Context
from graphdbg.model.errors import GraphdbgError, UnknownNameError
from graphdbg.model.run import Run
from graphdbg.model.values import Array, as_array, gathered

_DEVICE = re.compile(r"^/job:[^/]+/replica:\d+/task:\d+/(?:device:)?\w+:\d+:")
_DEBUG_OP = re.compile(r":DebugIdentity$")


def name_and_slice(text: str, *known: Container[str]) -> tuple[str, str]:
    if any(text in names for names in known):  # a name may end in brackets of its own
        return text, ""
    return syntax.split_slice(text)


def sliced(array: Array, text: str) -> Array:
    try:
        return gathered(as_array(array[syntax.parse_index(text)])) if text else array
    except (IndexError, ValueError, OverflowError) as error:
        raise GraphdbgError(f"Cannot take {text} of the shape {array.shape}: {error}.") from None


def sliced_tensor(run: Run, text: str, iteration: int | None) -> tuple[str, Array]:
    """The full name and the value of `NAME[slice]`."""
    name, index = name_and_slice(text, run.by_name, run.graph.nodes, run.graph.aliases)
    record = run.record(name, iteration)
    return record.tensor_name + index, sliced(run.value(record), index)


def evaluate(context: Context, expression: str, iteration: int | None = None) -> Any:
    """The value of a Python expression in which tensors' names stand in backticks.

    `iteration` is for a tensor in a loop whose name does not choose one.
    """
    return evaluated(expression, lambda name: _referenced(context, name, iteration))


def _referenced(context: Context, text: str, iteration: int | None) -> Array:
    if context.stop.upcoming:
        for name in (text, f"{text}:0"):
            if name in context.stop.upcoming.feeds:
                return context.stop.upcoming.feeds[name].copy()  # the program's own array
    run = context.run
    try:
        return referenced_in(run, text, iteration)
    except UnknownNameError:
        if (number := in_the_history(context, text)) is None:
            raise
        return number


def in_the_history(context: Context, tag: str) -> Array | None:
    """This run's value of a number that only the history has, such as gradient_norm."""
    series = context.open_history().tags.get(tag, {}).get("")
    points = (x for x in series.points if x.step == context.run.number) if series else ()
    return next((np.array(each.value) for each in points if not each.spread), None)


def referenced_in(run: Run, text: str, iteration: int | None = None) -> Array:
    """The value of what stands between two backticks."""
    if text == "result" and len(run.fetches) == 1 and f"{text}:0" not in run.by_name:
        only = run.by_name.get(run.fetches[0], [])
        text = only[0].tensor_name if only and only[0].shape else text  # a scalar is in the history
    name, execution = name_and_slice(text, run.by_name, run.graph.nodes)
    name = _DEBUG_OP.sub("", _DEVICE.sub("", name))
    count = len(run.executions(name))
    if execution or count == 1:
        return run.tensor(name, syntax.whole_number(execution[1:-1]) if execution else 0)
    if iteration is None or iteration >= count:
        raise GraphdbgError(
            f"{name} ran {count} times. Choose one, from `{name}[0]` to `{name}[{count - 1}]`."
        )
    return run.tensor(name, iteration)
