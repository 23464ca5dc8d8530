"""The tracer of a replay, which can undo its writes and replace a value."""

import re
import sys
from typing import Any, NamedTuple

import torch

from graphdbg.backends.shared.stacks import stack_of
from graphdbg.backends.torch import private, tensors
from graphdbg.backends.torch.intercept.call_log.arguments import Unrepeatable
from graphdbg.backends.torch.ops import COLLECTIVE_NAMESPACES
from graphdbg.backends.torch.replay.trace.events import given_to, tensors_in
from graphdbg.backends.torch.replay.trace.schemas import Operator
from graphdbg.backends.torch.replay.trace.sites import OpSite
from graphdbg.backends.torch.replay.trace.tracer import Tracer
from graphdbg.backends.torch.replay.trace.versions import Event, values_in
from graphdbg.model.values import Array

_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)')


class Injection(NamedTuple):
    """A value to put in place of one that an earlier replay of the same entries gave."""

    event: int
    place: int
    """Among the event's outputs, or with `is_literal` among its arguments."""
    is_literal: bool
    value: Array


class ReplayTracer(Tracer):
    """Backs up what the replay writes to of the program's own, and applies an injection."""

    def __init__(self, injection: Injection | None, poisons: bool) -> None:
        """With `poisons`, new memory is filled with NaN, which shows where it is read unset."""
        super().__init__(keeps_statistics=True)
        self.has_allocated = False
        self._poisons = poisons
        self._injection = injection
        self._backups: dict[int, tuple[Any, Any]] = {}

    def operator_of(self, op: Any) -> Operator:
        operator = super().operator_of(op)
        self.has_allocated |= operator.leaves_uninitialized
        is_poisoned = self._poisons and operator.leaves_uninitialized and not operator.written
        return operator._replace(leaves_uninitialized=False) if is_poisoned else operator

    def run(self, operator: Operator, event: Event, op: Any, args: Any, kwargs: Any) -> Any:
        result = self._run(operator, event, op, args, kwargs)
        if self._poisons and operator is not super().operator_of(op) and result.is_floating_point():
            with private.Quiet():
                result.fill_(torch.nan)
        return result

    def _run(self, operator: Operator, event: Event, op: Any, args: Any, kwargs: Any) -> Any:
        if operator.namespace in COLLECTIVE_NAMESPACES:
            raise Unrepeatable("it would have to talk to other processes")
        given = given_to(operator, args, kwargs)
        if not operator.is_view and any(map(tensors.was_freed, tensors_in(given))):
            raise Unrepeatable("the step has freed the memory of a tensor that it used")
        for tensor in tensors_in([given[place] for place in operator.written_in(given)]):
            self._back_up(tensor)
        injection, events = self._injection, self.trace.events
        if injection is None or injection.event >= len(events):
            return private.call_op(op, args, kwargs)
        if events[injection.event] is not event:  # a tensor from outside
            self.after(events[injection.event])
        elif injection.is_literal:
            self._injection = None
            number = event.arguments[injection.place] = injection.value.item()
            args = [number if k == injection.place else each for k, each in enumerate(args)]
        result = private.call_op(op, args, kwargs)
        if self._injection and operator.is_view:  # its base must stay as it is
            return [each.clone() for each in result] if type(result) is list else result.clone()
        return result

    def after(self, event: Event) -> None:
        injection, events = self._injection, self.trace.events
        if injection and injection.event < len(events) and events[injection.event] is event:
            self._injection = None
            tensor = values_in(event.outputs)[injection.place].tensor
            self._back_up(tensor)
            with private.Quiet():
                tensor.data.copy_(tensors.from_host(injection.value, tensor))

    def _back_up(self, tensor: Any) -> None:
        storage = self.trace.memory.storage_of(tensor)
        if storage and storage.outside and private.storage_key(tensor) not in self._backups:
            with private.Quiet():
                copy = tensor.untyped_storage().clone()
            self._backups[private.storage_key(tensor)] = (tensors.alias(tensor), copy)

    def undo_writes(self) -> None:
        for tensor, backup in self._backups.values():
            self.trace.memory.before_write(tensor)
            if tensor.untyped_storage().nbytes() == backup.nbytes():  # the step may have freed it
                tensor.untyped_storage().copy_(backup)


class GraphRunner(torch.fx.Interpreter):  # type: ignore[misc]
    """Runs what dynamo captured, and gives each op the lines that it was captured from."""

    def __init__(self, graph: Any, tracer: Tracer, site: OpSite) -> None:
        super().__init__(graph)
        self._tracer, self._outer = tracer, site.stack()

    def run_node(self, node: Any) -> Any:
        found = _FRAME.findall(node.meta.get("stack_trace") or "")
        inner = stack_of((file, int(line), function) for file, line, function in found)
        sites = self._tracer.sites
        sites.stand_in(sys._getframe(), OpSite(None, 0, None, (), self._outer + inner))
        try:
            return super().run_node(node)
        finally:
            sites.drop_stand_in(sys._getframe())
