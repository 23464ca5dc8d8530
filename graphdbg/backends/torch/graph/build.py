"""Turns a trace into a graph and its records."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import takewhile
from typing import Any

import numpy as np
from torch.nn import Parameter

from graphdbg.backends.shared.names import UniqueNames
from graphdbg.backends.shared.stacks import graph_with_sources
from graphdbg.backends.torch import private, tensors
from graphdbg.backends.torch.graph.loops import LoopDetector
from graphdbg.backends.torch.graph.names import Names
from graphdbg.backends.torch.integrations import layers
from graphdbg.backends.torch.ops import COLLECTIVE_NAMESPACES, INDEXED_AXES, TRANSLATION
from graphdbg.backends.torch.replay.trace.events import Trace
from graphdbg.backends.torch.replay.trace.sites import OpSite
from graphdbg.backends.torch.replay.trace.versions import Event, Value, left_to_us, values_in
from graphdbg.model.attributes import plain
from graphdbg.model.graph import (
    BUFFER,
    MODULE,
    REPEATS,
    TRAINABLE,
    WRITE_ONLY,
    Forward,
    Kind,
    Node,
    Owner,
    Schema,
    Stack,
)
from graphdbg.model.run import Run, TensorRecord, Timing
from graphdbg.model.values import Array, count_non_finite

_LITERALS = frozenset(["full", "full_like", "new_full", "scalar_tensor", "lift_fresh"])
_OF_LISTS = ("_foreach_", "_fused_", "_amp_foreach_")


class Description:
    def __init__(
        self,
        trace: Trace,
        names: Names,
        feeds: Mapping[Value, str],
        state: Mapping[Value, Any],
        called: Mapping[Value, str],
    ) -> None:
        """`state` gives the tensor for the last value written to each lasting one.

        An op whose result is `called` something by the program gets that name.
        """
        self._own_names = called
        self.names_of: dict[Value, str] = {}
        self.nodes_of: dict[Event, str] = {}
        self.timings: list[Timing] = []
        self.literals: dict[str, tuple[Event, int]] = {}
        """The numbers that stand for tensors, each with its op and its place there."""
        self._trace = trace
        self._names = names
        self._feeds = feeds
        self._state = state
        self._written = set(map(id, state.values()))
        self._nodes: list[Node] = []
        self._records: list[TensorRecord] = []
        self._contents: list[Value | Array] = []
        self._unique = UniqueNames().take
        self._variables: dict[int, str] = {}
        self._sent: list[Value] = []
        """To the latest collective."""
        self._forwards: dict[int, Forward] = {}
        self._callers: dict[int, tuple[Any, ...]] = {}
        self._repeats = LoopDetector()
        self._stack = cache(OpSite.stack)
        self._scope = cache(names.scope)
        self._module = cache(names.innermost)
        self._layer = cache(layers.innermost_layer)
        for event in trace.events:
            if event.operator:
                self._add_op(event)
            else:
                self._add_given(event)

    def to_run(self, fetches: Sequence[Value], notes: Iterable[str]) -> Run:
        """Every value must have been checked."""
        contents = self._contents
        ours = left_to_us(each for each in contents if isinstance(each, Value))

        @cache
        def load(order: int) -> Array:
            content = contents[order]
            if not isinstance(content, Value):
                return content
            return tensors.to_host(content.tensor, content in ours)

        faults = (x.faults if isinstance(x, Value) else count_non_finite(x) for x in contents)
        values = [(k, each) for k, each in enumerate(contents) if isinstance(each, Value)]
        return Run(
            graph_with_sources(self._nodes, TRANSLATION),
            self._records,
            load,
            fetches=tuple(dict.fromkeys(self.names_of[value] for value in fetches)),
            feeds={
                self.names_of[value]: load(k)
                for k, value in values
                if value in self._feeds and not value.missing
            },
            notes=tuple(dict.fromkeys(notes)),
            counted={k: counts for k, counts in enumerate(faults) if counts},
            summaries={k: value.summary for k, value in values if value.missing and value.summary},
        )

    def _add_given(self, event: Event) -> None:
        """A tensor from outside, or a view of what writes through other views have changed."""
        (value,) = event.outputs
        tensor: Any = self._names.real(self._trace.memory.outside.get(value))
        known = self._names.tensors.get(id(tensor))
        schema = Schema()
        if event.arguments:
            name, op_type, kind = (
                self._own_names.get(value) or f"{self._scope(self._chain(event.site))}updated",
                "updated",
                Kind.OP,
            )
        elif value in self._feeds:
            name, op_type, kind = self._feeds[value], "argument", Kind.FEED
        elif not known and event.site.passes_through(private.COLLECTIVES_FILE, depth=8):
            # Waiting for a collective may copy from a buffer that no op has made.
            name, op_type, kind, schema = "received", "received", Kind.OP, Schema("c10d")
        elif known or id(tensor) in self._written or tensor.requires_grad:
            op_type = (
                "parameter" if tensor.requires_grad or isinstance(tensor, Parameter) else "buffer"
            )
            name, kind = known or self._names.others.get(id(tensor), op_type), Kind.VARIABLE
        else:
            name, op_type, kind = (
                self._names.others.get(id(tensor), "tensor"),
                "tensor",
                Kind.CONSTANT,
            )
        name = self._variables[id(tensor)] = self._unique(name)
        given = self._sent if op_type == "received" else event.arguments
        inputs = tuple(self.names_of[each] for each in given)
        attrs: dict[str, Any] = {TRAINABLE: tensor.requires_grad} if op_type == "parameter" else {}
        attrs |= {BUFFER: True} if op_type == "buffer" else {}
        stack = self._stack(event.site)
        may_repeat = event.arguments and event.site.modules
        if may_repeat and (first := self._repeats.first(name, event, [value], None)):
            attrs[REPEATS] = first
        aliases = self._names.second_names.get(id(tensor), ())
        self._nodes.append(
            Node(name, op_type, inputs, (), kind, "", attrs, stack, None, aliases, schema=schema)
        )
        self._record(name, 0, value, None)

    def _add_op(self, event: Event) -> None:
        assert event.operator and event.autograd
        op_type, (differentiated, number) = event.operator.name, event.autograd
        is_backward = differentiated is not None
        if not event.outputs and not values_in(event.arguments):
            return  # the profiler's marks
        if event.operator.namespace in COLLECTIVE_NAMESPACES:
            self._sent = values_in(event.arguments)
        forward = None if differentiated is None else self._forwards.get(differentiated)
        scope = self._scope(self._chain(event.site))
        if is_backward:
            scope = f"backward/{forward.name}/" if forward else "backward/"
        elif not scope and event.site.is_in_optimizer:
            scope = "optimizer/"
        stack = self._stack(event.site)
        if forward and _is_own_gradient(stack):
            forward = forward._replace(stack=())
        module = self._module(event.site.modules)
        for arguments, outputs in _split(event):
            own_name = self._own_names.get(outputs[0]) if len(outputs) == 1 else None
            name = self.nodes_of[event] = self._unique(event.name or own_name or scope + op_type)
            is_literal = op_type in _LITERALS and event.operator.namespace == "aten"
            inputs, attrs, schema = self._inputs(name, event, arguments, is_literal)
            if module:
                attrs[MODULE] = module
            writes = [self._variable(value) for value in outputs]
            is_of_a_loop = not (own_name or any(writes)) and scope != "optimizer/"
            if is_of_a_loop and (first := self._repeats.first(name, event, outputs, forward)):
                attrs[REPEATS] = first
            device = next((str(v.tensor.device) for v in outputs if v.tensor is not None), "")
            node = Node(
                name, op_type, inputs, (), Kind.CONSTANT if is_literal else Kind.OP, device,
                attrs, stack, forward, writes=tuple(filter(None, writes)), schema=schema,
            )  # fmt: skip
            self._nodes.append(node := layers.placed(node, self._layer(event.site.modules)))
            for slot, (value, variable) in enumerate(zip(outputs, writes, strict=True)):
                self._record(name, slot, value, event, variable)
            if forward and number >= 0:  # a second derivative belongs to the same forward op
                self._forwards.setdefault(number, forward)
            elif not is_backward and number >= 0:  # later ops with no gradient repeat the number
                own = Forward(name, op_type, node.stack)
                earliest = self._forwards.setdefault(number, own)
                # An op in place may clone its input for the gradient, after it has got its number.
                if earliest.op_type == "clone" and event.operator.written:
                    self._forwards.setdefault(number - 1, own)
        if event in self.nodes_of and event.times[0]:
            start, end = (self._microseconds(each) for each in event.times)
            self.timings.append(
                Timing(self.nodes_of[event], op_type, "host", start, end - start, end - start)
            )

    def _chain(self, site: OpSite) -> tuple[Any, ...]:
        """The modules on the stack, and for a recomputation those that called it at first."""
        modules = site.modules
        for k, module in enumerate(modules):
            first = self._callers.setdefault(id(module), modules[:k])
            if len(first) > k and site.passes_through(private.CHECKPOINT_FILE):
                return (*first, *modules[k:])
        return modules

    def _variable(self, value: Value) -> str | None:
        tensor = self._state.get(value)
        if tensor is None:
            return None
        name = self._variables.get(id(tensor)) or self._names.tensors.get(id(tensor))
        # A weight that the step has made itself has no variable's node.
        return name or (self._names.of(tensor) if tensor.requires_grad else None)

    def _inputs(
        self, name: str, event: Event, arguments: list[Any], is_literal: bool
    ) -> tuple[tuple[str, ...], dict[str, Any], Schema]:
        assert event.operator
        operator = event.operator
        inputs, attrs = [], {}
        positions: list[int] = []
        keys = event.operator.arguments or [f"argument{k}" for k in range(len(arguments))]
        for position, (key, item) in enumerate(zip(keys, arguments, strict=False)):
            if found := values_in([item]):
                inputs += [self.names_of[value] for value in found]
                if key == "indices" and type(item) is list:
                    attrs[INDEXED_AXES] = [each is not None for each in item]
            elif (
                type(item) in (int, float, bool)
                and key in event.operator.takes_values
                and not is_literal
            ):
                literal = self._unique(f"{name}/{key}")
                self._nodes.append(
                    Node(literal, "scalar", kind=Kind.CONSTANT, stack=self._stack(event.site))
                )
                self._record(
                    literal, 0, np.array(item, float if abs(item) >= 2**63 else None), event
                )
                inputs.append(f"{literal}:0")
                self.literals[inputs[-1]] = (event, position)
            elif item is not None:
                attrs[key] = plain(item, _in_words)
            position = WRITE_ONLY if position in operator.write_only else position
            positions += [position] * (len(inputs) - len(positions))
        return tuple(inputs), attrs, Schema(operator.namespace, 0, tuple(positions), operator.tags)

    def _microseconds(self, moment: float) -> int:
        return max(round((moment - self._trace.started) * 1e6), 0)

    def _record(
        self,
        node: str,
        slot: int,
        content: Value | Array,
        event: Event | None,
        variable: str | None = None,
    ) -> None:
        missing = None
        if isinstance(content, Value):
            self.names_of[content] = f"{node}:{slot}"
            missing = content.missing
        shape = None if content.shape is None else tuple(content.shape)
        before = self._records[-1].microseconds if self._records else 0
        when = self._microseconds(event.times[1]) if event and event.times[1] else before
        dtype = tensors.dtype_of(content)
        self._records.append(
            TensorRecord(
                len(self._records), node, slot, 0, dtype, shape, missing, None, variable, when
            )
        )
        self._contents.append(content)


def _is_own_gradient(stack: Stack) -> bool:
    """Whether the user wrote this `backward`, so that its line says more than the forward one."""
    inside = takewhile(lambda frame: frame.file not in private.AUTOGRAD_FILES, reversed(stack))
    return any(frame.owner is Owner.USER for frame in inside)


def _split(event: Event) -> Iterator[tuple[list[Any], list[Value]]]:
    """An op over lists of tensors becomes one node for each, so that each has its own inputs."""
    assert event.operator
    lists = [each for each in event.outputs if type(each) is list and each]
    count = len(lists[0]) if lists and event.operator.name.startswith(_OF_LISTS) else 0
    if not count or any(len(each) != count for each in lists):
        yield event.arguments, values_in(event.outputs)
        return
    for k in range(count):
        arguments = [
            x[k] if isinstance(x, list | tuple) and len(x) == count else x for x in event.arguments
        ]
        shared = [each for each in event.outputs if type(each) is Value and k == count - 1]
        yield arguments, [each[k] for each in lists] + shared


def _in_words(item: Any) -> str:
    """Without the address that a process group, say, would show."""
    return str(item).partition(" at 0x")[0]
