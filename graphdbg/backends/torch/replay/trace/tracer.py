"""Sees every op go by, and keeps what each took and made."""

import sys
import threading
import time
from types import FrameType
from typing import Any

import torch

from graphdbg.backends.execution import Trouble
from graphdbg.backends.torch import private, tensors
from graphdbg.backends.torch.replay.trace import kernels
from graphdbg.backends.torch.replay.trace.events import Trace, autograd_place, given_to
from graphdbg.backends.torch.replay.trace.retention import Retention
from graphdbg.backends.torch.replay.trace.schemas import Operator, operator_of
from graphdbg.backends.torch.replay.trace.sites import OpSite, OpSites
from graphdbg.backends.torch.replay.trace.versions import Event

_ROUNDED_DIFFERENTLY = {"prod": 0, "cumprod": 0, "masked_fill": 2}
"""Under any dispatch mode, autograd takes another formula for the gradient of this argument."""


class Tracer(private.DispatchMode):
    def __init__(self, keeps_all: bool = False, keeps_statistics: bool = False) -> None:
        """With `keeps_all`, it keeps every value for as long as there is room."""
        super().__init__()
        self.trace = Trace()
        self.sites = OpSites()
        self.retention = Retention(self.trace, keeps_statistics, keeps_all)
        self.op_error: str | None = None
        """The first line of what the last op raised. The error itself would hold its tensors."""
        self.trouble: Exception | None = None
        self.has_other_rounding = False
        self._addressed: dict[int, tuple[Any, Any]] = {}
        """The tensors whose addresses were taken since the last op, each with a copy."""
        self._kernel_site = self.sites.latest
        self._thread = threading.get_ident()
        self._lock = threading.RLock()  # autograd has a thread for each device

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.trouble is not None or private.is_fake():
            return private.call_op(op, args, kwargs)
        if any(map(tensors.wraps_others, types)):
            return NotImplemented  # the subclass goes first, and its plain ops come back here
        if self._addressed:
            self.note_kernel()
        try:
            operator = self.operator_of(op)
            given = given_to(operator, args, kwargs)
            with self._lock:
                site = self._kernel_site if operator is kernels.KERNEL else self._site()
                event = self.trace.before(operator, given, site, autograd_place(site))
        except Exception as trouble:
            self.trouble = trouble
            return private.call_op(op, args, kwargs)
        started = time.perf_counter()
        try:
            result = self.run(operator, event, op, args, kwargs)
        except Exception as error:
            self.trace.failed, self.op_error = event, str(error).partition("\n")[0]
            raise
        event.times, self.op_error = (started, time.perf_counter()), None
        try:
            with self._lock:
                self.trace.after(event, given, result)
                if (place := _ROUNDED_DIFFERENTLY.get(operator.name)) is not None:
                    self.has_other_rounding |= getattr(given[place], "requires_grad", False)
                if operator.is_a_product and _rounds_to_tf32(operator, given[0]):
                    event.operator = operator._replace(tags=(*operator.tags, "tf32"))
                self.after(event)
                if self.trace.memory.held_bytes > self.retention.most_bytes_held:
                    self.retention.thin()
                    self.sites.forget()
        except Exception as trouble:
            self.trouble = trouble
        return result

    def operator_of(self, op: Any) -> Operator:
        return kernels.KERNEL if type(op) is kernels.Rewrite else operator_of(op)

    def note_address(self, tensor: Any, frame: FrameType) -> None:
        self.note_kernel(is_over=False)
        with self._lock, private.Quiet(), Trouble():
            if tensors.can_be_copied(tensor) and id(tensor) not in self._addressed:
                self._addressed[id(tensor)] = (tensor, tensor.clone())
                self._kernel_site = self.sites.at(frame)

    def note_resize(self, storage: Any, size: int) -> None:
        with self._lock, private.Quiet(), Trouble():
            self.trace.memory.before_resize(storage, size)

    def note_kernel(self, is_over: bool = True) -> None:
        """Unless it `is_over`, the program may still be collecting the addresses for one."""
        with self._lock, private.Quiet(), Trouble():
            given, self._addressed = self._addressed, {}
            changed = {key for key, pair in given.items() if kernels.has_changed(*pair)}
            if not (changed or is_over):
                self._addressed = given
                return
            for key, (tensor, _) in given.items():
                # Leftovers in new memory may be just what the kernel has written.
                if (storage := self.trace.memory.storage_of(tensor)) and storage.uninitialized:
                    changed.add(key)
            if written := [pair for key, pair in given.items() if key in changed]:
                inputs = [tensor for key, (tensor, _) in given.items() if key not in changed]
                outputs = [tensor for tensor, _ in written]
                self.__torch_dispatch__(kernels.Rewrite(written), (), (inputs, outputs))

    def run(self, operator: Operator, event: Event, op: Any, args: Any, kwargs: Any) -> Any:
        return private.call_op(op, args, kwargs)

    def after(self, event: Event) -> None:
        """The op has run, and its values are in the trace."""

    def _site(self) -> OpSite:
        frame = sys._getframe(1).f_back
        if frame is not None and threading.get_ident() == self._thread:
            self.sites.latest = self.sites.at(frame)
            return self.sites.latest
        # Autograd has a thread for each device, with no frame of the program's on it.
        return self.sites.at(frame) if frame else self.sites.in_autograd()


def _rounds_to_tf32(operator: Operator, factor: Any) -> bool:
    is_on_a_gpu = isinstance(factor, torch.Tensor) and not (factor.is_cpu or factor.is_mps)
    is_cudnns = "conv" in operator.name or "rnn" in operator.name
    return is_on_a_gpu and factor.dtype is torch.float32 and private.multiplies_in_tf32(is_cudnns)
