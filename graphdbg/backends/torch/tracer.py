"""Sees every op of a step go by."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from graphdbg.backends.torch import private
from graphdbg.backends.torch.operators import operator_of
from graphdbg.backends.torch.sites import Site, Sites
from graphdbg.backends.torch.trace import Trace, autograd_place, given_to, starts_backward


class Watcher(private.DispatchMode):
    """A dispatch mode from which a Trace can be had."""

    def __init__(self) -> None:
        super().__init__()
        self.sites = Sites()
        self.optimizers: list[Any] = []
        self.op_error: Exception | None = None
        """Raised by the last op that ran."""
        self.trouble: Exception | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self.sites.forget)
            stack.enter_context(private.before_optimizer_step(self._on_optimizer_step))
            if "torch._dynamo" in sys.modules:
                # Otherwise a compiled function would stay eager for good, or raise.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(self)
            yield

    def _on_optimizer_step(self, optimizer: Any, *arguments: Any) -> None:
        if optimizer not in self.optimizers:
            self.optimizers.append(optimizer)

    def feed(self, tensors: Sequence[Any], site: Site) -> None:
        raise NotImplementedError

    def trace(self) -> Trace:
        raise NotImplementedError

    def bytes_made(self) -> int:
        raise NotImplementedError

    def losses(self) -> list[Any]:
        seeds = (
            e for e in self.trace().events if e.operator and starts_backward(e.operator, e.site)
        )
        return [event.arguments[0].tensor for event in seeds]

    def surely_all_finite(self) -> bool:
        return False

    def surely_healthy(self, results: Sequence[Any]) -> bool:
        """Whether a quick look shows that no result and no state is non-finite."""
        return False


class Tracer(Watcher):
    """Builds the trace as the ops run, and so can let go of values on the way."""

    def __init__(self, most_bytes: float) -> None:
        super().__init__()
        self._trace = Trace()
        self._most_bytes = most_bytes
        self._judged = self._bytes_let_go = 0

    def feed(self, tensors: Sequence[Any], site: Site) -> None:
        self._trace.feed(tensors, site)

    def trace(self) -> Trace:
        return self._trace

    def bytes_made(self) -> int:
        return self._bytes_let_go + self._trace.memory.held_bytes

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.trouble is not None:
            return op(*args, **kwargs)
        trace, memory = self._trace, self._trace.memory
        try:
            operator, site = operator_of(op), self.sites.at(sys._getframe(1))
            given = given_to(operator, args, kwargs)
            event = trace.before(operator, given, site, autograd_place(site))
        except Exception as trouble:
            self.trouble = trouble
            return op(*args, **kwargs)
        started = time.perf_counter()
        try:
            result = op(*args, **kwargs)
        except Exception as error:
            trace.failed, self.op_error = event, error
            raise
        event.times, self.op_error = (started, time.perf_counter()), None
        try:
            trace.after(event, given, result)
            if memory.held_bytes > self._most_bytes:
                self._bytes_let_go += memory.held_bytes
                memory.let_go(trace.events[self._judged :])
                self._judged = len(trace.events)
                self.sites.forget()
        except Exception as trouble:
            self.trouble = trouble
        return result
