"""Notices a NaN that an op turns into an integer or a truth value, where no result shows it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from graphdbg.backends.rules.hidden_nans import Hidden, element_of_dtype, hidden_by
from graphdbg.backends.torch import private, tensors
from graphdbg.backends.torch.check.candidates import Candidate, Purpose
from graphdbg.backends.torch.containers import leaves, tensors_in
from graphdbg.backends.torch.intercept.call_log.environment import EAGER
from graphdbg.backends.torch.intercept.function_traits import Traits
from graphdbg.backends.torch.replay.trace.events import Trace
from graphdbg.backends.torch.replay.trace.schemas import meaning_of_operator, operator_of
from graphdbg.backends.torch.replay.trace.versions import Value, values_in
from graphdbg.model.ops import OPS, Op


def _probes(name: str, op: Op, given: Any, result: Any) -> list[Candidate]:
    """For each float that the op took, a scalar that shows what the op may have hidden."""
    results = tensors_in(result)
    if not results or results[-1].is_floating_point() or results[-1].is_complex():
        return []
    hidden = hidden_by(op, element_of_dtype(str(results[-1].dtype)))
    probe = tensors.magnitude if Hidden.INFINITY in hidden else tensors.largest
    parts = (part for each in tensors_in(given) for part in tensors.float_parts(each))
    return [Candidate(Purpose.DECIDED, probe(each), name, hidden=hidden) for each in parts]


def probes_of_call(traits: Traits, args: Any, result: Any) -> list[Candidate]:
    """A torch function may be many ops. If it makes integers of floats, one of those decides."""
    return _probes(traits.name, OPS["cast" if traits.is_a_cast else "compare"], args, result)


def holds_no_float(result: Any) -> bool:
    """Whether it is made of integers, truth values and text."""
    if isinstance(result, torch.Tensor):
        return not (result.is_floating_point() or result.is_complex())
    for _, each in leaves("", result, is_a_result=True):
        if isinstance(each, torch.Tensor):
            if not holds_no_float(each):
                return False
        elif np.asarray(each).dtype.kind in "fc":
            return False
    return bool(tensors_in(result)) or _is_an_answer(result)


def _is_an_answer(item: Any) -> bool:
    if isinstance(item, dict):
        item = list(item.values())
    if isinstance(item, list | tuple):
        return any(map(_is_an_answer, item))
    return isinstance(item, int | str | np.ndarray | np.generic)


class _Prober(private.DispatchMode):
    def __init__(self, take: Callable[[list[Candidate]], None]) -> None:
        super().__init__()
        self._take = take

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = private.call_op(op, args, kwargs or {})
        operator = operator_of(op)
        # `max` and `min` have a row for each overload, and are taken for the elementwise one.
        is_an_extreme = operator.name in ("max", "min")
        meant = OPS["extreme"] if is_an_extreme else meaning_of_operator(operator).op
        if meant.decides and not private.is_fake():
            with private.Quiet():
                self._take(_probes(operator.name, meant, args, result))
        return result


@contextmanager
def probing_inside(take: Callable[[list[Candidate]], None]) -> Iterator[None]:
    """For a module that gives only integers. It costs about a quarter of a small module's time."""
    mode = _Prober(take)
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
