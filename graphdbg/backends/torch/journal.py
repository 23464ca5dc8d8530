"""Notes a step's ops at the least cost, and builds the trace only if it is wanted.

On a small model, building it as the ops run would double the step. So this keeps each op's
arguments and result, and what each write replaces. Afterwards it can undo the writes, on copies,
and go through the step again.
"""

import sys
import time
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from graphdbg.backends.torch import tensors
from graphdbg.backends.torch.operators import Operator, operator_of
from graphdbg.backends.torch.sites import Site
from graphdbg.backends.torch.trace import Trace, autograd_place, given_to, tensors_in
from graphdbg.backends.torch.tracer import Watcher

_Tensor, _Parameter = torch.Tensor, torch.nn.Parameter
_RESULT_TAKERS = ("ones_like", "_local_scalar_dense", "item")
_WHOLE_VIEWS = frozenset(["view", "t", "transpose", "permute", "squeeze", "unsqueeze", "detach"])
_SPREADING = frozenset(
    [
        "add", "add_", "addcmul_", "addmm", "bmm", "clone", "mean", "mm", "mul", "mul_", "neg",
        "native_layer_norm", "sqrt", "sub", "sum", "_unsafe_view",
    ]
)  # fmt: skip
"""Ops whose result, unless empty, is non-finite if an input is."""
_RAISED = object()


class _Write(NamedTuple):
    tensor: Any
    place: Any
    """The tensor as it lay before: the op may change its shape or storage."""
    replaced: Any
    """None for memory that was uninitialized."""


class Journal(Watcher):
    def __init__(self) -> None:
        super().__init__()
        _keep_freed_memory_mapped()
        self._entries: list[tuple[Operator, Any, Site, tuple[bool, int], Any, float]] = []
        self._writes: dict[int, list[_Write]] = {}
        """By entry."""
        self._unset: set[int] = set()
        self._parameters: dict[int, Any] = {}
        """As first seen, since an assignment to `.data` is no op."""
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
                    self._parameters[id(item)] = tensors.alias(item)
            if operator.written or operator.is_batch_norm:
                self._note_writes([given[place] for place in operator.written_in(given)])
        except Exception as trouble:
            self.trouble = trouble
            return op(*args, **kwargs or {})
        try:
            result = op(*args, **kwargs) if kwargs else op(*args)
        except Exception as error:
            self.op_error = error
            self._entries.append((operator, given, site, autograd, _RAISED, 0.0))
            raise
        self.op_error = None
        self._entries.append((operator, given, site, autograd, result, time.perf_counter()))
        if operator.leaves_uninitialized:
            self._unset.add(id(result))
        return result

    def _note_writes(self, written: list[Any]) -> None:
        writes = self._writes[len(self._entries)] = []
        for tensor in tensors_in(written):
            if tensors.is_readable(tensor):
                replaced = None if id(tensor) in self._unset else tensor.clone()
                self._unset.discard(id(tensor))
                writes.append(_Write(tensor, tensors.alias(tensor), replaced))

    def _all_writes(self) -> list[_Write]:
        return [write for writes in self._writes.values() for write in writes]

    def _made(self) -> list[Any]:
        """The results of the ops that allocate."""
        results = (
            entry[4] for entry in self._entries if not (entry[0].is_view or entry[0].written)
        )
        return tensors_in(list(results))

    def bytes_made(self) -> int:
        return sum(each.nbytes for each in self._made() if tensors.is_readable(each))

    def surely_all_finite(self) -> bool:
        """Skips each tensor whose faults would show in one that is looked at."""
        looked_at = list(self._fed[0] if self._fed else ())
        shown_later: set[int] = set()
        for operator, given, _, _, result, _ in reversed(self._entries):
            name = operator.name
            if name in _WHOLE_VIEWS and id(result) in shown_later:
                shown_later.add(id(given[0]))
            elif name in _SPREADING and result is not _RAISED and _has_elements(result):
                shown_later.update(map(id, given))
            else:
                looked_at += tensors_in(given)
            if not operator.is_view:
                looked_at += tensors_in(result)
        views = {id(entry[4]) for entry in self._entries if entry[0].is_view}
        looked_at = [
            each for each in looked_at if id(each) not in shown_later and id(each) not in views
        ]
        for number, writes in self._writes.items():
            looked_at += [write.tensor for write in writes]
            if self._entries[number][0].name not in _SPREADING:
                looked_at += [write.replaced for write in writes if write.replaced is not None]
        return not _not_finite(looked_at)

    def surely_healthy(self, results: Sequence[Any]) -> bool:
        taken = [entry[1][0] for entry in self._entries if entry[0].name in _RESULT_TAKERS]
        if _not_finite([*results, *taken]):
            return False
        bad = _not_finite([write.tensor for write in self._all_writes()])
        if bad:  # such as scores that were masked in place
            states = tensors_in(
                [[*state.values()] for each in self.optimizers for state in each.state.values()]
            )
            passing = _storages(self._made()) - _storages(states)
            return _storages(bad) <= passing
        return True

    def trace(self) -> Trace:
        if not self._is_built:
            self._is_built = True
            with torch.inference_mode():  # lets it write to copies of any tensor, with no graph
                self._build()
        return self._trace

    def _build(self) -> None:
        past = _Past(self._writes, self._parameters)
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
                if write.replaced is not None:
                    _overwrite(self.view(write.tensor), write.replaced)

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


def _has_elements(result: Any) -> bool:
    first = result if isinstance(result, _Tensor) else result[0]
    return tensors.is_readable(first) and first.numel() > 0


@cache
def _keep_freed_memory_mapped() -> None:
    """glibc gives a step's freed tensors back to the system, and each page then faults again.

    Freeing one large block raises its threshold for that, up to 64 MB. The block is never touched.
    """
    np.empty(32_000_000, np.uint8)


def _storages(candidates: Sequence[Any]) -> set[int]:
    return {id(each.untyped_storage()) for each in candidates if tensors.is_readable(each)}
