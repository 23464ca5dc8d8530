"""Follows a NaN that an op has turned into an ordinary number, to see if it spoils a result."""

import heapq
from collections.abc import Iterator, Sequence

import numpy as np

from graphdbg.analysis.elements import (
    Operation,
    bad_elements,
    can_be_followed,
    holds_floats,
    value_of,
)
from graphdbg.analysis.nan.symptoms.symptom import Harm, Symptom
from graphdbg.model.ops import DROPS_NAN, OTHER, Flow, Trait
from graphdbg.model.ordering import grouped, reachable
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import Array

_Elements = Array | None
"""A mask of a record's elements, or None if they could not be followed."""


def wrong_answers(run: Run, results: Sequence[TensorRecord]) -> Iterator[Symptom]:
    """Finds each answer that a bad value decided, lazily and in the order of execution."""
    search = _Search(run, results)
    for given in (run.records[order] for order in run.non_finite):
        decisions = (each for each in search.users(given) if search.decides(each, given))
        found = [(each.op, search.symptom_of(each, given)) for each in decisions]
        for op, symptom in found:
            if symptom and not (op == "compare" and given in search.avoided):
                yield symptom


class _Search:
    def __init__(self, run: Run, results: Sequence[TensorRecord]) -> None:
        self._run, self._results = run, results
        self._are_integers = not any(map(holds_floats, results))
        later = run.records[min(run.non_finite) :]
        self._users_of = grouped((x.order, y.order) for y in later for x in run.inputs_of(y) if x)
        self._cleared: dict[tuple[bool, int], Array] = {}
        """The elements that have turned out to reach no result, so that none is followed twice.
        They go by place, and by whether a comparison had spoilt them."""
        self.avoided: set[TensorRecord] = set()
        """The tensors whose NaNs the program leaves out by comparing them."""

    def users(self, record: TensorRecord) -> Iterator[Operation]:
        for order in self._users_of.get(record.order, ()):
            yield Operation(self._run, self._run.records[order])

    def _has_nan(self, record: TensorRecord) -> bool:
        counts = self._run.non_finite.get(record.order)
        return bool(counts and counts.nan)

    def decides(self, operation: Operation, given: TensorRecord) -> bool:
        made, op = operation.record, operation.op
        if made.source or operation.node.forward or given not in operation.given:
            return False
        if DROPS_NAN in operation.meaning.settings:
            return self._has_nan(given) and not self._has_nan(made)
        if op == "clamp":  # some kernels clamp a NaN to a bound, which then becomes a pixel
            return self._are_integers and self._has_nan(given) and not self._has_nan(made)
        if not operation.row.decides or (holds_floats(made) and op != "choose"):
            return False
        if operation.has(Trait.CONVERTS):  # no integer stands for an infinity either
            return made.dtype != "bool" or self._has_nan(given)
        if operation.is_a_test or not self._has_nan(given):
            return False
        return not (operation.has(Trait.ORDERS) and self._is_known(given))

    def _is_known(self, record: TensorRecord) -> bool:
        """Whether the program tests for this NaN, or replaces it."""

        def earlier(each: TensorRecord) -> list[TensorRecord]:
            operation = Operation(self._run, each)
            is_a_copy = not operation.row.makes_faults or operation.has(Trait.CONVERTS)
            return [x for x in operation.given if is_a_copy and self._has_nan(x)]

        return any(
            user.has(Trait.HANDLES_FAULTS) or user.is_a_test
            for each in reachable([record], earlier)
            for user in self.users(each)
        )

    def symptom_of(self, decision: Operation, given: TensorRecord) -> Symptom | None:
        """Follows the decided elements forward, in the order of execution."""
        run, first, is_a_comparison = self._run, decision.record, decision.op == "compare"
        value = None if decision.has(Trait.CONVERTS) else value_of(run, given)
        nans = None if value is None else np.asarray(np.isnan(value))
        spoilt = {first.order: _decided(decision, given, nans)}
        doubtful: set[int] = set()
        pending, seen = [first.order], {first.order}
        while pending:
            order = heapq.heappop(pending)
            if order != first.order:
                operation = Operation(run, run.records[order])
                if operation.op == "is_bad" or all(x.order not in spoilt for x in operation.given):
                    continue
                if is_a_comparison and self._drops_a_nan(operation):
                    self.avoided.add(given)
                    return None
                mask = _spoilt_in(operation, spoilt)
                if mask is not None and not mask.any():
                    continue
                spoilt[order] = mask
                if mask is None and _may_be_masked(operation, spoilt, doubtful):
                    doubtful.add(order)
            mask, cleared = spoilt[order], self._cleared.get((is_a_comparison, order))
            if mask is None or cleared is None or (mask & ~cleared).any():
                for user in set(self._users_of.get(order, ())) - seen:
                    seen.add(user)
                    heapq.heappush(pending, user)
        reached = sorted(each for each in self._results if each.order in spoilt)
        if not reached:
            for order, mask in spoilt.items():
                if mask is not None:
                    key = (is_a_comparison, order)
                    self._cleared[key] = mask | self._cleared.get(key, False)
            return None
        result = min(reached, key=lambda each: each.order in doubtful)
        return Symptom(given, Harm.WRONG_ANSWER, nans, first, result, result.order not in doubtful)

    def _drops_a_nan(self, operation: Operation) -> bool:
        took_one = any(self._has_nan(each) for each in operation.given)
        made = operation.record
        return took_one and holds_floats(made) and not self._has_nan(made)


