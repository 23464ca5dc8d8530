"""The causes that lie in labels or in a matrix. They serve an op that raised as well as a NaN."""

from itertools import pairwise

import numpy as np

from graphdbg.analysis.elements import Operation, holds_floats, value_of
from graphdbg.analysis.nan.causes.cause import Cause, Code
from graphdbg.analysis.nan.causes.facts import Facts
from graphdbg.analysis.nan.causes.remedies import ADD_JITTER
from graphdbg.model.values import Array

_SKIP = "skip batches that have no label, and look for truncation or padding that removed them"
_LARGEST_DECOMPOSED = 1 << 22


def _labels(operation: Operation) -> Array | None:
    record = operation.operand("labels")
    is_sparse = record is not None and not holds_floats(record)
    return value_of(operation.run, record) if is_sparse else None


def every_label_ignored(operation: Operation) -> Cause | None:
    labels, ignored = _labels(operation), operation.setting("ignored")
    if labels is None or ignored is None or not labels.size or (labels != ignored).any():
        return None
    text = f"every label is ignored ({ignored}), so the loss is a mean of nothing (0/0)"
    return Cause(Code.TOO_FEW_ELEMENTS, text, _SKIP)


def label_out_of_range(operation: Operation) -> Cause | None:
    labels, scores = _labels(operation), operation.operand("x")
    if labels is None or scores is None or not scores.shape:
        return None
    classes = scores.shape[operation.setting("axes", -1)]
    ignored = operation.setting("ignored")
    strays = labels[((labels < 0) | (labels >= classes)) & (labels != ignored)]
    if not strays.size:
        return None
    return Cause(
        Code.OUT_OF_RANGE,
        f"the label {strays[0]} is out of range: there are {classes} classes, 0 to {classes - 1}",
        "number the labels from 0, with an output for each class; or have the loss ignore this one",
    )


def unalignable_target(operation: Operation) -> Cause | None:
    labels, frames = _labels(operation), operation.setting("frames")
    lengths = operation.setting("lengths")
    if labels is None or frames is None or lengths is None:
        return None
    frames, lengths = np.ravel(frames), np.ravel(lengths)
    starts = np.cumsum([0, *lengths])
    for sample, (available, length) in enumerate(zip(frames, lengths, strict=False)):
        target = (labels[sample] if labels.ndim == 2 else labels[starts[sample] :])[:length]
        repeats = sum(first == second for first, second in pairwise(target))
        if length + repeats > available:
            blanks = f", with a blank between each of {repeats} repeats," if repeats else ""
            return Cause(
                Code.UNALIGNABLE,
                f"the CTC target of sample {sample} cannot be aligned: its {length} labels{blanks} "
                f"need {length + repeats} frames, and there are {available}",
                "drop such samples, have the loss count them as zero, or downsample the input less",
            )
    return None


def not_positive_definite(operation: Operation) -> Cause | None:
    matrix, least = value_of(operation.run, operation.operand("x")), ""
    if matrix is not None and 0 < matrix.size <= _LARGEST_DECOMPOSED:
        if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2]:
            return None
        if np.isfinite(matrix).all():
            least = f", as its smallest eigenvalue is {np.linalg.eigvalsh(matrix).min():.3g}"
    return Cause(Code.BAD_MATRIX, f"the matrix is not positive definite{least}", ADD_JITTER)


def singular_matrix(operation: Operation) -> Cause | None:
    shape = (x := operation.operand("x")) and x.shape
    is_square = shape and len(shape) > 1 and shape[-1] == shape[-2]
    made = operation.record.shape is not None
    message = operation.run.error.message if operation.run.error else ""
    is_singular = made or "invertible" in message or "singular" in message
    cause = Cause(Code.BAD_MATRIX, "the matrix is singular", ADD_JITTER)
    return cause if is_square and is_singular else None


def repeated_values(facts: Facts) -> Cause | None:
    """The gradient of a decomposition divides by the gaps between its values."""
    run, forward = facts.origin.run, facts.origin.node.forward
    if forward is None or forward.name not in run.graph.nodes:
        return None
    if (meaning := run.graph.meaning(forward.name)).op.name != "spectrum":
        return None
    slot = meaning.settings["values"]
    values = value_of(run, run.seen_by(facts.origin.record.order, f"{forward.name}:{slot}"))
    if values is None or not values.ndim:
        return None
    ordered = np.sort(values, -1)
    repeated = ordered[..., 1:][np.diff(ordered) == 0]
    if not repeated.size:
        return None
    return Cause(
        Code.BAD_MATRIX,
        f"the gradient of {forward.op_type} is undefined at repeated singular values or "
        f"eigenvalues, and {repeated[0]:.6g} is repeated",
        "add a little noise to the matrix, or use only the values and not the vectors",
    )
