"""Finds a run's weights, and measures them, their gradients and updates, and the activations."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from graphdbg.analysis.elements import holds_floats, value_if_kept
from graphdbg.analysis.training import loss_scale_of
from graphdbg.model.gradients import users_of, views_of
from graphdbg.model.graph import BUFFER, TRAINABLE, Kind, scope_in_name
from graphdbg.model.modules import is_a_call
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import Array, Magnitude, chunks, magnitude, sum_of_squares

_MASK = -1e30
_PIECE = 1 << 16
"""Elements, few enough to stay in the processor's cache."""
_THREADS = 4


def activation(run: Run, record: TensorRecord) -> Magnitude | None:
    """Measures a tensor without its masks, or uses its statistics if the value was dropped."""
    if (value := value_if_kept(run, record)) is not None:
        return magnitude(value, _MASK)
    summary = run.summaries.get(record.order)
    if summary is None or summary.min is None or summary.max is None:
        return None
    rms = math.hypot(summary.mean or 0, summary.std or 0)
    return Magnitude(rms, summary.zero / (record.size or 1), max(-summary.min, summary.max))


@np.errstate(all="ignore")
def _norm(run: Run, record: TensorRecord, value: Array | None = None) -> float | None:
    value = value_if_kept(run, record) if value is None else value
    if value is not None:
        flat = value.T if value.flags.f_contiguous else value
        return math.sqrt(sum(sum_of_squares(piece) for _, piece in chunks(flat)))
    if record.order in run.non_finite:
        return math.nan
    found = activation(run, record)
    return found and found.rms * math.sqrt(record.size or 0)


@np.errstate(all="ignore")
def _distance(before: Array, after: Array) -> float:
    return math.sqrt(
        sum(sum_of_squares(y - x) for x, y in zip(_pieces(before), _pieces(after), strict=True))
    )


def _pieces(value: Array) -> Iterator[Array]:
    for _, chunk in chunks(value):
        for start in range(0, chunk.size, _PIECE):
            yield chunk[start : start + _PIECE]


def saturated_share(value: Array, limits: tuple[float, ...]) -> float:
    """The share of the elements that are within a hundredth of a limit."""
    counts = (np.count_nonzero(abs(x - limit) < 0.01) for _, x in chunks(value) for limit in limits)
    return sum(counts) / max(value.size, 1)


@dataclass
class Weight:
    record: TensorRecord
    scope: str
    user: str
    """The first op that computes with it."""
    is_trainable: bool | None
    """None where the framework does not say."""
    has_gradient: bool
    is_written: bool
    is_differentiated: bool
    """Whether the backward pass goes through an op that computes with it."""
    norm: float | None = None
    gradient: float | None = None
    update: float | None = None
    """These three are 2-norms, or None if a value was not kept. A loss scale is taken out."""

    @property
    def name(self) -> str:
        return self.record.node_name

    @property
    def is_reached(self) -> bool:
        """A sparse gradient has no tensor of the weight's shape, but its op has a gradient."""
        return self.has_gradient or self.is_differentiated


def weights_of(run: Run, forward: set[str]) -> list[Weight]:
    """The run's weights, in the order in which the forward pass uses them."""
    order = {name: k for k, name in enumerate(run.graph.nodes)}
    found = sorted(_found(run, forward, order), key=lambda each: order[each.user])
    layers = {each.scope for each in found if each.scope == each.name.rpartition("/")[0]}
    for each in found:  # an op may open a scope of its own in its layer's, as einsum does
        if (layer := each.name.rpartition("/")[0]) in layers and each.scope.startswith(f"{layer}/"):
            each.scope = layer
    with ThreadPoolExecutor(_THREADS) as pool:  # weights are most of a run's bytes
        list(pool.map(partial(_measure, run, loss_scale_of(run) or 1), found))
    return found


def _found(run: Run, forward: set[str], order: dict[str, int]) -> Iterator[Weight]:
    graph = run.graph
    for node in graph.nodes.values():
        records = run.by_name.get(f"{node.name}:0")
        if node.kind not in (Kind.VARIABLE, Kind.CONSTANT) or not records:
            continue
        if BUFFER in node.attrs:
            continue
        if not holds_floats(records[0]) or (node.kind is Kind.CONSTANT and not records[0].shape):
            continue
        users = {x for x in users_of(run, node.name, forward) if not is_a_call(graph.nodes[x])}
        is_trainable, has_gradient = node.attrs.get(TRAINABLE), node.name in run.gradients
        ops = [graph.meaning(x).op for x in users]
        is_a_table = len(records[0].shape or ()) == 2 and any(x.name == "index" for x in ops)
        is_a_factor = is_a_table or any(x.takes_weights for x in ops)
        is_written = node.name in run.writes
        is_a_statistic = is_trainable is False and is_written  # as a metric's total in Keras
        # By way of other ops, a vector may be only a scale, and a constant may be the dataset.
        if is_a_factor and (node.kind is Kind.CONSTANT or len(records[0].shape or ()) < 2):
            taking = (x for view in views_of(run, node.name) for x in graph.recipients(view))
            is_a_factor = not users.isdisjoint(taking)
        if users and (has_gradient or is_a_factor or not (is_trainable is None or is_a_statistic)):
            user = min(users, key=order.__getitem__)
            scope = graph.scope(user) or scope_in_name(node) or node.name
            is_differentiated = not users.isdisjoint(graph.gradient_nodes)
            yield Weight(
                records[0], scope, user, is_trainable, has_gradient, is_written, is_differentiated
            )


def _measure(run: Run, loss_scale: float, weight: Weight) -> None:
    before = value_if_kept(run, weight.record)
    weight.norm = _norm(run, weight.record, before)
    if weight.has_gradient:
        scaled = _norm(run, run.gradients[weight.name])
        weight.gradient = scaled and scaled / loss_scale
    if weight.is_written and before is not None:
        after = value_if_kept(run, run.writes[weight.name][-1])
        if after is not None and after.shape == before.shape:
            weight.update = _distance(before, after)
