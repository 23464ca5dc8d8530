"""Splits a run's loss among the samples of its batch."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from graphdbg.analysis.elements import Operation, holds_floats, value_of
from graphdbg.analysis.samples.batch import Batch, Numbering
from graphdbg.analysis.samples.following import Spans
from graphdbg.analysis.training import number_in
from graphdbg.model.graph import Kind
from graphdbg.model.ops import Trait
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import Array

_TOLERANCE = 0.02
_STANDS_OUT = 5.0


class Shares(NamedTuple):
    record: TensorRecord
    """The loss of each element, or the op that has folded them into one number."""
    batch: str | None
    """The feed that holds the samples."""
    size: int
    """The number of samples in the batch."""
    shares: dict[int, float]
    """Of the loss, for each sample that has a part in it. They add up to 1."""
    is_by_column: bool = False
    """They go by the batch's second axis, which counts the samples only if it is time-first."""

    @property
    def outliers(self) -> list[int]:
        """The samples far above the rest, largest first, if they carry most of the loss."""
        sizes = sorted(self.shares.values())
        least = max(_STANDS_OUT * sizes[(len(sizes) - 1) // 2], sizes[-1] / 100)
        found = [sample for sample, share in self.shares.items() if share > least]
        found.sort(key=lambda sample: -self.shares[sample])
        return found if sum(self.shares[sample] for sample in found) > 0.5 else []


class _Terms(NamedTuple):
    record: TensorRecord
    """What to show."""
    values: Array
    sources: list[tuple[TensorRecord, Array]]
    """Tensors that the terms were made from, each with a flat place for every term."""


def shares_of(run: Run, loss: TensorRecord) -> list[Shares]:
    """Nothing if the terms of the loss cannot be followed back to the batch.

    Where either of two axes may count the samples, it gives the one on which the loss is the more
    concentrated, or both if they are even.
    """
    operation = _folding(run, loss)
    terms = operation and _terms(operation)
    if not terms or not np.isfinite(terms.values).all() or not terms.values.any():
        return []
    # The axes after the second are taken together, which keeps the work small for images.
    rows = math.prod(terms.values.shape[:2])
    sizes, batch = np.abs(terms.values).reshape(rows, -1).sum(1), Batch(run)
    for source, places in terms.sources:
        ends = places.reshape(rows, -1)[:, [0, -1]].T
        if numberings := batch.numberings(Spans(source, ends)):
            found = [_shares(terms.record, sizes, x, x is not numberings[0]) for x in numberings]
            found = [each for each in found if len(each.shares) > 1]
            fewest = min((len(x.outliers) for x in found if x.outliers), default=0)
            return [x for x in found if len(x.outliers) == fewest] if fewest else found[:1]
    return []


def _shares(record: TensorRecord, sizes: Array, numbering: Numbering, is_second: bool) -> Shares:
    sums = np.bincount(numbering.numbers, sizes) / sizes.sum()
    shares = {int(sample): float(sums[sample]) for sample in np.unique(numbering.numbers)}
    return Shares(record, numbering.name, numbering.size, shares, is_second)


def _folding(run: Run, record: TensorRecord) -> Operation | None:
    """The op that made a number of many, along the largest part of each sum of numbers."""
    while True:
        operation = Operation(run, record)
        terms = (x for k, x in operation.read() if operation.roles[k] != operation.row.divisor)
        given = list(filter(holds_floats, terms))
        if any(each.size != 1 for each in given):
            return operation
        made = [x for x in given if run.graph.nodes[x.node_name].kind is Kind.OP]
        if not made:
            return None
        record = max(made, key=lambda each: np.nan_to_num(abs(number_in(run, each))))


def _terms(operation: Operation) -> _Terms | None:
    given = [x for x in operation.given if holds_floats(x) and x.size != 1]
    values = [value_of(operation.run, each) for each in given[:2]]
    first, second = values[0], values[-1]
    if first is None or second is None or not first.size:
        return None
    if operation.op == "label_loss":
        return _label_terms(operation, given[0], first)
    places = np.arange(first.size)
    if operation.has(Trait.FOLDS):
        terms = np.square(first, dtype=float) if operation.op == "norm" else first.astype(float)
        return _Terms(given[0], terms, [(given[0], places)])
    if len(given) < 2 or first.shape != second.shape:
        return None
    # A fused loss of predictions and targets is recognized by the number that it gave.
    total = number_in(operation.run, operation.record)
    with np.errstate(all="ignore"):
        for terms in _usual_losses(first.astype(float), second.astype(float)):
            if any(math.isclose(x, total, rel_tol=_TOLERANCE) for x in (terms.mean(), terms.sum())):
                return _Terms(operation.record, terms, [(each, places) for each in given[:2]])
    return None


def _usual_losses(x: Array, y: Array) -> Iterator[Array]:
    """Squared, absolute and Huber's error; binary cross-entropy of logits and of chances."""
    gap = np.abs(x - y)
    yield gap**2
    yield gap
    yield np.where(gap < 1, gap**2 / 2, gap - 0.5)
    yield np.logaddexp(0, x) - x * y
    yield -y * np.maximum(np.log(x), -100) - (1 - y) * np.maximum(np.log1p(-x), -100)


def _label_terms(operation: Operation, source: TensorRecord, scores: Array) -> _Terms | None:
    given = operation.operand("labels")
    labels = value_of(operation.run, given)
    if given is None or labels is None:
        return None
    if labels.dtype.kind not in "iu" or labels.ndim != scores.ndim - 1:
        return None
    axis = operation.setting("axes", -1) % scores.ndim
    counts = (labels != operation.setting("ignored")) & (labels >= 0)
    places = np.expand_dims(np.where(counts, labels, 0), axis)
    terms = -np.take_along_axis(scores, places, axis).squeeze(axis).astype(float)
    if scores.max() > 0:  # logits, and not yet the logarithms of chances
        terms += np.logaddexp.reduce(scores, axis)
    weights = value_of(operation.run, operation.operand("weight"))
    if weights is not None and weights.shape == (scores.shape[axis],):
        terms *= weights[places.squeeze(axis)]
    grid = np.indices(labels.shape, sparse=True)
    index = np.broadcast_arrays(*grid[:axis], 0, *grid[axis:])
    sources = [(given, np.arange(labels.size)), (source, np.ravel_multi_index(index, scores.shape))]
    return _Terms(operation.record, np.where(counts, terms, 0), sources)
