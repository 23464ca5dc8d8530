"""Stops listening while a Python loop only fills tensors row by row.

PyTorch takes longer to call a function mode than to run such an op, so even a mode that does
nothing would nearly triple the loop's time. The loop's first turns are heard. If they only index,
copy and add finite tensors, then the rest goes in the call log as one op.
A trace function sees the program leave the loop's lines, or call a function, and ends the pause.
"""

import sys
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

import torch

from graphdbg.backends.torch import measuring, private, tensors
from graphdbg.backends.torch.containers import tensors_in
from graphdbg.backends.torch.intercept.function_traits import Traits
from graphdbg.backends.torch.internal import Internal
from graphdbg.backends.torch.ops import UNTRACED
from graphdbg.backends.torch.replay.trace.schemas import Operator
from graphdbg.backends.torch.replay.trace.sites import CallStack

if TYPE_CHECKING:
    from graphdbg.backends.torch.intercept.inline_logger import InlineLogger

_LOOP = Operator("rest_of_loop", UNTRACED, arguments=("tensors",))
_CALLS_HEARD = 16
"""Before a loop is first paused. At a loop that has been paused before, one turn is enough."""
_MOST_TENSORS = 6
"""With more, the loop may take other tensors at each turn, as one over weights does."""
_MOST_BYTES = 1 << 20


class FillingLoop:
    def __init__(self, owner: "InlineLogger") -> None:
        self.calls = 0
        """In a row, from one function's code."""
        self._owner = owner
        self._code: CodeType | None = None
        self._frame: FrameType | None = None
        """While it is being traced."""
        self._is_paused = False
        self._lines: set[int] = set()
        self._taken: dict[int, Any] = {}
        self._written: dict[int, Any] = {}
        self._stack: CallStack | None = None
        self._start: object = None
        """The instruction of the first call."""
        self._steady: dict[object, set[int]] = {}
        """By that, the lines of the loops that have been paused."""

    def note(self, traits: Traits, args: Any, frame: FrameType) -> None:
        """A logged call that `fills`, with no gradient."""
        if (step := self._owner.step) and (step.needs.waits or step.record.live):
            return  # someone will look at each op
        if frame.f_code is not self._code:
            self.end()
            self._code = frame.f_code
        self.calls += 1
        if self.calls == 1:
            self._start = (frame.f_code, frame.f_lasti)
        lines = self._steady.get(self._start)
        for place, tensor in enumerate(tensors_in(args)):
            whole = tensor if (base := private.base_of(tensor)) is None else base
            self._taken[id(whole)] = whole
            if traits.writes and place == 0:
                self._written[id(whole)], self._stack = whole, CallStack(frame)
        if len(self._taken) > _MOST_TENSORS:
            self.end()
        elif self._frame is None and traits.writes and (lines or self.calls >= _CALLS_HEARD):
            if sys.gettrace() is not None:  # a debugger keeps its own
                return
            self._lines = set(lines or ())
            self._frame, frame.f_trace = frame, self._at_a_line
            sys.settrace(self._at_a_call)

    def _can_pause(self) -> bool:
        written = self._written.values()
        if private.only_function_mode() is not self._owner:
            return False
        with private.Quiet():
            is_plain = all(type(x) is torch.Tensor and tensors.is_readable(x) for x in written)
            is_small = is_plain and 0 < sum(each.nbytes for each in written) <= _MOST_BYTES
            return is_small and measuring.are_finite(list(self._taken.values()))

    def _at_a_call(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._is_paused:
            self.end()

    def _at_a_line(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "line" and frame.f_lineno in self._lines:
            if not self._is_paused:  # a whole turn has been heard
                self._pause()
        elif event == "line" and not self._is_paused:
            self._lines.add(frame.f_lineno)
        else:
            self.end()

    def _pause(self) -> None:
        if self._can_pause():
            self._is_paused = True
            self._steady[self._start] = self._lines
            private.FUNCTION_MODES.remove(self._owner)
        else:
            self.end()

    def end(self) -> None:
        """Something else than such a call has come."""
        if not self.calls:
            return
        frame, self._frame, self.calls = self._frame, None, 0
        taken, written = list(self._taken.values()), list(self._written.values())
        self._taken, self._written, self._lines = {}, {}, set()
        if frame is not None:
            frame.f_trace = None
            if sys.gettrace() == self._at_a_call:
                sys.settrace(None)
        if self._is_paused:
            self._is_paused = False
            self._owner.switch(is_on=True)
            with Internal():
                real = [each.clone() for each in written]
                entry = self._owner.log.add_unrepeatable(_LOOP, taken, written, real, frame)
                entry.stack = self._stack or entry.stack
