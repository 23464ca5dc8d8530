"""Tells whether any tensor of a step is not finite, and keeps none."""

import math
from functools import cache
from typing import Any

import torch

from graphdbg.backends.torch import private, tensors
from graphdbg.backends.torch.operators import Operator, operator_of
from graphdbg.backends.torch.ops import meaning_of
from graphdbg.backends.torch.trace import given_to, tensors_in
from graphdbg.model.graph import Node, Schema

_LONGEST_QUEUE = 4096


@cache
def _makes_faults(operator: Operator) -> bool:
    schema = Schema(operator.namespace, 0, (), operator.tags)
    return meaning_of(Node("", operator.name, ("",), schema=schema)).op.makes_faults


class Screen(private.DispatchMode):
    """It looks at what comes from outside, and at what each op makes that could be a first fault."""

    def __init__(self) -> None:
        super().__init__()
        self._is_dirty = False
        self._probes: list[Any] = []
        self._seen: set[int] = set()
        """The storages whose whole contents are covered."""

    def is_dirty(self) -> bool:
        """False is final. True may come from large finite values."""
        with private.Quiet():
            self._is_dirty = self._is_dirty or not all(
                map(math.isfinite, tensors.read(self._probes))
            )
        self._probes.clear()
        return self._is_dirty

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_dirty or private.is_fake():
            return private.call_op(op, args, kwargs)
        if any(map(tensors.wraps_others, types)):
            return NotImplemented
        try:
            operator = operator_of(op)
            given = given_to(operator, args, kwargs)
            inputs = tensors_in(given)
            self._look_at_new(inputs)
        except Exception:
            self._is_dirty = True  # the replay will tell
        result = private.call_op(op, args, kwargs)
        try:
            if not (self._is_dirty or operator.is_view):
                self._look_at_results(operator, given, inputs, result)
        except Exception:
            self._is_dirty = True
        return result

    def _look_at_new(self, inputs: list[Any]) -> None:
        for tensor in inputs:
            key = private.storage_key(tensor) if private.has_storage(tensor) else 0
            if key not in self._seen:
                self._look_at(tensor)
                if key and tensor.nbytes >= tensor.untyped_storage().nbytes():
                    self._seen.add(key)

    def _look_at_results(
        self, operator: Operator, given: Any, inputs: list[Any], result: Any
    ) -> None:
        written = tensors_in([given[place] for place in operator.written_in(given)])
        results = tensors_in(result)
        outputs = written + [each for each in results if not any(each is w for w in written)]
        has_literal = any(type(each) is float and not abs(each) < 6e4 for each in given)
        self._is_dirty |= has_literal and not all(
            math.isfinite(x) for x in given if type(x) is float
        )
        may_be_first = has_literal or _makes_faults(operator)
        for tensor in outputs:
            if private.has_storage(tensor):
                self._seen.add(private.storage_key(tensor))
            if operator.leaves_uninitialized:
                continue
            if may_be_first or any(
                x.dtype is not tensor.dtype and x.dtype is not torch.bool for x in inputs
            ):
                self._look_at(tensor)

    def _look_at(self, tensor: Any) -> None:
        for part in tensors.float_parts(tensor):
            self._probes.append(tensors.probe(part))
        if len(self._probes) > _LONGEST_QUEUE:
            self.is_dirty()
