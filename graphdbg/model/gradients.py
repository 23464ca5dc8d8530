"""Finds the gradient of each variable in a run, as the backward pass has left it."""

from collections import deque
from collections.abc import Container, Iterable, Iterator
from typing import TYPE_CHECKING

from graphdbg.model.graph import GRADIENT_SUFFIX, Kind
from graphdbg.model.modules import forward_pass, is_a_call
from graphdbg.model.ops import OPS, UNREAD, Op, Trait
from graphdbg.model.ordering import grouped, reachable

if TYPE_CHECKING:
    from graphdbg.model.run import Run, TensorRecord


class Gradients:
    def __init__(self, run: "Run") -> None:
        self._run, self._graph = run, run.graph
        self._forward = set(forward_pass(run.graph))
        self._verdicts: dict[int, bool | None] = {}
        """Whether a record is a gradient. None is for the zeros that a sum may begin from."""
        self._outputs = grouped((x[-1].node_name, x[-1]) for x in run.by_name.values())
        """The last execution of each output, by node."""

    def is_computed_with(self, variable: "TensorRecord") -> bool:
        """Whether the forward pass uses it, which is not so for an optimizer's state."""
        return bool(users_of(self._run, variable.node_name, self._forward))

    def of(self, variable: "TensorRecord") -> "TensorRecord | None":
        """The variable's gradient: the one that its update took, or else one of its shape."""
        writes = self._run.writes.get(variable.node_name)
        return self._behind(writes[-1]) if writes else self._of_its_users(variable)

    def _op(self, record: "TensorRecord") -> Op:
        return OPS["route"] if record.source else self._graph.meaning(record.node_name).op

    def _inputs(self, record: "TensorRecord") -> list["TensorRecord"]:
        """The inputs that have as many elements as the record."""
        given = self._run.inputs_of(record)
        if not record.source:
            roles = self._graph.meaning(record.node_name).roles
            given = [x for x, role in zip(given, roles, strict=False) if role != UNREAD]
        if len(given) > 1 and self._passes_each_on(record, given):
            given = [given[record.output_slot]]
        return [each for each in given if each and each.size == record.size]

    def _passes_each_on(self, record: "TensorRecord", given: list["TensorRecord | None"]) -> bool:
        outputs = (self._run.by_name.get(f"{record.node_name}:{k}") for k in range(len(given)))
        pairs = zip(outputs, given, strict=True)
        return all(x and y and x[0].shape == y.shape for x, y in pairs)

    def _is_a_gradient(self, record: "TensorRecord") -> bool:
        """Whether the backward pass made it, and it has since only been copied or added up."""
        pending, verdicts = [record], self._verdicts
        while pending:
            current = pending[-1]
            node, op = self._graph.nodes[current.node_name], self._op(current)
            given = self._inputs(current) if op.has(Trait.COPIES) or op.name == "add" else []
            if unknown := [each for each in given if each.order not in verdicts]:
                pending += unknown
                continue
            pending.pop()
            if node.kind is not Kind.OP:
                is_state = node.kind is not Kind.CONSTANT
                verdicts[current.order] = node.name.endswith(GRADIENT_SUFFIX) if is_state else None
            elif given and (op.name != "add" or not node.forward):
                found = {verdicts[each.order] for each in given} - {None}
                verdicts[current.order] = all(found) if found else bool(node.forward) or None
            else:
                is_filled = not node.forward and not self._inputs(current)
                is_filled = is_filled and node.name not in self._forward
                verdicts[current.order] = None if is_filled else node.forward is not None
        return bool(verdicts[record.order])

    def _behind(self, write: "TensorRecord") -> "TensorRecord | None":
        pending, seen = deque(self._inputs(write)), {write.order}
        while pending:
            record = pending.popleft()
            if record.order in seen or record.node_name in self._forward:
                continue
            seen.add(record.order)
            if record.shape == write.shape and self._is_a_gradient(record):
                return record
            if not self._graph.nodes[record.node_name].forward:
                pending += self._inputs(record)
        return None

    def _of_its_users(self, variable: "TensorRecord") -> "TensorRecord | None":
        graph = self._graph
        views = views_of(self._run, variable.node_name)
        users = views.union(*map(graph.recipients, views))
        made = (x for user in users for x in graph.gradient_nodes.get(user, ()))
        # An input's gradient may have the weight's shape too, but it flows on to other ops.
        found = [
            record
            for name in made
            for record in self._outputs.get(name, ())
            if record.shape == variable.shape and self._is_a_gradient(record)
        ]
        ends = sorted({x for each in found if (x := self._accumulated(each, users))})
        return self._choose(variable, ends)

    def _accumulated(self, record: "TensorRecord", users: set[str]) -> "TensorRecord | None":
        """Follows a gradient to its final total. None if it flows on into an earlier layer."""
        graph, run = self._graph, self._run
        while True:
            nodes = map(graph.nodes.__getitem__, graph.recipients(record.node_name))
            taking = [each for each in nodes if record.tensor_name in each.inputs]
            others = (x.name for x in taking if x.forward and x.forward.name not in users)
            if any(graph.meaning(name).op.name != "add" for name in others):
                return None
            later = (x for each in taking for x in run.by_name.get(f"{each.name}:0", ())[-1:])
            sums = [x for x in later if x.order > record.order and x.shape == record.shape]
            sums = list(filter(self._is_a_gradient, sums))
            if not sums:
                return record
            record = sums[0]

    def _choose(
        self, variable: "TensorRecord", ends: list["TensorRecord"]
    ) -> "TensorRecord | None":
        """Picks among gradients of one shape. An op gives them in the order of its variables."""
        if len(ends) < 2:
            return next(iter(ends), None)
        graph, run = self._graph, self._run
        user = graph.nodes[graph.recipients(variable.node_name)[0]]
        given = (run.by_name.get(name, [variable])[0] for name in user.inputs)
        alike = [x for x in given if x.shape == variable.shape]
        alike = [x for x in alike if graph.nodes[x.node_name].may_learn]
        if len(alike) < 2 or variable not in alike:
            return ends[-1]
        if len(alike) != len(ends):  # it could be another weight's gradient
            return None
        return sorted(ends, key=self._first_of)[alike.index(variable)]

    def _first_of(self, gradient: "TensorRecord") -> int:
        while self._op(gradient).has(Trait.COPIES) and (given := self._inputs(gradient)):
            gradient = given[-1]
        return gradient.order


def users_of(run: "Run", variable: str, forward: Container[str]) -> set[str]:
    """The first ops of the forward pass that take it, perhaps scaled or joined with others."""
    graph = run.graph

    def is_a_user(name: str) -> bool:
        return name in graph.gradient_nodes or name in forward

    def onward(name: str) -> Iterable[str]:
        node = graph.nodes[name]
        is_prepared = not (name in graph.backward or node.writes or is_a_call(node))
        return graph.recipients(name) if is_prepared and not is_a_user(name) else ()

    views = views_of(run, variable)
    direct = {x for view in views for x in graph.recipients(view)} - views
    return set(filter(is_a_user, direct)) or set(filter(is_a_user, reachable(direct, onward)))


def views_of(run: "Run", variable: str) -> set[str]:
    """The variable's node, and those that only read, cast or reshape it."""
    graph = run.graph

    def viewing(name: str) -> Iterator[str]:
        users = graph.recipients(name)
        copies = (each for each in users if graph.meaning(each).op.has(Trait.COPIES))
        return (each for each in copies if not graph.nodes[each].writes)

    return reachable([variable], viewing)
