"""Tells whether any tensor of a step is not finite, and keeps none for long."""

import math
from typing import Any, NamedTuple

import torch

from graphdbg.backends.torch import measuring, private, tensors
from graphdbg.backends.torch.containers import tensors_in
from graphdbg.backends.torch.replay.trace.events import given_to
from graphdbg.backends.torch.replay.trace.schemas import Operator, meaning_of_operator, operator_of

_Tensor = torch.Tensor
_Parameter = torch.nn.Parameter
_FLOAT32 = torch.float32
_ORDINARY = (_FLOAT32, torch.bool, torch.int64)
_has_storage, _storage_key = private.has_storage, private.storage_key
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
    meaning = meaning_of_operator(operator)
    # Some ops have a row for each of their overloads, which only their attributes tell apart.
    makes_faults = meaning.op.makes_faults or operator.name in ("max", "min")
    is_plain = not (
        operator.write_only
        or operator.name.startswith("_foreach_")
        or "rounding_mode" in operator.arguments
    )
    shown = meaning.shown if is_plain else ()
    plan = _plans[id(op)] = _Plan(operator, private.callable_of(op), makes_faults, shown)
    return plan


class EveryOpCheck(private.DispatchMode):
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
        """By storage, each a tensor that fills its own."""

    def is_dirty(self) -> bool:
        """False is final. True may come from large finite values."""
        with private.Quiet():
            while self._waiting:
                self._look_at(self._waiting.popitem()[1])
            self._read()
        return self._is_dirty

    def _read(self) -> None:
        self._is_dirty = self._is_dirty or not all(map(math.isfinite, measuring.read(self._probes)))
        self._probes.clear()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        plan = _plans.get(id(op)) or _plan(op)
        operator = plan.operator
        if operator.is_view and not (types or kwargs) and self._is_covered(args[0]):
            return plan.call(*args)
        if self._is_dirty or private.is_fake():
            return private.call_op(op, args, kwargs or {})
        if types and any(map(tensors.wraps_others, types)):
            return NotImplemented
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

    def _is_covered(self, item: Any) -> bool:
        is_plain = type(item) is _Tensor and item.dtype is _FLOAT32 and _has_storage(item)
        return is_plain and _storage_key(item) in self._seen

    def _before(self, operator: Operator, given: Any) -> bool:
        """Returns whether all that the op takes is dense float32, or is no float."""
        is_ordinary, seen = True, self._seen
        for item in given:
            kind = type(item)
            if kind is _Tensor or kind is _Parameter:
                found: Any = (item,)
            elif kind is float:
                self._is_dirty |= not math.isfinite(item)
                is_ordinary &= abs(item) < 1e38
                continue
            elif kind is int or kind is bool or item is None:
                continue
            else:
                found = tensors_in(item)
            for tensor in found:
                key = _storage_key(tensor) if _has_storage(tensor) else 0
                if not key or tensor.dtype not in _ORDINARY:
                    is_ordinary = False
                if key not in seen:
                    self._take_in(tensor, key)
        if operator.written:
            written = tensors_in([given[place] for place in operator.written_in(given)])
            for key in (_storage_key(x) for x in written if _has_storage(x)):
                if key in self._waiting:
                    self._look_at(self._waiting.pop(key))
        return is_ordinary

    def _take_in(self, tensor: Any, key: int) -> None:
        """One from outside."""
        is_whole = bool(key) and _is_whole(tensor)
        if is_whole:
            self._seen.add(key)
        if is_whole and tensor.dtype is _FLOAT32 and type(tensor) is _Parameter:
            self._waiting[key] = tensors.alias(tensor)  # `.data` may be given other memory
        else:
            self._look_at(tensor)

    def _after(
        self, plan: _Plan, given: Any, result: Any, is_ordinary: bool, may_cover: bool
    ) -> None:
        operator, waiting = plan.operator, self._waiting
        outputs = [result] if type(result) is _Tensor else tensors_in(result)
        if operator.written:
            written = tensors_in([given[place] for place in operator.written_in(given)])
            outputs += [each for each in written if each is not result]
        must_look = plan.makes_faults or not is_ordinary
        if may_cover and waiting and outputs and outputs[0].dtype is _FLOAT32:
            for place in plan.shown:
                tensor = given[place] if place < len(given) else None
                is_plain = type(tensor) is _Tensor or type(tensor) is _Parameter
                if is_plain and self._takes_all_of_one_waiting(tensor) and outputs[0].numel():
                    del waiting[_storage_key(tensor)]
                    must_look = True
        for tensor in outputs:
            key = _storage_key(tensor) if _has_storage(tensor) else 0
            if key:
                self._seen.add(key)
            is_single = tensor.dtype is _FLOAT32
            if operator.leaves_uninitialized or (is_single and not must_look):
                continue
            if operator.has_workspaces and tensor is not outputs[0]:
                continue
            may_wait = key and key not in waiting and is_ordinary and is_single
            if may_wait and (not operator.written or _is_whole(tensor)):
                waiting[key] = tensor
            else:
                self._look_at(tensor)
        while len(waiting) > _MOST_WAITING:
            self._look_at(waiting.pop(next(iter(waiting))))

    def _takes_all_of_one_waiting(self, tensor: Any) -> bool:
        waiting = self._waiting.get(_storage_key(tensor))
        if waiting is None or waiting is tensor:
            return waiting is not None
        return tensor.dtype is _FLOAT32 and _is_whole(tensor)

    def _look_at(self, tensor: Any) -> None:
        self._probes += map(measuring.probe, tensors.float_parts(tensor))
        if len(self._probes) > _LONGEST_QUEUE:
            self._read()


def _is_whole(tensor: Any) -> bool:
    """Whether it shows each element of its storage once, in whatever order."""
    if tensor.nbytes != tensor.untyped_storage().nbytes():
        return False
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True
