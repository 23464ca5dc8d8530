"""A run's weights, each with its module and the sizes of its gradient and its update."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from graphdbg.analysis.elements import holds_floats, value_if_kept
from graphdbg.analysis.health import measures
from graphdbg.model.gradients import users_of, views_of
from graphdbg.model.graph import BUFFER, TRAINABLE, Kind, scope_in_name
from graphdbg.model.modules import is_a_call
from graphdbg.model.run import Run, TensorRecord

_THREADS = 4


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
    """Each of these three is a 2-norm, or None if a value was not kept."""

    @property
    def name(self) -> str:
        return self.record.node_name


def weights_of(run: Run, forward: set[str]) -> list[Weight]:
    """The run's weights, in the order in which the forward pass uses them."""
    order = {name: k for k, name in enumerate(run.graph.nodes)}
    found = sorted(_found(run, forward, order), key=lambda each: order[each.user])
    layers = {each.scope for each in found if each.scope == each.name.rpartition("/")[0]}
    for each in found:  # an op may open a scope of its own in its layer's, as einsum does
        if (layer := each.name.rpartition("/")[0]) in layers and each.scope.startswith(f"{layer}/"):
            each.scope = layer
    with ThreadPoolExecutor(_THREADS) as pool:  # weights are most of a run's bytes
        list(pool.map(partial(_measure, run), found))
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


def _measure(run: Run, weight: Weight) -> None:
    before = value_if_kept(run, weight.record)
    weight.norm = measures.norm(run, weight.record, before)
    if weight.has_gradient:
        weight.gradient = measures.norm(run, run.gradients[weight.name])
    if weight.is_written and before is not None:
        after = value_if_kept(run, run.writes[weight.name][-1])
        if after is not None and after.shape == before.shape:
            weight.update = measures.distance(before, after)
