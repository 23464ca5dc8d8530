"""Finds an op that one run leaves out or has replaced by an identity, or a view that is wrong.

An identity or a view counts as the tensor that it copies. So the first tensor to differ is made by
the next op, which is innocent.
"""

from collections.abc import Iterator, Sequence

from graphdbg.analysis.compare.errors import relative_error
from graphdbg.analysis.compare.pairing import Pairing, has_the_same_name
from graphdbg.analysis.compare.rounding import is_a_jump
from graphdbg.analysis.compare.tensors import Tensor
from graphdbg.analysis.elements import Operation, holds_floats
from graphdbg.model.run import TensorRecord

_MISPLACED = 0.5
"""The relative error beyond which two copies of one tensor must differ in their order."""


def are_left_out(ops: Sequence[Tensor], other: Tensor, pairing: Pairing) -> bool:
    """Whether `other`, the first op to differ on its side, is the one that follows `ops` here."""
    has_an_identity = len(ops) == 1 and ops[0].op != other.op and identity_before(other)
    return any(
        user.op == other.op and (has_an_identity or _are_counterparts(user, other, pairing))
        for each in ops
        for user in each.users
    )


def _are_counterparts(ours: Tensor, theirs: Tensor, pairing: Pairing) -> bool:
    pairs = pairing.pairs
    if ours in pairs:
        return pairs[ours] is pairs.get(theirs)
    weights = [
        {pairs[x] for x in each.inputs if x.is_static and x.count > 1 and x in pairs}
        for each in (ours, theirs)
    ]
    return has_the_same_name(ours, theirs) or not weights[0].isdisjoint(weights[1])


def _copies(source: Tensor, record: TensorRecord) -> list[Tensor]:
    """The views and casts on the way from a tensor to one of its copies, the latest first."""
    found = []
    while record in source.copies:
        operation = Operation(source.run, record)
        found.append(Tensor(source.run, record, [source], operation.op, layouts=[record]))
        record = operation.given[0]
    return found


def _ways_into(op: Tensor) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """For each input that depends on a feed: its tensor, and the copies by which it comes."""
    for record in Operation(op.run, op.record).given:
        for source in op.inputs:
            if not source.is_static and (record is source.record or record in source.copies):
                yield source, _copies(source, record)


def identity_before(op: Tensor) -> Tensor | None:
    """The identity through which an op takes an input that depends on a feed, if there is one."""
    copies = (each for _, way in _ways_into(op) for each in way if each.op == "identity")
    return next(
        (x for x in copies if Operation(x.run, x.record).given[0].shape == x.record.shape), None
    )


def wrong_views(a: Tensor, b: Tensor, pairing: Pairing) -> tuple[Tensor, Tensor] | None:
    """Where two like ops are given one tensor with its elements in different places."""
    ways = zip(_ways_into(a), _ways_into(b), strict=False)
    for (ours, left), (theirs, right) in ways:
        pair = pairing.pairs.get(ours)
        if a.op != b.op or pair is None or pair.b is not theirs or is_a_jump(pair):
            continue
        left, right = [*left, ours], [*right, theirs]
        x, y = left[0].record, right[0].record
        fits = x.size == y.size and (x.shape or ())[-2:] == (y.shape or ())[-2:]
        if fits and holds_floats(x) and holds_floats(y) and _gap(left[0], right[0]) > _MISPLACED:
            return _first_unlike(left, right) or a, _first_unlike(right, left) or b
    return None


def _gap(a: Tensor, b: Tensor) -> float:
    return relative_error(a.run.value(a.record), b.run.value(b.record))


def _first_unlike(way: Sequence[Tensor], other: Sequence[Tensor]) -> Tensor | None:
    """The earliest view whose shape and order of elements the other side never has."""
    for view in reversed(way[:-1]):
        alike = (each for each in other if each.record.shape == view.record.shape)
        if all(_gap(view, each) > _MISPLACED for each in alike):
            return view
    return None
