"""Sees every op go by, and keeps what each took and made."""

import sys
import threading
import time
from typing import Any

from graphdbg.backends.torch import private, tensors
from graphdbg.backends.torch.replay.trace.events import Trace, autograd_place, given_to
from graphdbg.backends.torch.replay.trace.retention import Retention
from graphdbg.backends.torch.replay.trace.schemas import Operator, operator_of
from graphdbg.backends.torch.replay.trace.sites import OpSite, OpSites
from graphdbg.backends.torch.replay.trace.versions import Event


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
        self._thread = threading.get_ident()
        self._lock = threading.RLock()  # autograd has a thread for each device

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.trouble is not None or private.is_fake():
            return private.call_op(op, args, kwargs)
        if any(map(tensors.wraps_others, types)):
            return NotImplemented  # the subclass goes first, and its plain ops come back here
        try:
            operator = self.operator_of(op)
            given = given_to(operator, args, kwargs)
            with self._lock:
                site = self._site()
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
                self.after(event)
                if self.trace.memory.held_bytes > self.retention.most_bytes_held:
                    self.retention.thin()
                    self.sites.forget()
        except Exception as trouble:
            self.trouble = trouble
        return result

    def operator_of(self, op: Any) -> Operator:
        return operator_of(op)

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
