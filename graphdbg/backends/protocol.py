"""What an adapter and the session layer promise each other. docs/adding-a-framework.md explains."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Protocol, runtime_checkable

from graphdbg.backends.modes import Mode
from graphdbg.model.errors import GraphdbgError
from graphdbg.model.graph import Translation
from graphdbg.model.run import Run
from graphdbg.model.spike import Leap
from graphdbg.model.values import Array, NonFinite

Faults = Mapping[str, NonFinite]
Replaced = Mapping[str, Sequence[Array]]
"""The new value of each execution of some tensors."""
UNCERTAIN = NonFinite(0, 0, 0, -1)
"""The counts of a suspect that only a replay can judge, such as an argmax that took a NaN."""


class Check(Protocol):
    """What can be told of a call without a replay."""

    def suspects(self) -> Faults:
        """The results and written state that are not finite, and ops that may hide a fault."""

    def all_finite(self) -> bool:
        """Of every selected tensor. False may be a false alarm; True is final."""

    def watched(self) -> Mapping[str, Array]:
        """The results that have one element, and the watched tensors, by name."""


@runtime_checkable
class FollowsGradients(Protocol):
    """A check that has measured each weight's gradient, in this call and in those before."""

    def gradient_norms(self) -> Sequence[Leap]: ...


class Recipe(Protocol):
    """What was kept of a call, from which its run can be made. That leaves no trace."""

    def run(self, thorough: bool) -> Run:
        """The call as it was. The run may hold more than the mode selected.

        With `thorough` someone is about to look at it, and completeness matters more than speed.
        """

    def replay(self, replaced: Replaced) -> Run:
        """The call as it would have been with these tensors replaced."""


def one_value_each(replaced: Replaced) -> dict[str, Array]:
    """For a recipe that cannot tell a loop's iterations apart."""
    for name, (first, *others) in replaced.items():
        if any(each.shape != first.shape or each.tobytes() != first.tobytes() for each in others):
            raise GraphdbgError(
                f"On this framework {name} can only be given one value for all its iterations. "
                f"Use a constant, or one iteration, as in `{name}[0]`."
            )
    return {name: values[0] for name, values in replaced.items()}


@dataclass(frozen=True, slots=True)
class Outcome:
    """A finished call. Its parts may be asked in any order, until the program's next call."""

    result: Any
    check: Check
    recipe: Recipe
    error: BaseException | None = None
    """What the bare call would have raised."""
    is_routine: bool = False
    """The error is no fault, as at the end of a dataset."""
    trouble: Exception | None = None
    """The debugger's own failure, for which the call was made without capture."""
    late_check: Callable[[bool], Faults] | None = None
    """Gives the suspects that are cheaper to find later: it is asked after each following call,
    and with True at the end. The recipe stays valid for as long."""
    is_unfinished: bool = False
    """The device may still be at work, so `check.watched` is asked only after the next call."""
    program: Hashable = None
    """Tells the call's function from others whose results have the same names."""


class Trouble:
    """Around work of the debugger's that must never fail the program's call."""

    error: Exception | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> bool:
        if isinstance(error, Exception):
            self.error = self.error or error
        return isinstance(error, Exception)


class Call(Protocol):
    """One call of the program's, not yet made."""

    @property
    def arguments(self) -> tuple[Any, Any]:
        """What is asked for and what is fed, as the caller passed them."""

    def fetch_names(self) -> Sequence[str]: ...

    def feeds(self) -> Mapping[str, Array]: ...


@runtime_checkable
class OpenEnded(Protocol):
    """A call whose end the adapter learns of only later, such as a step that it has found."""

    def give_way(self, error: Exception | None) -> None:
        """Ends it now if it can, since its thread is making another call, or has raised."""


class DirectCall(Call, Protocol):
    """One that the adapter makes itself, as a stand-in does."""

    def run_bare(self) -> Any: ...

    def execute(self, mode: Mode) -> Outcome:
        """Makes the call, once. The program's own error is held in the outcome, not raised."""


class Observer(Protocol):
    """Decides how each call is made, and acts on what came of it."""

    run_count: int

    def begin(self, call: Call) -> Mode | None:
        """None leaves the call alone; otherwise `end` follows on the same thread."""

    def interim(self, outcome: Outcome) -> None:
        """Shows a call so far, before it does harm. What this raises ends the call."""

    def end(self, outcome: Outcome | None) -> None:
        """The outcome is None if the call was interrupted."""

    def settle(self) -> None:
        """Reads the checks that were left for later."""

    def close(self) -> None: ...

    def add_tensor_filter(self, filter_name: str, tensor_filter: Any) -> None: ...

    def say_once(self, kind: str, message: str) -> None:
        """Tells the user of something that limits what is checked."""


@runtime_checkable
class TakesBacklog(Observer, Protocol):
    """An observer that need not be shown a healthy call until later, and then only its results."""

    def allow_backlog(self, hand_over: Callable[[], None]) -> None:
        """`hand_over` is called once, before anything else of this thread's is looked at."""

    def count_healthy(self, calls: Sequence[Mapping[str, Array]]) -> None:
        """Takes the scalar results of each, after reading the thread's check that was left."""


def observe(observer: Observer, call: DirectCall) -> Any:
    """Makes a call under an observer, and gives the program what the bare call would."""
    mode = observer.begin(call)
    if mode is None:
        return call.run_bare()
    outcome = None
    try:
        outcome = call.execute(mode)
    finally:
        observer.end(outcome)
    if outcome.error is not None:
        raise outcome.error
    return outcome.result


class Adapter(ABC):
    """A framework's description of itself. Making one must not import the framework."""

    title: str
    module: str
    """Once this is imported, the program may be using the framework."""
    packages: frozenset[str]
    """Top-level packages whose objects are the framework's, and whose lines are never to blame."""
    companions: frozenset[str] = frozenset()
    """Libraries that run on this framework alone."""
    targets: str
    """What it claims, in words."""
    translation: Translation
    background_threads: tuple[str, ...] = ()
    """How the names of its own threads begin, whose calls are not the program's."""
    claim_on_functions = 0
    """Above 0, it may be given a Python function or callable object that belongs to no framework.
    Of those that the function refers to equally, the one with the highest claim gets it."""

    @abstractmethod
    def claims(self, target: object) -> bool:
        """Asked only about an object of one of its `packages`."""

    @abstractmethod
    def stand_in(self, target: Any, observer: Observer) -> Any:
        """An object that passes for the target, and shows its calls to the observer."""

    @abstractmethod
    def attach(self, observer: Observer) -> Callable[[], None]:
        """Shows the observer all that the process runs on the framework. Returns the undoing."""

    def rank(self) -> tuple[int, int] | None:
        """This process's rank, and the number of processes, if the framework has started a job."""
        return None