def _decided(decision: Operation, given: TensorRecord, nans: Array | None) -> _Elements:
    """The elements of a decision that its bad input has spoilt."""
    run, made = decision.run, decision.record
    elements = bad_elements(run, given) if nans is None else nans
    is_all_bad = run.non_finite[given.order].total == given.size
    if elements is None and (is_all_bad or made.size == 1) and can_be_followed(made):
        return np.ones(made.shape or (), bool)
    return _carried(decision, next(k for k, each in decision.read() if each is given), elements)


def _spoilt_in(operation: Operation, spoilt: dict[int, _Elements]) -> _Elements:
    given = [(k, spoilt[x.order]) for k, x in operation.read() if x.order in spoilt]
    masks = [_carried(operation, k, each) for k, each in given]
    known = [each for each in masks if each is not None]
    if len(known) < len(masks):
        return None
    mask = np.asarray(np.logical_or.reduce(known))
    is_a_product = operation.has(Trait.MULTIPLIES) and operation.flow is Flow.ELEMENTWISE
    return np.asarray(mask & ~_zeroed(operation, spoilt)) if is_a_product else mask


def _may_be_masked(operation: Operation, spoilt: dict[int, _Elements], doubtful: set[int]) -> bool:
    """For elements that could not be followed: whether every way here leads through a mask."""
    given = [(k, each) for k, each in operation.read() if each.order in spoilt]
    if operation.has(Trait.MASKS) and any(operation.roles[k] != OTHER for k, _ in given):
        return True
    if operation.has(Trait.MULTIPLIES) and can_be_followed(operation.record):
        return bool(_zeroed(operation, spoilt).any()) or doubtful >= {x.order for _, x in given}
    return all(each.order in doubtful for _, each in given)


def _carried(operation: Operation, k: int, elements: _Elements) -> _Elements:
    """The elements of the output that depend on these of an input."""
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
            zero = zero | ((value == 0) & ~_compares_a_nan(operation, k, each))
    return zero


def _compares_a_nan(operation: Operation, k: int, factor: TensorRecord) -> Array:
    """Where a factor is false only because of a NaN, and so is no sound zero."""
    maker = Operation(operation.run, factor)
    nans = np.zeros(factor.shape or (), bool)
    if maker.op == "compare" and not maker.is_a_test:
        for value in (maker.spread(place) for place, _ in maker.read()):
            nans = nans if value is None else nans | np.isnan(value)
    return nans.reshape(operation.lined_up(k))
