"""Checks a long series of healthy calls without telling the guard of each one.

Between two steps the processor's caches have lost all of Python, so taking a call through its turn
costs a tenth of a small step. Each check is still read after the next call. Only the counting and
the history wait, and a call that is in any doubt goes to the guard as if it had just been made.
"""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from graphdbg.backends.jax import arrays, probes
from graphdbg.backends.jax.call import JittedCall
from graphdbg.backends.jax.held import Held
from graphdbg.backends.jax.program import Program
from graphdbg.backends.protocol import Observer, TakesBacklog, observe

MOST_CALLS = 32
_MOST_SECONDS = 1.0


class Backlog:
    """Of one program's calls on one thread. It ends when the guard wants to catch up."""

    def __init__(self, guard: TakesBacklog, program: Program, verdict: Any) -> None:
        """The `verdict` is on the call that the guard has just been shown."""
        self._guard, self._program, self._thread = guard, program, threading.get_ident()
        self._is_open = True
        self._unread = verdict
        self._last: tuple[list[Any], Held] | None = None
        self._cleared: list[list[Any]] = []
        """The scalar results of each."""
        self._due = 0.0
        self._lock = threading.RLock()  # another thread may close the guard
        guard.allow_backlog(self._hand_over)

    def takes(self, observer: Observer, program: Program) -> bool:
        is_alike = observer is self._guard and program is self._program
        return self._is_open and is_alike and threading.get_ident() == self._thread

    def call(self, leaves: list[Any], proceed: Callable[[], Any]) -> Any:
        """After a failure of ours the guard makes its own attempt, and tells the user."""
        program, held = self._program, Held(self._program, leaves)
        try:
            if program.keeper.donated:  # otherwise it can wait until the device is at work
                held.keep(may_follow=True)
        except Exception:
            return observe(self._guard, JittedCall(program, leaves, proceed))
        try:
            result = proceed()
        except Exception as error:
            return observe(self._guard, JittedCall(program, leaves, partial(_raise, error), held))
        try:
            is_taken = self._take(leaves, held, result)
        except Exception:
            is_taken = False
        if not is_taken:
            return observe(self._guard, JittedCall(program, leaves, lambda: result, held))
        if len(self._cleared) >= MOST_CALLS or time.monotonic() > self._due:
            self._count_the_cleared()
        return result

    def _take(self, leaves: list[Any], held: Held, result: Any) -> bool:
        held.note_results(result, leaves)
        held.verdict = self._program.verdict_on(held.results)
        if not held.kept:
            held.keep(may_follow=True)
        with self._lock:
            if not self._is_open or held.verdict is None or not probes.is_clear(self._unread):
                return False
            if self._last:
                results = self._last[1].results
                self._cleared.append([results[k] for k in self._program.scalars.values()])
            self._last, self._unread, held.is_late = (leaves, held), held.verdict, True
        held.offer_to_next_call()
        return True

    def _count_the_cleared(self) -> None:
        with self._lock:
            cleared, self._cleared = self._cleared, []
            self._due = time.monotonic() + _MOST_SECONDS
        named = (zip(self._program.scalars, each, strict=True) for each in cleared)
        self._guard.count_healthy(
            [{x: arrays.own_part(y) for x, y in each if not arrays.is_gone(y)} for each in named]
        )

    def _hand_over(self) -> None:
        with self._lock:
            last, self._last, self._is_open = self._last, None, False
        if last:
            self._count_the_cleared()
            observe(self._guard, JittedCall(self._program, last[0], lambda: None, last[1]))


def _raise(error: Exception) -> None:
    raise error
