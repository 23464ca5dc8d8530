"""Follows a NaN that an op has turned into an ordinary number, to see if it spoils a result."""

import heapq
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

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
from graphdbg.model.ordering import reachable
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import Array

_Elements = Array | None
"""A mask of a record's elements, or None if they could not be followed."""


class _Decision(NamedTuple):
    operation: Operation
    k: int
    given: TensorRecord
    elements: Array | None
    """Of `given`."""


def wrong_answers(run: Run, results: Sequence[TensorRecord]) -> Iterator[Symptom]:
    """In the order of execution, and each only when it is asked for."""
    search = _Search(run, results)
    for given, group in groupby(search.decisions(), lambda each: each.given):
        found = [(each.operation, search.symptom_of(each)) for each in group]
        for operation, symptom in found:
            if symptom and not (operation.op == "compare" and given in search.avoided):
                yield symptom


class _Search:
    def __init__(self, run: Run, results: Sequence[TensorRecord]) -> None:
        self._run, self._results = run, results
        self._cleared: dict[tuple[bool, int], Array] = {}
        """The elements that have turned out to reach no result, so that none is followed twice.
        They go by place, and by whether a comparison had spoilt them."""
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

    def decisions(self) -> Iterator[_Decision]:
        run = self._run
        are_integers = not any(map(holds_floats, self._results))
        for given in (run.records[order] for order in run.non_finite):
            for operation in self._users(given):
                places = [k for k, each in operation.read() if each is given]
                if places and self._decides(operation, given, are_integers):
                    value, bad = value_of(run, given), None
                    if value is not None and not operation.has(Trait.CONVERTS):
                        bad = np.asarray(np.isnan(value))
                    yield _Decision(operation, places[0], given, bad)

    def _decides(self, operation: Operation, given: TensorRecord, are_integers: bool) -> bool:
        made, op = operation.record, operation.op
        if made.source or self._run.graph.nodes[made.node_name].forward:
            return False
        if DROPS_NAN in operation.meaning.settings:
            return self._has_nan(given) and not self._has_nan(made)
        if op == "clamp":  # some kernels clamp a NaN to a bound, which then becomes a pixel
            return are_integers and self._has_nan(given) and not self._has_nan(made)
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
            for user in self._users(each)
        )

    def symptom_of(self, decision: _Decision) -> Symptom | None:
        """Follows the decided elements forward, in the order of execution."""
        run, first = self._run, decision.operation.record
        is_a_comparison = decision.operation.op == "compare"
        spoilt = {first.order: self._decided(decision)}
        doubtful: set[int] = set()
        pending, seen = [first.order], {first.order}
        while pending:
            order = heapq.heappop(pending)
            if order != first.order:
                operation = Operation(run, run.records[order])
                if operation.op == "is_bad" or all(x.order not in spoilt for x in operation.given):
                    continue
                if is_a_comparison and self._drops_a_nan(operation):
                    self.avoided.add(decision.given)
                    return None
                mask = _spoilt_in(operation, spoilt)
                if mask is not None and not mask.any():
                    continue
                spoilt[order] = mask
                if mask is None and _may_be_masked(operation, spoilt, doubtful):
                    doubtful.add(order)
            if not self._is_cleared((is_a_comparison, order), spoilt[order]):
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
        is_certain = result.order not in doubtful
        given, elements = decision.given, decision.elements
        return Symptom(given, Harm.WRONG_ANSWER, elements, first, result, is_certain)

    def _decided(self, decision: _Decision) -> _Elements:
        """The elements of a decision that its bad input has spoilt."""
        run, given, made = self._run, decision.given, decision.operation.record
        elements = bad_elements(run, given) if decision.elements is None else decision.elements
        is_all_bad = run.non_finite[given.order].total == given.size
        if elements is None and (is_all_bad or made.size == 1) and can_be_followed(made):
            return np.ones(made.shape or (), bool)
        return _carried(decision.operation, decision.k, elements)

    def _is_cleared(self, key: tuple[bool, int], mask: _Elements) -> bool:
        cleared = self._cleared.get(key)
        return cleared is not None and mask is not None and not (mask & ~cleared).any()

    def _drops_a_nan(self, operation: Operation) -> bool:
        took_one = any(self._has_nan(each) for each in operation.given)
        made = operation.record
        return took_one and holds_floats(made) and not self._has_nan(made)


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
            zero = zero | (value == 0)
    return zero
