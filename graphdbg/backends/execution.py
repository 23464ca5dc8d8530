"""The making of a call that an adapter holds in its hands, as a stand-in does."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from types import TracebackType
from typing import Any, Protocol

from graphdbg.backends.needs import Needs
from graphdbg.backends.outcome import Outcome, Reading, Recipe
from graphdbg.backends.protocol import Call, Observer


class Trouble:
    """Around work of the debugger's that must never fail the program's call."""

    error: Exception | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> bool:
        if isinstance(error, Exception):
            self.error = self.error or error
        return isinstance(error, Exception)


class Execution(ABC):
    """An adapter's work before, in and after one call. Making one must do none of it."""

    ready = True
    program: Hashable = None
    """As in `Outcome`. `prepare` or `finish` may set them."""

    def prepare(self) -> None:  # noqa: B027
        """If this fails, the call is made bare."""

    @abstractmethod
    def run(self) -> Any:
        """Makes the call, once. Whatever this raises is taken for the program's own error."""

    def finish(self, result: Any) -> None:  # noqa: B027
        """After a call that did not raise, even if it was made bare."""

    @abstractmethod
    def read(self, is_last: bool) -> Reading:
        """Asked at most once, and only of a call that did not raise."""

    @abstractmethod
    def recipe(self, error: Exception | None) -> Recipe: ...

    def can_wait(self) -> bool:
        """As in `Outcome`."""
        return False

    def is_routine(self, error: Exception) -> bool:
        return isinstance(error, StopIteration)

    def can_replay(self, error: Exception) -> bool:
        return not isinstance(error, MemoryError | TimeoutError)


class DirectCall(Call, Protocol):
    def run_bare(self) -> Any: ...

    def execution(self, needs: Needs) -> Execution: ...


def execute(call: DirectCall, needs: Needs) -> Outcome:
    """The program's own error is held in the outcome, and so is the debugger's."""
    execution, trouble = call.execution(needs), Trouble()
    with trouble:
        execution.prepare()
    try:
        result = call.run_bare() if trouble.error else execution.run()
    except Exception as error:
        return Outcome(
            execution.read,
            execution.recipe(error),
            error=error,
            trouble=trouble.error,
            is_routine=execution.is_routine(error),
            can_replay=execution.can_replay(error),
        )
    with trouble:
        execution.finish(result)
    return Outcome(
        execution.read,
        execution.recipe(None),
        result=result,
        trouble=trouble.error,
        ready=execution.ready,
        can_wait=execution.can_wait,
        program=execution.program,
    )


def observe(observer: Observer, call: DirectCall) -> Any:
    """Makes a call under an observer, and gives the program what the bare call would."""
    try:
        needs = observer.begin(call)
        if needs is None:
            return call.run_bare()
        outcome = execute(call, needs)
        observer.end(outcome)
    except BaseException:
        observer.abandon(call)
        raise
    if outcome.error is None:
        return outcome.result
    try:
        raise outcome.error
    finally:
        # The traceback holds this frame, and the cycle would keep the failed call's tensors.
        del outcome
