"""Follows a NaN that an op has turned into an ordinary number, to see if it spoils a result."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np

from graphdbg.analysis.elements import Operation, can_be_followed, holds_floats, value_of
from graphdbg.analysis.nan.symptoms.symptom import Harm, Symptom
from graphdbg.model.ops import OTHER, Flow
from graphdbg.model.ordering import reachable
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import Array

_MOST_DECISIONS = 64
_ON_PURPOSE = ("is_bad", "replace_bad")


class _Decision(NamedTuple):
    operation: Operation
    k: int
    given: TensorRecord
    elements: Array | None
    """Of `given`."""


def wrong_answers(run: Run, results: Sequence[TensorRecord]) -> list[Symptom]:
    """The first alone, since in a loop each later one follows from it."""
    search, places = _Search(run), {each.order for each in results}
    decisions = islice(search.decisions(results), _MOST_DECISIONS)
    for _, group in groupby(decisions, lambda each: each.given):
        spoilt = [(each, search.result_spoilt_by(each, places)) for each in group]
        for (operation, _, given, elements), result in spoilt:
            if result and not (operation.op == "compare" and given in search.avoided):
                return [Symptom(given, Harm.WRONG_ANSWER, elements, operation.record, result)]
    return []


class _Search:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.avoided: set[TensorRecord] = set()
        """The tensors whose NaNs the program leaves out by comparing them."""

    def _users(self, record: TensorRecord) -> Iterator[Operation]:
        for order in self._users_of.get(record.order, ()):
            yield Operation(self._run, self._run.records[order])

    @cached_property
    def _users_of(self) -> dict[int, list[int]]:
        run, users = self._run, dict[int, list[int]]()
        for record in run.records[min(run.non_finite) :]:
            for given in filter(None, run.inputs_of(record)):
                users.setdefault(given.order, []).append(record.order)
        return users

    def _has_nan(self, record: TensorRecord) -> bool:
        counts = self._run.non_finite.get(record.order)
        return bool(counts and counts.nan)

    def decisions(self, results: Sequence[TensorRecord]) -> Iterator[_Decision]:
        run = self._run
        are_integers = not any(map(holds_floats, results))
        for given in (run.records[order] for order in run.non_finite):
            for operation in self._users(given):
                places = [k for k, each in operation.read() if each is given]
                if places and self._decides(operation, given, are_integers):
                    value = value_of(run, given)
                    is_cast = operation.op in ("cast", "assign")
                    bad = None if value is None or is_cast else np.asarray(np.isnan(value))
                    yield _Decision(operation, places[0], given, bad)

    def _decides(self, operation: Operation, given: TensorRecord, are_integers: bool) -> bool:
        made, op = operation.record, operation.op
        if made.source or self._run.graph.nodes[made.node_name].forward:
            return False
        if op == "clamp":  # some kernels make a bound of a NaN, on the way to an image, say
            return are_integers and self._has_nan(given) and not self._has_nan(made)
        if not operation.meaning.op.decides or (holds_floats(made) and op != "choose"):
            return False
        if op in ("cast", "assign"):  # no integer stands for an infinity either
            return made.dtype != "bool" or self._has_nan(given)
        if op == "compare" and self._is_a_test(operation):
            return False
        return self._has_nan(given) and not (op in ("compare", "sort") and self._is_known(given))

    def _is_a_test(self, operation: Operation) -> bool:
        """`x != x`, or `abs(x) < inf`."""
        given = [each for _, each in operation.read()]
        faults = (self._run.non_finite.get(each.order) for each in given if not each.shape)
        return (len(given) == 2 and given[0] is given[1]) or any(x and x.inf for x in faults)

    def _is_known(self, record: TensorRecord) -> bool:
        """Whether the program tests for this NaN, or replaces it."""

        def earlier(each: TensorRecord) -> list[TensorRecord]:
            operation = Operation(self._run, each)
            is_a_copy = not operation.meaning.op.makes_faults or operation.op == "cast"
            return [x for _, x in operation.read() if is_a_copy and self._has_nan(x)]

        return any(
            user.op in _ON_PURPOSE or (user.op == "compare" and self._is_a_test(user))
            for each in reachable([record], earlier)
            for user in self._users(each)
        )

    def result_spoilt_by(self, decision: _Decision, results: set[int]) -> TensorRecord | None:
        run, first = self._run, decision.operation.record
        elements = decision.elements
        if elements is None and (value := value_of(run, decision.given)) is not None:
            elements = np.asarray(~np.isfinite(value))
        spoilt = {first.order: _carried(decision.operation, decision.k, elements)}
        later = reachable([first.order], lambda order: self._users_of.get(order, ()))
        for order in sorted(later - {first.order}):
            operation = Operation(run, run.records[order])
            given = [(k, spoilt[x.order]) for k, x in operation.read() if x.order in spoilt]
            if not given or operation.op == "is_bad":
                continue
            if decision.operation.op == "compare" and self._drops_a_nan(operation):
                self.avoided.add(decision.given)
                return None
            masks = [_carried(operation, k, each) for k, each in given]
            known = [each for each in masks if each is not None]
            mask = np.asarray(np.logical_or.reduce(known)) if len(known) == len(masks) else None
            if mask is not None and operation.op in ("mul", "both"):
                mask = mask & ~_zeroed(operation, spoilt)
            if mask is None or mask.any():
                spoilt[order] = mask
        return next((run.records[order] for order in spoilt if order in results), None)

    def _drops_a_nan(self, operation: Operation) -> bool:
        took_one = any(self._has_nan(each) for _, each in operation.read())
        made = operation.record
        return took_one and holds_floats(made) and not self._has_nan(made)


def _carried(operation: Operation, k: int, elements: Array | None) -> Array | None:
    """The elements of the output that depend on these of an input. None stands for all."""
    made = operation.record
    if elements is None or not can_be_followed(made):
        return None
    shape = made.shape or ()
    is_index = operation.flow is Flow.INDEX and operation.roles[k] == OTHER
    if is_index and shape[: elements.ndim] == elements.shape:  # a lookup in a table
        ones = (1,) * (len(shape) - elements.ndim)
        return np.broadcast_to(elements.reshape(elements.shape + ones), shape)
    return np.asarray(operation.follow(k, elements, np.ones(shape, bool)).effect)


def _zeroed(operation: Operation, spoilt: dict[int, Array | None]) -> Array:
    """Where a sound factor is zero, the other one does not matter."""
    zero = np.zeros(operation.record.shape or (), bool)
    for k, each in operation.read():
        if each.order not in spoilt and (value := operation.spread(k)) is not None:
            zero = zero | (value == 0)
    return zero
