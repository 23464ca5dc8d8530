"""Tells whether any tensor of a step is not finite, and keeps none for long."""

import math
from typing import Any, NamedTuple

import torch

from graphdbg.backends.torch import private, tensors
from graphdbg.backends.torch.operators import Operator, operator_of
from graphdbg.backends.torch.ops import meaning_of
from graphdbg.backends.torch.trace import given_to, tensors_in
from graphdbg.model.graph import Node, Schema

_Tensor = torch.Tensor
_FLOAT32 = torch.float32
_LONGEST_QUEUE = 4096
_MOST_WAITING = 8


class _Plan(NamedTuple):
    operator: Operator
    call: Any
    makes_faults: bool
    shown: tuple[int, ...]
    """The arguments whose faults must show in the result, if no keyword is given."""


_plans: dict[int, _Plan] = {}
"""By the op's id. `operator_of` keeps the op alive."""


def _plan(op: Any) -> _Plan:
    operator = operator_of(op)
    count = len(operator.arguments)
    schema = Schema(operator.namespace, 0, (), operator.tags)
    meaning = meaning_of(Node("", operator.name, ("",) * count, schema=schema))
    # Some ops have a row for each of their overloads, which only their attributes tell apart.
    makes_faults = meaning.op.makes_faults or operator.name in ("max", "min")
    is_plain = not (
        operator.write_only
        or operator.name.startswith("_foreach_")
        or "rounding_mode" in operator.arguments
    )
    plan = _plans[id(op)] = _Plan(
        operator, private.callable_of(op), makes_faults, meaning.shown * is_plain
    )
    return plan


class Screen(private.DispatchMode):
    """It looks at what comes from outside, and at each result that could be a first fault.

    A result waits a little for its look, since the next op often shows its faults anyway.
    """

    def __init__(self) -> None:
        super().__init__()
        self._is_dirty = False
        self._probes: list[Any] = []
        self._seen: set[int] = set()
        """The storages whose contents are covered."""
        self._waiting: dict[int, Any] = {}
        """By storage, each a contiguous tensor that fills its own."""

    def is_dirty(self) -> bool:
        """False is final. True may come from large finite values."""
        with private.Quiet():
            while self._waiting:
                self._look_at(self._waiting.popitem()[1])
            self._read()
        return self._is_dirty

    def _read(self) -> None:
        self._is_dirty = self._is_dirty or not all(map(math.isfinite, tensors.read(self._probes)))
        self._probes.clear()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_dirty or private.is_fake():
            return private.call_op(op, args, kwargs or {})
        if types and any(map(tensors.wraps_others, types)):
            return NotImplemented
        plan = _plans.get(id(op)) or _plan(op)
        operator = plan.operator
        try:
            given = given_to(operator, args, kwargs) if kwargs or not operator.arguments else args
            is_ordinary = self._before(operator, given)
        except Exception:
            self._is_dirty, is_ordinary = True, False  # the replay will tell
        if is_ordinary:
            result = plan.call(*args, **kwargs) if kwargs else plan.call(*args)
        else:
            result = private.call_op(op, args, kwargs or {})
        if not (operator.is_view or self._is_dirty):
            try:
                self._after(plan, given, result, is_ordinary, is_ordinary and not kwargs)
            except Exception:
                self._is_dirty = True
        return result

    def _before(self, operator: Operator, given: Any) -> bool:
        """Returns whether all that the op takes is dense float32, or is no float."""
        is_ordinary, seen = True, self._seen
        for item in given:
            kind = type(item)
            if kind is float:
                self._is_dirty |= not math.isfinite(item)
                is_ordinary &= abs(item) < 1e38
            elif kind is int or item is None:
                continue
            for tensor in (item,) if kind is _Tensor else tensors_in(item):
                key = private.storage_key(tensor) if private.has_storage(tensor) else 0
                dtype = tensor.dtype
                is_ordinary &= bool(key) and (
                    dtype is _FLOAT32 or dtype is torch.bool or dtype is torch.int64
                )
                if key not in seen:
                    self._look_at(tensor)
                    if key and tensor.nbytes >= tensor.untyped_storage().nbytes():
                        seen.add(key)
        if operator.written:
            written = tensors_in([given[place] for place in operator.written_in(given)])
            for key in (private.storage_key(x) for x in written if private.has_storage(x)):
                if key in self._waiting:
                    self._look_at(self._waiting.pop(key))
        return is_ordinary

    def _after(
        self, plan: _Plan, given: Any, result: Any, is_ordinary: bool, may_cover: bool
    ) -> None:
        operator, waiting = plan.operator, self._waiting
        outputs = [result] if type(result) is _Tensor else tensors_in(result)
        if operator.written:
            written = tensors_in([given[place] for place in operator.written_in(given)])
            outputs += [each for each in written if each is not result]
        must_look = plan.makes_faults or not is_ordinary
        if may_cover and plan.shown and waiting and outputs and outputs[0].dtype is _FLOAT32:
            for tensor in (given[k] for k in plan.shown if k < len(given) and outputs[0].numel()):
                if type(tensor) is _Tensor and self._takes_all_of_one_waiting(tensor):
                    del waiting[private.storage_key(tensor)]
                    must_look = True
        for tensor in outputs:
            key = private.storage_key(tensor) if private.has_storage(tensor) else 0
            is_new = key and key not in waiting and not operator.written
            if key:
                self._seen.add(key)
            if operator.leaves_uninitialized or not (must_look or tensor.dtype is not _FLOAT32):
                continue
            if is_new and is_ordinary and tensor.dtype is _FLOAT32:
                waiting[key] = tensor
            else:
                self._look_at(tensor)
        while len(waiting) > _MOST_WAITING:
            self._look_at(waiting.pop(next(iter(waiting))))

    def _takes_all_of_one_waiting(self, tensor: Any) -> bool:
        waiting = self._waiting.get(private.storage_key(tensor))
        if waiting is None or waiting is tensor:
            return waiting is not None
        is_dense = tensor.is_contiguous() or (
            tensor.ndim == 2 and tensor.stride() == (1, len(tensor))
        )
        return bool(
            is_dense
            and tensor.dtype is _FLOAT32
            and tensor.nbytes == tensor.untyped_storage().nbytes()
        )

    def _look_at(self, tensor: Any) -> None:
        self._probes += map(tensors.probe, tensors.float_parts(tensor))
        if len(self._probes) > _LONGEST_QUEUE:
            self._read()
