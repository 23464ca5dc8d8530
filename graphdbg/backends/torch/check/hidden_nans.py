"""Notices a NaN that an op turns into an integer or a truth value, where no result shows it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from graphdbg.backends.torch import private, tensors
from graphdbg.backends.torch.containers import leaves, tensors_of
from graphdbg.backends.torch.intercept.call_log.environment import EAGER
from graphdbg.backends.torch.replay.trace.events import Trace, tensors_in
from graphdbg.backends.torch.replay.trace.schemas import meaning_of_operator, operator_of
from graphdbg.backends.torch.replay.trace.versions import Value, values_in

_CASTS = ("_to_copy", "to", "copy_")


class Probe(NamedTuple):
    """A scalar that is NaN if what the op took held one."""

    name: str
    scalar: Any
    is_a_cast: bool
    """Then an infinity counts too."""
    is_a_target: bool = False
    """No gradient flows through it, as with a teacher's labels, so no loss would show the NaN."""


def probes_of(name: str, given: list[Any], results: list[Any], is_a_cast: bool) -> list[Probe]:
    """In a `private.Quiet` block."""
    last = results[-1] if results else None
    if last is None or last.is_floating_point() or last.is_complex():
        return []
    is_a_cast = is_a_cast and last.dtype is not torch.bool
    parts = (part for each in given for part in tensors.float_parts(each))
    return [
        Probe(name, tensors.probe(x) if is_a_cast else tensors.largest(x), is_a_cast) for x in parts
    ]


def holds_no_float(result: Any) -> bool:
    """Whether it is made of integers, truth values and text."""
    if isinstance(result, torch.Tensor):
        return not (result.is_floating_point() or result.is_complex())
    for _, each in leaves("", result):
        if isinstance(each, torch.Tensor):
            if not holds_no_float(each):
                return False
        elif np.asarray(each).dtype.kind in "fc":
            return False
    return bool(tensors_of(result)) or _is_an_answer(result)


def _is_an_answer(item: Any) -> bool:
    if isinstance(item, dict):
        item = list(item.values())
    if isinstance(item, list | tuple):
        return any(map(_is_an_answer, item))
    return isinstance(item, int | str | np.ndarray | np.generic)


class _Lookout(private.DispatchMode):
    def __init__(self, found: list[Probe]) -> None:
        super().__init__()
        self._found = found

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = private.call_op(op, args, kwargs or {})
        operator = operator_of(op)
        # `max` and `min` have a row for each overload, and are taken for the elementwise one.
        decides = meaning_of_operator(operator).op.decides or operator.name in ("max", "min")
        if decides and not private.is_fake():
            with private.Quiet():
                is_a_cast = operator.name in _CASTS
                self._found += probes_of(
                    operator.name, tensors_in(args), tensors_in(result), is_a_cast
                )
        return result


@contextmanager
def probing_inside(found: list[Probe]) -> Iterator[None]:
    """For a module that gives only integers. It costs about a quarter of a small module's time."""
    mode = _Lookout(found)
    private.DISPATCH_MODES.add(mode)
    try:
        with EAGER:
            yield
    finally:
        private.DISPATCH_MODES.remove(mode)


def loose_answers(trace: Trace) -> list[Value]:
    """The finite values that come from faults and that no op took: the program itself did."""
    events = [each for each in trace.events if values_in(each.outputs)]
    used = {value for event in events for value in values_in(event.arguments)}
    touched: set[Value] = set()
    found = []
    for event in events:
        if any(each.faults or each in touched for each in values_in(event.arguments)):
            made = values_in(event.outputs)
            touched.update(made)
            # Of values and their indices, a program often wants just one.
            found += [x for x in made if not x.faults] if used.isdisjoint(made) else []
    return found
