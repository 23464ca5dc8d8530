"""Follows optimizers through their steps."""

from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from graphdbg.backends.torch import private
from graphdbg.backends.torch.check.candidates import OptimizerStep, weights_of
from graphdbg.backends.torch.integrations import layers
from graphdbg.backends.torch.intercept.function_mode import repair_after_interrupt, thread
from graphdbg.backends.torch.replay.trace.sites import CallStack

if TYPE_CHECKING:
    from graphdbg.backends.torch.intercept.call_logger import CallLogger

_SMALL_OPTIMIZER_BYTES = 1 << 20


class _InProgress(NamedTuple):
    update: OptimizerStep
    frame: FrameType


class OptimizerFollower:
    def __init__(self, owner: "CallLogger") -> None:
        self._owner = owner
        self.in_progress: _InProgress | None = None
        """The outermost: an optimizer may call another, or its base class."""

    def begin(self, optimizer: Any, frame: FrameType, closure: Any) -> Any:
        """Returns the closure to use."""
        step = None if self.in_progress else self._owner.step_for_update(closure is not None)
        if step is None:
            return closure
        is_opaque = closure is not None or _is_opaque(optimizer)
        update = OptimizerStep(optimizer, CallStack(frame), is_opaque)
        if closure is None:
            step.before_update(weights_of(optimizer), update)
        self._enter(_InProgress(update, frame))
        return None if closure is None else partial(self._call_closure, closure)

    def end(self, frame: FrameType) -> None:
        if self.in_progress and self.in_progress.frame is frame:
            update = self._leave().update
            if self._owner.step is not None:
                self._owner.step.after_update(update)
                self._owner.after_update()

    def recover(self, frame: FrameType | None) -> None:
        """Leaves a step that has raised, of which no hook tells."""
        if self.in_progress:
            while frame is not None and frame is not self.in_progress.frame:
                frame = frame.f_back
            if frame is None:
                self._leave()

    def _call_closure(self, closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.in_progress is None:
            return closure(*args, **kwargs)
        try:
            in_progress = self._leave()
            result, update = closure(*args, **kwargs), in_progress.update
            # The first call is at the weights themselves. A line search only tries the others.
            is_a_trial = update.closure_calls > 0 and _searches_a_line(update.optimizer)
            update.closure_calls += 1
            if (step := self._owner.step) is not None:
                step.before_update(weights_of(update.optimizer), update, is_a_trial)
            thread.note_update()
            self._enter(in_progress)
        except KeyboardInterrupt:
            repair_after_interrupt()
            raise
        return result

    def _enter(self, in_progress: _InProgress) -> None:
        self.in_progress = in_progress
        self._hear(in_progress.update, is_on=False)

    def _leave(self) -> _InProgress:
        in_progress, self.in_progress = self.in_progress, None
        assert in_progress
        self._hear(in_progress.update, is_on=True)
        return in_progress

    def _hear(self, update: OptimizerStep, is_on: bool) -> None:
        if update.is_opaque:
            self._owner.switch(is_on)
            if self._owner.step is not None:
                self._owner.step.check_every_op(is_on)


def _searches_a_line(optimizer: Any) -> bool:
    settings = optimizer.param_groups[0].items()
    return any(value for name, value in settings if name.startswith("line_search"))


def _is_opaque(optimizer: Any) -> bool:
    """An optimizer of the program's own is logged call by call, if that is cheap."""
    if layers.is_built_in(optimizer):
        return True
    with private.Quiet():
        sizes = [each.numel() * each.element_size() for each in weights_of(optimizer)]
    return bool(sum(sizes) > _SMALL_OPTIMIZER_BYTES)
