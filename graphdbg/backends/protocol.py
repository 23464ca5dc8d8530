"""What an adapter and the session layer promise each other."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

from graphdbg.model.errors import GraphdbgError
from graphdbg.model.graph import node_of
from graphdbg.model.run import EVERYTHING, Run, Selection
from graphdbg.model.values import Array, NonFinite


class Mode(Enum):
    SKIP = auto()
    """Run as the bare session does; only an error is looked into."""
    CAPTURE = auto()
    """Keep the selected tensors."""
    GUARD = auto()
    """Give the bare results to the bit, and keep only what a replay needs."""
    PROFILE = auto()
    """Time each op, and keep no tensor."""
    SCREEN = auto()
    """Like CAPTURE, where the run is likely to be all finite, and is then of no interest."""


@dataclass(frozen=True)
class Request:
    mode: Mode
    selection: Selection = EVERYTHING
    thorough: bool = False
    """The user waits for this one run, so completeness matters more than speed."""
    watch: tuple[re.Pattern[str], ...] = ()
    """Tensors whose values are wanted, whatever the mode."""

    def watches(self, *names: str) -> bool:
        return any(pattern.match(name) for pattern in self.watch for name in names)


SKIP = Request(Mode.SKIP)


class Outcome(ABC):
    """A finished call. Its methods are valid until the program's next call."""

    result: Any = None
    error: BaseException | None = None
    """What the bare call would have raised."""
    routine_error: bool = False
    """The error is no fault, as at the end of a dataset."""
    leaves_state_unchecked: bool = False
    """Set by `suspects`. The outcome then stays valid through the following call."""
    trouble: Exception | None = None
    """The debugger's own failure, for which the call was made without capture."""

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Around work of the debugger's that must never fail the program's call."""
        try:
            yield
        except Exception as error:
            self.trouble = error

    @abstractmethod
    def all_finite(self) -> bool:
        """A quick look at the captured tensors. False may be a false alarm; True is final."""

    @abstractmethod
    def suspects(self) -> Mapping[str, NonFinite]:
        """The results, and the variables written, that are not finite."""

    def watched(self) -> Mapping[str, Array]:
        """The results that have one element, and the watched tensors, by tensor name."""
        return {}

    def late_suspects(self, following: "Outcome | None") -> Mapping[str, NonFinite]:
        """What `suspects` left for later: after the following call, or with None on close."""
        return {}

    def replay(self, replaced: Mapping[str, Array]) -> Run:
        """The run made again with some tensors replaced, touching no state."""
        raise GraphdbgError("This framework has no graph to replay, so inject cannot be used.")

    @abstractmethod
    def to_run(self, with_state: bool) -> Run:
        """`with_state` asks for the variables' new values even where they cost a read.

        The run may hold more than the request selected.
        """


class Call(Protocol):
    """One call of the program's, not yet made."""

    @property
    def arguments(self) -> tuple[Any, Any]:
        """What is asked for and what is fed, as the caller passed them."""

    def fetch_names(self) -> Sequence[str]: ...

    def feeds(self) -> Mapping[str, Array]: ...

    def run_bare(self) -> Any: ...

    def execute(self, request: Request) -> Outcome:
        """Makes the call, once. The program's own error is held in the outcome, not raised."""


class Observer(Protocol):
    """Decides what to capture, and acts on it."""

    run_count: int

    def begin(self, call: Call) -> Request | None:
        """None leaves the call alone; otherwise `end` follows on the same thread."""

    def end(self, outcome: Outcome | None) -> None:
        """The outcome is None if the call was interrupted."""

    def close(self) -> None: ...

    def add_tensor_filter(self, filter_name: str, tensor_filter: Any) -> None: ...


def watched_in(run: Run, request: Request) -> dict[str, Array]:
    """The last value of each watched tensor."""
    names = {name for name in run.by_name if request.watches(node_of(name), name)}
    names |= {name for alias, name in run.graph.aliases.items() if request.watches(alias)}
    last = (run.by_name[name][-1] for name in names if name in run.by_name)
    return {record.tensor_name: run.value(record) for record in last if not record.missing}


def observe(observer: Observer, call: Call) -> Any:
    """Makes a call under an observer, and gives the program what the bare call would."""
    request = observer.begin(call)
    if request is None:
        return call.run_bare()
    outcome = None
    try:
        outcome = call.execute(request)
    finally:
        observer.end(outcome)
    if outcome.error is not None:
        raise outcome.error
    return outcome.result
