"""A run's batch, and which of its axes counts the samples."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from graphdbg.analysis.elements import Operation, holds_floats
from graphdbg.analysis.samples.following import Spans, followed_back
from graphdbg.analysis.training import batch_of
from graphdbg.model.gradients import users_of
from graphdbg.model.modules import forward_pass
from graphdbg.model.ordering import reachable
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import Array


class Numbering(NamedTuple):
    """The place of some elements along an axis of the batch."""

    name: str | None
    """Of the feed that people think of as the batch. None if the batch is no feed."""
    axis: int
    size: int
    numbers: Array


class Batch:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._fed = batch_of(run)

    def numberings(self, spans: Spans) -> list[Numbering]:
        """The samples that these elements belong to, or nothing if that is not known.

        There are two answers if nothing tells whether a batch of sequences is time-first.
        """
        found = followed_back(self._run, spans, self._fed)
        if found is None and not self._fed:
            found = followed_back(self._run, spans, self._model_input)
        if found is None:
            return []
        shape = found.record.shape or ()
        along = ((axis, found.along(axis)) for axis in self.axes(found.record))
        return [
            Numbering(self._name(found.record, axis), axis, shape[axis], numbers)
            for axis, numbers in along
            if numbers is not None
        ]

    def axes(self, record: TensorRecord) -> list[int]:
        """Those that may count the samples, in a tensor of the batch."""
        shape, reported = record.shape or (), self._fed.get(record)
        if reported is not None:
            return [reported % len(shape)]
        tensors = list(self._fed or [record])
        # Only sequences are ever time-first: tokens, or vectors. Each tensor has all the samples.
        may_be_time_first = (
            len(shape) > 1
            and any(len(x.shape or ()) == (3 if holds_floats(x) else 2) for x in tensors)
            and all(shape[1] in (x.shape or ())[:2] for x in tensors)
            and (record, 1) not in self._time_axes
        )
        if not may_be_time_first:
            return [0] if shape and shape[0] > 1 else []
        is_time_first = (record, 0) in self._time_axes or any(
            shape[0] not in (each.shape or ())[:2] for each in tensors
        )
        return [axis for axis in ([1] if is_time_first else [0, 1]) if shape[axis] > 1]

    def _name(self, record: TensorRecord, axis: int) -> str | None:
        """The nearest feed is often a mask or the labels, but the batch is known by its input."""
        size = (record.shape or ())[axis]
        alike = (x for x in self._fed if (x.shape or ())[axis : axis + 1] == (size,))
        return next((x.node_name for x in alike if x is record or axis in self.axes(x)), None)

    @cached_property
    def _time_axes(self) -> set[tuple[TensorRecord, int]]:
        """Of the batch's tensors, as shown by the first layer that mixes along a sequence."""
        run, tensors = self._run, list(self._fed or self._model_input)
        for name in forward_pass(run.graph):
            for record in run.by_name.get(f"{name}:0", ())[:1]:
                ends = _ends_of_a_sequence(Operation(run, record))
                found = ends and followed_back(run, ends, tensors)
                if found and len(shape := found.record.shape or ()) > 1:
                    first, last = np.transpose(np.unravel_index(found.ends[0], shape))
                    if len(axes := np.flatnonzero(first[:2] != last[:2])) == 1:
                        return self._alike(tensors, shape, int(axes[0]))
                if ends:
                    return set()
        return set()

    @staticmethod
    def _alike(
        tensors: list[TensorRecord], shape: tuple[int, ...], axis: int
    ) -> set[tuple[TensorRecord, int]]:
        """The tensors with as many samples in the same place, whatever their length."""
        other = 1 - axis
        sequences = (each for each in tensors if len(each.shape or ()) > 1)
        return {(x, axis) for x in sequences if (x.shape or ())[other] == shape[other]}

    @cached_property
    def _model_input(self) -> list[TensorRecord]:
        """For a batch that is no feed: what the first layer is given, before it is flattened."""
        run, graph = self._run, self._run.graph
        weights = [name for name, node in graph.nodes.items() if node.may_learn]
        forward = set(forward_pass(graph))
        users = {user for name in weights for user in users_of(run, name, forward)}
        of_weights = reachable(weights, graph.recipients)
        for record in (each for each in run.records if each.node_name in users):
            for _, given in Operation(run, record).read():
                if given.shape and given.node_name not in of_weights:
                    return [_unflattened(run, given)]
        return []


def _unflattened(run: Run, record: TensorRecord) -> TensorRecord:
    while (operation := Operation(run, record)).op == "reshape":
        given = operation.operand("x")
        if given is None or len(given.shape or ()) < len(record.shape or ()):
            break
        record = given
    return record


def _ends_of_a_sequence(operation: Operation) -> Spans | None:
    """Two elements of one sample, for a layer that is known to mix what lies between them."""
    shape = operation.record.shape or ()
    if len(shape) < 3 or 0 in shape:
        return None
    is_attention = operation.op == "softmax" and shape[-1] == shape[-2]
    if (axis := operation.setting("time_axis")) is not None:
        axes = [axis]
    elif is_attention or operation.op == "attention":
        axes = [len(shape) - 2, len(shape) - 1]
    elif operation.op == "convolution":
        axes = list(range(1, len(shape)))
    else:
        return None
    last = [size - 1 if axis in axes else 0 for axis, size in enumerate(shape)]
    return Spans.of_elements(operation.record, np.array([0, np.ravel_multi_index(last, shape)]))


def sample_text(run: Run, record: TensorRecord, index: tuple[int, ...]) -> str:
    """Where in the batch an element comes from, such as `sample 5 of x`. Empty if not known."""
    place = np.ravel_multi_index(index, record.shape or ())
    found = Batch(run).numberings(Spans.of_elements(record, np.array([place])))
    if not found or found[0].name is None:
        return ""
    if len(found) == 1:
        return f"sample {found[0].numbers[0]} of {found[0].name}"
    return f"{found[0].name}[{found[0].numbers[0]}, {found[1].numbers[0]}]"


def sample_at(run: Run, record: TensorRecord, index: tuple[int, ...]) -> int | None:
    """For a tensor that has come from outside the graph."""
    axes = Batch(run).axes(record) if index else []
    return index[axes[0]] if len(axes) == 1 else None
