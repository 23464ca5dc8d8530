"""Finds an op that one run leaves out, or has replaced by an identity.

An identity counts as the tensor that it copies. So on the side that lacks the op, the first tensor
to differ is made by the next op, which is innocent.
"""

from collections.abc import Sequence

from graphdbg.analysis.compare.pairing import Pairing, has_the_same_name
from graphdbg.analysis.compare.tensors import Tensor
from graphdbg.analysis.elements import Operation
from graphdbg.model.graph import node_of
from graphdbg.model.modules import forward_pass
from graphdbg.model.run import Run


def are_left_out(ops: Sequence[Tensor], other: Tensor, pairing: Pairing) -> bool:
    """Whether `other`, the first op to differ on its side, is the one that follows `ops` here."""
    has_an_identity = len(ops) == 1 and ops[0].op != other.op and identity_before(other)
    return any(
        user.op == other.op and (has_an_identity or _are_counterparts(user, other, pairing))
        for each in ops
        for user in each.users
    )


def goes_around_an_op(run: Run, other: Run) -> bool:
    """Whether a node of both runs takes, in `run`, what the other first puts through an op."""
    nodes, theirs = run.graph.nodes, other.graph.nodes
    for name in forward_pass(other.graph):
        if name not in nodes:
            continue
        for ours, given in zip(nodes[name].inputs, theirs[name].inputs, strict=False):
            between = theirs.get(node_of(given))
            if between and between.name not in nodes and ours in between.inputs:
                return True
    return False


def _are_counterparts(ours: Tensor, theirs: Tensor, pairing: Pairing) -> bool:
    pairs = pairing.pairs
    if ours in pairs:
        return pairs[ours] is pairs.get(theirs)
    weights = [
        {pairs[x] for x in each.inputs if x.is_static and x.count > 1 and x in pairs}
        for each in (ours, theirs)
    ]
    return has_the_same_name(ours, theirs) or not weights[0].isdisjoint(weights[1])


def identity_before(op: Tensor) -> Tensor | None:
    """The identity through which an op takes an input that depends on a feed, if there is one."""
    run = op.run
    for source in (each for each in op.inputs if not each.is_static):
        for record in Operation(run, op.record).given:
            while record in source.copies:
                operation = Operation(run, record)
                given = next(each for each in operation.given)
                if operation.op == "identity" and given.shape == record.shape:
                    return Tensor(run, record, [source], operation.op, layouts=[record])
                record = given
    return None
