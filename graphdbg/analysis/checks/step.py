"""A step's forward pass, sorted by the part that each op plays: inputs, layers, heads, the loss."""

import math
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from graphdbg.analysis.elements import Operation, holds_floats, value_if_kept
from graphdbg.analysis.training import batch_of, loss_of
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.graph import BUFFER, Kind, node_of
from graphdbg.model.modules import is_a_call
from graphdbg.model.ops import UNREAD, Shape, Trait
from graphdbg.model.ordering import grouped, reachable
from graphdbg.model.probe import Probe, Values, WeightFacts
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import Array, widened

_MOST_FEATURES = 4096
"""They show which rows have moved as well as a whole vocabulary's scores would."""
_SHARD = re.compile(r"/shard_\d+/")
_LOOKUPS = ("index", "index_or_fill")
_FUSED_LAYERS = ("unknown", "attention")


class Input(NamedTuple):
    """A part of the batch that the model is given."""

    name: str
    content: TensorRecord
    """The tokens, or the features."""
    entry: TensorRecord
    """Its first form in floats, such as the tokens' embeddings. An experiment changes this."""
    shape: Shape
    """The entry's, with the content's axes first."""
    batch_axis: int | None


class Step:
    """Nothing is replayed until it is asked for."""

    def __init__(self, probe: Probe, shape: Hashable = None, number: int = 1) -> None:
        """It is the step of that `number` among those of its shape."""
        self.probe, self.shape, self.number = probe, shape, number
        self._operations: dict[TensorRecord, Operation] = {}
        self._fetched: dict[str, Array] = {}

    @cached_property
    def run(self) -> Run:
        return self.probe.forward()

    @cached_property
    def weights(self) -> Sequence[WeightFacts]:
        return self.probe.weights()

    def operation(self, record: TensorRecord) -> Operation:
        if record not in self._operations:
            self._operations[record] = Operation(self.run, record)
        return self._operations[record]

    # The graph.

    @cached_property
    def inputs_of(self) -> dict[str, list[str]]:
        """For each node, those whose values it reads."""
        graph = self.run.graph
        passed_on = grouped((x.node_name, x.source[0]) for x in self.run.records if x.source)
        found = {}
        for name, node in graph.nodes.items():
            pairs = zip(node.inputs, graph.meaning(name).roles, strict=False)
            read = [tensor for tensor, role in pairs if role != UNREAD]
            read = passed_on.get(name, read) if is_a_call(node) else read
            found[name] = list(dict.fromkeys(map(node_of, read)))
        return found

    @cached_property
    def users_of(self) -> dict[str, list[str]]:
        return grouped((x, name) for name, inputs in self.inputs_of.items() for x in inputs)

    def before(self, names: Iterable[str]) -> set[str]:
        """These nodes, and all that they are made from."""
        return reachable(names, lambda name: self.inputs_of.get(name, ()))

    def after(self, names: Iterable[str]) -> set[str]:
        return reachable(names, lambda name: self.users_of.get(name, ()))

    @cached_property
    def loss(self) -> TensorRecord | None:
        return loss_of(self.run)

    @cached_property
    def relevant(self) -> set[str]:
        """The nodes that the loss is made from. In an evaluation, all of them."""
        ends = [self.loss.node_name] if self.loss else self.run.graph.gradient_nodes
        return self.before(ends or self.inputs_of) & self.inputs_of.keys()

    @cached_property
    def operations(self) -> list[Operation]:
        """The first execution of each relevant tensor, in order."""
        firsts = (records[0] for records in self.run.by_name.values())
        return [self.operation(x) for x in firsts if x.node_name in self.relevant and x.size]

    def takers(self, record: TensorRecord) -> Iterator[Operation]:
        """The relevant ops that read it."""
        for name in self.users_of.get(record.node_name, ()):
            made = self.run.by_name.get(f"{name}:0")
            if made and name in self.relevant:
                yield self.operation(made[0])

    def is_in_a_loop(self, record: TensorRecord) -> bool:
        run = self.run
        return record.node_name in run.graph.repeats or len(run.by_name[record.tensor_name]) > 1

    def unviewed(self, record: TensorRecord) -> TensorRecord:
        """What it is a view or a copy of."""
        while (made := self.operation(record)).has(Trait.COPIES) and made.is_made and made.given:
            record = made.given[0]
        return record

    # The parts of the model.

    @cached_property
    def of_weights(self) -> set[str]:
        """The weights, and all that is computed from any."""
        run = self.run
        fed = {each.node_name for each in batch_of(run)}

        def is_a_weight(record: TensorRecord) -> bool:
            node = run.graph.nodes[record.node_name]
            is_an_argument = node.kind is Kind.FEED and bool(run.batch) and node.name not in fed
            is_a_variable = node.kind is Kind.VARIABLE and BUFFER not in node.attrs
            return holds_floats(record) and (
                is_a_variable or (is_an_argument and bool(record.shape))
            )

        firsts = (records[0] for records in run.by_name.values())
        return self.after(each.node_name for each in firsts if is_a_weight(each))

    @cached_property
    def inputs(self) -> list[Input]:
        """The model's main input first."""
        batch, found = batch_of(self.run), dict[TensorRecord, Input]()
        unfed: list[Input] = []
        for layer in self.operations:
            if layer.node.name not in self.of_weights or layer.record.output_slot:
                continue
            is_a_lookup = layer.op in _LOOKUPS
            data = [x for x in layer.given if x.shape and x.node_name not in self.of_weights]
            for given in data:
                earlier = reachable([given], lambda each: self.operation(each).given)
                source = max(earlier.intersection(batch), default=None)
                if source and source not in found:
                    own = self._own_part(source, earlier)
                    if made := self._input(own, given, layer.record, is_a_lookup, batch[source]):
                        found[source] = made
                elif not (source or unfed) and self._applies_a_matrix(layer):
                    made = self._input(self.unviewed(given), given, layer.record, is_a_lookup, None)
                    unfed += filter(None, [made])
        inputs = [found[each] for each in batch if each in found] or unfed
        return sorted(inputs, key=lambda each: len(each.content.shape or ()) < 2)

    @cached_property
    def is_sharded(self) -> bool:
        """Whether it runs on several devices, each with a part of the batch."""
        return any(_SHARD.search(name) for name in self.run.graph.nodes)

    def _own_part(self, source: TensorRecord, later: Iterable[TensorRecord]) -> TensorRecord:
        """Of one device, if the source has an axis for the devices."""
        parts = (
            x for x in later if x.shape == (source.shape or ())[1:] and _SHARD.search(x.node_name)
        )
        return min(parts, default=source)

    def _input(
        self,
        source: TensorRecord,
        given: TensorRecord,
        made: TensorRecord,
        is_a_lookup: bool,
        axis: int | None,
    ) -> Input | None:
        """`given` is what a layer has taken of the source, and `made` is its result."""
        content = entry = source
        if is_a_lookup:
            content, entry = given, made
        elif not holds_floats(source):
            entry = given
        shape, leading = entry.shape or (), source.shape or ()
        if entry is not source and len(shape) == 2 and shape[0] == source.size:
            shape = (*leading, shape[1])  # it was flattened for the lookup
        is_a_mask = source.dtype == "bool" or "mask" in source.node_name
        is_repeated = len(self.run.by_name[entry.tensor_name]) > 1
        if is_a_mask or is_repeated or not (holds_floats(entry) and shape and entry.size):
            return None
        keeps_its_axis = axis is not None and shape[: axis + 1] == leading[: axis + 1]
        return Input(source.node_name, content, entry, shape, axis if keeps_its_axis else None)

    @cached_property
    def varying(self) -> set[str]:
        """What is computed from the inputs."""
        return self.after(x.node_name for each in self.inputs for x in (each.content, each.entry))

    def _applies_a_matrix(self, operation: Operation) -> bool:
        can_apply = operation.row.takes_weights or operation.op in (*_LOOKUPS, *_FUSED_LAYERS)
        matrices = (x for x in operation.given if len(x.shape or ()) >= 2)
        return can_apply and any(x.node_name in self.of_weights for x in matrices)

    @cached_property
    def layers(self) -> list[Operation]:
        """The ops that apply a matrix of weights to what comes from the inputs."""
        fixed = self.of_weights - self.varying
        return [
            each
            for each in self.operations
            if each.node.name in self.varying and not each.record.output_slot
            if self._applies_a_matrix(each)
            if any(x.node_name in fixed and len(x.shape or ()) >= 2 for x in each.given)
        ]

    @cached_property
    def inside(self) -> set[str]:
        """The nodes whose results go into a layer."""
        return self.before(x for each in self.layers for x in self.inputs_of[each.node.name])

    @cached_property
    def heads(self) -> list[TensorRecord]:
        """The results of the last layers, which are the model's outputs."""
        last = [each.record for each in self.layers if each.node.name not in self.inside]
        # A decoder's output may go into its own next round.
        return last or [each.record for each in self.layers[-1:]]

    @property
    def has_a_model(self) -> bool:
        """False too if no check has had a look at its run."""
        return bool(vars(self).get("heads"))

    @cached_property
    def after_heads(self) -> list[Operation]:
        """The ops between the heads and the loss, and the loss."""
        names = self.after(x for each in self.heads for x in self.users_of.get(each.node_name, ()))
        return [each for each in self.operations if each.node.name in names]

    @cached_property
    def data(self) -> list[TensorRecord]:
        """The tensors that no weight has a part in, such as tokens, masks and labels."""
        records = (each.record for each in self.operations)
        found = [x for x in (*batch_of(self.run), *records) if x.node_name not in self.of_weights]
        return [each for each in dict.fromkeys(found) if each.shape and each.size]

    # Values.

    def values(self, records: Iterable[TensorRecord]) -> dict[TensorRecord, Array]:
        """Of those that can be had. It takes a replay if the run has not kept them."""
        found = {x: value_if_kept(self.run, x) for x in records}
        lacking = {x.tensor_name for x, y in found.items() if y is None} - self._fetched.keys()
        if lacking:
            self._fetched |= {x: y[0] for x, y in self.probe.values({}, lacking).items()}
        pairs = (
            (x, self._fetched.get(x.tensor_name) if y is None else y) for x, y in found.items()
        )
        return {record: widened(value) for record, value in pairs if value is not None}

    def value(self, record: TensorRecord) -> Array:
        if (value := self.values([record]).get(record)) is None:
            raise GraphdbgError(f"the value of {record.tensor_name} could not be kept")
        return value

    def replayed(
        self, replaced: Values, records: Iterable[TensorRecord]
    ) -> dict[TensorRecord, Array]:
        """A loop's executions are stacked. Of a very wide tensor it gives the first features."""
        wanted = {each.tensor_name: each for each in records}
        found = self.probe.values(replaced, wanted, _MOST_FEATURES)
        return {
            wanted[name]: widened(np.stack(values) if len(values) > 1 else values[0])
            for name, values in found.items()
            if len({each.shape for each in values}) == 1
        }


def rows_of(record: TensorRecord) -> int:
    """How many vectors it holds, if its last axis is that of the features."""
    shape = record.shape or ()
    return math.prod(shape[:-1] if len(shape) > 1 else shape)
