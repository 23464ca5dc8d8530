"""Splits a run's loss among the samples of its batch."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from graphdbg.analysis.elements import Operation, holds_floats, value_of
from graphdbg.analysis.samples import batches_of, sample_of
from graphdbg.model.graph import Kind
from graphdbg.model.ops import DIVISORS
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import Array

_MOST_OPS = 1000
_MOST_OPS_AFTER_FLATTENING = 8
_TOLERANCE = 0.02
_STANDS_OUT = 5.0


class Shares(NamedTuple):
    record: TensorRecord
    """The loss of each element, or the op that has folded them into one number."""
    batch: str | None
    """The feed whose rows the samples are."""
    shares: Array
    """Of the loss, by sample. They add up to 1."""
    first: int | None = None
    """Where they begin in the feed, if the loss is of only a part of it."""

    @property
    def outliers(self) -> list[int]:
        """The samples far above the rest, largest first, if they carry most of the loss."""
        shares = self.shares
        least = max(_STANDS_OUT * np.sort(shares)[(len(shares) - 1) // 2], shares.max() / 100)
        found = [int(k) for k in np.argsort(-shares, kind="stable") if shares[k] > least]
        return found if shares[found].sum() > 0.5 else []


def _is_scalar(record: TensorRecord) -> bool:
    return record.shape is not None and math.prod(record.shape) == 1


def _number(run: Run, record: TensorRecord) -> float:
    value = value_of(run, record) if _is_scalar(record) and holds_floats(record) else None
    return math.nan if value is None else float(value.real.item())


def _made_scalars(run: Run) -> list[TensorRecord]:
    """Those of the forward pass first."""
    graph = run.graph
    scalars = [x for x in run.with_values() if _is_scalar(x) and holds_floats(x)]
    made = [x for x in scalars if graph.nodes[x.node_name].kind is Kind.OP]
    return sorted(made, key=lambda each: each.node_name in graph.backward)


def scalar_equal_to(run: Run, number: float) -> TensorRecord | None:
    made = _made_scalars(run)
    for tolerance in (1e-6, 1e-4, _TOLERANCE):
        for record in made:
            if math.isclose(_number(run, record), number, rel_tol=tolerance):
                return record
    return None


def loss_record(run: Run, loss: float | None) -> TensorRecord | None:
    """Found by its value, since the history's tag need not be a tensor's name."""
    if loss is None:
        return None
    if found := scalar_equal_to(run, loss):
        return found
    # The losses of several micro-batches were added up.
    results = (x for x in _made_scalars(run) if x.tensor_name in run.fetches)
    return next((x for x in results if x.node_name not in run.graph.backward), None)


def shares_of(run: Run, loss: TensorRecord) -> Shares | None:
    """None if the way from the loss to its samples is not known, or its values were not kept."""
    operation = _folding(run, loss)
    found = operation and _terms(operation)
    if not found:
        return None
    record, terms, source, index = found
    if not np.isfinite(terms).all() or not terms.any():
        return None
    sample = sample_of(run, source, index)
    batches = batches_of(run)
    batches.sort(key=lambda each: not (sample and each.node_name == sample.batch))
    for batch in batches:
        for sums in _by_sample(np.abs(terms), (batch.shape or (0,))[0], sample and sample.number):
            return Shares(record, batch.node_name, sums / sums.sum())
    if not sample and (count := _rows_before_flattening(run, source)):
        terms = terms.reshape(count, -1)
    if len(terms) < 2:
        return None
    sums = np.abs(terms).reshape(len(terms), -1).sum(1)
    first = sample.number - _largest(terms)[0] if sample else -1
    if sample and 0 <= first <= (batches[0].shape or (0,))[0] - len(terms):
        return Shares(record, sample.batch, sums / sums.sum(), first)
    return Shares(record, None, sums / sums.sum())


def _rows_before_flattening(run: Run, record: TensorRecord) -> int | None:
    """For a batch that is no feed. A loss over tokens has merged its first two axes."""
    rows = (record.shape or (0,))[0]
    for _ in range(_MOST_OPS_AFTER_FLATTENING):
        operation = Operation(run, record)
        given = next((x for _, x in operation.read() if x.shape and holds_floats(x)), None)
        if given is None or not given.shape:
            return None
        if given.shape[0] != rows:
            is_merged = operation.op == "reshape" and math.prod(given.shape[:2]) == rows
            return given.shape[0] if is_merged else None
        if operation.meaning.op.takes_weights:
            return None
        record = given
    return None


def _by_sample(terms: Array, count: int, largest: int | None) -> Iterator[Array]:
    """For each layout of the batch in which the largest term lies in the right sample."""
    layouts = [np.moveaxis(terms, k, 0) for k, size in enumerate(terms.shape) if size == count]
    if len(terms) % count == 0:
        layouts += [
            terms.reshape(count, -1),
            terms.reshape(len(terms) // count, count, -1).swapaxes(0, 1),
        ]
    for layout in layouts:
        rows = layout.reshape(count, -1)
        if largest is None or rows[largest].max() == terms.max():
            yield rows.sum(1)


def _folding(run: Run, record: TensorRecord) -> Operation | None:
    """The op that made a number of many, along the largest part of each sum of numbers."""
    for _ in range(_MOST_OPS):
        operation = Operation(run, record)
        given = [
            each
            for k, each in operation.read()
            if holds_floats(each) and operation.roles[k] != DIVISORS.get(operation.op)
        ]
        if any(not _is_scalar(each) for each in given):
            return operation
        made = [x for x in given if run.graph.nodes[x.node_name].kind is Kind.OP]
        if not made:
            return None
        record = max(made, key=lambda each: np.nan_to_num(abs(_number(run, each))))
    return None


_Terms = tuple[TensorRecord, Array, TensorRecord, tuple[int, ...]]
"""What to show; the terms of the loss; and the tensor and index behind the largest term."""


def _terms(operation: Operation) -> _Terms | None:
    given = [x for _, x in operation.read() if holds_floats(x) and not _is_scalar(x)]
    values = [value_of(operation.run, each) for each in given[:2]]
    first, second = values[0], values[-1]
    if first is None or second is None or not first.size:
        return None
    if operation.op == "label_loss":
        return _label_terms(operation, given[0], first)
    if operation.op in ("sum", "mean", "norm", "extreme"):
        terms = np.square(first, dtype=float) if operation.op == "norm" else first.astype(float)
        return given[0], terms, given[0], _largest(terms)
    if len(given) < 2 or first.shape != second.shape:
        return None
    # A fused loss of predictions and targets is recognized by the number that it gave.
    total = _number(operation.run, operation.record)
    with np.errstate(all="ignore"):
        for terms in _usual_losses(first.astype(float), second.astype(float)):
            if any(math.isclose(x, total, rel_tol=_TOLERANCE) for x in (terms.mean(), terms.sum())):
                return operation.record, terms, given[0], _largest(terms)
    return None


def _largest(terms: Array) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(np.abs(terms).argmax(), terms.shape)))


def _usual_losses(x: Array, y: Array) -> Iterator[Array]:
    """Squared, absolute and Huber's error; binary cross-entropy of logits and of chances."""
    gap = np.abs(x - y)
    yield gap**2
    yield gap
    yield np.where(gap < 1, gap**2 / 2, gap - 0.5)
    yield np.logaddexp(0, x) - x * y
    yield -y * np.maximum(np.log(x), -100) - (1 - y) * np.maximum(np.log1p(-x), -100)


def _label_terms(operation: Operation, source: TensorRecord, scores: Array) -> _Terms | None:
    labels = value_of(operation.run, operation.operand("labels"))
    if labels is None or labels.dtype.kind not in "iu" or labels.ndim != scores.ndim - 1:
        return None
    axis = operation.setting("axes", -1) % scores.ndim
    counts = (labels != operation.setting("ignored")) & (labels >= 0)
    places = np.expand_dims(np.where(counts, labels, 0), axis)
    terms = -np.take_along_axis(scores, places, axis).squeeze(axis).astype(float)
    if scores.max() > 0:  # logits, and not yet the logarithms of chances
        terms += np.logaddexp.reduce(scores, axis)
    terms = np.where(counts, terms, 0)
    index = _largest(terms)
    return operation.record, terms, source, (*index[:axis], 0, *index[axis:])
