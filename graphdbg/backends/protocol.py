"""What an adapter and the session layer promise each other. docs/adding-a-framework.md explains."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from graphdbg.backends.needs import Needs
from graphdbg.backends.outcome import Outcome
from graphdbg.model.graph import Translation
from graphdbg.model.values import Array


class Call(Protocol):
    """One call of the program's, not yet made."""

    def fetch_names(self) -> Sequence[str]: ...

    def feeds(self) -> Mapping[str, Array]: ...


@runtime_checkable
class OpenEnded(Protocol):
    """A call whose end the adapter learns of only later, such as a step that it has found."""

    def give_way(self, error: Exception | None) -> None:
        """Ends it now if it can, since its thread is making another call, or has raised."""


class Averaging(NamedTuple):
    """A trainer's step gives its results as means over the epoch so far."""

    calls: int
    is_training: bool
    is_sure: bool
    """False for a step function of the program's own, which may give them as they are."""
    samples: Callable[[], float] | None = None
    """Right after the call, gives how many samples the means are over, or 0 if unknown."""
    may_be_short: bool = False
    """Where the samples cannot be had: the batch may be smaller than those before it."""


class Observer(Protocol):
    """Decides how each call is made, and acts on what came of it."""

    run_count: int

    def begin(self, call: Call) -> Needs | None:
        """None leaves the call alone; otherwise `end` or `abandon` follows on the same thread."""

    def minds_only_faults(self) -> bool:
        """Whether a call on this thread may be begun late, or if it is healthy only be counted."""

    def count_call(self) -> None: ...

    def checkpoint(self, outcome: Outcome) -> None:
        """Shows a call so far, before it does harm. What this raises ends the call."""

    def end(self, outcome: Outcome) -> None: ...

    def abandon(self, call: Call) -> None:
        """Forgets a call that was cut short, as by Ctrl-C. Does nothing if it is not open."""

    def settle(self) -> None:
        """Reads the outcomes that were not ready."""

    def close(self) -> None: ...

    def close_unattended(self) -> None:
        """Where nothing could catch an error. A fault is printed, and fails the process."""

    def report_late(self, error: Exception) -> None:
        """Takes what `end` raised where Python would ignore it. The process will fail."""

    def add_tensor_filter(self, filter_name: str, tensor_filter: Any) -> None: ...

    def say_once(self, kind: str, message: str) -> None:
        """Tells the user of something that limits what is checked."""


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
    helper_processes: tuple[str, ...] = ()
    """The modules of its own child processes, such as data loaders, which are left alone."""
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

    def steps(self, batches: Iterable[Any], observer: Observer) -> Iterator[Any] | None:
        """Gives the batches, and shows each pass through the caller's loop as one call.

        None if the framework's steps are calls already.
        """
        return None

    def rank(self) -> tuple[int, int] | None:
        """This process's rank, and the number of processes, if the framework has started a job."""
        return None
