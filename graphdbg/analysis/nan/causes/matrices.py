"""The causes that lie in a matrix. They serve an op that raised as well as a NaN."""

import numpy as np

from graphdbg.analysis.elements import Operation, value_of
from graphdbg.analysis.nan.causes.cause import Cause, Code
from graphdbg.analysis.nan.causes.facts import Facts
from graphdbg.analysis.nan.causes.remedies import ADD_JITTER

_LARGEST_DECOMPOSED = 1 << 22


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
