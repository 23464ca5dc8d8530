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
        """The axes that may count the samples, in a tensor of the batch."""
        shape, reported = record.shape or (), self._fed.get(record)
        if reported is not None:
            return [reported % len(shape)]
        tensors = list(self._fed or [record])
        # Every tensor of the batch has all the samples, on one of its first two axes.
        long = [axis for axis, size in enumerate(shape[:2]) if size > 1]
        shared = [k for k in long if all(shape[k] in (x.shape or ())[:2] for x in tensors)]
        # Only sequences are ever time-first: of tokens, or of vectors.
        has_sequences = any(len(x.shape or ()) == (3 if holds_floats(x) else 2) for x in tensors)
        if not has_sequences or 1 not in shared:
            return [0] if 0 in long else []
        return [axis for axis in shared if axis != self._time_axis]

    def _name(self, record: TensorRecord, axis: int) -> str | None:
        """The feed to name: the model's input, even if the search ended at a mask or the labels."""
        size = (record.shape or ())[axis]
        alike = (x for x in self._fed if (x.shape or ())[axis : axis + 1] == (size,))
        return next((x.node_name for x in alike if x is record or axis in self.axes(x)), None)

    @cached_property
    def _time_axis(self) -> int | None:
        """The batch's axis of time, as shown by the first layer that mixes along a sequence."""
        run = self._run
        made = (x for name in forward_pass(run.graph) for x in run.by_name.get(f"{name}:0", ())[:1])
        ends = next(filter(None, (_ends_of_a_sequence(Operation(run, x)) for x in made)), None)
        found = ends and followed_back(run, ends, self._fed or self._model_input)
        if found is None:
            return None
        index = np.unravel_index(found.ends[0], found.record.shape or ())
        apart = [axis for axis, (first, last) in enumerate(index[:2]) if first != last]
        return apart[0] if len(apart) == 1 else None

    @cached_property
    def _model_input(self) -> list[TensorRecord]:
        """For a batch that is no feed: what the first layer is given, before it is flattened."""
        run, graph = self._run, self._run.graph
        weights = [name for name, node in graph.nodes.items() if node.may_learn]
        forward = set(forward_pass(graph))
        users = {user for name in weights for user in users_of(run, name, forward)}
        of_weights = reachable(weights, graph.recipients)
        for record in (each for each in run.records if each.node_name in users):
            for given in Operation(run, record).given:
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
    """The sample that an element belongs to, in a tensor from outside the graph."""
    axes = Batch(run).axes(record) if index else []
    return index[axes[0]] if len(axes) == 1 else None
