"""The tracer of a replay, which can undo its writes and replace a value."""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from graphdbg.backends.shared.stacks import stack_of
from graphdbg.backends.torch import private, tensors
from graphdbg.backends.torch.containers import tensors_in
from graphdbg.backends.torch.intercept.call_log.arguments import Unrepeatable, thaw
from graphdbg.backends.torch.intercept.call_log.environment import saved_state
from graphdbg.backends.torch.ops import COLLECTIVE_NAMESPACES
from graphdbg.backends.torch.replay.trace.events import given_to
from graphdbg.backends.torch.replay.trace.schemas import CUDNN_RNN, Operator
from graphdbg.backends.torch.replay.trace.sites import OpSite
from graphdbg.backends.torch.replay.trace.tracer import Tracer
from graphdbg.backends.torch.replay.trace.versions import Event, values_in
from graphdbg.model.values import Array

if TYPE_CHECKING:
    from graphdbg.backends.torch.replay.runner import Manner

_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)')


@dataclass(frozen=True, eq=False)
class Replacement:
    """A value to put in place of one that an earlier replay of the same entries gave."""

    event: int
    place: int
    """Among the event's outputs, or with `is_literal` among its arguments."""
    is_literal: bool
    value: Array


class ReplayTracer(Tracer):
    """Backs up what the replay writes to of the program's own, and applies injections."""

    def __init__(self, manner: "Manner") -> None:
        super().__init__(keeps_statistics=not manner.is_for_a_probe)
        self.has_allocated = self.has_other_masks = False
        self._poisons, self._on_the_cpu = manner.poisons, manner.on_the_cpu
        self._before_op = manner.before_op
        self._injections = list(manner.injections)
        """Those that are still to be applied."""
        self._backups: dict[int, tuple[Any, Any]] = {}
        self._generators: list[Callable[[], None]] = []
        """Each puts back a generator that an op was given."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._on_the_cpu:
            args, kwargs = thaw((args, kwargs), _on_the_cpu)
        return super().__torch_dispatch__(op, types, args, kwargs)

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
        self._generators += [saved_state(x) for x in given if isinstance(x, torch.Generator)]
        for tensor in tensors_in([given[place] for place in operator.written_in(given)]):
            self._back_up(tensor)
            self.has_other_masks |= operator.name == CUDNN_RNN
        number = len(self.trace.events) - 1
        # Tensors from outside have events of their own, just before the op that first takes them.
        self._apply([each for each in self._injections if each.event < number])
        if self._before_op:
            self._before_op(self.trace, given)
        own = [each for each in self._injections if each.event == number]
        for each in (each for each in own if each.is_literal):
            self._injections.remove(each)
            literal = event.arguments[each.place] = each.value.item()
            args = [literal if k == each.place else x for k, x in enumerate(args)]
        result = private.call_op(op, args, kwargs)
        statistics = [x for place in (1, 2) for x in own if x.place == place and not x.is_literal]
        if len(statistics) == 2 and "batch_norm" in operator.name:
            _normalize_by(statistics, args, result)
        if operator.is_view and not all(each.is_literal for each in own):
            # Its base must stay as it is.
            return [each.clone() for each in result] if type(result) is list else result.clone()
        return result

    def after(self, event: Event) -> None:
        self._apply([each for each in self._injections if each.event < len(self.trace.events)])

    def _apply(self, injections: list[Replacement]) -> None:
        for each in injections:
            self._injections.remove(each)
            tensor = values_in(self.trace.events[each.event].outputs)[each.place].tensor
            self._back_up(tensor)
            with private.Quiet():
                tensor.data.copy_(tensors.from_host(each.value, tensor))

    def _back_up(self, tensor: Any) -> None:
        storage = self.trace.memory.storage_of(tensor)
        if storage and storage.outside and private.storage_key(tensor) not in self._backups:
            with private.Quiet():
                copy = tensor.untyped_storage().clone()
            self._backups[private.storage_key(tensor)] = (tensors.alias(tensor), copy)

    def undo_writes(self) -> None:
        for restore in reversed(self._generators):
            restore()
        for tensor, backup in self._backups.values():
            self.trace.memory.before_write(tensor)
            if tensor.untyped_storage().nbytes() == backup.nbytes():  # the step may have freed it
                tensor.untyped_storage().copy_(backup)


def _normalize_by(statistics: list[Replacement], args: Any, result: Any) -> None:
    """A batch norm whose mean and inverse deviation are replaced gives what follows from those."""
    x, scale, bias = args[:3]
    shape = (-1, *[1] * (x.ndim - 2))
    with private.Quiet():
        mean, inverse = (tensors.from_host(y.value, result[1]).view(shape) for y in statistics)
        normal = (x - mean) * inverse
        normal = normal if scale is None else normal * scale.view(shape)
        result[0].copy_(normal if bias is None else normal + bias.view(shape))


def _on_the_cpu(item: Any) -> Any:
    if isinstance(item, torch.device):
        return torch.device("cpu")
    return item.cpu() if isinstance(item, torch.Tensor) else item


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
