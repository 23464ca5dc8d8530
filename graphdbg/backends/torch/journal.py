"""Notes a step's ops at the least cost, and builds the trace only if it is wanted.

On a small model, building it as the ops run would double the step. So this keeps each op's
arguments and result, and what each write replaces. Afterwards it can undo the writes, on copies,
and go through the step again.
"""

import sys
import time
from collections import Counter
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch

from graphdbg.backends.shared.screening import screening
from graphdbg.backends.torch import tensors
from graphdbg.backends.torch.operators import Operator, operator_of
from graphdbg.backends.torch.ops import meaning_of
from graphdbg.backends.torch.sites import Site
from graphdbg.backends.torch.trace import (
    Trace,
    autograd_place,
    given_to,
    starts_backward,
    tensors_in,
)
from graphdbg.backends.torch.tracer import Watcher
from graphdbg.model.graph import WRITE_ONLY, Node, Schema
from graphdbg.model.ops import Meaning

_Tensor, _Parameter = torch.Tensor, torch.nn.Parameter
_RESULT_TAKERS = ("ones_like", "_local_scalar_dense", "item")
_REPEATABLE = frozenset(["add_", "addcdiv_", "addcmul_", "div_", "lerp_", "mul_"])
_RAISED = object()


class _Write:
    """One op's write to one tensor, and how to undo it."""

    __slots__ = ("follows", "name", "number", "place", "replaced", "tensor")

    def __init__(self, tensor: Any, name: str, given: Any) -> None:
        self.tensor, self.name = tensor, name
        self.number = given[1] if len(given) == 2 and type(given[1]) is float else None
        self.place: Any = None
        """The tensor as it lay before: the op may change its shape or storage."""
        self.replaced: Any = None
        """A clone, unless the memory was uninitialized or `follows` tells what it held."""
        self.follows: _Write | None = None

    def can_follow(self, last: "_Write") -> bool:
        """Whether what `last` left can be worked out again, as in optimizers and dropout."""
        if last.name == "bernoulli_":
            return self.name == "div_" and self.number is not None and 0 < self.number <= 1
        is_scaled = last.name == "mul_" and last.number is not None and last.replaced is not None
        return is_scaled and self.name in _REPEATABLE

    def undo(self, target: Any) -> None:
        last = self.follows
        if last and last.name == "bernoulli_":
            _overwrite(target, target != 0)
        elif last:
            _overwrite(target, last.replaced * last.number)
        elif self.replaced is not None:
            _overwrite(target, self.replaced)


