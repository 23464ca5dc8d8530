"""Follows a huge value back, along the largest operand of each op, to where it was ordinary."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from graphdbg.analysis.elements import Operation, holds_floats, value_of
from graphdbg.analysis.nan.because.links import BecauseLink, Mechanism
from graphdbg.analysis.nan.because.regions import Region
from graphdbg.model.graph import Kind, Node
from graphdbg.model.ops import OTHER, Trait
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import Array

_ORDINARY = 10.0
_LEAST_GROWTH = 8.0
_LEAST_RISE = 1.02
_MOST_OPS = 20_000
_MOST_SINGLED_OUT = 1 << 20
_SOURCES = {
    Kind.OP: (Mechanism.UNINITIALISED, "is uninitialised memory, which happened to hold {:.3g}"),
    Kind.VARIABLE: (Mechanism.WEIGHT, "already held a value as large as {:.3g} when the run began"),
    Kind.FEED: (Mechanism.FEED, "was fed a value as large as {:.3g}"),
    Kind.CONSTANT: (Mechanism.OTHER, "is a constant of {:.3g}"),
}


class _Stage(NamedTuple):
    record: TensorRecord
    size: float
    mask: Array | None
    """The one element, where the ops have told."""


def growth(region: Region) -> list[BecauseLink]:
    """`region` is the huge value, or the infinity that an op has made of huge ones."""
    run, size = region.run, abs(region.value)
    stage: _Stage | None = _Stage(region.record, size, region.mask)
    if not math.isfinite(size):
        mask = None if region.has(Trait.RESCALES) else region.mask
        stage = _largest_input(run, _Stage(region.record, math.inf, mask))
    chain: list[_Stage] = []
    while stage and len(chain) < _MOST_OPS:
        chain.append(stage)
        stage = _largest_input(run, stage) if stage.size > _ORDINARY else None
    if not chain or chain[0].size <= _ORDINARY:
        return []
    return [*_rise(run, chain), *_source(run, chain)]


def _stage(run: Run, record: TensorRecord, mask: Array | None) -> _Stage | None:
    value = value_of(run, record)
    if value is None:
        summary = run.summaries.get(record.order)
        if summary is None or summary.min is None or summary.max is None:
            return None
        return _Stage(record, max(-summary.min, summary.max), None)
    if not value.size:
        return None
    sizes = np.nan_to_num(np.abs(value), nan=0, posinf=0)
    place = int((sizes if mask is None else np.where(mask, sizes, -1)).argmax())
    single = None
    if value.size <= _MOST_SINGLED_OUT:
        single = np.zeros(value.shape, bool)
        single.flat[place] = True
    return _Stage(record, float(sizes.flat[place]), single)


def _largest_input(run: Run, stage: _Stage) -> _Stage | None:
    operation = Operation(run, stage.record)
    if operation.node.kind is not Kind.OP:
        return None
    found, is_known = [], operation.op != "unknown" and not stage.record.source
    is_reset = operation.has(Trait.RESCALES) and math.isfinite(stage.size)
    for k, given in operation.read():
        role = operation.roles[k]
        is_passed_over = role == operation.row.divisor or (role == OTHER and is_known)
        if is_passed_over or not holds_floats(given) or (role == "x" and is_reset):
            continue
        is_small = math.prod(given.shape or ()) <= _MOST_SINGLED_OUT
        mask = operation.sources(k, stage.mask) if is_small and stage.mask is not None else None
        if mask is None or mask.any():
            if (each := _stage(run, given, mask)) is None:
                return None  # an input that was not kept may be the largest
            found.append(each)
    if not found and operation.row.divisor:
        return _Stage(stage.record, 1.0, None)
    return max(found, key=lambda each: each.size, default=None)


def _rise(run: Run, chain: Sequence[_Stage]) -> list[BecauseLink]:
    top, bottom = chain[0].size, max(chain[-1].size, 1e-30)
    rises = [
        (later, earlier, math.log(later.size / max(earlier.size, 1)))
        for later, earlier in pairwise(chain)
        if later.size > _LEAST_RISE * max(earlier.size, 1)
    ]
    if top < _LEAST_GROWTH * bottom or not rises:
        return []
    later, earlier, steepest = max(rises, key=lambda each: each[2])
    by_place: Counter[Hashable] = Counter()
    for stage, _, rise in rises:
        by_place[_place(run, stage.record)] += rise  # type: ignore[assignment]
    place = by_place.most_common(1)[0][0]
    there = [stage.record for stage, _, _ in rises if _place(run, stage.record) == place]
    if len(there) < 3 and (len(rises) < 3 or steepest > 0.6 * sum(each[2] for each in rises)):
        return [BecauseLink(later.record, Mechanism.GROWTH, _jump(run, later, earlier))]
    way = _way(run, [stage.record for stage, _, _ in rises], there)
    what = f"is where the values grew, from {bottom:.3g} to {top:.3g} {way}"
    return [BecauseLink(there[0], Mechanism.GROWTH, what)]


def _place(run: Run, record: TensorRecord) -> Hashable:
    node = run.graph.nodes[record.node_name]
    return (node.location, node.library_location) if node.location else node.name


def _jump(run: Run, later: _Stage, earlier: _Stage) -> str:
    operation = Operation(run, later.record)
    if (role := operation.row.divisor) and later.mask is not None:
        divisors = Region(run, later.record, later.mask).sources(role)
        if divisors and divisors[0].values.size:
            small = divisors[0].value
            return f"gave a value of {later.size:.3g}, since its divisor is only {small:.3g}"
    return f"turned an input of size {earlier.size:.3g} into a result of size {later.size:.3g}"


def _way(run: Run, rises: Sequence[TensorRecord], at_one_place: Sequence[TensorRecord]) -> str:
    """Says over what the value grew: iterations, layers or ops. Records come latest first."""
    last, first = at_one_place[0], at_one_place[-1]
    if last.iteration != first.iteration:
        return f"over iterations {first.iteration} to {last.iteration}"
    scopes = [x for each in rises if (x := _scope(run.graph.nodes[each.node_name]))]
    for depth in range(min(len(scopes[0]), len(scopes[-1])) if scopes else 0):
        if scopes[0][depth] != scopes[-1][depth]:
            start, end = ("/".join(scopes[k][: depth + 1]) for k in (-1, 0))
            return f"through {start} to {end}"
    if len(at_one_place) > 2:
        return f"over {len(at_one_place):,} passes through this line"
    return f"over {len(rises):,} ops"


def _scope(node: Node) -> list[str]:
    name = node.forward.name if node.forward else node.name
    return list(filter(None, name.split("/")[:-1]))


def _source(run: Run, chain: Sequence[_Stage]) -> list[BecauseLink]:
    record, size, _ = chain[-1]
    kind = run.graph.nodes[record.node_name].kind
    is_allocated = run.graph.meaning(record.node_name).op.name == "allocate"
    # The report shows the origin's own inputs anyway.
    is_shown = len(chain) == 1 and kind in (Kind.FEED, Kind.CONSTANT)
    if size <= _ORDINARY or is_shown or (kind is Kind.OP and not is_allocated):
        return []
    mechanism, what = _SOURCES[kind]
    return [BecauseLink(record, mechanism, what.format(size))]