class Journal(Watcher):
    def __init__(self) -> None:
        super().__init__()
        _keep_freed_memory_mapped()
        self._entries: list[tuple[Operator, Any, Site, tuple[bool, int], Any, float]] = []
        self._writes: dict[int, list[_Write]] = {}
        """By entry."""
        self._last_writes: dict[Any, _Write] = {}
        """By storage."""
        self._unset: set[int] = set()
        self._parameters: dict[int, tuple[Any, Any]] = {}
        """Each with its memory as first seen, since an assignment to `.data` is no op."""
        self._fed: tuple[Sequence[Any], Site] | None = None
        self._trace = Trace()
        self._is_built = False

    def feed(self, tensors: Sequence[Any], site: Site) -> None:
        self._fed = (tensors, site)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            operator, site = operator_of(op), self.sites.at(sys._getframe(1))
            given, autograd = given_to(operator, args, kwargs), autograd_place(site)
            for item in args:
                if type(item) is _Parameter and id(item) not in self._parameters:
                    self._parameters[id(item)] = (item, tensors.alias(item))
            if operator.written or operator.is_batch_norm:
                self._note_writes(operator, given)
        except Exception as trouble:
            self.trouble = trouble
            return op(*args, **kwargs or {})
        try:
            result = operator.call(*args, **kwargs) if kwargs else operator.call(*args)
        except Exception as error:
            self.op_error = error
            self._entries.append((operator, given, site, autograd, _RAISED, 0.0))
            raise
        self.op_error = None
        self._entries.append((operator, given, site, autograd, result, time.perf_counter()))
        if operator.leaves_uninitialized:
            self._unset.add(id(result))
        return result

    def _note_writes(self, operator: Operator, given: Any) -> None:
        writes = self._writes[len(self._entries)] = []
        for place in operator.written_in(given):
            for tensor in tensors_in(given[place]):
                if not tensors.is_readable(tensor):
                    continue
                storage, write = tensor.untyped_storage(), _Write(tensor, operator.name, given)
                last, self._last_writes[storage] = self._last_writes.get(storage), write
                writes.append(write)
                if last and last.tensor is tensor is given[0] and write.can_follow(last):
                    write.place, write.follows = last.place, last
                    continue
                write.place = tensors.alias(tensor)
                if id(tensor) in self._unset:
                    self._unset.remove(id(tensor))
                else:
                    write.replaced = tensor.clone()

    def _all_writes(self) -> list[_Write]:
        return [write for writes in self._writes.values() for write in writes]

    @cached_property
    def _made(self) -> list[Any]:
        """The results of the ops that allocate, once the step has ended."""
        results = [
            entry[4] for entry in self._entries if not (entry[0].is_view or entry[0].written)
        ]
        return tensors_in(results)

    def bytes_made(self) -> int:
        return sum(each.nbytes for each in self._made if tensors.is_readable(each))

    def losses(self) -> list[Any]:
        return [entry[1][0] for entry in self._entries if starts_backward(entry[0], entry[2])]

    def surely_all_finite(self) -> bool:
        """Skips each tensor whose faults would show in one that is looked at."""
        # Numbered, since a write makes a new value of the same tensor.
        versions: Counter[int] = Counter()
        latest: dict[tuple[int, int], Any] = {}
        always = [write.replaced for write in self._all_writes() if write.replaced is not None]
        ops = []

        def key(tensor: Any) -> tuple[int, int]:
            if not tensors.is_readable(tensor):
                return (0, 0)
            found = (id(tensor), versions[id(tensor.untyped_storage())])
            latest[found] = tensor
            return found

        for tensor in self._fed[0] if self._fed else ():
            key(tensor)
        for number, (operator, given, _, _, result, _) in enumerate(self._entries):
            inputs = [key(each) for each in tensors_in(given)]
            for write in self._writes.get(number, ()):
                versions[id(write.tensor.untyped_storage())] += 1
                key(write.tensor)
            outputs = tensors_in(result)
            made = [key(each) for each in outputs]
            if made and (0, 0) not in [*inputs, *made] and outputs[0].is_floating_point():
                ops.append((_meaning_of(operator, given), inputs, made[0]))
        covered, sized = screening(ops, latest)
        if not all(latest[each].numel() for each in sized):
            covered = set()
        return not _not_finite(always + [t for each, t in latest.items() if each not in covered])

    def surely_healthy(self, results: Sequence[Any]) -> bool:
        taken = [entry[1][0] for entry in self._entries if entry[0].name in _RESULT_TAKERS]
        assigned = [
            now
            for now, first in self._parameters.values()
            if tensors.is_readable(now) and now.data_ptr() != first.data_ptr()
        ]
        if _not_finite([*results, *taken, *assigned]):
            return False
        states = (state for each in self.optimizers for state in each.state.values())
        kept = _storages(tensors_in([[*state.values()] for state in states]))
        fresh = set(map(id, self._made))
        bad = _not_finite(
            [
                write.tensor
                for write in self._all_writes()
                if id(write.tensor) not in fresh or id(write.tensor.untyped_storage()) in kept
            ]
        )
        # Still harmless if they are views of passing tensors, such as scores masked in place.
        return not bad or _storages(bad) <= _storages(self._made) - kept

    def trace(self) -> Trace:
        if not self._is_built:
            self._is_built = True
            with torch.inference_mode():  # lets it write to copies of any tensor, with no graph
                self._build()
        return self._trace

    def _build(self) -> None:
        past = _Past(self._writes, {key: first for key, (_, first) in self._parameters.items()})
        trace = self._trace
        trace.memory.as_it_was = past.view
        if self._fed:
            trace.feed(*self._fed)
        for number, (operator, given, site, autograd, result, ended) in enumerate(self._entries):
            event = trace.before(operator, given, site, autograd)
            past.redo(number)
            if result is _RAISED:
                trace.failed = event
            else:
                event.times = (ended, ended)
                trace.after(event, given, result)


class _Past:
    """Copies of the written storages, wound back to the start of the step."""

    def __init__(self, writes: dict[int, list[_Write]], parameters: dict[int, Any]) -> None:
        self._writes = writes
        self._parameters = parameters
        self._places: dict[int, list[Any]] = {}
        """For each written tensor, where it lay before each write that is still to be redone."""
        self._copies: dict[int, Any] = {}
        self._redo: dict[int, list[tuple[Any, Any]]] = {}
        for write in (write for each in writes.values() for write in each):
            for tensor in (write.place, write.tensor):
                storage = tensor.untyped_storage()
                if id(storage) not in self._copies:
                    self._copies[id(storage)] = (storage, storage.clone())
        for number, each in reversed(writes.items()):
            targets = [self.view(write.tensor) for write in each]
            self._redo[number] = [(target, target.clone()) for target in targets]
            for write in reversed(each):
                self._places.setdefault(id(write.tensor), []).append(write.place)
                write.undo(self.view(write.tensor))

    def view(self, tensor: Any) -> Any:
        """The tensor as it was at the present point of the step."""
        if not tensors.is_readable(tensor):
            return tensor
        places = self._places.get(id(tensor))
        if places is None:
            tensor = self._parameters.get(id(tensor), tensor)
        elif places:
            tensor = places[-1]
        copy = self._copies.get(id(tensor.untyped_storage()))
        if copy is None:
            return tensor
        blank = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return blank.set_(copy[1], tensor.storage_offset(), tensor.shape, tensor.stride())

    def redo(self, number: int) -> None:
        for write in self._writes.get(number, ()):
            self._places[id(write.tensor)].pop()
        for target, value in self._redo.pop(number, ()):
            _overwrite(target, value)


def _overwrite(target: Any, value: Any) -> None:
    is_expanded = any(
        step == 0 and size > 1 for step, size in zip(target.stride(), target.shape, strict=True)
    )
    if not is_expanded:  # such a tensor can only have had its shape changed
        target.copy_(value)


def _not_finite(candidates: Sequence[Any]) -> list[Any]:
    distinct = [
        each for each in {id(x): x for x in candidates}.values() if tensors.is_readable(each)
    ]
    return [distinct[place] for place in tensors.not_finite(distinct)]


def _meaning_of(operator: Operator, given: Any) -> Meaning:
    pairs = list(enumerate(zip(operator.arguments, given, strict=False)))
    positions = [k for k, (_, item) in pairs for _ in tensors_in(item)]
    attrs = {name: item for _, (name, item) in pairs if not tensors_in(item)}
    positions = [WRITE_ONLY if k in operator.write_only else k for k in positions]
    schema = Schema(operator.namespace, 0, tuple(positions), operator.tags)
    return meaning_of(Node("", operator.name, ("",) * len(positions), attrs=attrs, schema=schema))


@cache
def _keep_freed_memory_mapped() -> None:
    """glibc gives a step's freed tensors back to the system, and each page then faults again.

    Freeing one large block raises its threshold for that, up to 64 MB. The block is never touched.
    """
    np.empty(32_000_000, np.uint8)


def _storages(candidates: Sequence[Any]) -> set[int]:
    return {id(each.untyped_storage()) for each in candidates if tensors.is_readable(each)}
